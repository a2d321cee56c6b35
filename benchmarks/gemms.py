"""Our GEMM against cuBLAS in bf16 on Hopper: by itself, and with the memory passes that it fuses away.

Under a steady load a GPU may reach its power limit, and lower its clock to stay there. A short burst would
favour whatever overlaps best, so each contender runs for a third of a second, and only its end is timed.
"""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from functools import partial
from typing import Any
from unittest import mock

import torch

from .measure import Later, Work, elapsed, error, noise, require

#: M, K and N: tokens, input features, output features
BARE = ((16384, 1024, 3072), (16384, 2048, 8192), (4096, 4096, 14336))
#: Llama-3-8B's projections that share an input: the input features, and each one's output features.
GROUPS = {
    "q, k and v": (4096, (4096, 1024, 1024)),
    "gate and up": (4096, (14336, 14336)),
    "down": (14336, (4096,)),
}
TOKENS = 3072


def _time_under_load(title: str, works: Mapping[str, Work]) -> dict[str, float]:
    """Microseconds per call, replayed from a CUDA graph. Every contender must agree with the first."""
    expected, figures = [t.clone() for t in next(iter(works.values()))()], {}
    for name, work in works.items():
        require(f"{title}, {name},", max(map(error, work(), expected)), 1e-2)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for _ in range(20):
                work()
        replays = 1 + int(80 / elapsed({name: graph.replay}, rounds=1, repeats=1)[name])
        for _ in range(replays):
            graph.replay()
        figures[name] = elapsed({name: graph.replay}, rounds=1, repeats=3 * replays)[name] * 1e3 / 20
    print(f"  {title:26}", ", ".join(f"{name} {time:.0f}" for name, time in figures.items()), flush=True)
    return figures


def _plain_gemm(liger: Any, tokens: int, inner: int, columns: int) -> dict[str, float]:
    """x Wᵀ with no epilogue: cuBLAS, our ragged GEMM with a single group, and the two Gluon kernels."""
    from . import gluon

    ragged = importlib.import_module(".ops.gemm.ragged_kernel", liger.__name__)
    x, weight, y = noise(tokens, inner), noise(columns, inner, scale=inner**-0.5), noise(tokens, columns)
    groups = ragged.Groups(torch.tensor([tokens], dtype=torch.int32, device="cuda"))
    in_gluon = partial(gluon.linear, x, weight, y, processors=ragged.hardware(x.device).processors)
    works = {
        "cuBLAS": lambda: [torch.mm(x, weight.T, out=y)],
        "Triton": lambda: ragged.multiply(x, weight.T[None], groups, y[None]) or [y],
        "Gluon": lambda: [in_gluon(in_turns=False)],
        "Gluon in turns": lambda: [in_gluon(in_turns=True)],
    }
    return _time_under_load(f"{tokens} x {inner} x {columns}", works)


def _projection_group(liger: Any, title: str, rank: int) -> dict[str, float]:
    """Forward and dX of projections that share an input, with LoRA unless the rank is 0."""
    block = importlib.import_module(".blocks.projection", liger.__name__)
    dense = importlib.import_module(".ops.gemm.dense_kernel", liger.__name__)
    (inner, widths), adapter = GROUPS[title], block.Adapter(rank, 2.0) if rank else None
    members = (block.Projection(inner, width, torch.bfloat16, adapter=adapter) for width in widths)
    group, tensors = block.Group(tuple(members), torch.bfloat16), []
    for width in widths:
        factors = [noise(*shape, scale=0.02).float() for shape in ((rank, inner), (width, rank)) if rank]
        tensors += [noise(width, inner, scale=inner**-0.5), *factors]
    x, dys, needs = noise(TOKENS, inner), [noise(TOKENS, width) for width in widths], [False] * len(tensors)

    def both_ways(own: bool) -> list[Any]:
        with mock.patch.object(dense, "is_faster", lambda *_, passes: own and passes > 0):
            ys, kept = block.forward(group, tensors, x, None, 0)
            return [*ys, block.input_gradient(group, tensors, kept, None, 0, dys, needs, True)[0]]

    works = {"cuBLAS": partial(both_ways, False), "ours": partial(both_ways, True)}
    return _time_under_load(f"{title}, rank {rank}", works)


def _accumulation(liger: Any) -> dict[str, float]:
    """Gradient accumulation: dW computed and then added, against a GEMM that adds into `.grad`."""
    ops = importlib.import_module(".ops.low_rank.op", liger.__name__)
    inner, (width, _) = GROUPS["gate and up"]
    x, dy, total = noise(TOKENS, inner), noise(TOKENS, width), noise(width, inner)
    works = {
        "then added": lambda: [total.zero_().add_(ops.weight_gradient(dy, x, total.dtype))],
        "in place": lambda: ops.add_weight_gradient(total.zero_(), dy, x) or [total],
    }
    return _time_under_load("the gate's dW into .grad", works)


def run(liger: Any, later: Later) -> dict[str, Any]:
    if torch.cuda.get_device_capability()[0] != 9:
        print("\nThe suite of GEMMs needs a Hopper card")
        return {}
    print(f"\nGEMMs under a steady load, in microseconds: bare, then forward and dX at {TOKENS} tokens")
    figures = {" x ".join(map(str, shape)): _plain_gemm(liger, *shape) for shape in BARE}
    for title, (_, widths) in GROUPS.items():
        for rank in (0, 16) if len(widths) > 1 else (16,):
            figures[f"{title}, rank {rank}"] = _projection_group(liger, title, rank)
    return {**figures, "accumulation": _accumulation(liger)}
