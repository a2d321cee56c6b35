"""`liger.report` says what ran in the last step, and `apply` promises nothing that it cannot keep."""

import types

import pytest
import torch

import liger
from support import families, sweep
from support.models import batch, small, step


def ops(entries):
    return {entry.op for entry in entries}


def reasons(report, op):
    return {entry.name: entry.reason for entry in report.left if entry.op == op}


@pytest.mark.parametrize("checkpointed", [False, True])
def test_what_apply_has_promised_runs(checkpointed, reference_device):
    model = small("qwen3")
    if checkpointed:
        model.activation_checkpointing_enable()
    promised = liger.apply(model)
    assert {entry.reason for entry in liger.report(model).left} == {"it has not run yet"}
    step(model)
    ran = liger.report(model)
    assert set(ran.swapped) == {entry for entry in promised.swapped if entry.op != "cross_entropy"}
    assert ops(ran.left) == {"cross_entropy"}  # no logits existed
    assert liger.report(types.SimpleNamespace(model=model)) == ran


def test_a_change_shows_in_the_next_step_and_an_evaluation_hides_nothing(reference_device):
    model = small("llama")
    liger.apply(model)
    step(model)
    with model.model.layers[1].mlp.act_fn.register_forward_hook(lambda *_: None):
        step(model)
    with torch.no_grad():
        model.eval()(**batch("cpu"))
    assert reasons(liger.report(model), "swiglu") == {"model.layers.1.mlp": "its SiLUActivation has a hook"}
    step(model.train())
    assert reasons(liger.report(model), "swiglu") == {}


def test_a_module_that_the_last_step_did_not_call(reference_device):
    model, inputs, _ = sweep.stock_run("image", "gemma3")
    liger.apply(model)
    sweep.step(model, inputs)
    assert "layer_norm" in ops(liger.report(model).swapped)
    step(model)
    assert set(reasons(liger.report(model), "layer_norm").values()) == {"it was not called in the last step"}


def test_a_child_that_the_plan_calls_is_listed_after_a_step(reference_device):
    """It keeps its own swap, so `apply` leaves nothing, as in the first release."""
    model = small("llama")
    model.model.layers[1].self_attn.v_proj.register_forward_hook(lambda *_: None)
    expected = {"model.layers.1.self_attn": "it is called as it is, because its v_proj has a hook"}
    assert liger.apply(model).left == ()
    step(model)
    assert reasons(liger.report(model), "fusions") == expected


@pytest.mark.parametrize(
    ("name", "kind"), [("jetmoe", "JetMoeParallelExperts"), ("qwen3_next", "Qwen3NextGatedDeltaNet")]
)
def test_apply_lists_what_no_op_of_ours_computes(name, kind, reference_device):
    assert kind in {entry.kind for entry in liger.apply(families.tiny("text", name)).left}


def test_after_kernelize_and_after_revert(reference_device):
    model = liger.kernelize(small("llama"))
    step(model)
    assert ops(liger.report(model).swapped) == {"fusions", "rms_norm", "rope", "swiglu"}
    liger.apply(other := small("llama"))
    step(other)
    liger.revert(other)
    assert liger.report(other) == liger.Report("plain PyTorch (cpu)", (), ())


def test_something_that_is_no_model():
    with pytest.raises(TypeError, match="model is a str"):
        liger.report("llama")


def test_an_obstacle_that_has_gone_is_no_longer_reported(reference_device):
    model = small("llama")
    hook = model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: None)
    liger.apply(model)
    step(model)
    assert list(reasons(liger.report(model), "fusions")) == ["model.layers.0.mlp"]
    hook.remove()
    step(model)
    assert not [entry for entry in liger.report(model).left if entry.op == "fusions"]
