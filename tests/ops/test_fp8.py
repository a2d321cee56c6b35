"""The casts to FP8, the GEMMs on their results, and the kernels that write FP8 themselves."""

import pytest
import torch

from liger.ops.fp8 import op, producers
from liger.ops.fp8.reference import Fp8Matrix
from liger.ops.glu import op as glu
from liger.ops.norm import op as norm
from liger.ops.norm.reference import NormSettings
from support import layouts
from support.compare import assert_identical
from support.fp8 import needs_fp8, rounded, scales_of, values_of

pytestmark = [pytest.mark.every_case, needs_fp8]
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def noise(device, *shape, dtype=BF16):
    """Rows of very different sizes."""
    return (torch.randn(shape) * torch.randn(*shape[:-1], 1).mul(2).exp()).to(device, dtype)


def error(value, truth):
    return ((value.double() - truth).norm() / truth.norm()).item()


def assert_cast_of(x, data, scales):
    x = x.reshape(data.shape)
    assert_identical((values_of(data, scales), scales.double()), (rounded(x), scales_of(x)[:, 0]))


@pytest.mark.parametrize(
    ("widths", "dtype"),
    [((48,), BF16), ((1,), FP32), ((37, 7, 4100), FP16), ((16, 32, 16, 48, 16), BF16)],
    ids=str,
)
def test_a_cast_rounds_each_row_to_nearest_under_its_own_scale(widths, dtype, device):
    first, *others = (noise(device, 5, width, dtype=dtype) for width in widths)
    assert_cast_of(torch.cat((first, *others), 1), *op.cast(first, others))


def test_a_scale_steps_just_above_the_largest_number(device):
    x = torch.tensor([[448.0], [448.00003], [-224.0], [3e38], [1e-30], [0.0]], device=device)
    data, scales = op.cast(x, [])
    assert scales[:3].tolist() == [1, 2, 0.5]
    assert_cast_of(x, data, scales)


@pytest.mark.parametrize("form", layouts.FORMS)
def test_tensor_forms(form, device):
    a, b = (form(noise(device, 16, 32)) for _ in range(2))
    assert_cast_of(torch.cat((a, b), 1), *op.cast(a, [b]))
    data, scales = op.stack(a, [b], True)
    assert_cast_of(torch.cat((a, b)), data, scales)
    assert_identical(op.stack(a, [b], False), (None, scales))
    assert_identical(
        values_of(*op.transposed_stack(a, [b], scales.amax())), rounded(torch.cat((a, b)), (0, 1)).T
    )


@pytest.mark.parametrize(("tokens", "dtype"), [(1, BF16), (131, BF16), (131, FP16)], ids=str)
def test_the_gemms_are_those_of_the_rounded_operands(tokens, dtype, device):
    x, dy, weight, bias = (
        torch.randn(shape).to(device, dtype) for shape in ((tokens, 144), (tokens, 48), (48, 144), (48,))
    )
    narrow, expected = op.cast(x, []), rounded(x) @ rounded(weight).T + bias
    y = op.multiply(*narrow, op.cast(weight, []), bias, dtype)
    assert (y.dtype, error(y, expected) < 2**-8) == (dtype, True)
    for wanted in (dtype, FP32):
        dw = op.weight_gradient(*op.cast(dy, []), narrow, wanted)
        assert (dw.dtype, error(dw, rounded(dy).T @ rounded(x)) < 2**-8) == (wanted, True)


def test_a_weights_gradient_keeps_tokens_whose_two_scales_are_far_apart(device):
    """One scale for all of x, or for all of dy, would flush most of these tokens to zero."""
    sizes = torch.logspace(-9, 9, 40)[:, None]
    x, dy = ((torch.randn(40, 32) * size).to(device, BF16) for size in (sizes, 1e-12 / sizes))
    truth = dy.double().T @ x.double()
    assert error(op.weight_gradient(*op.cast(dy, []), op.cast(x, []), FP32), truth) < 0.05
    assert error(rounded(dy, (0, 1)).T @ rounded(x, (0, 1)), truth) > 0.5


@pytest.mark.gpu
def test_a_weights_gradient_keeps_every_term_of_a_long_sum_of_one_sign():
    x, dy = (torch.rand(65536, 32, device="cuda").to(BF16) for _ in range(2))
    dw = op.weight_gradient(*op.cast(dy, []), op.cast(x, []), FP32)
    assert error(dw, rounded(dy).T @ rounded(x)) < 2**-8


def products(x, weight, dy):
    narrow, stacked = op.cast(x, []), Fp8Matrix(*op.stack(weight, [], True))
    transposed = op.transposed_stack(weight, [], stacked.scales.amax())
    return (
        op.multiply(*narrow, stacked, None, BF16),
        op.multiply(*op.cast(dy, []), transposed, None, BF16),
        op.weight_gradient(*op.cast(dy, []), narrow, BF16),
    )


@pytest.mark.parametrize("value", [1e4, "zeros", torch.inf, -torch.inf, torch.nan], ids=str)
@pytest.mark.parametrize("operand", range(3), ids=["x", "weight", "dy"])
def test_nothing_is_clipped(operand, value, device):
    """What is not finite in bf16 is not finite here, and the entries beside an outlier stay right."""
    x, weight, dy = operands = [torch.randn(32, 32).to(device, BF16) for _ in range(3)]
    operands[operand][(3, slice(None) if value == "zeros" else 5)] = 0 if value == "zeros" else value
    truths = x.double() @ weight.double().T, dy.double() @ weight.double(), dy.double().T @ x.double()
    for result, truth in zip(products(*operands), truths):
        if truth.isfinite().all():
            ordinary = truth.abs() < 100
            assert max(error(result, truth), error(result[ordinary], truth[ordinary])) < 0.1
            assert not result[truth == 0].any()
        else:
            assert not result[~truth.isfinite()].isfinite().any()
            right = result.isfinite()
            assert not right.any() or error(result[right], truth[right]) < 0.1


def test_no_tokens(device):
    x, weight = torch.empty(0, 32, device=device, dtype=BF16), torch.ones(16, 32, device=device, dtype=BF16)
    y, dx, dw = products(x, weight, x[:, :16])
    assert (y.shape, dx.shape, dw.shape, dw.any()) == ((0, 16), (0, 32), (16, 32), False)


@pytest.mark.parametrize(
    ("width", "dtype", "center", "fused"),
    [(48, BF16, False, True), (37, FP16, True, True), (300, FP32, False, True), (8208, BF16, False, False)],
    ids=str,
)
def test_a_norm_writes_the_cast_of_its_usual_results(width, dtype, center, fused, triton_device, launches):
    x, other, dy = (noise(triton_device, 1, 3, width, dtype=dtype) for _ in range(3))
    weight, bias = torch.randn(2, width).to(triton_device, dtype)
    vectors, settings = (weight, bias if center else None), NormSettings(dtype, not center, 1e-6, 0.0, center)
    y, summed, *narrow = producers.norm_forward(x, other, *vectors, settings, True)
    dx, dweight, _, again, *both = producers.norm_backward(x, *vectors, dy, other, settings, [True] * 6)
    assert launches["fp8._cast"] == (0 if fused else 3)
    for wide, (data, scales) in ((y, narrow), (dx, both[:2]), (again, both[2:])):
        assert_cast_of(wide, data, scales)
    torch.testing.assert_close((y, summed), norm.forward(x, other, *vectors, settings))
    usual = norm.backward(x, *vectors, dy, other, settings, [True] * 4)
    torch.testing.assert_close((dx, dweight, again), (usual[0], usual[1], usual[3]))
    alone = producers.norm_backward(x, *vectors, dy, other, settings, [False] * 5 + [True])
    assert [t is not None for t in alone] == [False] * 6 + [True] * 2


@pytest.mark.parametrize(
    ("width", "dtype", "activation", "packed"),
    [
        (48, BF16, "silu", False),
        (37, FP16, "gelu", True),
        (1100, BF16, "gelu_tanh", True),
        (600, FP32, "silu", False),
        pytest.param(14336, BF16, "silu", False, marks=pytest.mark.long),
        pytest.param(32784, BF16, "silu", False, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_an_activation_writes_the_cast_of_its_usual_results(
    width, dtype, activation, packed, triton_device, launches
):
    gate, up, dy = (torch.randn(1, 3, width).to(triton_device, dtype) for _ in range(3))
    operands = (torch.cat((gate, up), -1), None) if packed else (layouts.padded(gate, 3), up)
    y, *narrow = producers.glu_forward(*operands, activation, True)
    dgate, dup, again, *both = producers.glu_backward(*operands, dy, activation, [True] * 5)
    assert set(launches) == ({"glu._glu_to_fp8"} if width <= 32768 else {"glu._glu", "fp8._cast"})
    gradients = dgate if packed else torch.cat((dgate, dup), -1)
    for wide, (data, scales) in ((y, narrow), (gradients, both[:2]), (again, both[2:])):
        assert_cast_of(wide, data, scales)
    torch.testing.assert_close((dgate, dup, y), glu.backward(*operands, dy, activation, [True] * 3))
    alone = producers.glu_backward(*operands, dy, activation, [False, False, False, True, False])
    assert [t is not None for t in alone] == [False, False, False, True, True, False, False]
    assert_cast_of(gradients, *alone[3:5])


def test_an_infinity_in_a_fused_kernel_spoils_its_row_alone(device):
    x = torch.ones(2, 48, device=device, dtype=BF16)
    spoilt = x.clone()
    spoilt[1, 7] = torch.inf
    for data, scales in (
        producers.glu_forward(x, spoilt, "silu", False)[1:],
        producers.glu_backward(x, x, spoilt, "silu", [False, False, False, True, False])[3:5],
        producers.norm_forward(spoilt, None, x[0], None, NormSettings(BF16), False)[2:],
    ):
        assert values_of(data, scales).isnan().any(1).tolist() == [False, True]


@pytest.mark.gpu
def test_the_last_rows_of_more_than_2_to_the_31_elements(alone):
    x = torch.zeros(2**18 + 16, 8192, device="cuda", dtype=BF16)
    x[-16:] = torch.randn(16, 8192, device="cuda")
    data, scales = producers.glu_forward(x, x, "silu", False)[1:]
    assert_cast_of(glu.forward(x[-16:], x[-16:], "silu"), data[-16:], scales[-16:])
    data, scales = op.cast(x, [])
    assert_cast_of(x[-16:], data[-16:], scales[-16:])
    dw = op.weight_gradient(data[:, :16], scales, Fp8Matrix(data, scales), FP32)
    assert error(dw, rounded(x[-16:])[:, :16].T @ rounded(x[-16:])) < 2**-8
