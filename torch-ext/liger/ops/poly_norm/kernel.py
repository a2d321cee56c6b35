"""y = w₃ rms_norm(x³) + w₂ rms_norm(x²) + w₁ rms_norm(x) + b, as a formula for the row kernel."""

from __future__ import annotations

from functools import partial

import triton
import triton.language as tl

from ..rows import launch as rows
from ..rows.kernel import total
from ..rows.launch import Formula
from .reference import KINDS


@triton.jit
def _poly_norm(
    xs: tl.tensor, dys: tl.tensor, parameters: tl.tensor, row: tl.tensor, like: tl.tensor,
    numbers: tl.tensor, FLAGS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    w3, w2, w1, b = parameters
    share, square = 1.0 / row[1], xs * xs
    cube = square * xs
    r3 = tl.where(row[2], tl.rsqrt(total(cube * cube, row, 0, 0) * share + numbers[0]), 0.0)
    r2 = tl.where(row[2], tl.rsqrt(total(square * square, row, 0, 1) * share + numbers[0]), 0.0)
    r1 = tl.where(row[2], tl.rsqrt(total(square, row, 0, 2) * share + numbers[0]), 0.0)
    dw3 = total(dys * cube, row, 0, 3) * r3
    dw2 = total(dys * square, row, 0, 4) * r2
    dw1 = total(dys * xs, row, 0, 5) * r1
    # As polynomials with each row's coefficients: arithmetic, not memory, would bound it otherwise.
    c3, c2, c1 = w3 * r3, w2 * r2, w1 * r1
    e3, e2, e1 = 3 * c3 * r3 * dw3 * share, 2 * c2 * r2 * dw2 * share, c1 * r1 * dw1 * share
    ys = ((c3 * xs + c2) * xs + c1) * xs + (0.0 if b is None else b)
    dxs = ((3 * c3 * xs + 2 * c2) * xs + c1) * dys - ((e3 * square + e2) * square + e1) * xs
    return ys, dxs, (dw3, dw2, dw1, total(dys, row, 0, 6))


_FORMULA = Formula(_poly_norm, KINDS, reductions=("sum",))
forward, backward = partial(rows.forward, _FORMULA), partial(rows.backward, _FORMULA)
