"""y = w₃ rms_norm(x³) + w₂ rms_norm(x²) + w₁ rms_norm(x) + b, as a formula for the row kernel.

All seven reductions are sums that depend on no other, so they are one level. The three that y depends on take
the first three slots. dx needs the weights' gradients of each row anyway, so the parameters are of the kind
"reduced_scalar", whose terms are those sums.
"""

from __future__ import annotations

from functools import partial

import triton
import triton.language as tl

from ..norm.kernel import reciprocal_std
from ..rows import launch as rows
from ..rows.kernel import Reductions, Tile, row_sum
from ..rows.launch import Formula
from .reference import KINDS


@triton.jit
def _poly_norm(
    xs: tl.tensor, dys: tl.tensor, parameters: tl.tensor, tile: Tile, reductions: Reductions,
    OPTIONS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    w3, w2, w1, b = parameters
    inv_width, square = 1.0 / tile.width, xs * xs
    cube = square * xs
    eps, row_mask = tile.eps, tile.row_mask
    r3 = reciprocal_std(row_sum(cube * cube, reductions, LEVEL=0, SLOT=0) * inv_width, eps, row_mask)
    r2 = reciprocal_std(row_sum(square * square, reductions, LEVEL=0, SLOT=1) * inv_width, eps, row_mask)
    r1 = reciprocal_std(row_sum(square, reductions, LEVEL=0, SLOT=2) * inv_width, eps, row_mask)
    dw3 = row_sum(dys * cube, reductions, LEVEL=0, SLOT=3) * r3
    dw2 = row_sum(dys * square, reductions, LEVEL=0, SLOT=4) * r2
    dw1 = row_sum(dys * xs, reductions, LEVEL=0, SLOT=5) * r1
    # Within a row, y and dx are polynomials in x, which Horner's rule evaluates. Term by term, the kernel
    # would be compute-bound. The coefficients c are those of y, and e those of the gradient via the rstds.
    c3, c2, c1 = w3 * r3, w2 * r2, w1 * r1
    e3, e2, e1 = 3 * c3 * r3 * dw3 * inv_width, 2 * c2 * r2 * dw2 * inv_width, c1 * r1 * dw1 * inv_width
    ys = ((c3 * xs + c2) * xs + c1) * xs + (0.0 if b is None else b)
    dxs = ((3 * c3 * xs + 2 * c2) * xs + c1) * dys - ((e3 * square + e2) * square + e1) * xs
    return ys, dxs, (dw3, dw2, dw1, row_sum(dys, reductions, LEVEL=0, SLOT=6))


_FORMULA = Formula(_poly_norm, KINDS, reductions=("sum",))
forward, backward = partial(rows.forward, _FORMULA), partial(rows.backward, _FORMULA)
