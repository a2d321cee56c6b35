"""y = ((x - mean) * rstd * (offset + w) + b) * (1 + scale) + shift, with rstd = (variance + eps)^-½ in fp32.

LayerNorm and GroupNorm set CENTER. Without it the mean is taken as 0, which is RMSNorm. Backward finds
the statistics again from x, which it holds anyway:

    dx = rstd * (g - mean(g) - n * mean(g * n)), for the normed x, n, and its gradient g.
"""

from __future__ import annotations

import functools

import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.tiles import rounded
from ...core.tensors import Maybe
from ..rows.kernel import total
from ..rows.launch import Formula, run
from ..rows.reference import Kinds, ParamLayout
from .reference import NormSettings

_LAYOUT = ParamLayout()


@triton.jit
def times_gain(
    normed: tl.tensor, gain: tl.tensor, x: tl.tensor, w: tl.tensor, ROUND_FIRST: tl.constexpr
) -> tl.tensor:
    if ROUND_FIRST:
        normed = rounded(normed, x)
        gain = rounded(gain, w)
    return normed * gain


@triton.jit
def _norm(
    xs: tl.tensor, dys: tl.tensor, parameters: tl.tensor, row: tl.tensor, like: tl.tensor,
    numbers: tl.tensor, FLAGS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    CENTER: tl.constexpr = FLAGS[0]
    LEVEL: tl.constexpr = 1 if CENTER else 0
    w, b, scale, shift = parameters
    eps, offset = numbers
    share = 1.0 / row[1]
    gain = 1.0 if w is None else offset + w
    factor = 1.0 if scale is None else 1 + scale
    g = dys * (gain * factor)

    rest = 0.0
    if CENTER:
        # A plain `/` multiplies by a rounded reciprocal, and a constant row would not centre to 0.
        summed = total(xs, row, 0, 0)
        xs = tl.where(row[0], xs - tl.div_rn(summed, tl.zeros(summed.shape, tl.float32) + row[1]), 0.0)
        # Only fp32 can show the rounding of a large mean. A wide row's mean may be a guess.
        if like[0].dtype.element_ty == tl.float32 or row[3] is not None:
            rest = total(xs, row, 1, 1) * share
    rstd = tl.rsqrt(tl.abs(total(xs * xs, row, LEVEL, 0) * share - rest * rest) + eps)
    rstd = tl.where(row[2], rstd, 0.0)  # with eps = 0, a row past the end would bring 0 * inf into dw
    along = total(g * xs, row, LEVEL, 3) * share
    if CENTER:
        g_mean = total(g, row, 1, 4) * share
        xs, along = xs - rest, along - rest * g_mean
        # A lone feature has no gradient, but a fused multiply-add would leave it a residue.
        g = (g - g_mean) * (1.0 if row[1] > 1 else 0.0)
    normed = xs * rstd

    ys = times_gain(normed, gain, like[0], like[1], FLAGS[1])
    ys = (ys if b is None else ys + b) * factor
    product = dys * normed
    shares = (product * factor, dys * factor, product * gain if b is None else product * gain + dys * b, dys)
    return ys if shift is None else ys + shift, rstd * (g - normed * (along * rstd)), shares


@functools.cache
def formula(center: bool, round_first: bool, kinds: Kinds = ("per_column", "per_column")) -> Formula:
    return Formula(_norm, kinds, ("sum",) * (1 + center), (center, round_first), estimates_mean=center)


def forward(
    x: Tensor, residual: Maybe, weight: Maybe, bias: Maybe, s: NormSettings, y: Tensor, summed: Maybe
) -> None:
    f = formula(s.center, s.round_first)
    run(f, _LAYOUT, s.eps, s.offset, x, (weight, bias), residual=residual, y=y, summed=summed)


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
    f, (dx, dw, db, y) = formula(s.center, s.round_first), outputs
    run(
        f, _LAYOUT, s.eps, s.offset, x, (weight, bias), dy=dy, dsummed=dsummed, y=y, dx=dx, gradients=(dw, db)
    )
