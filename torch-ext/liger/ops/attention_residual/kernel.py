"""See the reference. A program holds a token's whole row, and reads each source once, each way.

Forward keeps a running softmax. Backward gets the softmax's mean term from y, so it needs no second pass.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.elementary import exp_of_any_size
from ...core.kernels.launch import as_rows, dense_rows, hardware, launch_often, power_of_two, warps
from ...core.kernels.tiles import partials, rounded, sum_partials
from ...core.tensors import Maybe


class Tiling(NamedTuple):
    warps: int
    stages: int
    resident: int  # in backward, the programs for each processor


@triton.jit(do_not_specialize=["count", "tokens"])
def _attend_sources(
    sources: tl.tensor, query: tl.tensor, weight: tl.tensor, y: tl.tensor, lost: tl.tensor,
    statistics: tl.tensor, count: tl.tensor, tokens: tl.tensor, strides: tl.tuple, width: tl.tensor,
    eps: tl.tensor, BLOCK: tl.constexpr, COUNT_BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    token, cols, slots = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, COUNT_BLOCK)
    inside, plane = cols < width, count.to(tl.int64) * tokens
    q, w = tl.load(query + cols, inside, other=0.0).to(tl.float32), tl.load(weight + cols, inside, other=0.0)
    FAST: tl.constexpr = lost is not None  # in 16 bits
    share_of_each = tl.div_rn(1.0, tl.cast(width, tl.float32))
    total, peak, norm = tl.zeros((BLOCK,), tl.float32), -float("inf"), 0.0
    scores = tl.full((COUNT_BLOCK,), -float("inf"), tl.float32)
    for i in tl.range(count, num_stages=STAGES):
        source = tl.cast(i, tl.int64)
        v = tl.load(sources + source * strides[0] + token * strides[1] + cols, inside, other=0.0).to(
            tl.float32
        )
        squares = tl.sum(v * v) * share_of_each + eps
        factor = tl.rsqrt(squares) if FAST else tl.div_rn(1.0, tl.sqrt_rn(squares))
        key = rounded(v * factor, sources) * w.to(tl.float32)
        if w.dtype == sources.dtype.element_ty:
            key = rounded(key, sources)
        score = tl.sum(key * q)
        highest = tl.maximum(peak, score)
        old, new = exp_of_any_size(peak - highest, FAST), exp_of_any_size(score - highest, FAST)
        total, norm, peak = total * old + new * v, norm * old + new, highest
        scores = tl.where(slots == i, score, scores)
        tl.store(statistics + source * tokens + token, factor)
    total *= tl.div_rn(1.0, norm)
    tl.store(y + token * width + cols, total, inside)
    if lost is not None:
        tl.store(lost + token * width + cols, total - rounded(total, y), inside)
    own = statistics + slots.to(tl.int64) * tokens + token
    tl.store(own + plane, scores, slots < count)
    tl.store(own + 2 * plane, exp_of_any_size(scores - peak, False) * tl.div_rn(1.0, norm), slots < count)


@triton.jit(do_not_specialize=["count", "tokens"])
def _attend_sources_backward(
    sources: tl.tensor, direction: tl.tensor, y: tl.tensor, lost: tl.tensor, statistics: tl.tensor,
    dy: tl.tensor, dsources: tl.tensor, ddirection: tl.tensor,
    count: tl.tensor, tokens: tl.tensor, strides: tl.tuple, dy_stride: tl.tensor, width: tl.tensor,
    BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Persistent. `ddirection` gets each program's share."""
    cols = tl.arange(0, BLOCK)
    inside, plane = cols < width, count.to(tl.int64) * tokens
    w, dw = tl.load(direction + cols, inside, other=0.0), tl.zeros((BLOCK,), tl.float32)
    for index in range(tl.program_id(0), tokens, tl.num_programs(0)):
        token = tl.cast(index, tl.int64)
        d = tl.load(dy + token * dy_stride + cols, inside, other=0.0).to(tl.float32)
        mean = tl.load(y + token * width + cols, inside, other=0.0).to(tl.float32)
        if lost is not None:
            mean += tl.load(lost + token * width + cols, inside, other=0.0).to(tl.float32)
        for i in tl.range(count, num_stages=STAGES):
            source = tl.cast(i, tl.int64)
            start, own = sources + source * strides[0] + token * strides[1], source * tokens + token
            v = tl.load(start + cols, inside, other=0.0).to(tl.float32)
            factor, score = tl.load(statistics + own), tl.load(statistics + plane + own)
            share = tl.load(statistics + 2 * plane + own)
            slope = share * factor * tl.sum((v - mean) * d)
            dw += slope * v
            if dsources is not None:
                dv = share * d + slope * w - (slope * factor * score / width) * v
                tl.store(dsources + own * width + cols, dv, inside)
    if ddirection is not None:
        tl.store(ddirection + tl.program_id(0).to(tl.int64) * width + cols, dw, inside)


def tiling(block: int, itemsize: int, backward: bool) -> Tiling:
    """The rows that are loaded ahead take at most 48 KB of shared memory."""
    ahead = min(3, (48 << 10) // (block * itemsize))
    return Tiling(warps(block, 16 if backward else 32), 1 + ahead, max(1, min(16, 8192 // block)))


def forward(
    sources: Tensor, query: Tensor, weight: Tensor, eps: float, y: Tensor, lost: Maybe, statistics: Tensor
) -> None:
    sources, (count, tokens, width) = dense_rows(sources), sources.shape
    block = power_of_two(width)
    t = tiling(block, sources.itemsize, backward=False)
    launch_often(
        _attend_sources, (tokens,), (sources, query.contiguous(), weight.contiguous(), y, lost, statistics),
        count, tokens, sources.stride()[:2], width, eps, block, max(32, power_of_two(count)), t.stages,
        num_warps=t.warps,
    )  # fmt: skip


def backward(
    sources: Tensor, direction: Tensor, y: Tensor, lost: Maybe, statistics: Tensor, dy: Tensor,
    dsources: Maybe, ddirection: Maybe,
) -> None:  # fmt: skip
    sources, (count, tokens, width) = dense_rows(sources), sources.shape
    block, (dy, dy_stride) = power_of_two(width), as_rows(dy)
    t = tiling(block, sources.itemsize, backward=True)
    programs = min(tokens, t.resident * hardware(dy.device).processors)
    shares = partials(programs, ddirection)
    launch_often(
        _attend_sources_backward, (programs,),
        (sources, direction, y, lost, statistics, dy, dsources, shares),
        count, tokens, sources.stride()[:2], dy_stride, width, block, t.stages, num_warps=t.warps,
    )  # fmt: skip
    sum_partials(shares, ddirection)
