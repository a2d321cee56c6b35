"""Whole models under PyTorch's engines, against the stock model under the same engine."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from transformers.trainer_pt_utils import LabelSmoother

import liger
from liger.blocks import tiled as tiles
from liger.ops.experts.op import mixture
from support import families
from support.fp8 import needs_fp8
from support.models import (
    TRAINING,
    assert_planned,
    assert_same_step,
    batch,
    padded_batch,
    pair,
    reason_left,
    small,
    step,
    with_lora,
)

before_or_after = pytest.mark.parametrize("order", ["before", "after"])


def own_batch(mesh):
    """Each rank's differs in its tokens, its length and its number of labels."""
    return batch(mesh.device_type, 6 + 3 * mesh.get_rank())


def whole(results):
    return {name: t.full_tensor() if isinstance(t, DTensor) else t for name, t in results.items()}


def own_shards(results):
    return {name: t.to_local() if isinstance(t, DTensor) else t for name, t in results.items()}


def assert_nothing_left(report):
    """A plan calls the children that an engine has hooked."""
    assert report.left == ()


def wrapped_pair(mesh, order, wrap, family="llama", switches=None, **changes):
    stock, model = pair(family, mesh.device_type, **changes)
    if order == "before":
        liger.apply(model, **switches or {})
    stock, model = wrap(stock), wrap(model)
    if order == "after":
        assert_nothing_left(liger.apply(model, **switches or {}))
    return stock, model


def assert_fused_and_the_same(stock, model, inputs, steps=2):
    """A head that is not fused warns, and a warning of ours fails a test."""
    for _ in range(steps):
        assert_same_step(whole(step(model, inputs)), whole(step(stock, inputs)))


@before_or_after
@pytest.mark.parametrize("tiled", [False, True], ids=["plain", "tiled"])
def test_ddp(order, tiled, fast_mesh, monkeypatch):
    monkeypatch.setattr(tiles, "_MIN_TILE_TOKENS", 4)  # two tiles on one rank, and four on the other
    stock, model = wrapped_pair(fast_mesh, order, DistributedDataParallel, switches={"tiled_mlp": tiled})
    assert_fused_and_the_same(stock, model, own_batch(fast_mesh))


UNITS = {
    "the head in the root": lambda m: [],
    "the head alone": lambda m: [m.model.embed_tokens, m.lm_head],
    "the head with the last norm": lambda m: [[m.model.norm, m.lm_head]],
    "tied, in the root": lambda m: [],
    "tied, with the embedding": lambda m: [[m.model.embed_tokens, m.lm_head]],
}


def sharder(mesh, units, **options):
    def wrap(model):
        for unit in (*model.model.layers, *UNITS[units](model), model):
            fully_shard(unit, mesh=mesh, **options)
        return model

    return wrap


@before_or_after
@pytest.mark.parametrize("units", UNITS)
@pytest.mark.sampled
def test_fsdp2(order, units, fast_mesh):
    wrap = sharder(fast_mesh, units, reshard_after_forward=True)
    changes = {"tie_word_embeddings": "tied" in units, "final_logit_softcapping": 2.0}
    stock, model = wrapped_pair(fast_mesh, order, wrap, "gemma2", **changes)
    inputs = own_batch(fast_mesh)
    assert_fused_and_the_same(stock, model, inputs)

    output = model(**inputs)
    with pytest.raises(
        RuntimeError, match=r"not computed in the forward pass.*(FSDP has freed|over the ranks)"
    ):
        output.logits.argmax(-1)
    output.loss.backward()
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(**inputs).logits, stock.eval()(**inputs).logits)


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "LoRA"])
def test_planned_layers_that_recompute_themselves(engine, lora, fast_mesh, monkeypatch):
    def wrap(model):
        model.activation_checkpointing_enable()
        if engine == "ddp":
            return DistributedDataParallel(model)
        for unit in (*model.get_decoder().layers, model):
            fully_shard(unit, mesh=fast_mesh, reshard_after_forward=True)
        return model

    monkeypatch.setattr("liger.core.bound.RECORD_AT_CALL", 1)  # a replay must find the gathered weights
    stock = small("qwen3", fast_mesh.device_type)
    if lora:
        stock = get_peft_model(stock, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    liger.apply(model := copy.deepcopy(stock))
    assert_fused_and_the_same(wrap(stock), wrap(model), own_batch(fast_mesh), steps=3)
    assert_planned(model)


@needs_fp8
@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "LoRA"])
def test_fp8(engine, lora, fast_mesh):
    """The gradients are the mean of those that each rank gets by itself."""
    model = small("llama", fast_mesh.device_type, torch.bfloat16, num_hidden_layers=1)
    model.activation_checkpointing_enable()
    liger.apply(alone := with_lora(model) if lora else model, fp8="force")
    model, inputs = copy.deepcopy(alone), own_batch(fast_mesh)
    for unit in (*model.get_decoder().layers, model) if engine == "fsdp2" else ():
        fully_shard(unit, mesh=fast_mesh, reshard_after_forward=True)
    wrapped, expected = DistributedDataParallel(model) if engine == "ddp" else model, step(alone, inputs)
    for gradient in list(expected.values())[1:]:
        dist.all_reduce(gradient.div_(fast_mesh.size()))
    for _ in range(2):
        torch.testing.assert_close(whole(step(model, inputs, wrapped)), expected)
    assert reason_left(model, "fp8") is None
    if lora:
        assert (reason_left(model, "fp8_copies") is None) == (engine == "ddp")


ENGINES = {
    "ddp": lambda model, mesh: DistributedDataParallel(model),
    "static ddp": lambda model, mesh: DistributedDataParallel(model, static_graph=True),
    "fsdp2": lambda model, mesh: fully_shard(model, mesh=mesh),
    "fsdp1": lambda model, mesh: FullyShardedDataParallel(model, device_id=model.device),
}


@pytest.mark.parametrize("engine", ENGINES)
def test_a_loss_from_the_logits_is_right_or_refused(engine, fast_mesh):
    """The batch keeps its labels, as in many a `compute_loss`, but the model's own loss is not used."""

    def gradients(model):
        model(**own_batch(fast_mesh), use_cache=False).logits.square().mean().backward()
        return {name: p.grad for name, p in model.named_parameters()}

    stock, model = wrapped_pair(fast_mesh, "before", lambda model: ENGINES[engine](model, fast_mesh))
    if "ddp" in engine:
        with pytest.warns(UserWarning, match="a gradient passes the logits of a fused step"):
            assert_same_step(gradients(model), gradients(stock))
    else:
        with pytest.raises(RuntimeError, match=r"not computed in the forward pass, and FSDP"):
            gradients(model)


def head_in_a_unit(model, mesh):
    fully_shard(model.get_output_embeddings(), mesh=mesh, reshard_after_forward=True)
    return fully_shard(model, mesh=mesh, reshard_after_forward=True)


LATE_ENGINES = {
    **ENGINES,
    "ddp that finds unused parameters": lambda m, _: DistributedDataParallel(m, find_unused_parameters=True),
    "fsdp2": lambda model, mesh: fully_shard(model, mesh=mesh, reshard_after_forward=True),
    "fsdp2, the head in a unit": head_in_a_unit,
}


def weighted(logits, labels):
    losses = F.cross_entropy(logits[:, :-1].float().transpose(1, 2), labels[:, 1:], reduction="none")
    return (losses * (1 + labels[:, 1:] % 3)).mean()


LATE_LOSSES = {
    "smoothed": lambda logits, labels: LabelSmoother(0.1)({"logits": logits}, labels, shift_labels=True),
    "weighted": weighted,
    "on real logits": lambda logits, _: logits.square().mean(),
}


@pytest.mark.parametrize("engine", LATE_ENGINES)
@pytest.mark.parametrize("loss", LATE_LOSSES)
def test_a_loss_after_forward(engine, loss, fast_mesh, built_logits):
    def train(model):
        optimizer, inputs = torch.optim.SGD(model.parameters(), lr=0.1), own_batch(fast_mesh)
        labels = inputs.pop("labels")
        for _ in range(3):  # a static graph and the unused parameters show in the later steps
            optimizer.zero_grad()
            found = LATE_LOSSES[loss](model(**inputs, use_cache=False).logits, labels)
            found.backward()
            optimizer.step()
        return own_shards({"loss": found.detach(), **{n: p.detach() for n, p in model.named_parameters()}})

    stock, model = wrapped_pair(
        fast_mesh, "before", lambda model: LATE_ENGINES[engine](model, fast_mesh), "gemma2",
        {"any_loss": True}, num_hidden_layers=1, tie_word_embeddings=False,
    )  # fmt: skip
    assert_same_step(train(model), train(stock))
    assert len(built_logits) == (3 if loss == "on real logits" else 0)
    assert (reason_left(model, "fused_linear_cross_entropy") is None) == (not built_logits)


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_a_masked_model_with_its_own_loss(engine, fast_mesh):
    stock = families.tiny("masked", "bert").to(fast_mesh.device_type)
    liger.apply(model := copy.deepcopy(stock), any_loss=True)
    stock, model = (LATE_ENGINES[engine](m, fast_mesh) for m in (stock, model))
    inputs = {name: t for name, t in own_batch(fast_mesh).items() if name != "position_ids"}
    ours, theirs = (whole(step(m, inputs)) for m in (model, stock))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)
    assert reason_left(model, "fused_linear_cross_entropy") is None
    torch.testing.assert_close(model(**inputs).logits, stock(**inputs).logits, rtol=1e-4, atol=1e-4)


def test_fsdp2_in_mixed_precision_keeps_the_loss_in_fp32(fast_mesh):
    def wrap(model):
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.bfloat16)
        fully_shard(model.lm_head, mesh=fast_mesh, mp_policy=policy)
        return fully_shard(
            model, mesh=fast_mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        )

    off = dict.fromkeys(("rms_norm", "rope", "swiglu"), False)
    stock, model = pair("llama", fast_mesh.device_type)
    liger.apply(model, **off)
    ours, expected = (whole(step(wrap(m), own_batch(fast_mesh))) for m in (model, stock))
    torch.testing.assert_close(ours["loss"], expected["loss"], rtol=5e-4, atol=0)  # bf16's step is 4e-3
    for name, gradient in expected.items():
        assert (ours[name] - gradient).norm() <= 2**-5 * gradient.norm(), name


@pytest.mark.parametrize("unit", ["layer", "projection"])
def test_tiles_of_different_lengths_under_fsdp2(unit, fast_mesh, monkeypatch):
    def wrap(model):
        for layer in model.model.layers:
            fully_shard(layer if unit == "layer" else layer.mlp.up_proj, mesh=fast_mesh)
        return fully_shard(model, mesh=fast_mesh)

    monkeypatch.setattr(tiles, "_MIN_TILE_TOKENS", 4)
    stock, model = wrapped_pair(fast_mesh, "before", wrap, switches={"tiled_mlp": True})
    assert_fused_and_the_same(stock, model, own_batch(fast_mesh))


@pytest.mark.long
def test_fsdp2_under_compile(fast_mesh):
    stock, model = wrapped_pair(
        fast_mesh, "before", sharder(fast_mesh, "the head alone"), num_hidden_layers=1
    )
    inputs = own_batch(fast_mesh)
    compiled = torch.compile(model, backend="aot_eager")
    assert_same_step(whole(step(model, inputs, compiled)), whole(step(stock, inputs)))


@pytest.mark.parametrize("original", [True, False], ids=["use_orig_params", "flat"])
def test_fsdp1(original, fast_mesh):
    def wrap(model):
        policy = ModuleWrapPolicy({type(model.model.layers[0])})
        device = torch.device(fast_mesh.device_type)
        return FullyShardedDataParallel(
            model, auto_wrap_policy=policy, use_orig_params=original, device_id=device
        )

    stock, model = wrapped_pair(fast_mesh, "before", wrap)
    assert_fused_and_the_same(stock, model, own_batch(fast_mesh))


@before_or_after
@pytest.mark.parametrize("sequence", [False, True], ids=["tensor", "sequence"])
def test_pytorchs_tensor_parallelism(order, sequence, fast_mesh):
    tokens = Shard(1) if sequence else Replicate()
    plan = {
        "model.layers.*.mlp.gate_proj": ColwiseParallel(use_local_output=False),
        "model.layers.*.mlp.up_proj": ColwiseParallel(use_local_output=False),
        "model.layers.*.mlp.down_proj": RowwiseParallel(),
        "lm_head": ColwiseParallel(input_layouts=tokens, output_layouts=Replicate()),
    }

    def scatter(norm, inputs):
        return DTensor.from_local(inputs[0], fast_mesh, [Replicate()]).redistribute(placements=[Shard(1)])

    def wrap(model):
        if sequence:
            model.model.norm.register_forward_pre_hook(scatter)
            parallelize_module(model.model.norm, fast_mesh, SequenceParallel(use_local_output=True))
        return parallelize_module(model, fast_mesh, plan)

    stock, model = wrapped_pair(fast_mesh, order, wrap, "granite", logits_scaling=3.0)
    assert_fused_and_the_same(stock, model, batch(fast_mesh.device_type))


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_transformers_tensor_parallelism(tied, fast_mesh, tmp_path):
    small("qwen3", tie_word_embeddings=tied).save_pretrained(tmp_path)
    folder = [tmp_path]
    dist.broadcast_object_list(folder)  # only the first rank saves
    stock, model = (
        transformers.AutoModelForCausalLM.from_pretrained(
            folder[0],
            use_kernels=False,
            distributed_config=transformers.DistributedConfig(tp_size=fast_mesh.size()),
        ).train()
        for _ in range(2)
    )
    if fast_mesh.size() == 1:  # transformers then places nothing
        stock, model = stock.to(fast_mesh.device_type), model.to(fast_mesh.device_type)
    assert_nothing_left(liger.apply(model))
    assert isinstance(model.lm_head.weight, DTensor) or fast_mesh.size() == 1
    assert_fused_and_the_same(stock, model, batch(fast_mesh.device_type))


@pytest.mark.parametrize("exchange", ["all_reduce", "all_to_all"])
def test_transformers_expert_parallelism(exchange, fast_mesh, tmp_path, monkeypatch):
    small("mixtral", num_local_experts=4, num_experts_per_tok=2).save_pretrained(tmp_path)
    folder, size, calls = [tmp_path], fast_mesh.size(), []
    dist.broadcast_object_list(folder)
    liger.register_experts()
    stock, model = (
        transformers.AutoModelForCausalLM.from_pretrained(
            folder[0],
            use_kernels=False,
            experts_implementation=name,
            distributed_config=transformers.DistributedConfig(
                tp_size=size, ep_size=size, ep_implementation=exchange
            ),
        ).train()
        for name in ("grouped_mm", "liger")
    )
    if size == 1:
        stock, model = stock.to(fast_mesh.device_type), model.to(fast_mesh.device_type)
    assert_nothing_left(liger.apply(model))
    monkeypatch.setattr("liger.recognition.experts.mixture", lambda *a: calls.append(1) or mixture(*a))
    assert_fused_and_the_same(stock, model, batch(fast_mesh.device_type), steps=1)
    assert len(calls) == model.config.num_hidden_layers


def test_a_head_that_is_split_another_way_is_left_and_named(fast_mesh):
    stock, model = pair("llama", fast_mesh.device_type)
    liger.apply(model)
    parallelize_module(model.lm_head, fast_mesh, RowwiseParallel(input_layouts=Replicate()))
    with pytest.warns(UserWarning, match="tensor-parallel, but not along the vocabulary"):
        assert_fused_and_the_same(stock, model, batch(fast_mesh.device_type), steps=1)


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
@pytest.mark.parametrize(
    ("lora", "smoothing"), [(False, 0.0), (True, 0.0), (False, 0.1)], ids=["all weights", "LoRA", "smoothing"]
)
def test_trainer_under_accelerate(engine, lora, smoothing, fast_mesh, tmp_path, monkeypatch):
    """accelerate shards only on several GPUs. On the CPU it takes DDP, whatever it is asked for."""
    device = fast_mesh.device_type
    # Otherwise accelerate gives DDP the GPU with the rank's number.
    monkeypatch.setenv("ACCELERATE_BYPASS_DEVICE_MAP", "true")
    rows = padded_batch("cpu", (9, 4, 7, 5) * 4)
    data = [{name: t[i] for name, t in rows.items()} for i in range(16)]
    options = {"fsdp": True, "fsdp_config": {"version": 2}} if engine == "fsdp2" else {}
    arguments = transformers.TrainingArguments(
        tmp_path, **TRAINING, **options, gradient_accumulation_steps=2, num_train_epochs=1,
        use_cpu=device == "cpu", ddp_find_unused_parameters=bool(smoothing), label_smoothing_factor=smoothing,
    )  # fmt: skip
    stock = small("llama", device)
    stock.activation_checkpointing_enable()
    stock = with_lora(stock) if lora else stock
    model = copy.deepcopy(stock)
    trainers = [transformers.Trainer(m, arguments, train_dataset=data) for m in (model, stock)]
    liger.apply(trainers[0], activation_bytes=1e5)
    losses = [trainer.train().training_loss for trainer in trainers]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert_same_step(own_shards(model.state_dict()), own_shards(stock.state_dict()))
    assert reason_left(model, "fused_linear_cross_entropy") is None
    assert smoothing or reason_left(model, "unpad") is None
    if fast_mesh.size() > 1:
        assert isinstance(model.lm_head.weight, DTensor) == (engine == "fsdp2" and device == "cuda")


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_ranks_whose_padding_differs(engine, fast_mesh):
    """On a GPU the layers are replayed too. The last rank has no padding at all."""
    device, last = fast_mesh.device_type, fast_mesh.get_rank() == 1
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    base = small("qwen3", device, dtype, hidden_size=64)
    base.activation_checkpointing_enable()
    inputs, results = padded_batch(device, (6, 6) if last else (9, 4, 7)), []
    for on in (False, True):
        liger.apply(model := copy.deepcopy(base), unpad=on, cuda_graphs=on)
        for unit in (*model.model.layers, model) if engine == "fsdp2" else ():
            fully_shard(unit, mesh=fast_mesh, reshard_after_forward=True)
        wrapped = DistributedDataParallel(model) if engine == "ddp" else model
        results.append([own_shards(step(wrapped, inputs)) for _ in range(2)][-1])
    for name, expected in results[0].items():
        assert (results[1][name] - expected).norm() <= (3e-2 if device == "cuda" else 1e-4) * expected.norm()
    assert last or reason_left(model, "unpad") is None
    assert device == "cpu" or reason_left(model, "cuda_graphs") is None


class Centring(torch.nn.Module):
    def forward(self, x):
        return x - x.mean(1, keepdim=True)


@pytest.mark.parametrize("obstacle", [None, "a hook", "a hook that comes later", "mixes tokens"])
def test_one_rank_finds_that_a_later_layer_needs_the_padding(obstacle, fast_mesh):
    """If it alone ran the sharded layers once more, the ranks would wait for each other."""
    device, padded = fast_mesh.device_type, fast_mesh.get_rank() == 0

    def wrap(model):
        if obstacle == "mixes tokens":
            model.model.layers[1].mlp = Centring()
        return sharder(fast_mesh, "the head in the root")(model)

    changes = {"num_local_experts": 4, "output_router_logits": obstacle != "mixes tokens"}
    stock, model = wrapped_pair(fast_mesh, "none", wrap, "mixtral", **changes)
    liger.apply(model, unpad=True)
    inputs = padded_batch(device, (9, 4, 7) if padded else (6, 6))
    if obstacle == "a hook that comes later":
        assert_fused_and_the_same(stock, model, inputs)
    if "hook" in str(obstacle):
        model.model.layers[1].mlp.register_forward_hook(lambda *_: None)
    assert_fused_and_the_same(stock, model, inputs)
    assert not padded or (reason_left(model, "unpad") is None) == (obstacle is None)


@before_or_after
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_zero3(order, tied, fast_mesh):
    """DeepSpeed is not among the requirements, because it compiles C++ at its first use."""
    deepspeed = pytest.importorskip("deepspeed")
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": zero,
    }

    def wrap(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def trained(engine):
        for _ in range(3):
            loss = engine(**own_batch(fast_mesh), use_cache=False).loss
            engine.backward(loss)
            engine.step()
        gather = deepspeed.utils.safe_get_full_fp32_param
        return {"loss": loss.detach(), **{name: gather(p) for name, p in engine.named_parameters()}}

    stock, model = wrapped_pair(fast_mesh, order, wrap, "gemma2", tie_word_embeddings=tied)
    assert_same_step(trained(model), trained(stock))
