"""PEFT's LoRA on the weights of experts, against the stock model."""

import copy
import pickle

import pytest
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora.layer import ParamWrapper
from safetensors.torch import load_file
from torch.nn.utils import parametrize

import liger
from support.models import TRAINING, assert_planned, assert_same_step, batch, padded_batch, small, step
from support.sampling import cases

BOTH = ["experts.gate_up_proj", "experts.down_proj"]
MIXTURE = {"num_experts_per_tok": 2, "num_hidden_layers": 1}
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16},  # square gate_up_proj
    "gpt_oss": {"num_local_experts": 4, "layer_types": ["full_attention"], "intermediate_size": 32},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 48},
}
NAMES = {name: name for name in FAMILIES}


def lora(**options):
    usual = {"target_modules": [], "target_parameters": BOTH, "r": 4, "lora_alpha": 6}
    return LoraConfig(**{**usual, **options}, init_lora_weights=False)


def base(family="mixtral", *args, **changes):
    torch.manual_seed(0)
    return small(family, *args, **MIXTURE, **FAMILIES[family], **changes)


def adapted(model, **options):
    torch.manual_seed(1)
    return get_peft_model(model, lora(**options))


def applied_pair(family="mixtral", *args, **options):
    stock, model = (adapted(base(family, *args), **options) for _ in range(2))
    liger.apply(model)
    return stock, model


def block_of(model):
    return next(module for module in model.modules() if "experts" in dict(module.named_children()))


def outer(model):
    return block_of(model).experts


def reasons(model):
    return [entry.reason for entry in liger.report(model).left if entry.op == "experts"]


@pytest.fixture
def merges(monkeypatch):
    """The parameters of experts that PEFT has added an adapter to."""
    names, register = [], parametrize.register_parametrization

    def spy(module, name, proxy):
        names.extend([name] * ("proj" in name))
        return register(module, name, proxy)

    monkeypatch.setattr(parametrize, "register_parametrization", spy)
    return names


@pytest.fixture
def check(merges):
    """Our op has run, without a merge, and the step is the stock model's."""

    def check(model, stock, inputs=None, call=None):
        expected = step(stock, inputs)
        merges.clear()
        assert_same_step(step(model, inputs, call), expected)
        assert not merges
        assert not reasons(model)
        assert "experts" in {entry.op for entry in liger.report(model).swapped}

    return check


@pytest.mark.every_case
@pytest.mark.parametrize("family", cases(NAMES, ["mixtral", "qwen3_moe"]))
def test_adapters_reach_the_kernels(family, triton_device, launches, check):
    stock, model = (adapted(base(family, triton_device)) for _ in range(2))
    liger.apply(model, rms_norm=False, rope=False, swiglu=False, fused_linear_cross_entropy=False)
    check(model, stock)
    assert launches["experts._activation"] == 2


TARGETS = {
    "up alone": ("mixtral", {"target_parameters": BOTH[:1]}),
    "down alone, rsLoRA": ("gpt_oss", {"target_parameters": BOTH[1:], "use_rslora": True}),
    "biases": ("gpt_oss", {"target_parameters": [*BOTH, "gate_up_proj_bias", "down_proj_bias"]}),
    "router": ("mixtral", {"target_parameters": [*BOTH, "gate.weight"]}),
    "dense router": ("llama4_text", {"target_parameters": [*BOTH, "router.weight"]}),
    "shared expert": ("llama4_text", {"target_modules": ["q_proj", "up_proj"]}),
    "all-linear": ("qwen3_moe", {"target_modules": "all-linear", "target_parameters": None}),
    "old names": (
        "qwen3_moe",
        {"target_modules": ["gate_proj", "up_proj", "down_proj"], "target_parameters": None},
    ),
}


@pytest.mark.parametrize("target", cases(TARGETS, ["router", "shared expert", "old names"]))
def test_any_targets(target, reference_device, check):
    stock, model = applied_pair(target[0], **target[1])
    assert any(isinstance(module, ParamWrapper) for module in model.modules())
    check(model, stock)


def by_name(model):
    liger.register_experts()
    model.set_experts_implementation("liger")


@pytest.mark.parametrize(
    ("way", "family"),
    [
        (liger.apply, "mixtral"),
        (liger.apply, "llama4_text"),
        (by_name, "mixtral"),
        pytest.param(liger.kernelize, "mixtral", marks=pytest.mark.long),
    ],
)
def test_adapters_that_come_later(way, family, reference_device, check):
    way(model := base(family))
    stock = adapted(base(family))
    check(adapted(model), stock)
    assert not any("forward" in vars(module) for module in stock.modules())


@pytest.mark.parametrize("family", cases({"mixtral": "mixtral", "llama4": "llama4_text"}, ["llama4"]))
def test_kernelize_and_its_undoing(family, reference_device, check):
    stock, model = (adapted(base(family)) for _ in range(2))
    check(liger.kernelize(model).train(), stock)
    model.set_use_kernels(False)
    assert not any(name.startswith("_liger") for module in model.modules() for name in vars(module))
    assert_same_step(step(model), step(stock))


def test_a_back_end_that_is_named_too_late_warns(reference_device, check):
    stock, model = (adapted(base()) for _ in range(2))
    by_name(model)
    with pytest.warns(UserWarning, match=r"which is slow. Call liger.apply"):
        assert_same_step(step(model), step(stock))
    assert "whole weights" in reasons(model)[0]
    liger.apply(model)
    check(model, stock)


def test_adapters_change_between_steps(reference_device, check):
    stock, model = applied_pair()

    def add(m):
        torch.manual_seed(2)
        m.add_adapter("other", lora(r=2, lora_alpha=1))
        m.set_adapter("other")

    for change in (
        add,
        lambda m: m.base_model.set_adapter(["default", "other"]),
        lambda m: outer(m).scale_layer(0.5),
        lambda m: m.get_input_embeddings().requires_grad_(),
        lambda m: outer(m).base_layer.merge(),
        lambda m: outer(m).merge(),
        lambda m: m.base_model.disable_adapter_layers(),  # which unmerges in the next call
        lambda m: m.base_model.enable_adapter_layers(),
        lambda m: outer(m).get_base_layer().requires_grad_(),
    ):
        for m in (stock, model):
            change(m)
        check(model, stock)
    check(model.merge_and_unload(), stock.merge_and_unload())


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
def test_the_op_gets_the_stock_weights_and_only_the_adapters_in_use(family, reference_device, monkeypatch):
    from liger.recognition import experts

    stock, model = applied_pair(family)
    calls, mixture = [], experts.mixture
    monkeypatch.setattr(experts, "mixture", lambda *args: calls.append(args) or mixture(*args))

    def adapters():
        calls.clear()
        with torch.no_grad():
            torch.testing.assert_close(*(m(batch("cpu")["input_ids"]).logits for m in (model, stock)))
        (args,), held = calls, outer(model).get_base_layer()
        assert [w.data_ptr() for w in args[3:5]] == [held.gate_up_proj.data_ptr(), held.down_proj.data_ptr()]
        return [(t.b @ t.a).shape == w.shape for t, w in zip(args[9:], args[3:5]) if t is not None]

    assert adapters() == [True, True]
    with stock.disable_adapter(), model.disable_adapter():
        assert adapters() == []
    for m in (stock, model):
        m.merge_adapter()
    assert adapters() == []
    for m in (stock, model):
        m.unmerge_adapter()
    assert adapters() == [True, True]


def test_a_batch_that_mixes_adapters_is_refused_as_in_peft(reference_device):
    _, model = applied_pair()
    with pytest.raises(ValueError, match="does not support mixed"):
        model.eval()(batch("cpu")["input_ids"], adapter_names=["default", "__base__"])


def doubling(module):
    module.register_forward_hook(lambda module, inputs, output: 2 * output)


def halving(wrapper):
    def get_delta_factors(name):
        *factors, scale = ParamWrapper.get_delta_factors(wrapper, name)
        return *factors, scale / 2

    wrapper.get_delta_factors = get_delta_factors


def wrapping(experts):
    forward = experts.forward
    experts.forward = lambda *args: 2 * forward(*args)


DOUBTS = {
    "MixtralExperts has a hook": lambda m: doubling(outer(m).get_base_layer()),
    "ParamWrapper has a hook": lambda m: doubling(outer(m).base_layer),
    "get_delta_factors has been replaced": lambda m: halving(outer(m)),
    "scaling is a Tensor": lambda m: outer(m).scaling.update(default=torch.tensor(0.7)),
    "forward of its MixtralExperts has been replaced": lambda m: wrapping(outer(m).get_base_layer()),
}


@pytest.mark.parametrize("reason", DOUBTS)
def test_in_doubt_peft_merges_and_the_report_says_why(reason, reference_device):
    stock, model = applied_pair()
    for m in (stock, model):
        DOUBTS[reason](m)
    with pytest.warns(UserWarning, match="which is slow"):
        assert_same_step(step(model), step(stock))
    assert reason in reasons(model)[0]


def test_a_patch_of_the_merge_itself_is_heeded(reference_device, monkeypatch):
    from peft.tuners.lora.layer import _LoraFactorsProxy as proxy

    (stock, model), merge = applied_pair(), proxy.forward
    monkeypatch.setattr(proxy, "forward", lambda self, weight: merge(self, weight).tanh())
    with pytest.warns(UserWarning, match="which is slow"):
        assert_same_step(step(model), step(stock))
    assert "_LoraFactorsProxy has been replaced" in reasons(model)[0]


def test_a_wrapper_of_a_subclass_as_under_fsdp2(reference_device, check):
    stock, model = applied_pair()
    outer(model).__class__ = type("FSDPParamWrapper", (ParamWrapper,), {})
    check(model, stock)


def test_a_hook_on_the_outer_wrapper_and_a_device_map_cost_no_merge(reference_device, check):
    stock, model = (adapted(base()) for _ in range(2))
    for m in (stock, model):
        doubling(outer(m))
        add_hook_to_module(outer(m).get_base_layer(), AlignDevicesHook("cpu"))
    liger.apply(model)
    check(model, stock)


def test_copies_checkpoints_and_revert(reference_device, check, tmp_path):
    stock, model = applied_pair()
    check(copy.deepcopy(model), stock)
    with pytest.warns(UserWarning, match="not pickled"):
        assert_same_step(step(pickle.loads(pickle.dumps(model))), step(stock))
    for name, m in (("stock", stock), ("ours", model)):
        m.save_pretrained(tmp_path / name)
    torch.testing.assert_close(
        *(load_file(tmp_path / n / "adapter_model.safetensors") for n in ("stock", "ours"))
    )
    liger.apply(fresh := base())
    check(PeftModel.from_pretrained(fresh, tmp_path / "ours", is_trainable=True), stock)
    liger.revert(model)
    assert not any("forward" in vars(module) for module in model.modules())
    assert_same_step(step(model), step(stock))


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=pytest.mark.long)])
def test_inside_planned_checkpointed_layers_without_padding(reentrant, reference_device, check):
    stock, model = (base() for _ in range(2))
    liger.apply(model, unpad=True)
    for m in (stock, model):
        m.gradient_checkpointing_enable({"use_reentrant": reentrant})
    stock, model = (adapted(m, target_modules=["q_proj", "v_proj"]) for m in (stock, model))
    check(model, stock, padded_batch("cpu"))
    assert_planned(model)
    assert "unpad" in {entry.op for entry in liger.report(model).swapped}


@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float32, True)]
)
@pytest.mark.parametrize("family", cases({"gpt_oss": "gpt_oss", "llama4": "llama4_text"}, ["gpt_oss"]))
def test_fp32_adapters_in_mixed_precision(family, dtype, autocast, reference_device, merges):
    stock, ours = map(block_of, applied_pair(family, "cpu", dtype))
    x = torch.randn(2, 16, 32).to(dtype)

    def results(block, x, autocast):
        trained = [p for p in block.parameters() if p.requires_grad]
        with torch.autocast("cpu", torch.bfloat16, autocast):
            y = block(x.requires_grad_())[0]
        return y, *torch.autograd.grad(y.float().sin().sum(), (x, *trained))

    found = results(ours, x, autocast)
    assert not merges
    for value, expected in zip(found, results(stock, x, autocast), strict=True):
        assert value.dtype == expected.dtype
        assert (value - expected).norm() <= 5e-2 * expected.norm()


@pytest.mark.parametrize("family", cases(NAMES, ["qwen3_moe", "gpt_oss"]))
def test_one_graph_that_follows_the_adapters(family, reference_device, check):
    stock, model = applied_pair(family)
    block_of(model).compile(fullgraph=True, backend="aot_eager")
    check(model, stock)
    for m in (stock, model):
        outer(m).scale_layer(0.5)
    check(model, stock)


@pytest.mark.long
def test_the_whole_model_compiles(reference_device, check):
    stock, model = applied_pair(target_modules=["q_proj"])
    check(model, stock, call=torch.compile(model, fullgraph=True, backend="aot_eager"))


@pytest.mark.long
def test_under_a_trainer(reference_device, merges, tmp_path):
    inputs = padded_batch("cpu", (9, 4, 7, 5))
    data = [{name: t[row] for name, t in inputs.items()} for row in range(4)]
    args = transformers.TrainingArguments(
        tmp_path, max_steps=2, use_cpu=True, gradient_checkpointing=True, **TRAINING
    )
    stock, ours = (transformers.Trainer(adapted(base()), args, train_dataset=data) for _ in range(2))
    stock.train()
    merges.clear()
    liger.apply(ours)
    ours.train()
    assert not merges
    assert not reasons(ours)
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict())
