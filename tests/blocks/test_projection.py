"""Projections against the real PEFT and bitsandbytes modules, and through every kind of fault."""

import pytest
import torch

from liger.blocks import projection
from support.compare import assert_identical
from support.projections import Case, assert_right, ours, run

pytestmark = pytest.mark.every_case
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DROPOUT = {"lora_dropout": 0.25}
LOW_RANK = {"low_rank._contract", "low_rank._add_up", "low_rank._expand"}
DRAW, DEQUANTIZE = {"low_rank._draw"}, {"dequantize._dequantize"}

#: Each case with the kernels that it launches.
CASES = {
    "plain": (Case(bias=True), set()),
    "plain, residual": (Case((48,), residual=BF16), set()),
    "plain, bias and residual": (Case((48,), bias=True, residual=BF16), set()),
    "plain, autocast": (Case(dtype=FP32, bias=True, autocast=BF16), set()),
    "plain, autocast, residual": (Case((48,), dtype=FP32, autocast=FP16, residual=FP32), set()),
    "plain, autocast to the other half": (Case(dtype=FP16, autocast=BF16), set()),
    "fp32 adapters": (Case(lora={}), LOW_RANK),
    "fp32 adapters, autocast": (Case(lora={}, autocast=BF16), LOW_RANK),
    "fp32 adapters on fp16": (Case(dtype=FP16, lora={}), set()),
    "bf16 adapters": (Case(lora={}, adapter_dtype=BF16), LOW_RANK),
    "fp16 adapters": (Case(dtype=FP16, lora={}, adapter_dtype=FP16), LOW_RANK),
    "all fp32": (Case(dtype=FP32, lora=DROPOUT), DRAW),
    "all fp32, autocast": (Case(dtype=FP32, lora={}, autocast=FP16), LOW_RANK),
    "float64": (Case(dtype=torch.float64, lora=DROPOUT, adapter_dtype=torch.float64), set()),
    "some targets": (Case(lora={"target_modules": ["p0", "p2"], **DROPOUT}), LOW_RANK),
    "ranks that differ": (Case(lora={"r": 8, "rank_pattern": {"p1": 40, "p2": 1}, **DROPOUT}), LOW_RANK),
    "a rank past the kernels": (
        Case(lora={"rank_pattern": {"p1": 256}, **DROPOUT}), LOW_RANK - {"low_rank._expand"} | DRAW,
    ),
    "rank 65, autocast": (Case(lora={"r": 65}, autocast=BF16), set()),
    "rsLoRA": (Case(lora={"use_rslora": True, "alpha_pattern": {"p1": 3}}), LOW_RANK),
    "five members": (Case((16, 7, 1, 300, 16), lora={"r": 4, "lora_alpha": 4, **DROPOUT}), LOW_RANK),
    "dropout, autocast": (Case(lora=DROPOUT, autocast=BF16), LOW_RANK),
    "dropout of all": (Case(lora={"lora_dropout": 1.0}), LOW_RANK),
    "trained biases": (Case(bias=True, lora={"bias": "all", "lora_bias": True}), LOW_RANK),
    "residual": (Case((48,), lora={}, residual=BF16), LOW_RANK),
    "fp32 residual": (Case((48,), dtype=FP32, bias=True, lora={}, autocast=BF16, residual=FP32), LOW_RANK),
    "NF4": (Case(quantized={"compress_statistics": False}, bias=True), DEQUANTIZE),
    "QLoRA": (Case(quantized={}, lora=DROPOUT), LOW_RANK | DEQUANTIZE),
    "QLoRA in FP4, stored as bf16": (
        Case((48,), quantized={"quant_type": "fp4", "quant_storage": BF16}, lora={}, residual=BF16),
        LOW_RANK | DEQUANTIZE,
    ),
    "QLoRA, fp32 stream": (Case(quantized={}, lora={}, x_dtype=FP32, autocast=BF16), LOW_RANK | DEQUANTIZE),
    "QLoRA, computed in fp32": (Case(quantized={"compute_dtype": FP32}, lora={}), LOW_RANK | DEQUANTIZE),
    "QLoRA, computed as the input": (Case(quantized={"compute_dtype": None}, lora={}), LOW_RANK | DEQUANTIZE),
}  # fmt: skip


@pytest.mark.no_launch
@pytest.mark.parametrize("name", CASES)
def test_a_group_gives_what_its_modules_do(name, device, launches, request):
    case, kernels = CASES[name]
    assert_right(case.model(device), case.inputs(device), case.autocast)
    if request.node.callspec.params["device"] == "triton":
        assert launches.keys() == kernels


def some(*names):
    return pytest.mark.parametrize("case", [CASES[name][0] for name in names], ids=names)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
@some("plain, autocast", "some targets", "fp32 residual")
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_every_length_with_the_same_bits(case, backend, triton_device):
    compiled = torch.compile(ours, backend=backend, fullgraph=True, dynamic=True)
    model, seed = case.model(triton_device), projection.new_seed(triton_device)
    for tokens in (5, 9):
        arguments = model, case.inputs(triton_device, tokens), case.autocast, seed
        results, expected = run(compiled, *arguments), run(ours, *arguments)
        for name in [name for name in expected if name.endswith("bias")]:  # the compiler's own sum
            torch.testing.assert_close(results.pop(name), expected.pop(name))
        assert_identical(results, expected)
