"""The elementwise divergences in Triton. `reference.py` has the formulas.

The LM head's distillation kernel reuses `pointwise` and `jensen_shannon`. In both, FAST allows the hardware's
approximate exp and log, and EXACT selects the formulas that avoid cancellation.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.elementary import accurate_exp, allows_fast_math, log, log_ratio, tanh
from ...core.kernels.launch import cdiv, launch, power_of_two, strided_rows, warps
from ...core.kernels.tiles import row_and_columns, row_start
from .reference import DivergenceSpec


def kernel_parameters(measure: DivergenceSpec) -> tuple[float, float, float]:
    """(β, 1 - β, eps). The host subtracts, because in fp32 1 - β would lose digits near β = 1."""
    return measure.beta, 1 - measure.beta, measure.eps


def needs_exact(measure: DivergenceSpec, dtype: torch.dtype) -> bool:
    """Whether to pay for the formulas that avoid cancellation, given the dtype of the gradient.

    The cheap formulas are off by about 1e-7 of a probability. Rounding to 16 bits hides that, unless β is
    near 0 or 1: the whole JSD is then only of the order of β or 1 - β.
    """
    return dtype == torch.float32 or (measure.kind == "jsd" and not 0.01 <= measure.beta <= 0.99)


@triton.jit
def _log_kl(a: tl.tensor, b: tl.tensor, FAST: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    p = accurate_exp(b, FAST)
    loss = tl.where((p == 0) & (a == a), 0.0, p * (b - a))  # 0 * inf is 0 here; a NaN propagates
    return loss, -p, loss + p


@triton.jit
def clamp_min(x: tl.tensor, floor: tl.constexpr) -> tl.tensor:
    """max(x, floor). Unlike with `tl.maximum`, a NaN propagates."""
    return tl.where(x < floor, floor, x)


@triton.jit
def jensen_shannon(
    larger: tl.tensor, gap: tl.tensor, parameters: tl.tensor, FAST: tl.constexpr, EXACT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`pointwise` for "jsd", from max(log q, log p) and a finite gap = log q - log p.

    q, p and their mixture m are taken relative to the larger of the two, so m never underflows.
    """
    beta, complement, _ = parameters
    larger_probability = accurate_exp(larger, FAST)
    ratio = accurate_exp(-tl.abs(gap), FAST)
    q, p = tl.where(gap < 0, ratio, 1.0), tl.where(gap < 0, 1.0, ratio)
    q_share, p_share = complement * q, beta * p
    m = q_share + p_share
    log_m = tl.where(gap == 0, 0.0, log(m, FAST))
    log_q_over_m, log_p_over_m = tl.minimum(gap, 0.0) - log_m, -tl.maximum(gap, 0.0) - log_m
    if EXACT:
        difference = (1 + ratio) * tanh(0.5 * gap)  # q - p
        log_q_over_m = log_ratio(beta * difference, q + m, log_q_over_m)
        log_p_over_m = log_ratio(-complement * difference, p + m, log_p_over_m)
    da, db = larger_probability * q_share * log_q_over_m, larger_probability * p_share * log_p_over_m
    return da + db, da, db


@triton.jit
def pointwise(
    a: tl.tensor,
    b: tl.tensor,
    parameters: tl.tensor,
    KIND: tl.constexpr,
    FAST: tl.constexpr,
    EXACT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each element's loss, and its derivatives with respect to a and b. See `kernel_parameters`."""
    eps = parameters[2]
    if KIND == "kl":
        gap = log(tl.maximum(b, eps), FAST) - a
        loss = tl.where((b == 0) & (a == a), 0.0, b * gap)
        da = -b
        db = gap + (b >= eps).to(tl.float32)
    elif KIND == "log_kl":
        loss, da, db = _log_kl(a, b, FAST)
    elif KIND == "reverse_log_kl":
        loss, db, da = _log_kl(b, a, FAST)
    elif KIND == "tvd":
        gap = a - b
        loss = 0.5 * tl.abs(gap)
        da = tl.where(gap > 0, 0.5, tl.where(gap < 0, -0.5, gap))
        db = -da
    else:
        a, b = clamp_min(a, -1e30), clamp_min(b, -1e30)
        loss, da, db = jensen_shannon(tl.maximum(a, b), a - b, parameters, FAST, EXACT)
    return loss, da, db


@triton.jit
def _divergence(
    a: tl.tensor,
    b: tl.tensor,
    factors: tl.tensor,
    upstream: tl.tensor,
    losses: tl.tensor,
    da: tl.tensor,
    db: tl.tensor,
    width: tl.tensor,
    parameters: tl.tensor,
    KIND: tl.constexpr,
    REDUCE: tl.constexpr,
    FAST: tl.constexpr,
    EXACT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """losses = factor * pointwise(a, b), and its gradients da and db times `upstream`.

    Reads a and b once, and writes whichever outputs are not None. A program takes one block of a row. With
    REDUCE, `losses` gets one partial sum for each program, and `upstream` is a scalar.
    """
    row, cols = row_and_columns(tl.program_id(0), width, BLOCK, tl.int64)
    mask = cols < width
    out = row * width + cols
    xs = tl.load(row_start(a, row) + cols, mask, other=0.0).to(tl.float32)
    ys = tl.load(row_start(b, row) + cols, mask, other=0.0).to(tl.float32)
    factor = tl.load(factors + row)
    ignored = factor == 0
    # Masked elements have a = b = 0, and so no loss.
    loss, dxs, dys = pointwise(xs, ys, parameters, KIND, FAST, EXACT)
    if losses is not None:
        if REDUCE:
            loss = tl.sum(loss)
        if KIND == "jsd":  # its terms can be negative only through rounding
            loss = clamp_min(loss, 0.0)
        if REDUCE:
            tl.store(losses + tl.program_id(0), tl.where(ignored, 0.0, factor * loss))
        else:
            tl.store(losses + out, tl.where(ignored, 0.0, loss), mask)
    if upstream is not None:
        factor = factor * (tl.load(upstream) if REDUCE else tl.load(row_start(upstream, row) + cols, mask))
    if da is not None:
        tl.store(da + out, tl.where(ignored, 0.0, factor * dxs), mask)
    if db is not None:
        tl.store(db + out, tl.where(ignored, 0.0, factor * dys), mask)


def divergence(
    a: Tensor,
    b: Tensor,
    factors: Tensor,
    upstream: Tensor | None,
    needs: list[bool],
    reduce: bool,
    measure: DivergenceSpec,
    loss: Tensor | None,
    da: Tensor | None,
    db: Tensor | None,
) -> None:
    width = a.shape[-1]
    exact = needs_exact(measure, a.dtype)
    # JSD is compute-bound, and gets larger blocks unless it is exact: that formula has no registers to spare.
    max_block, per_thread = (4096, 32) if measure.kind == "jsd" and not exact else (1024, 8)
    block = min(max_block, power_of_two(width))
    programs = len(factors) * cdiv(width, block)
    losses = loss.new_empty(programs) if reduce and loss is not None else loss
    launch(
        _divergence, (programs,),
        strided_rows(a), strided_rows(b), factors,
        upstream if reduce or upstream is None else strided_rows(upstream),
        losses, da, db, width, kernel_parameters(measure), measure.kind, reduce,
        allows_fast_math(a), exact, block, num_warps=warps(block, per_thread),
    )  # fmt: skip
    if reduce and losses is not None:
        torch.sum(losses, 0, out=loss)
