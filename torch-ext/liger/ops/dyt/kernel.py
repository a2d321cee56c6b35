"""y = w tanh(α x) + b, as a formula for the row kernel."""

from __future__ import annotations

from functools import partial

import triton
import triton.language as tl

from ...core.kernels.elementary import exp_of_any_size, tanh
from ..rows import launch as rows
from ..rows.kernel import Reductions, Tile
from ..rows.launch import Formula
from .reference import KINDS


@triton.jit
def _dyt(
    xs: tl.tensor, dys: tl.tensor, parameters: tl.tensor, tile: Tile, reductions: Reductions,
    OPTIONS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    w, b, alpha, _ = parameters
    u = alpha * xs
    exact: tl.constexpr = tile.x.dtype.element_ty == tl.float32
    e = exp_of_any_size(-2 * tl.abs(u), not exact)
    r = 1 / (1 + e)
    # Half of `tanh`'s arithmetic, and within a tenth of a 16-bit rounding.
    t = tanh(u) if exact else tl.where(tl.abs(u) < 0.004, u, tl.where(u < 0, e - 1, 1 - e) * r)
    g = dys * (4 * w) * (e * r * r)  # 1 - t² would cancel
    return t * w if b is None else t * w + b, g * alpha, (dys * t, dys, g * xs, 0.0)


_FORMULA = Formula(_dyt, KINDS)
forward, backward = partial(rows.forward, _FORMULA), partial(rows.backward, _FORMULA)
