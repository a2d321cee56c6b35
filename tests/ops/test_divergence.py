from functools import partial

import pytest
import torch

from liger import functional, nn
from support import formulas
from support.compare import assert_identical, assert_right, run
from support.table import every_dtype, jsd_inputs, kl_inputs, log_kl_inputs, to, tvd_inputs

every_reduction = pytest.mark.parametrize("reduction", ["none", "sum", "mean", "batchmean"])
OPS = {"kl_div": kl_inputs, "tvd": tvd_inputs, "jsd": jsd_inputs}


def check(name, inputs, frozen=(), **options):
    ours, formula = (partial(getattr(home, name), **options) for home in (functional, formulas))
    return assert_right(ours, formula, inputs, frozen=frozen)


@every_reduction
@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_reductions(name, reduction, dtype, device):
    check(name, to(OPS[name]((2, 3), 2100), device, dtype), reduction=reduction)


@every_reduction
@pytest.mark.filterwarnings("ignore:reduction. 'mean'")
def test_kl_div_divides_as_pytorch_does(reduction, device):
    inputs = to(kl_inputs((2, 3), 20), device, torch.float32)
    expected = torch.nn.functional.kl_div(**inputs, reduction=reduction)
    torch.testing.assert_close(functional.kl_div(**inputs, reduction=reduction), expected)


@every_dtype
@pytest.mark.parametrize("beta", [0, 1e-3, 0.5, 0.999, 1])
def test_jsd_from_forward_to_reverse_kl(beta, dtype, device):
    check("jsd", to(jsd_inputs((7,), 60), device, dtype), beta=beta)


def test_the_ends_of_jsd_are_kl_div_exactly(device):
    s, t, _ = to(jsd_inputs((4,), 60), device, torch.float32).values()
    assert_identical(functional.jsd(s, t, beta=0), functional.kl_div(s, t, log_target=True))
    assert_identical(functional.jsd(s, t, beta=1), functional.kl_div(t, s, log_target=True))
    assert_identical(nn.LigerJSD(beta=1)(s, t), functional.jsd(s, t, beta=1))


@every_dtype
@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_jsd_with_whole_blocks_below_minus_104(beta, dtype, device):
    inputs = jsd_inputs((2,), 6200)
    inputs["log_student"][:, :4096] -= 120
    inputs["log_teacher"][:, :2100] -= 200
    results = check("jsd", to(inputs, device, dtype), beta=beta)
    assert all(result.isfinite().all() for result in results.values())


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_classes_that_both_sides_mask_with_minus_inf_add_nothing(beta, device):
    inputs = to(jsd_inputs((2,), 30), device, torch.float32)
    masked = {
        name: torch.nn.functional.pad(t, (0, 4), value=-float("inf")) if t.dim() == 2 else t
        for name, t in inputs.items()
    }
    for name, result in run(partial(functional.jsd, beta=beta), masked).items():
        expected = run(partial(functional.jsd, beta=beta), inputs)[name]
        torch.testing.assert_close(
            result, torch.nn.functional.pad(expected, (0, 4)) if result.dim() else expected
        )


@every_dtype
@pytest.mark.parametrize("name", ["tvd", "jsd"])
def test_equal_distributions_give_no_loss_and_no_gradient(name, dtype, device):
    inputs = to(OPS[name]((4,), 60), device, dtype)
    first, second, _ = inputs
    for result in run(getattr(functional, name), {**inputs, second: inputs[first].clone()}).values():
        assert not result.any()


@every_dtype
def test_a_target_of_exact_zeros(dtype, device):
    inputs = kl_inputs((3,), 40)
    inputs["target"][:, ::2] = 0
    inputs["target"][1] = 0
    inputs = to(inputs, device, dtype)
    check("kl_div", inputs, frozen=["target"])
    assert run(functional.kl_div, inputs)["dtarget"].isfinite().all()  # eps bounds the logarithm


def test_eps_bounds_the_targets_logarithm(device):
    x, target = torch.tensor([[-1.0, -2.0], [1e-3, 0.5]], device=device)
    expected = target * (target.clamp(min=0.01).log() - x)
    torch.testing.assert_close(nn.LigerKLDIVLoss(0.01, reduction="none")(x, target), expected)


@every_reduction
@pytest.mark.parametrize("name", ["tvd", "jsd"])
@pytest.mark.parametrize("ignored", [[], [0, 1], [4], [0, 1, 2, 3, 4]], ids=str)
def test_ignored_tokens_even_with_nan(name, ignored, reduction, device):
    inputs = to(OPS[name]((5,), 30), device, torch.float32)
    first, second, _ = inputs
    inputs["labels"] = torch.ones(5, dtype=torch.int32, device=device)
    inputs["labels"][ignored] = 0
    ours = partial(getattr(functional, name), ignore_index=0, reduction=reduction)
    if len(ignored) < 5:
        clean = check(name, inputs, ignore_index=0, reduction=reduction)
    else:
        clean = {name: torch.zeros_like(result) for name, result in run(ours, inputs).items()}
    inputs[first][ignored] = inputs[second][ignored] = float("nan")
    assert_identical(run(ours, {**inputs, "labels": inputs["labels"].cpu()}), clean)


@pytest.mark.parametrize("name", OPS)
def test_fp16_gradients_are_not_flushed_before_the_loss_scale(name, device):
    inputs = to(OPS[name]((8192, 1) if device.type == "cuda" else (8, 1), 4096), device, torch.float16)
    ours, formula = (partial(getattr(home, name), reduction="mean") for home in (functional, formulas))
    assert_right(ours, formula, inputs, upstream=lambda ys: [torch.full_like(ys[0], 65536)])


MODULES = {
    "kl": (nn.LigerKLDIVLoss, kl_inputs),
    "kl_log_target": (partial(nn.LigerKLDIVLoss, log_target=True), log_kl_inputs),
    "tvd": (nn.LigerTVDLoss, tvd_inputs),
}


@every_reduction
@pytest.mark.parametrize(("make", "make_inputs"), MODULES.values(), ids=MODULES)
@pytest.mark.sampled
@pytest.mark.long
def test_the_modules_under_inductor(make, make_inputs, reduction, device):
    module, inputs = make(reduction=reduction), to(make_inputs((6,), 100), device, torch.float32)
    compiled = torch.compile(module, fullgraph=True)
    ours, expected = (run(lambda f=f, **inputs: f(*inputs.values()), inputs) for f in (compiled, module))
    torch.testing.assert_close(ours, expected)
    if reduction == "none":
        assert_identical(ours["output 0"], expected["output 0"])
