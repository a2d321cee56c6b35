"""y = Σ pᵢ vᵢ over a token's sources vᵢ, where p = softmax(query · rms_norm(vᵢ, weight)).

A program holds a token's whole row in registers, and loops over the sources. Forward reads each source once,
with an online softmax, and writes y. Backward reads each source, y and dy once, and writes each source's
gradient. The softmax's gradient needs Σ pᵢ (vᵢ · dy), which is y · dy, so there is no second pass.

`reference.py` describes the tensors.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.elementary import accurate_exp
from ...core.kernels.launch import as_rows, dense_rows, hardware, launch_cached, power_of_two, warps
from ...core.kernels.tiles import partials, rounded, sum_partials


class _Tiling(NamedTuple):
    warps: int
    stages: int  # of the software pipeline over the sources
    programs_per_processor: int  # of backward, which is persistent


@triton.jit(do_not_specialize=["count", "tokens"])
def _attend_sources(
    sources: tl.tensor, query: tl.tensor, weight: tl.tensor, y: tl.tensor, y_error: tl.tensor,
    statistics: tl.tensor, count: tl.tensor, tokens: tl.tensor, strides: tl.tuple, width: tl.tensor,
    eps: tl.tensor, BLOCK: tl.constexpr, COUNT_BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one token. `y_error` and `statistics` may be None."""
    token, cols, slots = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, COUNT_BLOCK)
    mask, plane = cols < width, count.to(tl.int64) * tokens  # `plane` is the stride between the statistics
    q, w = tl.load(query + cols, mask, other=0.0).to(tl.float32), tl.load(weight + cols, mask, other=0.0)
    FAST: tl.constexpr = sources.dtype.element_ty != tl.float32
    inv_width = tl.div_rn(1.0, tl.cast(width, tl.float32))
    acc, running_max, denominator = tl.zeros((BLOCK,), tl.float32), -float("inf"), 0.0
    scores = tl.full((COUNT_BLOCK,), -float("inf"), tl.float32)
    for i in tl.range(count, num_stages=STAGES):
        source = tl.cast(i, tl.int64)
        row = sources + source * strides[0] + token * strides[1]
        v = tl.load(row + cols, mask, other=0.0).to(tl.float32)
        variance = tl.sum(v * v) * inv_width + eps
        rstd = tl.rsqrt(variance) if FAST else tl.div_rn(1.0, tl.sqrt_rn(variance))
        key = rounded(v * rstd, sources) * w.to(tl.float32)
        if w.dtype == sources.dtype.element_ty:  # otherwise PyTorch promotes the product to fp32
            key = rounded(key, sources)
        score = tl.sum(key * q)
        new_max = tl.maximum(running_max, score)
        rescale, e = accurate_exp(running_max - new_max, FAST), accurate_exp(score - new_max, FAST)
        acc, denominator, running_max = acc * rescale + e * v, denominator * rescale + e, new_max
        if statistics is not None:
            scores = tl.where(slots == i, score, scores)
            tl.store(statistics + source * tokens + token, rstd)
    acc *= tl.div_rn(1.0, denominator)
    tl.store(y + token * width + cols, acc, mask)
    if y_error is not None:
        tl.store(y_error + token * width + cols, acc - rounded(acc, y), mask)
    if statistics is not None:
        of_token = statistics + slots.to(tl.int64) * tokens + token
        tl.store(of_token + plane, scores, slots < count)
        p = accurate_exp(scores - running_max, False) * tl.div_rn(1.0, denominator)
        tl.store(of_token + 2 * plane, p, slots < count)


@triton.jit(do_not_specialize=["count", "tokens"])
def _attend_sources_backward(
    sources: tl.tensor, direction: tl.tensor, y: tl.tensor, y_error: tl.tensor, statistics: tl.tensor,
    dy: tl.tensor, dsources: tl.tensor, ddirection_partial: tl.tensor,
    count: tl.tensor, tokens: tl.tensor, strides: tl.tuple, dy_stride: tl.tensor, width: tl.tensor,
    BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Persistent: each program loops over tokens, and accumulates the direction's gradient in registers."""
    cols = tl.arange(0, BLOCK)
    mask, plane = cols < width, count.to(tl.int64) * tokens
    w, dw = tl.load(direction + cols, mask, other=0.0), tl.zeros((BLOCK,), tl.float32)
    for index in range(tl.program_id(0), tokens, tl.num_programs(0)):
        token = tl.cast(index, tl.int64)
        dys = tl.load(dy + token * dy_stride + cols, mask, other=0.0).to(tl.float32)
        ys = tl.load(y + token * width + cols, mask, other=0.0).to(tl.float32)
        if y_error is not None:
            ys += tl.load(y_error + token * width + cols, mask, other=0.0).to(tl.float32)
        for i in tl.range(count, num_stages=STAGES):
            source = tl.cast(i, tl.int64)
            row, entry = sources + source * strides[0] + token * strides[1], source * tokens + token
            v = tl.load(row + cols, mask, other=0.0).to(tl.float32)
            rstd, score = tl.load(statistics + entry), tl.load(statistics + plane + entry)
            p = tl.load(statistics + 2 * plane + entry)
            ddot = p * rstd * tl.sum((v - ys) * dys)  # the gradient of v · w
            dw += ddot * v
            if dsources is not None:
                dv = p * dys + ddot * w - (ddot * rstd * score / width) * v
                tl.store(dsources + entry * width + cols, dv, mask)
    if ddirection_partial is not None:
        tl.store(ddirection_partial + tl.program_id(0).to(tl.int64) * width + cols, dw, mask)


def _tiling(block: int, itemsize: int, backward: bool) -> _Tiling:
    prefetched = min(3, (48 << 10) // (block * itemsize))  # rows, in at most 48 KB of shared memory
    return _Tiling(warps(block, 16 if backward else 32), 1 + prefetched, max(1, min(16, 8192 // block)))


def forward(
    sources: Tensor, query: Tensor, weight: Tensor, eps: float, for_backward: bool,
    y: Tensor, y_error: Tensor | None, statistics: Tensor | None,
) -> None:  # fmt: skip
    sources, (count, tokens, width) = dense_rows(sources), sources.shape
    block = power_of_two(width)
    tiling = _tiling(block, sources.itemsize, backward=False)
    launch_cached(
        _attend_sources, (tokens,),
        (sources, query.contiguous(), weight.contiguous(), y, y_error, statistics),
        count, tokens, sources.stride()[:2], width, eps, block, max(32, power_of_two(count)), tiling.stages,
        num_warps=tiling.warps,
    )  # fmt: skip


def backward(
    sources: Tensor, direction: Tensor, y: Tensor, y_error: Tensor | None, statistics: Tensor, dy: Tensor,
    needs: list[bool], dsources: Tensor | None, ddirection: Tensor | None,
) -> None:  # fmt: skip
    sources, (count, tokens, width) = dense_rows(sources), sources.shape
    block, (dy, dy_stride) = power_of_two(width), as_rows(dy)
    tiling = _tiling(block, sources.itemsize, backward=True)
    programs = min(tokens, tiling.programs_per_processor * hardware(dy.device).processors)
    partial = partials(programs, ddirection)
    launch_cached(
        _attend_sources_backward, (programs,),
        (sources, direction, y, y_error, statistics, dy, dsources, partial),
        count, tokens, sources.stride()[:2], dy_stride, width, block, tiling.stages, num_warps=tiling.warps,
    )  # fmt: skip
    sum_partials(partial, ddirection)
