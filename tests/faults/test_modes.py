"""Every op under the modes that change what autograd, the compiler or the GEMMs do."""

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from torch.utils._pytree import tree_leaves

from support.compare import assert_identical, takes_gradient
from support.table import every_op, every_op_and_objective

WITHOUT_GRADIENTS = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "frozen": torch.enable_grad,
}


@every_op_and_objective
@pytest.mark.parametrize("mode", WITHOUT_GRADIENTS)
def test_one_graph_without_gradients(op, mode, triton_device, launches):
    """Dynamo then inlines an `autograd.Function`'s forward. `make test-oldest` runs this too."""
    inputs, ours = op.inputs(triton_device, leading=(2, 2)), op.ours
    for name, t in inputs.items():
        t.requires_grad_(mode != "frozen" and takes_gradient(name, t))
    with WITHOUT_GRADIENTS[mode]():
        compiled = torch.compile(lambda **inputs: ours(**inputs), backend="aot_eager", fullgraph=True)
        outputs = tree_leaves(compiled(**inputs))
        assert launches
        assert_identical(outputs, tree_leaves(ours(**inputs)))
    assert not any(y.requires_grad for y in outputs)


@every_op_and_objective
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.no_launch
def test_a_forward_mode_tangent_is_refused(op, mode, device):
    """`no_grad` does not switch forward mode off, and a dropped tangent would read as a derivative of 0."""
    inputs = op.inputs(device, leading=(2, 2))
    for name in (name for name, t in inputs.items() if takes_gradient(name, t)):
        with forward_ad.dual_level(), mode():
            dual = forward_ad.make_dual(inputs[name], torch.ones_like(inputs[name]))
            with pytest.raises(RuntimeError, match=r"forward.mode"):
                op.ours(**{**inputs, name: dual})


@every_op
@pytest.mark.no_launch
def test_jvp_is_refused(op, device):
    inputs = op.inputs(device, leading=(2, 2))
    name, first = next(iter(inputs.items()))
    # The last is Triton's, for the experts' routes, which come before anything that has a tangent.
    with pytest.raises(RuntimeError, match=r"forward.mode|functorch transforms|data pointer"):
        torch.func.jvp(lambda t: op.ours(**{**inputs, name: t}), (first,), (torch.ones_like(first),))


@every_op
def test_a_tangent_elsewhere_in_the_program_is_no_obstacle(op, reference_device):
    with forward_ad.dual_level():
        op.check(op.inputs(reference_device))


@every_op_and_objective
@pytest.mark.gpu
def test_fp16_accumulation(op, monkeypatch):
    """cuBLAS then sums in fp16, for eager too, and PyTorch refuses an fp32 result of fp16 operands."""
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    op.check(op.inputs("cuda", torch.float16))
