"""Runs a share of the ops at sizes that leave partial tiles, and prints the kernels that it launched.

`compute-sanitizer` runs it as `-m support.odd_sizes SHARE SHARES`. With no arguments it reads one element out
of bounds, to show that such a read is reported.
"""

import inspect
import sys

import torch
from triton.runtime.jit import KernelInterface

import conftest
import liger
from liger.ops.gemm import dense_kernel
from liger.ops.scale import kernel as scale
from support import offline, projections
from support.compare import run
from support.fp8 import HAS_FP8
from support.table import OPS, RAGGED, to

DEVICE = "cuda" if conftest.GPU else "cpu"


def calls(op):
    """Inputs with an odd width, with a width aligned for TMA, and with rows longer than one block."""
    heads = "vocabulary" in inspect.signature(op.make).parameters
    for leading, width in (((3, 47), 37), ((131,), 72), ((3,), 33001)):
        if width < 100 or not (heads or RAGGED <= op.kernels):
            yield to(op.make(leading, width, *((301,) if heads else ())), DEVICE, torch.bfloat16)


def adapted_4_bit_projections():
    """QLoRA with dropout. Rank 65 is too large for the fused kernels, so its dropout mask is materialised."""
    for widths, residual, rank in (((37, 259, 7), None, 5), ((67,), torch.bfloat16, 16), ((37,), None, 65)):
        lora = {"r": rank, "lora_dropout": 0.1}
        case = projections.Case(widths, 261, lora=lora, quantized={}, residual=residual)
        yield projections.run(projections.ours, case.model(DEVICE), case.inputs(DEVICE, 131))


def projections_on_our_gemm():
    dense_kernel.is_faster = lambda *_, **__: True
    for widths, residual in (((40, 264, 8), None), ((72,), torch.bfloat16)):
        case = projections.Case(widths, 264, bias=True, lora={"r": 5}, residual=residual)
        yield projections.run(projections.ours, case.model(DEVICE), case.inputs(DEVICE, 131), torch.bfloat16)


def in_fp8():
    """The FP8 kernels. Their GEMMs take only widths that are multiples of 16."""
    for sizes in ((131, 48, 80), (3, 272, 1104)):
        yield from offline.fp8(liger, lambda *shape: torch.randn(shape).to(DEVICE, torch.bfloat16), *sizes)


if __name__ == "__main__":
    launched, stock = set(), KernelInterface.__getitem__
    KernelInterface.__getitem__ = lambda kernel, grid: launched.add(kernel.fn.__name__) or stock(kernel, grid)
    if sys.argv[1:]:
        for op in list(OPS.values())[int(sys.argv[1]) :: int(sys.argv[2])]:
            for inputs in calls(op):
                assert all(t.isfinite().all() for t in run(op.ours, inputs).values()), op.function
        if sys.argv[1] == "0":
            for results in (*adapted_4_bit_projections(), *projections_on_our_gemm()):
                assert all(t.isfinite().all() for t in results.values())
        if sys.argv[1] == "1" and HAS_FP8:
            assert all(t.float().isfinite().all() for t in in_fp8())
    else:
        x = torch.ones((3, 37), device=DEVICE)
        scale.scale_rows(x, torch.ones(2, device=DEVICE), x)
        torch.cuda.synchronize()
    print("launched", *launched)
