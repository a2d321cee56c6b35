"""The experts and the LM head on the code path of an A100 or an RTX 4090, run on the GPU at hand."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from .experts import TOKENS, both_ways, make_layer
from .head import DISTILLATION_SHAPE, make_inputs, skipping, skipping_heads
from .measure import Later, elapsed, error, require

#: hidden size, number of experts, intermediate size, top-k
OLMOE = (2048, 64, 1024, 8)


@contextlib.contextmanager
def emulated(liger: Any) -> Iterator[None]:
    """Makes the ragged GEMMs and the head take their sm80 branches, and compiles cached launches for sm80.

    PTX for sm80 runs on later GPUs. Kernels whose module imports `launch` by name are still compiled for the
    real GPU. Raises on exit if no ragged GEMM was compiled, or if one uses `wgmma` or TMA.
    """
    names = ".core.kernels.launch", ".ops.gemm.ragged_kernel", ".ops.head.linear_cross_entropy.kernel"
    launch, gemm, epilogue = (importlib.import_module(name, liger.__name__) for name in names)
    stock, gemms = launch.launch, []

    def hardware(device: torch.device) -> Any:
        return launch.hardware(device)._replace(hopper=False, tma=False)

    def lowered(kernel: Any, *arguments: Any, **options: Any) -> Any:
        compiled = stock(kernel, *arguments, arch="sm80", **options)
        if kernel.fn.__module__ == gemm.__name__:
            gemms.append(compiled)
        return compiled

    with (
        mock.patch.multiple(launch, launch=lowered, _compiled={}),
        mock.patch.object(gemm, "hardware", hardware),
        mock.patch.object(epilogue, "hardware", hardware),
    ):
        yield
    listings = [compiled.asm["ptx"] for compiled in gemms]
    if not listings or any("wgmma" in ptx or "cp.async.bulk" in ptx for ptx in listings):
        raise RuntimeError("the GEMMs were not lowered for sm80")


def loop(layer: Any, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """Plain PyTorch: one sort and one host sync, then two library GEMMs for each expert."""
    order = index.flatten().argsort()
    tokens = order // index.shape[1]
    groups = x.index_select(0, tokens).split(
        index.flatten().bincount(minlength=len(layer.down_proj)).tolist()
    )
    results = []
    for rows, first, second in zip(
        groups, layer.gate_up_proj.unbind(), layer.down_proj.unbind(), strict=True
    ):
        gate, up = F.linear(rows, first).chunk(2, -1)
        results.append(F.linear(F.silu(gate) * up, second))
    return torch.zeros_like(x).index_add(0, tokens, torch.cat(results) * weights.flatten()[order, None])


def ours(liger: Any, layer: Any, *inputs: Tensor) -> Tensor:
    return liger.functional.experts(*inputs, layer.gate_up_proj, layer.down_proj)


def run_head(liger: Any) -> dict[str, Any]:
    """The gain from skipping ignored tokens. Its baseline is cuBLAS, which still uses this GPU's own code."""
    print(f"\nSkipping at {DISTILLATION_SHAPE}, lowered for an A100: time over that without")
    inputs, heads = make_inputs(DISTILLATION_SHAPE, False), skipping_heads(liger, DISTILLATION_SHAPE)
    with emulated(liger):
        return {
            title: skipping(title, heads[title], inputs, (0, 0.4, 0.6, 0.85))
            for title in ("cross entropy", "token_stats", "KL")
        }


def run(liger: Any, later: Later) -> dict[str, Any]:
    layer, inputs = make_layer(*OLMOE)
    wide = [t.detach().float().requires_grad_() if t.is_floating_point() else t for t in inputs]
    truth = both_ways(layer.float(), loop, wide)
    layer.bfloat16()
    forwards = {"cuBLAS loop": loop, "ours": partial(ours, liger)}
    works = {name: partial(both_ways, layer, forward, inputs) for name, forward in forwards.items()}
    with emulated(liger):
        errors = {name: max(map(error, work(), truth)) for name, work in works.items()}
        for name, worst in errors.items():
            require(f"OLMoE, {name},", worst, 3e-2)
        times = elapsed(works, rounds=2, repeats=20)
    print(f"\nOLMoE's experts at {TOKENS} tokens, ours lowered for an A100: ms (error from fp32)")
    for name in works:
        print(f"  {name:20} {times[name]:6.2f} ({errors[name]:.1e})", flush=True)
    experts = {name: {"ms": times[name], "error": errors[name]} for name in works}
    return {**experts, "skipping": run_head(liger)}
