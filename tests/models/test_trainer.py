"""`transformers.Trainer` and PEFT, each against the stock run."""

import os
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import DataCollatorWithFlattening, Trainer, TrainingArguments

import liger
from support.models import TRAINING, assert_same_step, batch, count_launches, pair, small, step
from support.sampling import cases


def examples(count=8):
    """Their numbers of labels differ, so micro-batches are uneven."""
    ids = torch.randint(3, 96, (count, 6), generator=torch.Generator().manual_seed(4))
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(6) < i % 4, -100)}
        for i, row in enumerate(ids)
    ]


def trainer(model, folder, data=None, parts=None, **options):
    defaults = {
        **TRAINING,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 1,
        "use_cpu": model.device.type == "cpu",
        "per_device_eval_batch_size": 4,
    }
    arguments = TrainingArguments(folder, **{**defaults, **options})
    return Trainer(model, arguments, train_dataset=data or examples(), eval_dataset=examples(), **parts or {})


def losses(trainer, **options):
    trainer.train(**options)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def shifted():
    return [{**example, "shift_labels": example["labels"].roll(2)} for example in examples()]


def ragged():
    return [{"input_ids": example["input_ids"][: 3 + i % 4].tolist()} for i, example in enumerate(examples())]


RUNS = {
    "accumulation": {},
    "shift_labels": {"data": shifted(), "remove_unused_columns": False},
    "packed": {"data": ragged(), "parts": {"data_collator": DataCollatorWithFlattening()}},
    "checkpointing": {"gradient_checkpointing": True},
    "torch_compile": {"torch_compile": True, "torch_compile_backend": "aot_eager"},
}


@pytest.mark.parametrize("options", cases(RUNS, long=["shift_labels", "checkpointing", "torch_compile"]))
def test_training_in_fp32(options, tmp_path, triton_device, launches, built_logits):
    stock, model = pair("llama", triton_device, num_hidden_layers=1)
    liger.apply(model)
    ours, expected = (losses(trainer(m, tmp_path, **options)) for m in (model, stock))
    assert len(ours) == 2
    assert ours == pytest.approx(expected, rel=1e-5)
    assert_same_step(model.state_dict(), stock.state_dict())
    assert (launches["cross_entropy._statistics"], launches["glu._glu"] >= 8, built_logits) == (4, True, [])


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.long)])
def test_training_in_mixed_precision(precision, tmp_path, triton_device, launches, built_logits):
    """The weights end no further from the fp32 run's than 1.5 times the stock model's do."""

    def trained(ours, **options):
        torch.manual_seed(0)
        model = small("llama", triton_device, num_hidden_layers=1)
        if ours:
            liger.apply(model)
        assert len(losses(trainer(model, tmp_path, **options))) == 2
        return torch.nn.utils.parameters_to_vector(model.parameters())

    truth, ours, stock = trained(False), *(trained(ours, **{precision: True}) for ours in (True, False))
    assert (ours - truth).norm() <= max(1.5 * (stock - truth).norm(), 1e-6 * truth.norm())
    assert (launches["scale._scale_rows"] >= 4, built_logits) == (True, [])


@pytest.mark.parametrize("options", [{}, {"bf16": True}], ids=["fp32", "bf16"])
def test_evaluation_builds_logits_only_for_metrics(options, tmp_path, reference_device, built_logits):
    def evaluate(model, **parts):
        return trainer(model, tmp_path, parts=parts, **options).evaluate()

    seen = []
    stock, model = pair("gemma2", final_logit_softcapping=2.0)
    liger.apply(model)
    tolerance = 1e-2 if options else 1e-5
    assert evaluate(model)["eval_loss"] == pytest.approx(evaluate(stock)["eval_loss"], rel=tolerance)
    assert built_logits == []

    for m in (model, stock):
        evaluate(m, compute_metrics=lambda output: seen.append(torch.tensor(output.predictions)) or {})
    assert (seen[0].shape, len(built_logits)) == ((8, 6, 96), 2)
    torch.testing.assert_close(*seen, rtol=tolerance, atol=10 * tolerance)


def test_a_trainer_that_keeps_the_labels_gets_real_logits(tmp_path, reference_device):
    stock, model = pair("llama")
    liger.apply(model)
    ours, expected = (losses(trainer(m, tmp_path, label_smoothing_factor=0.1)) for m in (model, stock))
    assert ours == pytest.approx(expected, rel=1e-5)


def test_a_checkpoint_resumes_and_loads_without_us(tmp_path, reference_device):
    options = {
        "optim": "adamw_torch",
        "learning_rate": 0.01,
        "max_steps": 4,
        "save_strategy": "steps",
        "save_steps": 2,
    }
    model, fresh = small("llama", tie_word_embeddings=True), small("llama", tie_word_embeddings=True)
    for m in (model, fresh):
        liger.apply(m)
    whole = losses(trainer(model, tmp_path, **options))
    resumed = losses(
        trainer(fresh, tmp_path / "resumed", **options), resume_from_checkpoint=tmp_path / "checkpoint-2"
    )
    assert (len(whole), resumed) == (4, whole)

    torch.save((batch("cpu"), model(**batch("cpu")).loss.detach()), tmp_path / "expected.pt")
    script = """
import importlib.util, torch, transformers
assert importlib.util.find_spec("liger") is None
load = transformers.LlamaForCausalLM.from_pretrained
model, found = load("checkpoint-4", use_kernels=False, output_loading_info=True)
assert not any(found.values()), found
inputs, loss = torch.load("expected.pt")
torch.testing.assert_close(model(**inputs).loss, loss)
for name in ("optimizer.pt", "training_args.bin"):
    torch.load(f"checkpoint-4/{name}", weights_only=False)
"""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)


ADAPTERS = {
    "every linear layer": ({"target_modules": "all-linear"}, None),
    "the head too": ({"target_modules": ["q_proj", "gate_up_proj", "lm_head"]}, None),
    "DoRA on the head": ({"target_modules": ["lm_head"], "use_dora": True}, "its head"),
    "modules_to_save": ({"target_modules": ["down_proj"], "modules_to_save": ["lm_head", "norm"]}, None),
}


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize(("config", "obstacle"), ADAPTERS.values(), ids=ADAPTERS)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`", "ignore:liger cannot fuse.*its head")
def test_peft(order, config, obstacle, tmp_path, reference_device):
    def adapt(model):
        torch.manual_seed(3)
        return get_peft_model(
            model, LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM", **config)
        )

    stock, model = pair("phi3")
    if order == "before":
        liger.apply(model)
    stock, model = adapt(stock), adapt(model)
    if order == "after":
        assert [obstacle in entry.reason for entry in liger.apply(model).left] == [True] * bool(obstacle)
    assert (type(model(**batch("cpu")).logits) is torch.Tensor) == bool(obstacle)

    assert losses(trainer(model, tmp_path)) == pytest.approx(losses(trainer(stock, tmp_path)), rel=1e-5)
    assert_same_step(model.state_dict(), stock.state_dict())
    with model.disable_adapter(), stock.disable_adapter():
        torch.testing.assert_close(model(**batch("cpu")).loss, stock(**batch("cpu")).loss)
    assert_same_step(*(step(m.merge_and_unload().requires_grad_()) for m in (model, stock)))


class Quantised(torch.Tensor):
    """A weight as torchao has them: a subclass in a plain Linear, which knows how to be multiplied."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if function is torch.nn.functional.linear:
                return function(args[0], (args[1] * 4).round() / 4, *args[2:])
            return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("how", ["eager", "compiled", "device_map"])
@pytest.mark.filterwarnings("ignore:liger cannot fuse .* its head's weight is a Quantised")
def test_a_quantised_layer_is_never_bypassed(how, reference_device):
    from accelerate import dispatch_model

    stock, model = pair("llama", num_hidden_layers=1)
    liger.apply(model)
    if how == "device_map":
        dispatch_model(model, {"model": "cpu", "lm_head": "cpu"}, force_hooks=True)
    for linear in (layer for m in (stock, model) for layer in (m.lm_head, m.model.layers[0].mlp.up_proj)):
        weight = linear.weight.detach().as_subclass(Quantised)
        del linear.weight
        linear.weight = weight
    call = torch.compile(model, backend="eager") if how == "compiled" else None
    assert_same_step(step(model, call=call), step(stock))
    assert [entry.reason for entry in liger.apply(model).left if entry.op != "fusions"] == [
        "its head's weight is a Quantised, not a plain tensor"
    ]


def test_a_hook_around_the_head_is_never_bypassed(reference_device):
    quiet = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    stock, model = pair("roberta", is_decoder=True, **quiet)
    liger.apply(model)
    for m in (stock, model):
        m.lm_head.register_full_backward_pre_hook(lambda module, grads: (2 * grads[0],))
        m.roberta.encoder.requires_grad_(False)  # a key's bias has a gradient of pure noise
    with pytest.warns(UserWarning, match="lm_head, which holds its head, has a hook"):
        assert_same_step(step(model), step(stock))


def test_a_saved_head_is_fused_under_device_map(reference_device, built_logits):
    from accelerate import dispatch_model

    def adapted(model):
        torch.manual_seed(0)
        dispatch_model(model, {"model": "cpu", "lm_head": "cpu"}, force_hooks=True)
        return get_peft_model(model, LoraConfig(init_lora_weights=False, modules_to_save=["lm_head"]))

    stock, model = map(adapted, pair("llama"))
    assert {entry.op for entry in liger.apply(model).left} == {"fusions"}  # each child has a hook
    assert_same_step(step(model), step(stock))
    assert not built_logits


def test_it_holds_after_a_change_of_dtype(triton_device, launches):
    stock, model = pair("llama", triton_device, torch.bfloat16)
    liger.apply(model)
    assert count_launches(model.to(torch.float32), launches) == (5, 2, 2, 1)
    assert_same_step(step(model), step(stock.to(torch.float32)))


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("head", ["in memory", "offloaded"])
def test_a_model_spread_by_device_map(order, head, tmp_path, triton_device, launches, built_logits):
    from accelerate import dispatch_model

    here = triton_device.index or 0 if triton_device.type == "cuda" else "cpu"
    places = {"model": here, "lm_head": here if head == "in memory" else "disk"}
    stock, model = pair("gemma2", final_logit_softcapping=2.0, tie_word_embeddings=False)
    if order == "before":
        liger.apply(model)
    for name, m in (("stock", stock), ("ours", model)):
        dispatch_model(m, places, offload_dir=tmp_path / name, force_hooks=True)
    if order == "after":
        assert {entry.op for entry in liger.apply(model).left} <= {"fusions"}  # each child has a hook
    assert_same_step(step(model, batch("cpu")), step(stock, batch("cpu")))
    assert (launches["cross_entropy._statistics"], launches["norm._backward"], built_logits) == (1, 9, [])
    torch.testing.assert_close(model(**batch("cpu")).logits[...], stock(**batch("cpu")).logits)
