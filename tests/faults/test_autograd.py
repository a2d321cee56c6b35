"""Every op under aliasing, scaling, freezing, autocast and repetition."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support.compare import (
    assert_close,
    assert_identical,
    assert_right,
    in_float64,
    run,
    takes_gradient,
    upstream_for,
)
from support.table import OBJECTIVES, every_dtype, every_op, every_row

ACTIVATIONS = ("x", "teacher_x", "gate", "up", "q", "k", "logits", "input", "p", "log_student")


def leaves_of(inputs):
    return [t.requires_grad_() for name, t in inputs.items() if takes_gradient(name, t)]


@every_row
@every_dtype
def test_nothing_is_overwritten_and_a_second_backward_equals_the_first(op, dtype, device):
    inputs = op.inputs(device, dtype)
    leaves = leaves_of(inputs)
    outputs = tree_leaves(op.ours(**inputs))
    upstream = [3 * g for g in upstream_for(outputs)]
    watched = [*inputs.values(), *outputs, *upstream]
    before = [t.detach().clone() for t in watched]

    first = torch.autograd.grad(outputs, leaves, upstream, retain_graph=True)
    kept = [g.clone() for g in first]
    second = torch.autograd.grad(outputs, leaves, upstream)

    assert_identical(watched, before)
    assert_identical(list(first), kept)
    assert_identical(second, first)
    with pytest.raises(RuntimeError, match="second time"):
        torch.autograd.grad(outputs, leaves, upstream)


@every_op
def test_an_incoming_gradient_may_be_shared(op, device):
    def with_residual(function):
        def call(**inputs):
            first = next(iter(inputs.values()))
            y = tree_leaves(function(**inputs))
            return [y[0] + (first if first.shape == y[0].shape else first.float().mean()), *y[1:]]

        return call

    assert_right(with_residual(op.ours), with_residual(op.formula), op.inputs(device))


@every_row
def test_an_output_may_be_changed_in_place_unless_backward_needs_it(op, device):
    def doubled(**inputs):
        return [y.mul_(2) for y in tree_leaves(op.ours(**inputs))]

    inputs = op.inputs(device)
    if op.keeps_output:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            run(doubled, inputs)
    else:
        assert_identical(run(doubled, inputs), {name: 2 * t for name, t in run(op.ours, inputs).items()})


@every_row
@pytest.mark.parametrize("scale", [3.0, -0.375, 0.0])
def test_the_upstream_scale_is_kept(op, scale, device):
    op.check(op.inputs(device), upstream=lambda outputs: [scale * g for g in upstream_for(outputs)])


class Returned(TorchDispatchMode):
    """Records the shape of every tensor that one of our ops returns."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.namespace.startswith("liger"):
            self.shapes += [t.shape for t in tree_leaves(result) if t is not None]
        return result


#: The inputs whose gradients are one tensor, or come from one launch.
TOGETHER = {
    "add_rms_norm": ("x", "residual"),
    "norm_rope": ("q", "k"),
    "attention_residual": ("query", "weight"),
}
#: The tables' gradients come from plain PyTorch, and those of these small parameters in other shapes.
IN_ANOTHER_SHAPE = {
    "norm_rope": ("q_weight", "k_weight"),
    "poly_norm": ("weight",),
    "hyper_connection": ("bias", "scales"),
}


@every_op
def test_each_input_frozen_in_turn(op, device):
    inputs = op.inputs(device)
    names = [name for name, t in inputs.items() if takes_gradient(name, t)]
    with Returned() as everything:
        run(op.ours, inputs)
    op.check(inputs, frozen=names)
    for name in names:
        with Returned() as fewer:
            op.check(inputs, frozen=[name])
        op.check(inputs, frozen=[other for other in names if other != name])
        if name not in IN_ANOTHER_SHAPE.get(op.function, ("cos", "sin")):
            partners = pair if name in (pair := TOGETHER.get(op.function, ())) else ()
            if partners or "cos" in inputs:
                with Returned() as fewer:
                    run(op.ours, inputs, frozen=[name, "cos", "sin", *partners])
            size = inputs[name].numel()
            assert sum(s.numel() == size for s in fewer.shapes) < sum(
                s.numel() == size for s in everything.shapes
            )


@every_row
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_autograd_no_gradient_is_formed(op, mode, device):
    inputs = op.inputs(device)
    expected = [t for name, t in run(op.ours, inputs).items() if name.startswith("output")]
    leaves_of(inputs)
    with mode(), Returned() as seen:
        outputs = tree_leaves(op.ours(**inputs))
    assert_identical(outputs, expected)
    assert not any(y.requires_grad for y in outputs)
    assert "weight" not in inputs or inputs["weight"].shape not in seen.shapes


@pytest.mark.parametrize("op", OBJECTIVES.values(), ids=OBJECTIVES)
def test_autocast_casts_an_objectives_heads_and_nothing_else(op, device):
    def cast(**inputs):
        heads = [name for name in inputs if name.removeprefix("ref_") in ("x", "weight", "bias")]
        return op.ours(**{**inputs, **{name: inputs[name].bfloat16() for name in heads}})

    inputs = op.inputs(device, torch.float32)
    assert_identical(run(torch.autocast(device.type, torch.bfloat16)(op.ours), inputs), run(cast, inputs))


@every_op
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("activations", ["narrow", "fp32"])
def test_fp32_parameters_under_autocast(op, dtype, activations, device):
    inputs = op.inputs(device, torch.float32)
    if activations == "narrow":
        inputs.update({name: inputs[name].to(dtype) for name in ACTIVATIONS if name in inputs})

    def autocast(function):
        return torch.autocast(device.type, dtype)(lambda **inputs: function(**inputs))

    ours, eager = run(autocast(op.ours), inputs), run(autocast(op.formula), inputs)
    for name, truth in run(op.formula, in_float64(inputs)).items():
        assert_close(name, ours[name], eager[name], truth, torch.finfo(dtype).eps)


@every_row
@every_dtype
def test_a_repeated_call_gives_the_same_bits_whatever_fresh_memory_holds(op, dtype, device):
    inputs = op.inputs(device, dtype)
    first = run(op.ours, inputs)
    torch.use_deterministic_algorithms(True, warn_only=True)  # fills every `empty` with NaN
    try:
        assert torch.empty(1, device=device).isnan().all()
        assert_identical(run(op.ours, inputs), first)
    finally:
        torch.use_deterministic_algorithms(False)


@every_op
def test_a_second_derivative_is_refused(op, device):
    inputs = op.inputs(device)
    leaves = leaves_of(inputs)
    with pytest.raises(RuntimeError, match=f"({op.wraps or op.function}|a fused layer or MLP) has no second"):
        torch.autograd.grad(tree_leaves(op.ours(**inputs))[0].sum(), leaves[0], create_graph=True)


@every_op
def test_batched_gradients_are_refused(op, device):
    inputs = op.inputs(device)
    leaves, y = leaves_of(inputs), tree_leaves(op.ours(**inputs))[0]
    with pytest.raises(RuntimeError, match="has no batched backward: got is_grads_batched=True"):
        torch.autograd.grad(y, leaves[0], y.new_ones(3, *y.shape), is_grads_batched=True)
