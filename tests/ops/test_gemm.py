"""The ragged GEMMs on each kind of card, and the library's GEMM with a wide result."""

import contextlib
import math
import runpy
import textwrap
from types import SimpleNamespace

import pytest
import torch

import liger
from benchmarks import a100
from liger import functional
from liger.core import gemm
from liger.core.kernels.launch import hardware
from liger.ops.gemm import main_loop, ragged_dispatch, ragged_kernel
from liger.ops.gemm.ragged_reference import TILE, Groups, LowRankTerm
from support import formulas
from support.compare import assert_right
from support.offline import kernels_in_source
from support.table import OPS, every_dtype, experts_inputs, to

CARDS = {
    "sm90": {"hopper": True, "tma": True},
    "sm120": {"hopper": False, "tma": True, "nvidia": True},
    "sm80": {"hopper": False, "tma": False, "nvidia": True},
}


@pytest.fixture(params=CARDS)
def card(request, triton_device, launches, monkeypatch):
    """The device, with the GEMMs taking that card's branches."""
    own, wanted = hardware(triton_device), CARDS[request.param]
    if triton_device.type == "cuda" and any(wanted[name] > getattr(own, name) for name in wanted):
        pytest.skip(f"this card cannot run the code for {request.param}")
    monkeypatch.setattr(ragged_kernel, "hardware", lambda device: own._replace(**wanted))
    lowered = triton_device.type == "cuda" and request.param == "sm80"  # or its stores would ask for TMA
    with a100.emulated(liger) if lowered else contextlib.nullcontext():
        yield triton_device
    assert launches


def integers(*shape, like):
    """Small ones, whose products are exact. Rows are padded with NaN up to a 16-byte bound and beyond."""
    padded = like.new_full((*shape[:-1], shape[-1] // 8 * 8 + 8), math.nan)
    return padded[..., : shape[-1]].copy_(torch.randint(-1, 2, shape))


def three_groups(device):
    """Of 130 rows, none and 5."""
    fields = ([3 * TILE], [0, 2 * TILE, 2 * TILE], [130, 0, 5], [0, 0, 2])
    return Groups(*(torch.tensor(field, dtype=torch.int32, device=device) for field in fields))


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("transposed", "splits", "dtype"),
    [(True, 1, torch.bfloat16), (False, 2, torch.float16), (False, 1, torch.float32)],
)
def test_each_group_is_multiplied_by_its_weights(transposed, splits, dtype, card):
    like, groups = torch.empty(0, dtype=dtype, device=card), three_groups(card)
    a = integers(3 * TILE, 75, like=like)
    weights = integers(3, 21, 75, like=like).mT if transposed else integers(3, 75, 21, like=like)
    out = integers(splits, len(a), 21, like=like if splits == 1 else like.float())
    ragged_kernel.multiply(a, weights, groups, out)
    for rows, weight in zip(groups.spans(), weights):
        assert torch.equal(out[:, rows].double().sum(0), a[rows].double() @ weight.double())


@pytest.mark.every_case
@pytest.mark.parametrize("transposed", [True, False])
def test_a_low_rank_term_in_the_other_layout_joins_the_sum(transposed, card):
    like, groups = torch.empty(0, dtype=torch.bfloat16, device=card), three_groups(card)
    a, thin, out = (integers(3 * TILE, width, like=like) for width in (75, 5, 77))
    weights = integers(3, 77, 75, like=like).mT if transposed else integers(3, 75, 77, like=like)
    low = integers(3, 5, 77, like=like) if transposed else integers(3, 77, 5, like=like).mT
    ragged_kernel.multiply(a, weights, groups, out[None], LowRankTerm(thin, low))
    for rows, weight, small in zip(groups.spans(), weights.double(), low.double()):
        assert torch.equal(out[rows].double(), a[rows].double() @ weight + thin[rows].double() @ small)


@pytest.mark.every_case
@pytest.mark.parametrize(("add", "dtype"), [(False, torch.bfloat16), (True, torch.float32)])
def test_each_groups_outer_product_is_stored_or_added(add, dtype, card):
    like, groups = torch.empty(0, dtype=torch.bfloat16, device=card), three_groups(card)
    a, b = integers(3 * TILE, 37, like=like), integers(3 * TILE, 75, like=like)
    a[130 : 2 * TILE], a[2 * TILE + 5 :] = 0, 0
    out = integers(3, 37, 75, like=like.to(dtype))
    products = torch.stack([a[rows].double().T @ b[rows].double() for rows in groups.spans()])
    expected = out + products if add else products
    ragged_kernel.outer(a, b, groups, out, add)
    assert torch.equal(out.double(), expected)


@pytest.fixture
def relu_gemm(triton_device, tmp_path):
    """The example in the main loop's docstring, run as a file of `ops/gemm/`."""
    if triton_device.type != "cpu" and not hardware(triton_device).hopper:
        pytest.skip("the example's tiling is Hopper's")
    source = tmp_path / "example.py"  # Triton reads a kernel from its file
    source.write_text(textwrap.dedent(main_loop.__doc__[main_loop.__doc__.index("    from typing") :]))
    return runpy.run_path(str(source), run_name="liger.ops.gemm.example")["relu_gemm"]


def test_the_epilogue_in_the_main_loops_docstring_runs(relu_gemm, triton_device):
    like = torch.empty(0, dtype=torch.bfloat16, device=triton_device)
    a, w, bias, out = (integers(*shape, like=like) for shape in ((130, 75), (264, 75), (264,), (130, 264)))
    relu_gemm(a, w, bias, out)
    assert torch.equal(out.double(), (a.double() @ w.double().T + bias).relu())


def test_an_output_that_tma_cannot_address_is_refused(relu_gemm, triton_device):
    like = torch.empty(0, dtype=torch.bfloat16, device=triton_device)
    with pytest.raises(ValueError, match=r"out has strides \(21, 1\)"):
        relu_gemm(*map(like.new_zeros, ((4, 64), (21, 64), (21,), (4, 21))))


def test_the_example_is_not_among_the_kernels_that_must_be_compiled_and_sanitized():
    on_hopper, elsewhere = kernels_in_source(hopper=True), kernels_in_source(hopper=False)
    assert "_relu_gemm" not in on_hopper
    assert "_project" in on_hopper - elsewhere
    assert "_grouped_gemm" in elsewhere


SERVED = {name: op for name, op in OPS.items() if "gemm._grouped_outer" in op.kernels}


@pytest.mark.parametrize("op", SERVED.values(), ids=SERVED)
@every_dtype
def test_the_ops_on_each_card(op, dtype, card):
    op.check(op.inputs(card, dtype))


@pytest.mark.parametrize("op", SERVED.values(), ids=SERVED)
@pytest.mark.every_case
def test_below_sm80_the_library_multiplies(op, triton_device, launches, monkeypatch):
    for module in (gemm, ragged_dispatch):
        monkeypatch.setattr(module, "before_ampere", lambda device: True)
    op.check(op.inputs(triton_device, torch.float16))
    assert launches
    assert not [name for name in launches if name.startswith("gemm.")]


def test_the_benchmarks_loop_is_the_same_layer():
    inputs = to(experts_inputs((9,), 24), "cpu", torch.float64)
    x, index, weights, up, down = (
        inputs[name] for name in ("x", "index", "weights", "up_weight", "down_weight")
    )
    layer = SimpleNamespace(gate_up_proj=up, down_proj=down)
    torch.testing.assert_close(
        a100.loop(layer, x, index, weights), functional.experts(x, index, weights, up, down)
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "inner", "choices"), [(64, 1024, 8), (4, 1001, 2)])
def test_the_experts_lowered_for_an_a100(count, inner, choices):
    inputs = to(experts_inputs((3001,), 1024, count, inner, choices), "cuda", torch.bfloat16)
    with a100.emulated(liger):
        assert_right(functional.experts, formulas.experts, inputs)


@contextlib.contextmanager
def fp16_accumulation(allowed):
    torch.backends.cuda.matmul.allow_fp16_accumulation = allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False


@pytest.mark.parametrize("allowed", [False, True])
@pytest.mark.every_case
def test_a_wide_product_under_autocast_and_fp16_accumulation(allowed, triton_device):
    a, b = torch.randint(-3, 4, (2, 16, 16), device=triton_device).half()
    out = torch.full((16, 16), math.nan, device=triton_device)
    with fp16_accumulation(allowed), torch.autocast(triton_device.type, torch.bfloat16):
        gemm.multiply(a, b, gemm.multiply(a, b, out), add=True)
    assert torch.equal(out.double(), 2 * a.double() @ b.double())


@pytest.mark.gpu
@pytest.mark.parametrize("function", ["linear_cross_entropy", "token_stats", "linear_kl_div"])
def test_the_heads_under_fp16_accumulation(function):
    op = next(op for op in OPS.values() if op.function == function)
    with fp16_accumulation(True):
        op.check(op.inputs("cuda", torch.float16))
