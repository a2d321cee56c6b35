"""Softmax, y = exp(x) / Σ exp(x), and sparsemax, y = max(x - τ, 0), as formulas for the row kernel.

Forward reads x and writes y. Backward reads y and dy and writes dx; `reference.py` has its mathematics.
Since backward starts from y and not from x, each direction has a formula of its own. Sparsemax first finds
each row's τ with a separate kernel, which reads the row several times.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.elementary import accurate_exp
from ...core.kernels.launch import as_rows, launch, power_of_two, warps
from ..rows import launch as rows
from ..rows.kernel import SLOTS, Reductions, Tile, row_max, row_sum
from ..rows.launch import Formula
from ..rows.reference import ParamLayout, RowSettings


@triton.jit
def _softmax(
    xs: tl.tensor, dys: tl.tensor, parameters: tl.tensor, tile: Tile, reductions: Reductions,
    OPTIONS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    xs = tl.where(tile.mask, xs, -float("inf"))
    e = accurate_exp(xs - row_max(xs, reductions, LEVEL=0, SLOT=0), tile.x.dtype.element_ty != tl.float32)
    ys = e * (1 / row_sum(e, reductions, LEVEL=1, SLOT=0))
    return ys, 0.0, (0.0, 0.0, 0.0, 0.0)


@triton.jit
def _softmax_backward(
    ys: tl.tensor, dys: tl.tensor, parameters: tl.tensor, tile: Tile, reductions: Reductions,
    OPTIONS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    # For a probability near 1, dy - Σ y dy cancels. That entry uses dy (1 - y) - Σ y dy over the other
    # entries, where 1 - y is taken as the sum of the other probabilities.
    dominant = ys > 0.75
    others = tl.where(dominant, 0.0, ys)
    dot = row_sum(others * dys, reductions, LEVEL=0, SLOT=0)
    rest = row_sum(others, reductions, LEVEL=0, SLOT=1)
    dominant_term = row_sum((ys - others) * dys, reductions, LEVEL=0, SLOT=2)
    centred = tl.where(dominant, dys * rest - dot, dys - (dot + dominant_term))
    return 0.0, ys * centred, (0.0, 0.0, 0.0, 0.0)


@triton.jit
def _sparsemax(
    xs: tl.tensor, dys: tl.tensor, parameters: tl.tensor, tile: Tile, reductions: Reductions,
    OPTIONS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """`forward` supplies level 0 from `_thresholds`, so the two `row_sum`s only load the maximum and τ."""
    above = xs - row_sum(xs, reductions, LEVEL=0, SLOT=0) - row_sum(xs, reductions, LEVEL=0, SLOT=1)
    return tl.where(above <= 0, 0.0, above), 0.0, (0.0, 0.0, 0.0, 0.0)


@triton.jit
def _sparsemax_backward(
    ys: tl.tensor, dys: tl.tensor, parameters: tl.tensor, tile: Tile, reductions: Reductions,
    OPTIONS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    support = tl.where(ys > 0, 1.0, ys)  # the indicator of y > 0, which propagates NaN
    total = row_sum(support * dys, reductions, LEVEL=0, SLOT=0)
    mean = tl.div_rn(total, row_sum(support, reductions, LEVEL=0, SLOT=1))
    return 0.0, support * (dys - mean), (0.0, 0.0, 0.0, 0.0)


@triton.jit
def _thresholds(
    x: tl.tensor, out: tl.tensor, stride: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Stores a row's maximum in slot 0, and in slot 1 the τ for which Σ max(x - maximum - τ, 0) = 1.

    A program takes one row, and needs no sort. It runs Newton's method from τ = -1, reading the row once in
    each step. Each step shrinks the support (the entries above τ), and τ is exact once the support stops
    shrinking.
    """
    row = tl.program_id(0).to(tl.int64)
    x += row * stride
    cols = tl.arange(0, BLOCK)
    peaks = tl.full((BLOCK,), -float("inf"), tl.float32)
    for start in range(0, width, BLOCK):
        peaks = tl.maximum(
            peaks, tl.load(x + start + cols, start + cols < width, other=-float("inf")).to(tl.float32)
        )
    peak, tau = tl.max(peaks), -1.0
    support, previous_support = tl.cast(width, tl.int32) + 1, tl.cast(width, tl.int32) + 2
    while support < previous_support:
        sums, counts = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
        for start in range(0, width, BLOCK):
            z = tl.load(x + start + cols, start + cols < width, other=-float("inf")).to(tl.float32) - peak
            sums += tl.where(z <= tau, 0.0, z)
            counts += tl.where(z <= tau, 0, 1)
        previous_support, support = support, tl.sum(counts)
        tau = tl.div_rn(tl.sum(sums) - 1, support.to(tl.float32))  # exact for a value on the threshold
    tl.store(out + row * SLOTS, peak)
    tl.store(out + row * SLOTS + 1, tau)


_SOFTMAX = Formula(_softmax, reductions=("amax", "sum"))
_SPARSEMAX = Formula(_sparsemax)
_BACKWARD = {
    "softmax": Formula(_softmax_backward, reductions=("sum",)),
    "sparsemax": Formula(_sparsemax_backward, reductions=("sum",)),
}


def forward(
    x: Tensor, parameters: Sequence[Tensor | None], settings: RowSettings, layout: ParamLayout, y: Tensor
) -> None:
    if settings.variant == "softmax":
        rows.forward(_SOFTMAX, x, parameters, settings, layout, y)
        return
    (x_rows, stride), width = as_rows(x), x.shape[-1]
    thresholds = x.new_empty((x.numel() // width, SLOTS.value), dtype=torch.float32)
    block = min(4096, power_of_two(width))
    launch(
        _thresholds, (len(thresholds),), x_rows, thresholds, stride, width, block, num_warps=warps(block, 16)
    )
    rows.run_formula(_SPARSEMAX, layout, settings.eps, settings.offset, x, parameters, y=y, level0=thresholds)


def backward(
    y: Tensor, dy: Tensor, parameters: Sequence[Tensor | None], settings: RowSettings, layout: ParamLayout,
    dx: Tensor | None, gradients: Sequence[Tensor | None],
) -> None:  # fmt: skip
    rows.backward(_BACKWARD[settings.variant], y, dy, parameters, settings, layout, dx, gradients)
