"""What is particular to each of the smaller ops."""

import math
from functools import partial

import pytest
import torch

from liger import functional
from support import formulas
from support.compare import assert_identical, assert_right, run
from support.table import every_dtype, poly_norm_inputs, to, two_sided_inputs


def check(name, inputs, **options):
    return assert_right(*(partial(getattr(home, name), **options) for home in (functional, formulas)), inputs)


@pytest.mark.parametrize("shape", [(4, 12), (3, 12, 32), (2, 12, 5, 7), (1, 12, 48, 48)], ids=str)
@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("affine", [True, False])
def test_group_norm(shape, groups, affine, device):
    vectors = {"weight": torch.randn(12), "bias": torch.randn(12)} if affine else {}
    check(
        "group_norm", to({"x": torch.randn(shape) + 100, **vectors}, device, torch.float32), num_groups=groups
    )


@every_dtype
@pytest.mark.parametrize("pixels", [(56, 56), (64, 64), (55, 55)], ids=str)
@pytest.mark.parametrize("start", [0, 200], ids=["even", "an outlying start"])
def test_group_norm_of_groups_wider_than_a_block(dtype, pixels, start, device):
    """In 16 bits a wide row's mean is first guessed from its start."""
    x = torch.randn(3, 10, *pixels) + 3 * torch.randn(10, 1, 1) + 20
    x[:, ::5, :3] += start
    inputs = {"x": x, "weight": torch.randn(10), "bias": torch.randn(10)}
    check("group_norm", to(inputs, device, dtype), num_groups=2)


def test_poly_norm_of_rows_wider_than_a_block(device):
    check("poly_norm", to(poly_norm_inputs((2,), 9000), device, torch.bfloat16))


@pytest.mark.parametrize("shape", [(24,), (1, 1, 24), (3, 1, 24), (3, 5, 24)], ids=str)
@pytest.mark.parametrize("options", [{}, {"offset": 1.0, "casting_mode": "gemma"}], ids=["llama", "gemma"])
@pytest.mark.parametrize("absent", [None, "weight", "shift"])
def test_modulated_rms_norm(shape, options, absent, device):
    sizes = {"x": (3, 5, 24), "weight": (24,), "scale": shape, "shift": shape}
    inputs = to({name: torch.randn(size) for name, size in sizes.items()}, device, torch.bfloat16)
    check("modulated_rms_norm", {**inputs, absent: None} if absent else inputs, **options)


def test_a_scale_that_could_mean_sequences_or_tokens_is_refused():
    with pytest.raises(ValueError, match=r"scale has shape \(3, 8\), expected one of .*\(3, 1, 8\)"):
        functional.modulated_rms_norm(torch.ones(3, 3, 8), None, torch.ones(3, 8))


@every_dtype
def test_poly_norm_and_dyt_without_a_bias_on_rows_of_every_size(dtype, device):
    x = torch.randn(4, 40) * torch.tensor([[0], [1e-2], [1], [100]])
    check("poly_norm", to({"x": x, "weight": torch.randn(3)}, device, dtype))
    check("dyt", to({"x": x, "alpha": torch.tensor(0.5), "weight": torch.randn(40)}, device, dtype))


@pytest.mark.parametrize("name", ["softmax", "sparsemax"])
@pytest.mark.parametrize("width", [50, 40000])
def test_masks_ties_and_large_values(name, width, device):
    x = torch.randn(5, width, device=device)
    x[0, :-1], x[1, ::2], x[2] = -math.inf, -math.inf, 3.0
    x[3] *= 1e4
    x[4] *= 0.01
    y = getattr(functional, name)(x)
    truth = getattr(formulas, name)(x.double().clamp(min=-1e30))
    torch.testing.assert_close(y.double(), truth, rtol=1e-5, atol=2e-8)


@pytest.mark.parametrize("name", ["softmax", "sparsemax"])
@pytest.mark.parametrize("dim", [0, -2])
def test_another_dimension(name, dim, device):
    check(name, {"x": torch.randn(4, 5, 6, device=device)}, dim=dim)


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"kinds": ("per_column",) * 5}, "at most four"),
        ({"kinds": ("per_row",)}, "at most four of .*per_column"),
        ({"kinds": ("per_column", "reduced_scalar")}, "for all parameters or none"),
        ({"reductions": ("max",)}, "'sum' and 'amax'"),
        ({"reductions": ("sum",) * 3}, "at most two"),
    ],
)
def test_a_formula_that_the_row_kernel_cannot_run_is_refused(declared, message):
    from liger.ops.rows.launch import Formula

    with pytest.raises(ValueError, match=message):
        Formula(None, **declared)


def test_a_lone_number_squared(device):
    assert functional.relu_squared(torch.tensor(3.0, device=device)).tolist() == 9


@pytest.mark.parametrize("vocabulary", [300, 50257])
def test_cross_entropy_tvd_with_masks_an_equal_teacher_and_an_ignored_nan(vocabulary, device):
    inputs = to(two_sided_inputs((4,), vocabulary), device, torch.float32)
    inputs["target"][:] = torch.tensor([vocabulary - 1, 7, -100, 0])
    inputs["logits"][0, :-2] = inputs["teacher_logits"][0, 2:] = -math.inf
    inputs["teacher_logits"][1] = inputs["logits"][1]
    clean = check("cross_entropy_tvd", inputs)
    assert clean["output 1"][1] == 0
    inputs["logits"][2] = math.nan
    assert_identical(run(functional.cross_entropy_tvd, inputs), clean)


@pytest.mark.gpu
@every_dtype
def test_alphas_gradient_over_many_tiles(dtype):
    inputs = to(
        {"x": torch.rand(3333, 576), "alpha": torch.tensor([0.7]), "weight": torch.rand(576)}, "cuda", dtype
    )
    assert_right(functional.dyt, formulas.dyt, inputs, upstream=lambda ys: [torch.full_like(ys[0], 2**-7)])
