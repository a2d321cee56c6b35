"""(y₁, y₂) = (x₁ cos₁ - x₂ sin₁, x₂ cos₂ + x₁ sin₂) for each pair of features. The unrotated rest is copied.

Reads and writes q and k once, in one launch. A program takes one token, so that it reads that
token's angles once for all heads. Backward is the transposed rotation, by the same kernel.

Forward can first apply an RMSNorm to each head (QK-norm). `ops/norm_rope/` uses that, and has the backward of
the two together.

A head is held as two (heads, BLOCK) tiles, x₁ and x₂: the first and the second feature of each of its PAIRS
pairs. BLOCK is PAIRS rounded up to a power of two.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.launch import dense_rows, launch_cached, power_of_two, warps
from ...core.kernels.tiles import rounded
from ..norm.kernel import apply_gain, reciprocal_std
from .reference import Pairing, RopeSettings

#: The most elements that a program loads at once, and how many of those a thread holds.
_TILE, _PER_THREAD = 2048, 16


class HeadNorm(NamedTuple):
    """The RMSNorm that forward applies to each head first, if there are weights. See `NormSettings`."""

    q_weight: Tensor | None = None
    k_weight: Tensor | None = None
    eps: float = 0.0
    offset: float = 0.0
    round_first: bool = False
    keeps_fp32: bool = False  # the norm's result stays in fp32, and is not rounded to the dtype of q


_NO_NORM = HeadNorm()


@triton.jit
def table_row(table: tl.tensor, strides: tl.tensor, batch: tl.tensor, position: tl.tensor) -> tl.tensor:
    """A pointer to one token's row of the cos or the sin table."""
    batch_stride, position_stride = strides
    return table + batch * batch_stride + position * position_stride


@triton.jit
def head_rstd(
    x1: tl.tensor, x2: tl.tensor, eps: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """RMSNorm's rstd of each head, as a column."""
    return reciprocal_std(tl.sum(x1 * x1 + x2 * x2, 1)[:, None] / WIDTH, eps, mask)


@triton.jit
def rotate_back(dy1: tl.tensor, dy2: tl.tensor, angles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The transposed rotation, which is the backward: (dx₁, dx₂) from (dy₁, dy₂)."""
    cos1, cos2, sin1, sin2 = angles
    return dy1 * cos1 + dy2 * sin2, dy2 * cos2 - dy1 * sin1


@triton.jit
def load_pairs(
    heads: tl.tensor, mask: tl.tensor, PAIRS: tl.constexpr, BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """x₁ and x₂ in fp32. `heads` is a column of pointers to the heads, and `mask` a column too."""
    if INTERLEAVED:
        cols = tl.arange(0, 2 * BLOCK)[None, :]
        both = tl.load(heads + cols, mask & (cols < 2 * PAIRS), other=0.0)
        first, second = tl.split(tl.reshape(both, (both.shape[0], BLOCK, 2)))
    else:
        cols = tl.arange(0, BLOCK)[None, :]
        first = tl.load(heads + cols, mask & (cols < PAIRS), other=0.0)
        second = tl.load(heads + PAIRS + cols, mask & (cols < PAIRS), other=0.0)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def store_pairs(
    heads: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    mask: tl.tensor,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """The inverse of `load_pairs`."""
    if INTERLEAVED:
        cols = tl.arange(0, 2 * first.shape[1])[None, :]
        tl.store(heads + cols, tl.interleave(first, second), mask & (cols < 2 * PAIRS))
    else:
        cols = tl.arange(0, first.shape[1])[None, :]
        tl.store(heads + cols, first, mask & (cols < PAIRS))
        tl.store(heads + PAIRS + cols, second, mask & (cols < PAIRS))


@triton.jit
def load_angles(
    table: tl.tensor,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HALF_WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A table's values for x₁ and for x₂, as (1, BLOCK) each. It also loads a norm's weight."""
    if HALF_WIDTH:
        cols = tl.arange(0, BLOCK)[None, :]
        first = tl.load(table + cols, cols < PAIRS, other=0.0).to(tl.float32)
        second = first
    else:
        first, second = load_pairs(table, tl.full((1, 1), 1, tl.int1), PAIRS, BLOCK, INTERLEAVED)
    return first, second


@triton.jit
def _rotate_heads(
    x: tl.tensor,
    y: tl.tensor,
    w: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    x_strides: tl.tensor,
    y_strides: tl.tensor,
    batch: tl.tensor,
    position: tl.tensor,
    angles: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ROUND_FIRST: tl.constexpr,
    KEEPS_FP32: tl.constexpr,
) -> None:
    """Rotates all heads of one token of q or of k, HEAD_BLOCK at a time, after the norm if there is a `w`."""
    cos1, cos2, sin1, sin2 = angles
    x_batch_stride, x_head_stride, x_position_stride = x_strides
    y_batch_stride, y_head_stride, y_position_stride = y_strides
    x += batch * x_batch_stride + position * x_position_stride
    y += batch * y_batch_stride + position * y_position_stride
    for start in range(0, HEADS, HEAD_BLOCK):
        head = start + tl.arange(0, HEAD_BLOCK).to(tl.int64)[:, None]
        mask = head < HEADS
        source = x + head * x_head_stride
        target = y + head * y_head_stride
        x1, x2 = load_pairs(source, mask, PAIRS, BLOCK, INTERLEAVED)
        if w is not None:
            w1, w2 = load_angles(w, PAIRS, BLOCK, INTERLEAVED, False)
            rstd = head_rstd(x1, x2, eps, None, WIDTH)
            x1 = apply_gain(x1 * rstd, offset + w1, x, w, ROUND_FIRST)
            x2 = apply_gain(x2 * rstd, offset + w2, x, w, ROUND_FIRST)
            if not KEEPS_FP32:
                x1, x2 = rounded(x1, x), rounded(x2, x)
        if TRANSPOSED:
            y1, y2 = rotate_back(x1, x2, angles)
        else:  # each product is rounded, as in PyTorch, so that a model's forward is the same bit for bit
            y1 = rounded(x1 * cos1, y) - rounded(x2 * sin1, y)
            y2 = rounded(x2 * cos2, y) + rounded(x1 * sin2, y)
        store_pairs(target, y1, y2, mask, PAIRS, INTERLEAVED)
        for first in range(2 * PAIRS, WIDTH, 2 * BLOCK):  # partial rotary: copy the other features
            rest = first + tl.arange(0, 2 * BLOCK)[None, :]
            inside = mask & (rest < WIDTH)
            tl.store(target + rest, tl.load(source + rest, inside).to(tl.float32), inside)


@triton.jit(do_not_specialize=["length"])
def _rope(
    q: tl.tensor,
    k: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    q_strides: tl.tensor,
    k_strides: tl.tensor,
    q_out_strides: tl.tensor,
    k_out_strides: tl.tensor,
    cos_strides: tl.tensor,
    sin_strides: tl.tensor,
    length: tl.tensor,
    Q_HEADS: tl.constexpr,
    Q_BLOCK: tl.constexpr,
    K_HEADS: tl.constexpr,
    K_BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HALF_WIDTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ROUND_FIRST: tl.constexpr,
    KEEPS_FP32: tl.constexpr,
) -> None:
    batch = (tl.program_id(0) // length).to(tl.int64)
    position = (tl.program_id(0) % length).to(tl.int64)
    cos = table_row(cos, cos_strides, batch, position)
    sin = table_row(sin, sin_strides, batch, position)
    cos1, cos2 = load_angles(cos, PAIRS, BLOCK, INTERLEAVED, HALF_WIDTH)
    sin1, sin2 = load_angles(sin, PAIRS, BLOCK, INTERLEAVED, HALF_WIDTH)
    angles = (cos1, cos2, sin1, sin2)
    _rotate_heads(
        q, q_out, q_weight, eps, offset, q_strides, q_out_strides, batch, position, angles,
        Q_HEADS, Q_BLOCK, WIDTH, PAIRS, BLOCK, INTERLEAVED, TRANSPOSED, ROUND_FIRST, KEEPS_FP32,
    )  # fmt: skip
    if k is not None:
        _rotate_heads(
            k, k_out, k_weight, eps, offset, k_strides, k_out_strides, batch, position, angles,
            K_HEADS, K_BLOCK, WIDTH, PAIRS, BLOCK, INTERLEAVED, TRANSPOSED, ROUND_FIRST, KEEPS_FP32,
        )  # fmt: skip


def table_strides(table: Tensor) -> tuple[int, int]:
    """The strides of the batch and the length, with 0 for a dimension of size 1, so that it broadcasts."""
    (batch, length, _), strides = table.shape, table.stride()
    return strides[0] if batch > 1 else 0, strides[1] if length > 1 else 0


def rotate(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    pairing: Pairing,
    settings: RopeSettings,
    q_out: Tensor,
    k_out: Tensor | None,
    norm: HeadNorm = _NO_NORM,
) -> None:
    batch, q_heads, length, width = q.shape
    k_heads = 0 if k is None else k.shape[1]
    pairs = cos.shape[-1] if pairing.half_width else cos.shape[-1] // 2
    block = power_of_two(pairs)
    most_heads = max(1, _TILE // (2 * block))
    q_block = min(most_heads, power_of_two(q_heads))
    k_block = min(most_heads, power_of_two(k_heads))
    q, k, cos, sin = dense_rows(q), dense_rows(k), dense_rows(cos), dense_rows(sin)
    strides = [None if x is None else x.stride()[:3] for x in (q, k, q_out, k_out)]
    launch_cached(
        _rope, (batch * length,),
        (q, k, q_out, k_out, cos, sin, norm.q_weight, norm.k_weight), norm.eps, norm.offset, *strides,
        table_strides(cos), table_strides(sin),
        length, q_heads, q_block, k_heads, k_block,
        width, pairs, block, *pairing, settings.transposed, norm.round_first, norm.keeps_fp32,
        num_warps=warps(q_block * 2 * block, _PER_THREAD),
        fused_multiply_add=False,  # a fused multiply-add would skip one of PyTorch's roundings
    )  # fmt: skip
