"""y = ((x - mean) * rstd * (offset + w) + b) * (1 + scale) + shift, with rstd = (variance + eps)^-½ in fp32.

LayerNorm and GroupNorm set `center`. Without it the mean is taken as 0, which is RMSNorm. Backward
recomputes the statistics from x, which it reads anyway:

    dx = rstd * (g - mean(g) - n * mean(g * n)), for the normed x, n, and its gradient g.

`rstd_of`, `times_gain` and `through_norm` are this mathematics for every kernel that has a norm in it. The
caller supplies the means, since how a row is reduced depends on how that kernel holds it.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.tiles import rounded
from ...core.tensors import Maybe
from ..rows.kernel import Reductions, Tile, row_sum
from ..rows.launch import NO_FP8, Formula, run
from ..rows.reference import Kinds, ParamLayout
from .reference import NormSettings

_LAYOUT = ParamLayout()


class _Options(NamedTuple):
    center: bool
    round_first: bool


@triton.jit
def rstd_of(variance: tl.tensor, eps: tl.tensor, row_mask: tl.tensor = None) -> tl.tensor:
    """Pass `row_mask` wherever rows are summed: with eps = 0, a row past the end would bring 0 * inf."""
    rstd = tl.rsqrt(variance + eps)
    return rstd if row_mask is None else tl.where(row_mask, rstd, 0.0)


@triton.jit
def times_gain(
    normed: tl.tensor, gain: tl.tensor, x: tl.tensor, w: tl.tensor, ROUND_FIRST: tl.constexpr
) -> tl.tensor:
    """With ROUND_FIRST, as Llama does it: both are first rounded to the dtypes that `x` and `w` point to."""
    if ROUND_FIRST:
        normed = rounded(normed, x)
        gain = rounded(gain, w)
    return normed * gain


@triton.jit
def through_norm(g: tl.tensor, normed: tl.tensor, rstd: tl.tensor, projection: tl.tensor) -> tl.tensor:
    """dx from `g`, the (centred) gradient of the normed x. `projection` is mean(g * normed)."""
    return rstd * (g - normed * projection)


@triton.jit
def _norm(
    xs: tl.tensor, dys: tl.tensor, parameters: tl.tensor, tile: Tile, reductions: Reductions,
    OPTIONS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    LEVEL: tl.constexpr = 1 if OPTIONS.center else 0  # of the reductions that need the centred x
    w, b, scale, shift = parameters
    inv_width = 1.0 / tile.width
    gain = 1.0 if w is None else tile.offset + w
    factor = 1.0 if scale is None else 1 + scale
    g = dys * (gain * factor)

    mean_error = 0.0
    if OPTIONS.center:
        # A plain `/` multiplies by a rounded reciprocal, and a constant row would not centre to 0.
        total = row_sum(xs, reductions, LEVEL=0, SLOT=0)
        xs = tl.where(tile.mask, xs - tl.div_rn(total, tl.zeros(total.shape, tl.float32) + tile.width), 0.0)
        # Only fp32 can show the rounding of a large mean. A split row's mean may be an estimate.
        if tile.x.dtype.element_ty == tl.float32 or reductions.level0 is not None:
            mean_error = row_sum(xs, reductions, LEVEL=1, SLOT=1) * inv_width
    variance = tl.abs(row_sum(xs * xs, reductions, LEVEL, SLOT=0) * inv_width - mean_error * mean_error)
    rstd = rstd_of(variance, tile.eps, tile.row_mask)
    gx_mean = row_sum(g * xs, reductions, LEVEL, SLOT=3) * inv_width
    if OPTIONS.center:
        g_mean = row_sum(g, reductions, LEVEL=1, SLOT=4) * inv_width
        xs, gx_mean = xs - mean_error, gx_mean - mean_error * g_mean
        # A lone feature has no gradient, but a fused multiply-add would leave it a residue.
        g = (g - g_mean) * (1.0 if tile.width > 1 else 0.0)
    normed = xs * rstd

    ys = times_gain(normed, gain, tile.x, tile.weight, OPTIONS.round_first)
    ys = (ys if b is None else ys + b) * factor
    product = dys * normed
    terms = (product * factor, dys * factor, product * gain if b is None else product * gain + dys * b, dys)
    return ys if shift is None else ys + shift, through_norm(g, normed, rstd, gx_mean * rstd), terms


@functools.cache
def formula(center: bool, round_first: bool, kinds: Kinds = ("per_column", "per_column")) -> Formula:
    return Formula(
        _norm, kinds, ("sum",) * (1 + center), _Options(center, round_first), estimates_mean=center
    )


def forward(
    x: Tensor, residual: Maybe, weight: Maybe, bias: Maybe, s: NormSettings, y: Maybe, summed: Maybe,
    y_fp8: Maybe = None, y_scales: Maybe = None,
) -> None:  # fmt: skip
    f, fp8 = formula(s.center, s.round_first), (None, None, y_fp8, y_scales)
    run(f, _LAYOUT, s.eps, s.offset, x, (weight, bias), residual=residual, y=y, summed=summed, fp8=fp8)


def backward(
    x: Tensor,
    weight: Maybe,
    bias: Maybe,
    dy: Tensor,
    dsummed: Maybe,
    s: NormSettings,
    needs: list[bool],
    *outputs: Maybe,
) -> None:
    f, (dx, dw, db, y, *fp8) = formula(s.center, s.round_first), outputs
    run(
        f, _LAYOUT, s.eps, s.offset, x, (weight, bias), dy=dy, dsummed=dsummed, y=y, dx=dx,
        gradients=(dw, db), fp8=fp8 or NO_FP8,
    )  # fmt: skip
