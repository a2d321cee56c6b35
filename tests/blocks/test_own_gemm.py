"""Projections on our own GEMM, with their adapters, bias and residual in it."""

import pytest
import torch

from liger.ops.gemm import dense_kernel
from support import layouts
from support.compare import assert_identical, upstream_for
from support.projections import Case, assert_right, ours, run, stock

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
LORA = Case(lora={}, autocast=BF16)
WITH_RESIDUAL = LORA._replace(widths=(48,), bias=True, residual=BF16)

#: Each case, and whether forward and dX run on our GEMM.
CASES = {
    "no adapter": (Case(bias=True), False, True),
    "one projection without an adapter": (Case((48,), residual=BF16), False, False),
    "adapters": (LORA, True, True),
    "fp16": (Case(dtype=FP16, lora={}, adapter_dtype=FP16), True, True),
    "fp32 weights under autocast": (LORA._replace(dtype=FP32, bias=True), True, True),
    "bias and residual": (WITH_RESIDUAL, True, True),
    "some targets": (LORA._replace(lora={"target_modules": ["p1", "p2"]}), True, True),
    "ranks that differ": (LORA._replace(lora={"r": 8, "rank_pattern": {"p1": 40, "p2": 1}}), True, True),
    "several tiles": (LORA._replace(widths=(136, 8, 264), in_features=136, bias=True), True, True),
    "QLoRA": (LORA._replace(quantized={}), True, True),
    "dropout": (LORA._replace(lora={"lora_dropout": 0.25}), True, False),
    "adapters that compute in fp32": (Case(lora={}), False, False),
    "a rank past the kernels": (LORA._replace(lora={"rank_pattern": {"p1": 128}}), False, False),
    "an fp32 residual": (WITH_RESIDUAL._replace(residual=FP32), False, True),
    "a bias on some": (LORA._replace(lora={"target_modules": ["p0"], "lora_bias": True}), False, True),
    "an odd width": (LORA._replace(widths=(48, 7)), False, False),
    "four members": (LORA._replace(widths=(16,) * 4), False, False),
}


@pytest.mark.every_case
@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize(("case", "forward", "dx"), CASES.values(), ids=CASES)
def test_a_group_gives_what_its_modules_do(case, forward, dx, triton_device, own_gemm, launches):
    assert_right(case.model(triton_device), case.inputs(triton_device, 131), case.autocast)
    assert (launches["gemm._project"], launches["gemm._input_gradient"]) == (forward, dx)


@pytest.mark.parametrize("form", [*layouts.FORMS, layouts.expanded_scalar])
@pytest.mark.parametrize("case", [LORA, WITH_RESIDUAL], ids=["three", "residual"])
def test_any_layout_of_inputs_and_incoming_gradients(case, form, triton_device, own_gemm, launches):
    inputs = {name: form(t) for name, t in case.inputs(triton_device).items()}
    assert_right(case.model(triton_device), inputs, BF16, upstream=lambda ys: [*map(form, upstream_for(ys))])
    assert launches["gemm._project"] == launches["gemm._input_gradient"] == 1


@pytest.mark.every_case
@pytest.mark.parametrize("form", [layouts.transposed, layouts.offset])
@pytest.mark.parametrize("which", ["lora_", "base_layer.weight"])
def test_parameters_that_are_transposed_or_misaligned(which, form, triton_device, own_gemm, launches):
    """A big weight is never copied."""
    model = LORA.model(triton_device)
    for name, parameter in model.named_parameters():
        parameter.data = form(parameter.data) if which in name else parameter.data
    assert_right(model, LORA.inputs(triton_device), BF16)
    assert launches["gemm._project"] == (which == "lora_")


def test_calls_repeat_their_bits_whatever_freed_memory_holds(triton_device, own_gemm, launches, monkeypatch):
    case = CASES["some targets"][0]
    arguments = case.model(triton_device), case.inputs(triton_device), BF16
    first, new_empty = run(ours, *arguments), torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *a, **k: new_empty(*a, **k).fill_(torch.nan))
    assert_identical(run(ours, *arguments), first)
    assert launches["gemm._project"] == 2


def test_a_new_adapter_leaves_the_residuals_sum_as_it_was(triton_device, own_gemm, launches):
    """B starts as zeros. The product is rounded before the residual is added, as in the stock layer."""
    case = WITH_RESIDUAL._replace(bias=False)
    model, inputs = case.model(triton_device), case.inputs(triton_device)
    model["p0"].lora_B["default"].weight.data.zero_()
    found, expected = (run(function, model, inputs, BF16)["output 0"] for function in (ours, stock))
    assert (found != expected).float().mean() < 0.01
    assert launches["gemm._project"]


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("tokens", "width", "inner", "passes", "faster"),
    [
        (16384, 1024, 4096, 2, True),
        (3072, 4096, 4096, 1, True),
        (16384, 1024, 4096, 0, False),
        (1300, 2048, 4096, 2, False),  # a third of the processors get a second tile
        (512, 2048, 6144, 1, False),  # half of them get none
    ],
)
def test_it_runs_where_it_measured_faster(tokens, width, inner, passes, faster, monkeypatch):
    card = dense_kernel.hardware(torch.device("cpu"))._replace(processors=132)
    monkeypatch.setattr(dense_kernel, "hardware", lambda device: card)
    assert dense_kernel.is_faster(torch.empty(tokens, 0), [width], inner, 16, passes) == faster


@pytest.mark.gpu
@pytest.mark.parametrize("rank", [8, 64])
@pytest.mark.parametrize(
    "case", [LORA._replace(widths=(4096, 1024, 1024)), WITH_RESIDUAL._replace(widths=(4104,))]
)
def test_the_size_of_a_model(case, rank, own_gemm, launches):
    case = case._replace(in_features=2048, lora={"r": rank})
    model, inputs = case.model("cuda"), case.inputs("cuda", 3001)
    assert_identical(assert_right(model, inputs, BF16), run(ours, model, inputs, BF16))
    assert launches["gemm._project"] == launches["gemm._input_gradient"] == 2
