"""Hyper-connections and attention residuals, beyond what the fault suite asks of every op."""

from functools import partial

import pytest
import torch

from liger import functional, nn
from liger.core.dispatch import backend
from liger.nn import functional as F
from support import formulas
from support.compare import assert_identical, assert_right, run
from support.table import depth_inputs, hyper_inputs, to

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def weights(x, phi, bias, scales, **options):
    return F.liger_mhc_coeffs(x, phi, bias, *scales, **options)


@pytest.mark.parametrize(
    ("streams", "dtype", "phi"),
    [(4, BF16, FP32), (4, FP32, FP32), (2, BF16, FP16), (1, FP16, BF16), (5, BF16, BF16)],
)
def test_the_weights_after_twenty_iterations(streams, dtype, phi, device):
    inputs = to(hyper_inputs((9,), 24, streams), device, FP32)
    inputs.update(x=inputs["x"].to(dtype), phi=inputs["phi"].to(phi))
    if streams == 1:  # its residual is 1 whatever the logit, so those gradients are only rounding
        found, expected = (run(f, inputs) for f in (weights, formulas.hyper_weights))
        torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-3)
        return
    found = assert_right(weights, formulas.hyper_weights, inputs)
    exact = formulas.hyper_weights(**{name: t.double() for name, t in inputs.items()})
    for i, truth in enumerate(exact):  # far finer than the streams' own rounding
        torch.testing.assert_close(found[f"output {i}"].double(), truth, rtol=0, atol=3e-5)


@pytest.mark.parametrize("used", range(3))
def test_only_one_of_the_weights_is_used(used, device):
    inputs = to(hyper_inputs((5,), 24), device, BF16)
    assert_right(
        lambda **given: weights(**given, tmax=3)[used],
        lambda **given: formulas.hyper_weights(**given, iterations=3)[used],
        inputs,
    )


@pytest.mark.parametrize("frozen", [(), ("x",), ("x", "y"), ("pre", "post", "residual")], ids=str)
def test_collapsing_and_expanding_by_given_weights(frozen, device):
    shapes = {
        "x": (2, 3, 4, 600),
        "y": (2, 3, 600),
        "pre": (2, 3, 4),
        "post": (2, 3, 4),
        "residual": (2, 3, 4, 4),
    }
    inputs = {
        name: torch.randn(shape).to(device, BF16 if name == "x" else FP32) for name, shape in shapes.items()
    }
    assert_right(
        lambda x, y, pre, post, residual: F.liger_mhc_apply(x, y, pre, post, residual, return_x_in=True),
        lambda x, y, pre, post, residual: (formulas.expand(x, y, post, residual), formulas.collapse(x, pre)),
        inputs,
        frozen=frozen,
    )


def test_the_module_and_the_function_with_its_weights(device):
    module = nn.LigerMHC(torch.nn.Linear(24, 24, device=device), hc=2, c=24, tmax=3, post_mult=1.5)
    x = torch.randn(5, 2, 24).to(device, BF16)
    scales = torch.stack([module.alpha_pre, module.alpha_post, module.alpha_res])
    options = {"iterations": 3, "post_scale": 1.5}
    expected = formulas.hyper_connection(
        x, lambda h: module.layer(h.float()), module.phi, module.b, scales, **options
    )
    found = module(x)
    torch.testing.assert_close(found, expected, rtol=2e-2, atol=2e-2)
    gradients = (
        torch.autograd.grad(y.float().sin().sum(), [*module.parameters()]) for y in (found, expected)
    )
    torch.testing.assert_close(*gradients, rtol=5e-2, atol=5e-2)
    arguments = x, module.phi, module.b, *scales
    y, coefficients = F.liger_mhc_forward(x, torch.sin, *arguments[1:], tmax=3, return_coeffs=True)
    assert_identical(coefficients, F.liger_mhc_coeffs(*arguments, tmax=3))
    assert_identical(y, F.liger_mhc_post_res(x, F.liger_mhc_pre(x, coefficients[0]).sin(), *coefficients[1:]))
    with pytest.raises(ValueError, match=r"expected \(\.\.\., 2, 24\)"):
        module(x[:, :1])


def test_logits_of_any_size_give_finite_weights(device):
    inputs = to(hyper_inputs((5,), 24), device, FP32)
    inputs["scales"] *= 300
    assert all(t.isfinite().all() for t in run(partial(weights, tmax=3), inputs).values())


@pytest.mark.parametrize("count", [1, 2, 40])
def test_any_number_of_sources_and_a_list_of_them(count, device):
    inputs = to(depth_inputs((3,), 24, count), device, BF16)
    found = assert_right(functional.attention_residual, formulas.attention_residual, inputs)
    assert_identical(
        run(lambda sources, **rest: functional.attention_residual(list(sources), **rest), inputs), found
    )


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_without_a_gradient_the_attention_residual_stores_only_its_result(dtype, device, monkeypatch):
    inputs = to(depth_inputs((3,), 24), device, dtype)
    expected = run(functional.attention_residual, inputs)["output 0"]
    code, outputs = backend("attention_residual", inputs["sources"]), []
    stock = code.forward
    monkeypatch.setattr(code, "forward", lambda *given: (outputs.extend(given[-3:]), stock(*given)))
    assert_identical(functional.attention_residual(**inputs), expected)
    assert [t is not None for t in outputs] == [True, False, False]


def test_one_source_far_above_the_rest(device):
    inputs = to(depth_inputs((3,), 24), device, FP32)
    inputs["query"] *= 1e4
    found = run(functional.attention_residual, inputs)
    assert_identical(found["output 0"], formulas.attention_residual(**inputs))
    assert not found["dquery"].any()


@pytest.mark.gpu
@pytest.mark.parametrize("phi", [BF16, FP32])
def test_the_size_of_a_model(phi):
    inputs = to(hyper_inputs((1001,), 7168, 4), "cuda", FP32)
    inputs.update(x=inputs["x"].bfloat16(), phi=inputs["phi"].to(phi))
    assert_right(*(partial(f.hyper_connection, layer=torch.sin) for f in (functional, formulas)), inputs)
    inputs = to(depth_inputs((1001,), 7168, 9), "cuda", phi)
    assert_right(functional.attention_residual, formulas.attention_residual, inputs)
