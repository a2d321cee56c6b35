from functools import partial

import pytest
import torch

from liger.functional import add_rms_norm, layer_norm, rms_norm
from support import formulas
from support.compare import assert_identical, assert_right
from support.table import every_dtype, layer_norm_inputs, norm_inputs, to


def check(inputs, **options):
    return assert_right(partial(rms_norm, **options), partial(formulas.rms_norm, **options), inputs)


@pytest.mark.parametrize("casting_mode", ["llama", "gemma", "none"])
@pytest.mark.parametrize("offset", [0.0, 1.0])
@pytest.mark.parametrize(
    "dtypes",
    [("bfloat16", "bfloat16"), ("bfloat16", "float32"), ("float32", "bfloat16"), ("float16", "float16")],
    ids="-".join,
)
def test_casting_modes_give_pytorchs_dtypes(casting_mode, offset, dtypes, device):
    inputs = norm_inputs((9,), 80)
    inputs = {name: t.to(device, getattr(torch, dtype)) for (name, t), dtype in zip(inputs.items(), dtypes)}
    check(inputs, offset=offset, casting_mode=casting_mode)


@pytest.mark.parametrize(("casting_mode", "offset"), [("llama", 0.0), ("llama", 1.0), ("gemma", 1.0)])
def test_forward_rounds_where_the_model_rounds(casting_mode, offset, device):
    inputs = to(norm_inputs((16,), 256), device, torch.bfloat16)
    ours, eager = (
        f(**inputs, offset=offset, casting_mode=casting_mode) for f in (rms_norm, formulas.rms_norm)
    )
    assert (ours != eager).float().mean() < 0.005  # the other order differs in a quarter


@every_dtype
@pytest.mark.parametrize("width", [40, 9000, 40000])
def test_without_a_weight(dtype, width, device):
    check({"x": torch.randn(3, width).to(device, dtype)})


@pytest.mark.parametrize("width", [128, 4096, 8192, 8200, 32768])
def test_the_weights_gradient_sums_over_many_tiles(width, device):
    check(to(norm_inputs((max(11, 40000 // width),), width), device, torch.float32))


@every_dtype
def test_extreme_rows(dtype, device):
    inputs = norm_inputs((4,), 96)
    inputs["x"][0] = 0
    inputs["x"][1] += 1000
    inputs["x"][2] *= 1e4
    inputs["x"][3] *= 1e-3
    check(to(inputs, device, dtype))


def test_eps_of_zero_with_a_tile_that_is_not_full(device):
    check(to(norm_inputs((3,), 16), device, torch.float32), eps=0.0)


def test_a_heads_first_view_keeps_its_layout(device):
    x = torch.randn(2, 5, 3, 16, device=device).transpose(1, 2)
    assert rms_norm(x).stride() == x.stride()


@every_dtype
@pytest.mark.parametrize("absent", [("weight",), ("bias",), ("weight", "bias")], ids="+".join)
def test_layer_norm_without_a_weight_or_a_bias(absent, dtype, device):
    inputs = {name: t for name, t in layer_norm_inputs((5,), 100).items() if name not in absent}
    assert_right(layer_norm, formulas.layer_norm, to(inputs, device, dtype))


@every_dtype
@pytest.mark.parametrize("width", [100, 768, 4096, 20000, 40000])
def test_layer_norm_of_rows_with_a_large_mean(width, dtype, device):
    inputs = layer_norm_inputs((11 if width < 10_000 else 4,), width)
    inputs["x"][:-2] += 1000
    inputs["x"][-2] = 0
    assert_right(layer_norm, formulas.layer_norm, to(inputs, device, dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_wide_row_whose_start_is_far_from_its_mean(dtype, device):
    inputs = layer_norm_inputs((2,), 40000)
    inputs["x"][:, :4096] += 300
    assert_right(layer_norm, formulas.layer_norm, to(inputs, device, dtype))


@pytest.mark.parametrize("width", [100, 40000])
def test_a_large_mean_costs_layer_norm_no_digit_in_fp32(width, device):
    x = torch.randn(4, width, device=device) + 1000
    torch.testing.assert_close(layer_norm(x).double(), formulas.layer_norm(x.double()), rtol=0, atol=2e-6)


@every_dtype
@pytest.mark.parametrize("width", [768, 3584, 40000])
def test_layer_norm_of_a_constant_row_is_zero(width, dtype, device):
    x = torch.tensor([[1.0], [100.0]]).expand(2, width).to(device, dtype).contiguous()
    assert not layer_norm(x, eps=1e-12).any()


@pytest.mark.parametrize(
    "dtypes", [("bfloat16", "float32"), ("float32", "bfloat16"), ("bfloat16", "bfloat16")], ids="-".join
)
@pytest.mark.parametrize("used", [0, 1], ids=["the norm", "the sum"])
def test_add_rms_norm_promotes_and_takes_one_gradient_alone(dtypes, used, device):
    x, residual = (torch.randn(5, 80).to(device, getattr(torch, dtype)) for dtype in dtypes)
    ours, formula = (
        lambda f=f, **inputs: f(**inputs, offset=1.0, casting_mode="gemma")[used]
        for f in (add_rms_norm, formulas.add_rms_norm)
    )
    inputs = {"x": x, "residual": residual, "weight": torch.randn(80).to(x)}
    assert_right(ours, formula, inputs, frozen=["weight"] * used)
    assert_identical(add_rms_norm(x, residual), (rms_norm(x + residual), x + residual))
