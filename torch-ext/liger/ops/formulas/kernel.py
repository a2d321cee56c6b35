"""The smaller ops over rows, as formulas for `rows/`. The reference has their mathematics."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.elementary import exp_of_any_size, tanh
from ...core.kernels.launch import as_rows, launch, power_of_two, warps
from ...core.tensors import Maybe
from ..norm import kernel as norm
from ..norm.reference import NormSettings
from ..rows.kernel import SLOTS, total
from ..rows.launch import Formula, run
from ..rows.reference import ParamLayout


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


@triton.jit
def _dyt(
    xs: tl.tensor, dys: tl.tensor, parameters: tl.tensor, row: tl.tensor, like: tl.tensor,
    numbers: tl.tensor, FLAGS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    w, b, alpha, _ = parameters
    u = alpha * xs
    exact: tl.constexpr = like[0].dtype.element_ty == tl.float32
    e = exp_of_any_size(-2 * tl.abs(u), not exact)
    r = 1 / (1 + e)
    # Half of `tanh`'s arithmetic, and within a tenth of a 16-bit rounding.
    t = tanh(u) if exact else tl.where(tl.abs(u) < 0.004, u, tl.where(u < 0, e - 1, 1 - e) * r)
    g = dys * (4 * w) * (e * r * r)  # 1 - t² would cancel
    return t * w if b is None else t * w + b, g * alpha, (dys * t, dys, g * xs, 0.0)


@triton.jit
def _relu_squared(
    xs: tl.tensor, dys: tl.tensor, parameters: tl.tensor, row: tl.tensor, like: tl.tensor,
    numbers: tl.tensor, FLAGS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    positive = tl.where(xs <= 0, 0.0, xs)  # a NaN stays
    return positive * positive, tl.where(xs <= 0, 0.0, 2 * xs * dys), (0.0, 0.0, 0.0, 0.0)


@triton.jit
def _simplex(
    xs: tl.tensor, dys: tl.tensor, parameters: tl.tensor, row: tl.tensor, like: tl.tensor,
    numbers: tl.tensor, FLAGS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Softmax and sparsemax. Their backward gets their output as `xs`."""
    if FLAGS[0] == "softmax":
        xs = tl.where(row[0], xs, -float("inf"))
        e = exp_of_any_size(xs - total(xs, row, 0, 0, True), like[0].dtype.element_ty != tl.float32)
        result = e * (1 / total(e, row, 1, 0))
    elif FLAGS[0] == "sparsemax":
        above = xs - total(xs, row, 0, 0) - total(xs, row, 0, 1)  # both sums are `_thresholds`'
        result = tl.where(above <= 0, 0.0, above)
    elif FLAGS[0] == "softmax backward":
        result = xs * (dys - total(xs * dys, row, 0, 0))
    else:
        support = tl.where(xs > 0, 1.0, xs)
        result = support * (dys - tl.div_rn(total(support * dys, row, 0, 0), total(support, row, 0, 1)))
    return result, result, (0.0, 0.0, 0.0, 0.0)


@triton.jit
def _thresholds(
    x: tl.tensor, out: tl.tensor, stride: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """A row's maximum, and the τ below it at which Σ max(x - maximum - τ, 0) = 1.

    Newton's method from -1 shrinks the support at each step, and is exact once that stays the same.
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
    support, before = tl.cast(width, tl.int32) + 1, tl.cast(width, tl.int32) + 2
    while support < before:
        sums, counts = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
        for start in range(0, width, BLOCK):
            z = tl.load(x + start + cols, start + cols < width, other=-float("inf")).to(tl.float32) - peak
            sums += tl.where(z <= tau, 0.0, z)
            counts += tl.where(z <= tau, 0, 1)
        before, support = support, tl.sum(counts)
        tau = tl.div_rn(tl.sum(sums) - 1, support.to(tl.float32))  # exact for a value on the threshold
    tl.store(out + row * SLOTS, peak)
    tl.store(out + row * SLOTS + 1, tau)


#: The others are norms.
_FORWARD = {
    "poly_norm": Formula(_poly_norm, ("sum",)),
    "dyt": Formula(_dyt, ()),
    "relu_squared": Formula(_relu_squared, ()),
    "softmax": Formula(_simplex, ("amax", "sum"), ("softmax",)),
    "sparsemax": Formula(_simplex, (), ("sparsemax",)),
}
_BACKWARD = {
    **_FORWARD,
    **{name: Formula(_simplex, ("sum",), (f"{name} backward",)) for name in ("softmax", "sparsemax")},
}


def forward(
    x: Tensor, parameters: list[Maybe], name: str, s: NormSettings, layout: ParamLayout, y: Tensor
) -> None:
    f, known = _FORWARD.get(name) or norm.formula(s.center, s.round_first), None
    if name == "sparsemax":
        (rows, stride), width = as_rows(x), x.shape[-1]
        known = x.new_empty((x.numel() // width, SLOTS.value), dtype=torch.float32)
        block = min(4096, power_of_two(width))
        launch(_thresholds, (len(known),), rows, known, stride, width, block, num_warps=warps(block, 16))
    run(f, layout, (s.eps, s.offset), (x, None, None, None), parameters, (y, None, None), known=known)


def backward(
    x: Tensor,
    dy: Tensor,
    parameters: list[Maybe],
    name: str,
    s: NormSettings,
    layout: ParamLayout,
    dtype: torch.dtype,
    needs: list[bool],
    dx: Maybe,
    *gradients: Maybe,
) -> None:
    f = _BACKWARD.get(name) or norm.formula(s.center, s.round_first)
    run(f, layout, (s.eps, s.offset), (x, None, dy, None), parameters, (None, None, dx), gradients)
