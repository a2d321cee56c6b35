"""Every op on every dtype, layout and size."""

import itertools

import pytest
import torch

from support.compare import assert_identical, assert_right, is_float, run, upstream_for
from support.layouts import FORMS, expanded_rows, expanded_scalar, packed, padded
from support.table import OPS, RAGGED, every_dtype, every_op, every_row


@every_row
@every_dtype
@pytest.mark.every_case
def test_outputs_and_gradients_match_float64(op, dtype, device, launches, request):
    op.check(op.inputs(device, dtype))
    if "triton" in request.node.callspec.id:
        assert op.kernels <= launches.keys()


@every_row
@pytest.mark.no_launch
def test_float64_is_exact(op, device):
    inputs = op.inputs(device, torch.float64)
    torch.testing.assert_close(run(op.ours, inputs), run(op.formula, inputs), rtol=1e-11, atol=1e-12)


@every_row
@pytest.mark.parametrize("form", FORMS)
def test_inputs_in_any_layout(op, form, device):
    inputs = op.inputs(device)
    # Equal rows of a head's weight would make dX zero, which has no relative error.
    op.check(
        {name: t if "weight" in name and form is expanded_rows else form(t) for name, t in inputs.items()}
    )


@every_op
@pytest.mark.sampled(each_op=False)  # every op has the test of strides below
def test_one_input_in_another_layout_than_the_rest(op, device):
    inputs = op.inputs(device)
    for name in inputs:
        op.check({**inputs, name: packed(inputs[name])})


def with_own_strides(op, inputs):
    """No two tensors have their rows equally far apart, so no kernel can read one by another's stride."""
    gaps = itertools.count(8, 8)
    op.check(
        {name: padded(t, next(gaps)) for name, t in inputs.items()},
        upstream=lambda outputs: [padded(g, next(gaps)) for g in upstream_for(outputs)],
    )


@every_op
def test_each_tensor_with_a_row_stride_of_its_own(op, device):
    with_own_strides(op, op.inputs(device))


@pytest.mark.parametrize(
    ("name", "width"),
    [("add_rms_norm", 33000), ("layer_norm", 8200), ("poly_norm", 8200), ("sparsemax", 8200), ("dyt", 2100)],
)
@pytest.mark.every_case
def test_strided_rows_that_the_row_kernel_cuts_into_blocks(name, width, device):
    with_own_strides(OPS[name], OPS[name].inputs(device, leading=(3,), width=width))


@pytest.mark.parametrize("name", ["add_rms_norm", "modulated_rms_norm", "group_norm", "dyt", "softmax"])
@pytest.mark.every_case
def test_more_strided_rows_than_the_row_kernels_programs_take_at_once(name, device):
    with_own_strides(OPS[name], OPS[name].inputs(device, leading=(2, 11), width=1100))


@every_op
@pytest.mark.every_case
@pytest.mark.usefixtures("alone")
def test_rows_that_lie_beyond_32_bit_offsets(op, triton_device, launches):
    """On the CPU, the memory between them is never touched and so costs nothing."""
    inputs = op.inputs(triton_device, leading=(3,))
    name, first = next(iter(inputs.items()))
    apart = first.new_empty_strided(first.shape, (2**30, *first.stride()[1:])).copy_(first)

    def on_dense_rows(**inputs):  # on a GPU, eager PyTorch faults on such a stride
        return op.formula(**{**inputs, name: inputs[name].contiguous()})

    assert_right(op.ours, on_dense_rows, {**inputs, name: apart})
    assert launches


@every_op
@pytest.mark.parametrize("form", [*FORMS, expanded_scalar])
def test_incoming_gradient_in_any_layout(op, form, device):
    op.check(op.inputs(device), upstream=lambda outputs: [form(g) for g in upstream_for(outputs)])


@every_op
@pytest.mark.parametrize("leading", [(), (1,), (7,), (2, 1, 3), (2, 2, 1, 2)], ids=str)
def test_any_number_of_dimensions(op, leading, device):
    op.check(op.inputs(device, leading=leading))


def ops_and_widths():
    """A case that the interpreter skips is `long`, so that the sample does not count on it for its op."""
    for (name, op), width in itertools.product(OPS.items(), (1, 7, 1536, 65537)):
        slow = width > 2000 and RAGGED <= op.kernels
        yield pytest.param(op, width, id=f"{width}-{name}", marks=pytest.mark.long if slow else ())


@pytest.mark.parametrize(("op", "width"), list(ops_and_widths()))
def test_any_width(op, width, device, request):
    if request.node.get_closest_marker("long") and device.type == "cpu" and "triton" in request.node.name:
        request.node.add_marker("no_launch")
        pytest.skip("thousands of GEMM steps take the interpreter minutes")
    # A narrow row gets more tokens: over two numbers, the ratio of two rounding errors is chance.
    dtype, tokens = (torch.float32, 32) if width < 8 else (torch.bfloat16, 2)
    op.check(op.inputs(device, dtype, leading=(tokens,), width=width))


@every_op
@pytest.mark.no_launch
@pytest.mark.parametrize("leading", [(0,), (2, 0), (0, 3)], ids=str)
def test_no_tokens(op, leading, device):
    inputs = op.inputs(device, leading=leading)
    ours, eager = run(op.ours, inputs), run(op.formula, inputs)
    assert_identical(ours, {name: torch.zeros_like(t) for name, t in eager.items()})


@every_op
@pytest.mark.no_launch
def test_meta_tensors_give_shapes_and_dtypes(op):
    real, meta = run(op.formula, op.inputs("cpu")), run(op.ours, op.inputs("meta"))
    assert {n: (t.shape, t.dtype) for n, t in meta.items()} == {
        n: (t.shape, t.dtype) for n, t in real.items()
    }


@every_row
def test_a_nan_comes_out(op, device):
    inputs = op.inputs(device)
    first = next(t for t in inputs.values() if is_float(t))
    first.view(-1)[0] = float("nan")
    assert run(op.ours, inputs)["output 0"].view(-1)[0].isnan()
