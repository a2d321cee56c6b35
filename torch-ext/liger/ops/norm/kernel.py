"""y = ((x - mean) * rstd * (offset + w) + b) * (1 + scale) + shift, with rstd = (variance + eps)^-½ in fp32.

This one formula for the row kernel is RMSNorm, LayerNorm, GroupNorm and the modulated RMSNorm. LayerNorm and
GroupNorm set `center`; without it the mean is taken as 0. Each of w, b, scale and shift may be None.

Forward reads x and writes y, and saves no statistics: backward recomputes them from x, which it reads anyway.
With n for the normalised x and g for the gradient of n,

    dx = rstd * (g - mean(g) - n * mean(g * n)), where mean(g) is left out without `center`.

Every other kernel that contains a norm shares this mathematics, through `reciprocal_std`, `apply_gain` and
`norm_input_gradient`. The caller supplies the means, since a reduction depends on how a kernel holds a row.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.tiles import rounded
from ..rows.kernel import Reductions, Tile, row_sum
from ..rows.launch import NO_FP8, Formula, Fp8Outputs, run_formula
from ..rows.reference import ParamKinds, ParamLayout
from .reference import NormSettings

_LAYOUT = ParamLayout()


class _NormOptions(NamedTuple):
    """The fields of `NormSettings` that are compile-time constants."""

    center: bool
    round_first: bool


@triton.jit
def reciprocal_std(variance: tl.tensor, eps: tl.tensor, row_mask: tl.tensor = None) -> tl.tensor:
    """rstd = (variance + eps)^-½, and 0 outside `row_mask`.

    A kernel that sums over rows must pass the mask: with eps = 0, a masked row would add 0 * inf = NaN.
    """
    rstd = tl.rsqrt(variance + eps)
    return rstd if row_mask is None else tl.where(row_mask, rstd, 0.0)


@triton.jit
def apply_gain(
    normed: tl.tensor, gain: tl.tensor, x: tl.tensor, w: tl.tensor, ROUND_FIRST: tl.constexpr
) -> tl.tensor:
    """normed * gain. With ROUND_FIRST, as in Llama, each is rounded to the dtype `x` or `w` points to."""
    if ROUND_FIRST:
        normed = rounded(normed, x)
        gain = rounded(gain, w)
    return normed * gain


@triton.jit
def norm_input_gradient(g: tl.tensor, normed: tl.tensor, rstd: tl.tensor, projection: tl.tensor) -> tl.tensor:
    """dx from `g`, the gradient of `normed`, centred if x was. `projection` is mean(g * normed)."""
    return rstd * (g - normed * projection)


@triton.jit
def _norm(
    xs: tl.tensor, dys: tl.tensor, parameters: tl.tensor, tile: Tile, reductions: Reductions,
    OPTIONS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    LEVEL: tl.constexpr = 1 if OPTIONS.center else 0  # of the reductions over the centred x
    w, b, scale, shift = parameters
    inv_width = 1.0 / tile.width
    gain = 1.0 if w is None else tile.offset + w
    factor = 1.0 if scale is None else 1 + scale
    g = dys * (gain * factor)  # the gradient of the normalised x

    mean_error = 0.0
    if OPTIONS.center:
        # A plain `/` multiplies by a rounded reciprocal, and a constant row would not centre to 0.
        total = row_sum(xs, reductions, LEVEL=0, SLOT=0)
        xs = tl.where(tile.mask, xs - tl.div_rn(total, tl.zeros(total.shape, tl.float32) + tile.width), 0.0)
        # Measure what is left of the mean, and correct for it. That matters in fp32, where the rounding of a
        # large mean shows, and for a split row, whose mean may be only an estimate.
        if tile.x.dtype.element_ty == tl.float32 or reductions.level0 is not None:
            mean_error = row_sum(xs, reductions, LEVEL=1, SLOT=1) * inv_width
    variance = tl.abs(row_sum(xs * xs, reductions, LEVEL, SLOT=0) * inv_width - mean_error * mean_error)
    rstd = reciprocal_std(variance, tile.eps, tile.row_mask)
    gx_mean = row_sum(g * xs, reductions, LEVEL, SLOT=3) * inv_width
    if OPTIONS.center:
        g_mean = row_sum(g, reductions, LEVEL=1, SLOT=4) * inv_width
        xs, gx_mean = xs - mean_error, gx_mean - mean_error * g_mean
        # With a single feature dx is exactly 0, but a fused multiply-add would leave a rounding error.
        g = (g - g_mean) * (1.0 if tile.width > 1 else 0.0)
    normed = xs * rstd

    ys = apply_gain(normed, gain, tile.x, tile.weight, OPTIONS.round_first)
    ys = (ys if b is None else ys + b) * factor
    product = dys * normed
    terms = (product * factor, dys * factor, product * gain if b is None else product * gain + dys * b, dys)
    ys = ys if shift is None else ys + shift
    return ys, norm_input_gradient(g, normed, rstd, gx_mean * rstd), terms


@functools.cache
def norm_formula(center: bool, round_first: bool, kinds: ParamKinds = ("per_column",) * 2) -> Formula:
    """`kinds` are those of w and b, or of w, b, scale and shift."""
    options = _NormOptions(center, round_first)
    return Formula(_norm, kinds, ("sum", "sum") if center else ("sum",), options, estimates_mean=center)


def forward(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, settings: NormSettings,
    y: Tensor | None, summed: Tensor | None, y_fp8: Tensor | None = None, y_scales: Tensor | None = None,
) -> None:  # fmt: skip
    """Fills the outputs of `op.forward`. `ops/fp8/producers.py` also asks for y in FP8."""
    _, round_first, eps, offset, center = settings
    fp8 = NO_FP8 if y_fp8 is None else Fp8Outputs(y=y_fp8, y_scales=y_scales)
    run_formula(
        norm_formula(center, round_first), _LAYOUT, eps, offset, x, (weight, bias),
        residual=residual, y=y, summed=summed, fp8=fp8,
    )  # fmt: skip


def backward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, dy: Tensor, dsummed: Tensor | None,
    settings: NormSettings, needs: list[bool], dx: Tensor | None, dweight: Tensor | None,
    dbias: Tensor | None, y: Tensor | None, *fp8: Tensor | None,
) -> None:  # fmt: skip
    """Fills the outputs of `op.backward`. `fp8` is empty, or the fields of `Fp8Outputs`."""
    _, round_first, eps, offset, center = settings
    run_formula(
        norm_formula(center, round_first), _LAYOUT, eps, offset, x, (weight, bias),
        dy=dy, dsummed=dsummed, y=y, dx=dx, gradients=(dweight, dbias),
        fp8=Fp8Outputs(*fp8) if fp8 else NO_FP8,
    )  # fmt: skip
