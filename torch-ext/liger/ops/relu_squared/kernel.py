"""y = max(x, 0)², as a formula for the row kernel."""

from __future__ import annotations

from functools import partial

import triton
import triton.language as tl

from ..rows import launch as rows
from ..rows.kernel import Reductions, Tile
from ..rows.launch import Formula
from .reference import KINDS


@triton.jit
def _relu_squared(
    xs: tl.tensor, dys: tl.tensor, parameters: tl.tensor, tile: Tile, reductions: Reductions,
    OPTIONS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    positive = tl.where(xs <= 0, 0.0, xs)  # unlike `tl.maximum`, this propagates NaN
    return positive * positive, tl.where(xs <= 0, 0.0, 2 * xs * dys), (0.0, 0.0, 0.0, 0.0)


_FORMULA = Formula(_relu_squared, KINDS)
forward, backward = partial(rows.forward, _FORMULA), partial(rows.backward, _FORMULA)
