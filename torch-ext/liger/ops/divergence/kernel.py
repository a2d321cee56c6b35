"""Divergences that are sums over elements, and their gradients. The formulas are in the reference.

One pass reads both tensors, and writes whichever of the loss and the gradients is wanted.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.elementary import exp_of_any_size, fast_suffices, log
from ...core.kernels.launch import as_long_rows, cdiv, launch, power_of_two, warps
from ...core.kernels.tiles import row_and_columns, row_start
from ...core.tensors import Maybe
from .reference import Measure


def constants(measure: Measure) -> tuple[float, float, float]:
    """β, 1 - β and eps. Formed in fp32, the second would lose digits near β = 1."""
    return measure.beta, 1 - measure.beta, measure.eps


@triton.jit
def _log_kl(a: tl.tensor, b: tl.tensor, FAST: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    p = exp_of_any_size(b, FAST)
    loss = tl.where((p == 0) & (a == a), 0.0, p * (b - a))  # 0 * inf is 0 here; a NaN stays
    return loss, -p, loss + p


@triton.jit
def pointwise(
    a: tl.tensor, b: tl.tensor, numbers: tl.tensor, KIND: tl.constexpr, FAST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each element's loss, and its derivatives with respect to a and b. `numbers` is `constants`."""
    beta, complement, eps = numbers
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
        # Relative to the larger of the two, the mixture never underflows.
        a = tl.where(a < -1e30, -1e30, a)
        b = tl.where(b < -1e30, -1e30, b)
        gap = a - b
        top = exp_of_any_size(tl.maximum(a, b), FAST)
        ratio = exp_of_any_size(-tl.abs(gap), FAST)
        q = complement * tl.where(gap < 0, ratio, 1.0)
        p = beta * tl.where(gap < 0, 1.0, ratio)
        mixture = tl.where(gap == 0, 0.0, log(p + q, FAST))
        da = top * q * (tl.minimum(gap, 0.0) - mixture)
        db = top * p * (-tl.maximum(gap, 0.0) - mixture)
        loss = da + db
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
    numbers: tl.tensor,
    KIND: tl.constexpr,
    REDUCE: tl.constexpr,
    FAST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """With REDUCE, `losses` gets one sum for each program, and `upstream` is a scalar."""
    row, cols = row_and_columns(tl.program_id(0), width, BLOCK, tl.int64)
    mask = cols < width
    out = row * width + cols
    xs = tl.load(row_start(a, row) + cols, mask, other=0.0).to(tl.float32)
    ys = tl.load(row_start(b, row) + cols, mask, other=0.0).to(tl.float32)
    factor = tl.load(factors + row)
    ignored = factor == 0
    loss, dxs, dys = pointwise(xs, ys, numbers, KIND, FAST)  # a = b = 0 has no loss of any kind
    if losses is not None:
        if REDUCE:
            tl.store(losses + tl.program_id(0), tl.where(ignored, 0.0, factor * tl.sum(loss)))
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
    upstream: Maybe,
    needs: list[bool],
    reduce: bool,
    measure: Measure,
    loss: Maybe,
    da: Maybe,
    db: Maybe,
) -> None:
    width = a.shape[-1]
    most, per_thread = (4096, 32) if measure.kind == "jsd" else (1024, 8)  # JSD is bound by arithmetic
    block = min(most, power_of_two(width))
    programs = len(factors) * cdiv(width, block)
    losses = loss.new_empty(programs) if reduce and loss is not None else loss
    launch(
        _divergence, (programs,),
        as_long_rows(a), as_long_rows(b), factors,
        upstream if reduce or upstream is None else as_long_rows(upstream),
        losses, da, db, width, constants(measure), measure.kind, reduce,
        fast_suffices(a), block, num_warps=warps(block, per_thread),
    )  # fmt: skip
    if reduce and losses is not None:
        torch.sum(losses, 0, out=loss)
