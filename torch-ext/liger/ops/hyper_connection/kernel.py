"""The projection of a hyper-connection, rms_norm(x) @ phi, and its backward. See `reference.py`.

Forward reads x once. It computes x @ phi on tensor cores together with Σ x², and leaves the division by the
RMS to `sinkhorn_kernel.py`, which turns the few results of each token into its weights. Backward reads x and
the other incoming gradients once, and writes dx once.

This module is the op's Triton back end, so it also offers `mix`.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.elementary import split_dot
from ...core.kernels.launch import cdiv, dense_rows, hardware, launch_cached, power_of_two
from ...core.kernels.tiles import indices, partials, sum_partials
from . import sinkhorn_kernel as sinkhorn
from .mix_kernel import mix
from .reference import HyperSettings, Weights

__all__ = ["mix", "weights", "weights_backward"]

#: Forward splits the reduction (split-K): a program sums over this many columns of one stream.
_SPAN = 4096


class _Tiling(NamedTuple):
    tokens: int
    columns: int
    warps: int
    stages: int
    programs_per_processor: int = 1  # in backward


@triton.jit
def _add_product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b, without rounding either operand to the other's dtype.

    If `a` is bf16, which has the range of fp32, any other `b` is split into two bf16 terms.
    """
    if a.dtype == b.dtype and a.dtype != tl.float32:
        total = tl.dot(a, b, total)
    elif a.dtype == tl.bfloat16:
        total = split_dot(a, b.to(tl.float32), total)
    else:  # accumulated apart from `total`: one long fp32 chain would round more than cuBLAS does
        total = tl.fma(tl.dot(a.to(tl.float32), b.to(tl.float32), input_precision="ieee"), 1.0, total)
    return total


@triton.jit(do_not_specialize=["tokens"])
def _project_streams(
    x: tl.tensor, phi: tl.tensor, partial: tl.tensor, tokens: tl.tensor, strides: tl.tuple,
    phi_strides: tl.tuple, width: tl.tensor, LOGITS: tl.constexpr, PADDED: tl.constexpr, SPAN: tl.constexpr,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Stores partial sums of x @ phi, each followed by that of Σ x².

    The grid is (tiles of tokens, streams, spans of columns). PADDED is LOGITS rounded up for `tl.dot`.
    """
    rows = indices(tl.program_id(0), TOKENS)
    stream, first = tl.program_id(1).to(tl.int64), tl.program_id(2) * SPAN
    x, logits = x + rows[:, None] * strides[0] + stream * strides[1], tl.arange(0, PADDED)[None, :]
    total, squares = tl.zeros((TOKENS, PADDED), tl.float32), tl.zeros((TOKENS,), tl.float32)
    for start in range(first, tl.minimum(first + SPAN, width), COLUMNS):
        cols = tl.multiple_of(start, COLUMNS) + tl.arange(0, COLUMNS)
        xs = tl.load(x + cols[None, :], (rows < tokens)[:, None] & (cols < width)[None, :], other=0.0)
        in_phi = (stream * width + cols[:, None]) * phi_strides[0] + logits.to(tl.int64) * phi_strides[1]
        block = tl.load(phi + in_phi, (cols < width)[:, None] & (logits < LOGITS), other=0.0)
        total = _add_product(xs, block, total)
        wide = xs.to(tl.float32)
        squares += tl.sum(wide * wide, 1)
    partial += ((stream * tl.num_programs(2) + tl.program_id(2)) * tokens + rows) * (LOGITS + 1)
    tl.store(partial[:, None] + logits, total, (rows < tokens)[:, None] & (logits < LOGITS))
    tl.store(partial + LOGITS, squares, rows < tokens)


@triton.jit(do_not_specialize=["tokens", "span"])
def _project_streams_backward(
    x: tl.tensor, phi: tl.tensor, dprojection: tl.tensor, x_coefficients: tl.tensor, pre: tl.tensor,
    dcollapsed: tl.tensor, dbypass: tl.tensor, dx: tl.tensor, dphi: tl.tensor,
    tokens: tl.tensor, span: tl.tensor,
    strides: tl.tuple, phi_strides: tl.tuple, dcollapsed_stride: tl.tensor, dbypass_strides: tl.tuple,
    width: tl.tensor, N: tl.constexpr, PADDED: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """dx = dprojection @ phiᵀ + x_coefficients * x + pre * dcollapsed + dbypass, and dphi = xᵀ @ dprojection.

    A program takes one block of one stream's columns, and loops over `span` tiles of tokens. `dphi` receives
    each span's partial sum. The streams' programs are neighbours, because they read the same `dcollapsed`.
    """
    LOGITS: tl.constexpr = N * N + 2 * N
    stream, cols = (tl.program_id(0) % N).to(tl.int64), indices(tl.program_id(0) // N, COLUMNS)
    part, logits = tl.program_id(1), tl.arange(0, PADDED)
    if dx is not None:
        features, in_row = stream * width + cols, logits.to(tl.int64) * phi_strides[1]
        exists = (cols < width)[None, :] & (logits < LOGITS)[:, None]
        block = tl.load(phi + features[None, :] * phi_strides[0] + in_row[:, None], exists, other=0.0)
        block = block.to(tl.float32).to(dprojection.dtype.element_ty)
    gradient = tl.zeros((COLUMNS, PADDED), tl.float32)
    for step in range(part * span, tl.minimum((part + 1) * span, tl.cdiv(tokens, TOKENS))):
        rows = indices(tl.cast(step, tl.int64), TOKENS)[:, None]
        row_mask = rows < tokens
        mask = row_mask & (cols < width)[None, :]
        xs = tl.load(x + rows * strides[0] + stream * strides[1] + cols[None, :], mask, other=0.0)
        g = tl.load(dprojection + rows * PADDED + logits[None, :], row_mask, other=0.0)
        if dphi is not None:
            gradient = _add_product(tl.trans(xs), g, gradient)
        if dx is not None:
            total = tl.load(x_coefficients + rows, row_mask, other=0.0) * xs.to(tl.float32)
            if dcollapsed is not None:
                incoming = tl.load(dcollapsed + rows * dcollapsed_stride + cols[None, :], mask, other=0.0)
                total += tl.load(pre + rows * N + stream, row_mask, other=0.0) * incoming.to(tl.float32)
            if dbypass is not None:
                start = dbypass + rows * dbypass_strides[0] + stream * dbypass_strides[1]
                total += tl.load(start + cols[None, :], mask, other=0.0).to(tl.float32)
            total = _add_product(g, block, total)
            tl.store(dx + (rows * N + stream) * width + cols[None, :], total, mask)
    if dphi is not None:
        at = ((part.to(tl.int64) * N + stream) * width + cols[:, None]) * LOGITS + logits[None, :]
        tl.store(dphi + at, gradient, (cols < width)[:, None] & (logits < LOGITS)[None, :])


def _padded_logits(logits: int) -> int:
    return max(16, power_of_two(logits))


def _forward_tiling(x: Tensor, padded: int) -> _Tiling:
    if x.itemsize == 4 or padded > 32:
        return _Tiling(32, 32 if padded <= 128 else 16, 4, 2)
    return _Tiling(128, 64, 8, 4)


def _backward_tiling(x: Tensor, padded: int) -> _Tiling:
    if x.dtype != torch.bfloat16 or padded > 32:
        return _Tiling(16, 64 if padded <= 64 else 16, 4, 2, 4)
    return _Tiling(64, 64, 4, 2, 4)


def weights(
    x: Tensor, phi: Tensor, bias: Tensor, scales: Tensor, options: HyperSettings,
    pre: Tensor, post: Tensor, residual: Tensor, projected: Tensor,
) -> None:  # fmt: skip
    (tokens, n, width), logits, rows = x.shape, phi.shape[1], dense_rows(x)
    padded, spans = _padded_logits(logits), cdiv(width, _SPAN)
    tiling = _forward_tiling(x, padded)
    partial = projected.new_empty((n * spans, *projected.shape))
    launch_cached(
        _project_streams, (cdiv(tokens, tiling.tokens), n, spans), (rows, phi, partial),
        tokens, rows.stride()[:2], phi.stride(), width, logits, padded, _SPAN, tiling.tokens, tiling.columns,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    sinkhorn.forward(x, partial, bias, scales, options, Weights(pre, post, residual), projected)


def weights_backward(
    x: Tensor, phi: Tensor, bias: Tensor, scales: Tensor, projected: Tensor, options: HyperSettings,
    dweights: Weights, dcollapsed: Tensor | None, dbypass: Tensor | None, dx: Tensor | None,
    dphi: Tensor | None, param_terms: Tensor,
) -> None:  # fmt: skip
    (tokens, n, width), padded = x.shape, _padded_logits(phi.shape[1])
    # The gradient of x @ phi. For a bf16 x it is in bf16, like a Linear's. In fp16 it could underflow.
    dprojection = x.new_zeros((tokens, padded), dtype=x.dtype if x.dtype == torch.bfloat16 else torch.float32)
    pre, x_coefficients = sinkhorn.backward(
        x, projected, bias, scales, options, dweights, param_terms, dprojection
    )
    if dx is None and dphi is None:
        return
    tiling = _backward_tiling(x, padded)
    rows, dcollapsed, dbypass = map(dense_rows, (x, dcollapsed, dbypass))
    # Just one wave of programs, since each further span of tokens adds a partial dphi to write and to sum.
    blocks, tiles = n * cdiv(width, tiling.columns), cdiv(tokens, tiling.tokens)
    span = cdiv(tiles, max(1, tiling.programs_per_processor * hardware(x.device).processors // blocks))
    partial = partials(cdiv(tiles, span), dphi)
    launch_cached(
        _project_streams_backward, (blocks, cdiv(tiles, span)),
        (rows, phi, dprojection, x_coefficients, pre, dcollapsed, dbypass, dx, partial), tokens, span,
        rows.stride()[:2], phi.stride(), 0 if dcollapsed is None else dcollapsed.stride(0),
        (0, 0) if dbypass is None else dbypass.stride()[:2], width, n, padded, tiling.tokens, tiling.columns,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    sum_partials(partial, dphi)
