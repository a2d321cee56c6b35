"""y = rope(rms_norm(x, w)) for each head of q and k, in one launch each way. All features are rotated.

Forward is the kernel in `ops/rope/`, whose layout of a head as x₁ and x₂ this file shares. Backward reads x
and dy and writes dx. It is persistent: each program takes one block of heads of either q or k, loops over
tokens, and accumulates the weight's gradient in registers.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.launch import cdiv, dense_rows, hardware, launch_cached, power_of_two, warps
from ...core.kernels.tiles import indices, partials, sum_partials
from ...core.tensors import dense
from ..norm.kernel import norm_input_gradient
from ..norm.reference import NormSettings
from ..rope.kernel import (
    HeadNorm,
    head_rstd,
    load_angles,
    load_pairs,
    rotate,
    rotate_back,
    store_pairs,
    table_row,
    table_strides,
)
from ..rope.reference import Pairing, RopeSettings

#: The most elements of x that a program loads at once, and how many of those a thread holds.
_TILE, _PER_THREAD = 1024, 32
_PROGRAMS_PER_PROCESSOR = 12
_STAGES = 4  # of the token loop's software pipeline


class _Tables(NamedTuple):
    cos: tl.tensor
    sin: tl.tensor
    cos_strides: tl.tensor
    sin_strides: tl.tensor


@triton.jit
def _heads_at(
    x: tl.tensor, strides: tl.tensor, batch: tl.tensor, head: tl.tensor, position: tl.tensor
) -> tl.tensor:
    """A column of pointers to one token's heads."""
    batch_stride, head_stride, position_stride = strides
    return x + batch * batch_stride + position * position_stride + head * head_stride


@triton.jit
def _backward_of_heads(
    x: tl.tensor, dy: tl.tensor, w: tl.tensor, dx: tl.tensor, strides: tl.tensor, head: tl.tensor,
    mask: tl.tensor, tables: _Tables, tokens: tl.tensor, length: tl.tensor, eps: tl.tensor, offset: tl.tensor,
    PAIRS: tl.constexpr, BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr, HALF_WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Stores dx for these heads of this program's tokens. Returns their partial sum of dw."""
    x_strides, dy_strides, dx_strides = strides
    w1, w2 = load_angles(w, PAIRS, BLOCK, INTERLEAVED, False)
    dw1 = tl.zeros((head.shape[0], BLOCK), tl.float32)
    dw2 = tl.zeros((head.shape[0], BLOCK), tl.float32)
    for token in tl.range(tl.program_id(0), tokens, tl.num_programs(0), num_stages=STAGES):
        batch, position = tl.cast(token // length, tl.int64), tl.cast(token % length, tl.int64)
        cos_row = table_row(tables.cos, tables.cos_strides, batch, position)
        sin_row = table_row(tables.sin, tables.sin_strides, batch, position)
        x_heads = _heads_at(x, x_strides, batch, head, position)
        dy_heads = _heads_at(dy, dy_strides, batch, head, position)
        cos1, cos2 = load_angles(cos_row, PAIRS, BLOCK, INTERLEAVED, HALF_WIDTH)
        sin1, sin2 = load_angles(sin_row, PAIRS, BLOCK, INTERLEAVED, HALF_WIDTH)
        x1, x2 = load_pairs(x_heads, mask, PAIRS, BLOCK, INTERLEAVED)
        dy1, dy2 = load_pairs(dy_heads, mask, PAIRS, BLOCK, INTERLEAVED)
        d1, d2 = rotate_back(dy1, dy2, (cos1, cos2, sin1, sin2))
        rstd = head_rstd(x1, x2, eps, mask, 2 * PAIRS)
        n1, n2 = x1 * rstd, x2 * rstd
        dw1 += d1 * n1
        dw2 += d2 * n2
        if dx is not None:
            g1, g2 = d1 * (offset + w1), d2 * (offset + w2)
            projection = tl.sum(g1 * n1 + g2 * n2, 1)[:, None] / (2 * PAIRS)
            dx_heads = _heads_at(dx, dx_strides, batch, head, position)
            dx1, dx2 = (
                norm_input_gradient(g1, n1, rstd, projection),
                norm_input_gradient(g2, n2, rstd, projection),
            )
            store_pairs(dx_heads, dx1, dx2, mask, PAIRS, INTERLEAVED)
    return tl.sum(dw1, 0)[None, :], tl.sum(dw2, 0)[None, :]


@triton.jit(do_not_specialize=["tokens", "length"])
def _backward(
    q: tl.tensor,
    dq_out: tl.tensor,
    q_weight: tl.tensor,
    dq: tl.tensor,
    k: tl.tensor,
    dk_out: tl.tensor,
    k_weight: tl.tensor,
    dk: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    dw_partial: tl.tensor,
    q_strides: tl.tensor,
    k_strides: tl.tensor,
    cos_strides: tl.tensor,
    sin_strides: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HALF_WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The grid is (programs that share the tokens, blocks of q's heads and then of k's).

    Each program has a row of `dw_partial`, which holds the partial gradient of q's weight and then that of
    k's. It writes its own half and zeroes the other, so that one `sum_partials` gives both gradients.
    """
    q_blocks: tl.constexpr = (Q_HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK
    is_k = (tl.program_id(1) >= q_blocks).to(tl.int32)
    head = indices(tl.program_id(1) - is_k * q_blocks, HEAD_BLOCK)[:, None]
    tables = _Tables(cos, sin, cos_strides, sin_strides)
    if is_k == 0:
        dw1, dw2 = _backward_of_heads(
            q, dq_out, q_weight, dq, q_strides, head, head < Q_HEADS, tables, tokens, length, eps, offset,
            PAIRS, BLOCK, INTERLEAVED, HALF_WIDTH, STAGES,
        )  # fmt: skip
    else:
        dw1, dw2 = _backward_of_heads(
            k, dk_out, k_weight, dk, k_strides, head, head < K_HEADS, tables, tokens, length, eps, offset,
            PAIRS, BLOCK, INTERLEAVED, HALF_WIDTH, STAGES,
        )  # fmt: skip
    if dw_partial is not None:
        row = dw_partial + (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * (4 * PAIRS)
        always, zeros = tl.full((1, 1), 1, tl.int1), tl.zeros((1, BLOCK), tl.float32)
        store_pairs(row + is_k * (2 * PAIRS), dw1, dw2, always, PAIRS, INTERLEAVED)
        store_pairs(row + (1 - is_k) * (2 * PAIRS), zeros, zeros, always, PAIRS, INTERLEAVED)


def forward(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor,
    pairing: Pairing, settings: NormSettings, q_out: Tensor, k_out: Tensor,
) -> None:  # fmt: skip
    dtype, round_first, eps, offset, _ = settings
    norm = HeadNorm(dense(q_weight), dense(k_weight), eps, offset, round_first, keeps_fp32=dtype != q.dtype)
    rotate(q, k, cos, sin, pairing, RopeSettings(False, False, q_out.dtype), q_out, k_out, norm)


def backward(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor,
    dq_out: Tensor, dk_out: Tensor, pairing: Pairing, settings: NormSettings, needs: list[bool],
    dq: Tensor | None, dk: Tensor | None, dweights: Tensor | None,
) -> None:  # fmt: skip
    batch, q_heads, length, width = q.shape
    k_heads, block, gpu = k.shape[1], power_of_two(width // 2), hardware(q.device)
    head_block = min(max(1, _TILE // (2 * block)), power_of_two(min(q_heads, k_heads)))
    blocks = cdiv(q_heads, head_block) + cdiv(k_heads, head_block)
    programs = min(batch * length, max(1, gpu.processors * _PROGRAMS_PER_PROCESSOR // blocks))
    q, k, dq_out, dk_out, cos, sin = map(dense_rows, (q, k, dq_out, dk_out, cos, sin))
    q_strides, k_strides = (
        (x.stride()[:3], dy.stride()[:3], (x if dx is None else dx).stride()[:3])
        for x, dy, dx in ((q, dq_out, dq), (k, dk_out, dk))
    )
    partial = partials(programs * blocks, dweights)
    launch_cached(
        _backward, (programs, blocks),
        (q, dq_out, dense(q_weight), dq, k, dk_out, dense(k_weight), dk, cos, sin, partial),
        q_strides, k_strides, table_strides(cos), table_strides(sin), settings.eps, settings.offset,
        batch * length, length, q_heads, k_heads, head_block, width // 2, block, *pairing,
        _STAGES if gpu.nvidia else 1, num_warps=warps(head_block * 2 * block, _PER_THREAD),
    )  # fmt: skip
    sum_partials(partial, dweights)
