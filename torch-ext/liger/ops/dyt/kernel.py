"""y = w tanh(α x) + b as a formula for the row kernel. `ops/rows/kernel.py` has the contract of a formula.

With u = α x and du = dy w (1 - tanh² u), backward is dx = α du, dw = Σ dy tanh u, db = Σ dy and dα = Σ du x.
Forward reads x and writes y. Backward reads x and dy, recomputes the tanh, and writes dx.
"""

from __future__ import annotations

from functools import partial

import triton
import triton.language as tl

from ...core.kernels.elementary import accurate_exp, tanh
from ..rows import launch as rows
from ..rows.kernel import Reductions, Tile
from ..rows.launch import Formula
from .reference import KINDS


@triton.jit
def _dyt(
    xs: tl.tensor, dys: tl.tensor, parameters: tl.tensor, tile: Tile, reductions: Reductions,
    OPTIONS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Forward and backward of one tile. `xs` and `dys` are (ROWS, BLOCK), in fp32.

    Every formula has these six arguments. This one has no reductions and no options, and ignores the last
    two.
    """
    w, b, alpha, _ = parameters  # always four: w and b are (1, BLOCK), alpha is a scalar, and b may be None
    is_fp32: tl.constexpr = tile.x.dtype.element_ty == tl.float32  # the dtype of x in memory

    u = alpha * xs
    e = accurate_exp(-2 * tl.abs(u), FAST=not is_fp32)
    r = 1 / (1 + e)
    # |tanh u| = (1 - e) r. That is half of the arithmetic of `tanh`, and within a tenth of a 16-bit rounding.
    t = tanh(u) if is_fp32 else tl.where(tl.abs(u) < 0.004, u, tl.where(u < 0, e - 1, 1 - e) * r)
    du = dys * (4 * w) * (e * r * r)  # 4 e r² is 1 - t², which would cancel

    ys = t * w if b is None else t * w + b
    dxs = du * alpha
    # The terms of dw, db and dα, which the kernel sums, and 0.0 for the fourth parameter. Each has a factor
    # of `dys`, and so is 0 past the tensor's edges, as it must be.
    return ys, dxs, (dys * t, dys, du * xs, 0.0)


# A formula that calls `row_sum` also declares `reductions=("sum",)`, as in `ops/poly_norm/kernel.py`.
_FORMULA = Formula(_dyt, KINDS)

# `run_on_rows` calls these two by name, on a device with Triton.
forward, backward = partial(rows.forward, _FORMULA), partial(rows.backward, _FORMULA)
