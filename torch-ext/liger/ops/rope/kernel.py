"""(y₁, y₂) = (x₁ cos₁ - x₂ sin₁, x₂ cos₂ + x₁ sin₂) for each pair of features; the rest is copied.

Reads and writes q and k once, in one launch. A program takes one token, so that it reads that
token's angles once for all heads. Backward is the transposed map, by the same kernel.
Forward can first take each head's RMSNorm; `norm_rope/` has that pair's backward.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.launch import launch_often, power_of_two, warps
from ...core.kernels.tiles import rounded
from ...core.tensors import Maybe
from ..norm.kernel import times_gain
from .reference import Pairing, Turn

_TILE = 2048
_PER_THREAD = 16


@triton.jit
def load_pairs(
    heads: tl.tensor, mask: tl.tensor, PAIRS: tl.constexpr, BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first and second members of each pair, for a column of pointers to heads."""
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
    norm: tl.tensor,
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
    WIDENS: tl.constexpr,
) -> None:
    cos1, cos2, sin1, sin2 = angles
    x += batch * x_strides[0] + position * x_strides[2]
    y += batch * y_strides[0] + position * y_strides[2]
    for start in range(0, HEADS, HEAD_BLOCK):
        head = start + tl.arange(0, HEAD_BLOCK).to(tl.int64)[:, None]
        mask = head < HEADS
        source = x + head * x_strides[1]
        target = y + head * y_strides[1]
        x1, x2 = load_pairs(source, mask, PAIRS, BLOCK, INTERLEAVED)
        if w is not None:
            eps, offset = norm
            w1, w2 = load_angles(w, PAIRS, BLOCK, INTERLEAVED, False)
            rstd = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1) / WIDTH + eps)[:, None]
            x1 = times_gain(x1 * rstd, offset + w1, x, w, ROUND_FIRST)
            x2 = times_gain(x2 * rstd, offset + w2, x, w, ROUND_FIRST)
            if not WIDENS:
                x1, x2 = rounded(x1, x), rounded(x2, x)
        if TRANSPOSED:
            y1 = x1 * cos1 + x2 * sin2
            y2 = x2 * cos2 - x1 * sin1
        else:  # rounded as PyTorch rounds, so that a model's forward keeps its bits
            y1 = rounded(x1 * cos1, y) - rounded(x2 * sin1, y)
            y2 = rounded(x2 * cos2, y) + rounded(x1 * sin2, y)
        store_pairs(target, y1, y2, mask, PAIRS, INTERLEAVED)
        for first in range(2 * PAIRS, WIDTH, 2 * BLOCK):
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
    norm: tl.tensor,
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
    WIDENS: tl.constexpr,
) -> None:
    batch = (tl.program_id(0) // length).to(tl.int64)
    position = (tl.program_id(0) % length).to(tl.int64)
    cos += batch * cos_strides[0] + position * cos_strides[1]
    sin += batch * sin_strides[0] + position * sin_strides[1]
    cos1, cos2 = load_angles(cos, PAIRS, BLOCK, INTERLEAVED, HALF_WIDTH)
    sin1, sin2 = load_angles(sin, PAIRS, BLOCK, INTERLEAVED, HALF_WIDTH)
    _rotate_heads(
        q, q_out, q_weight, norm, q_strides, q_out_strides, batch, position, (cos1, cos2, sin1, sin2),
        Q_HEADS, Q_BLOCK, WIDTH, PAIRS, BLOCK, INTERLEAVED, TRANSPOSED, ROUND_FIRST, WIDENS,
    )  # fmt: skip
    if k is not None:
        _rotate_heads(
            k, k_out, k_weight, norm, k_strides, k_out_strides, batch, position, (cos1, cos2, sin1, sin2),
            K_HEADS, K_BLOCK, WIDTH, PAIRS, BLOCK, INTERLEAVED, TRANSPOSED, ROUND_FIRST, WIDENS,
        )  # fmt: skip


def dense_features(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def table_strides(table: Tensor) -> tuple[int, int]:
    """Those of batch and length, with 0 for a dimension of size 1: it broadcasts."""
    (batch, length, _), strides = table.shape, table.stride()
    return strides[0] if batch > 1 else 0, strides[1] if length > 1 else 0


def rotate(
    q: Tensor,
    k: Maybe,
    cos: Tensor,
    sin: Tensor,
    p: Pairing,
    t: Turn,
    q_out: Tensor,
    k_out: Maybe,
    weights: tuple[Maybe, ...] = (None, None),
    norm: tuple[float, float, bool, bool] = (0.0, 0.0, False, False),
) -> None:
    """`norm` is eps, the offset, whether to round before the weight, and whether the result is fp32."""
    batch, q_heads, length, width = q.shape
    k_heads = 0 if k is None else k.shape[1]
    pairs = cos.shape[-1] if p.half_width else cos.shape[-1] // 2
    block = power_of_two(pairs)
    most_heads = max(1, _TILE // (2 * block))
    q_block = min(most_heads, power_of_two(q_heads))
    k_block = min(most_heads, power_of_two(k_heads))
    q, cos, sin = dense_features(q), dense_features(cos), dense_features(sin)
    k = None if k is None else dense_features(k)
    strides = [None if x is None else x.stride()[:3] for x in (q, k, q_out, k_out)]
    launch_often(
        _rope, (batch * length,),
        (q, k, q_out, k_out, cos, sin, *weights), norm[:2], *strides,
        table_strides(cos), table_strides(sin),
        length, q_heads, q_block, k_heads, k_block,
        width, pairs, block, *p, t.transposed, *norm[2:],
        num_warps=warps(q_block * 2 * block, _PER_THREAD),
        fused_multiply_add=False,  # a fused multiply-add would skip one of PyTorch's roundings
    )  # fmt: skip
