"""The weights of a hyper-connection. See the reference.

Each way, one kernel makes the single pass over x, with tensor cores for the projection.
`sinkhorn_kernel.py` does the rest.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.elementary import split_dot
from ...core.kernels.launch import cdiv, dense_rows, hardware, launch_often, power_of_two
from ...core.kernels.tiles import indices, partials, sum_partials
from ...core.tensors import Maybe
from . import sinkhorn_kernel as sinkhorn
from .mix_kernel import mix
from .reference import Options, Weights

__all__ = ["mix", "weights", "weights_backward"]

#: The columns of one stream that a program of `_project_streams` sums over.
_SPAN = 4096


class Tiling(NamedTuple):
    tokens: int
    columns: int
    warps: int
    stages: int
    resident: int = 1  # of a persistent kernel, the programs for each processor


@triton.jit
def _add_product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Beside bf16, which has fp32's range, a wider operand enters as two bf16 terms."""
    if a.dtype == b.dtype and a.dtype != tl.float32:
        total = tl.dot(a, b, total)
    elif a.dtype == tl.bfloat16:
        total = split_dot(a, b.to(tl.float32), total)
    else:  # summed apart, or a long sum rounds more than the library's
        total = tl.fma(tl.dot(a.to(tl.float32), b.to(tl.float32), input_precision="ieee"), 1.0, total)
    return total


@triton.jit(do_not_specialize=["tokens"])
def _project_streams(
    x: tl.tensor, phi: tl.tensor, shares: tl.tensor, tokens: tl.tensor, strides: tl.tuple,
    phi_strides: tl.tuple, width: tl.tensor, LOGITS: tl.constexpr, PADDED: tl.constexpr, SPAN: tl.constexpr,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """For a span of one stream's columns: its share of x @ phi, followed by that of Σ x²."""
    rows, stream, first = (
        indices(tl.program_id(0), TOKENS),
        tl.program_id(1).to(tl.int64),
        tl.program_id(2) * SPAN,
    )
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
    shares += ((stream * tl.num_programs(2) + tl.program_id(2)) * tokens + rows) * (LOGITS + 1)
    tl.store(shares[:, None] + logits, total, (rows < tokens)[:, None] & (logits < LOGITS))
    tl.store(shares + LOGITS, squares, rows < tokens)


@triton.jit(do_not_specialize=["tokens", "span"])
def _project_streams_backward(
    x: tl.tensor, phi: tl.tensor, slopes: tl.tensor, shrinks: tl.tensor, pre: tl.tensor,
    dcollapsed: tl.tensor, passing: tl.tensor, dx: tl.tensor, dphi: tl.tensor,
    tokens: tl.tensor, span: tl.tensor,
    strides: tl.tuple, phi_strides: tl.tuple, collapsed_stride: tl.tensor, passing_strides: tl.tuple,
    width: tl.tensor, N: tl.constexpr, PADDED: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program keeps a block of one stream's columns, and walks down `span` tiles of tokens.

    `dphi` gets that span's share. The streams' programs are neighbours, as they read the same `dcollapsed`.
    """
    LOGITS: tl.constexpr = N * N + 2 * N
    stream, cols = (tl.program_id(0) % N).to(tl.int64), indices(tl.program_id(0) // N, COLUMNS)
    part, logits = tl.program_id(1), tl.arange(0, PADDED)
    if dx is not None:
        features, in_row = stream * width + cols, logits.to(tl.int64) * phi_strides[1]
        exists = (cols < width)[None, :] & (logits < LOGITS)[:, None]
        block = tl.load(phi + features[None, :] * phi_strides[0] + in_row[:, None], exists, other=0.0)
        block = block.to(tl.float32).to(slopes.dtype.element_ty)
    gradient = tl.zeros((COLUMNS, PADDED), tl.float32)
    for step in range(part * span, tl.minimum((part + 1) * span, tl.cdiv(tokens, TOKENS))):
        rows = indices(tl.cast(step, tl.int64), TOKENS)[:, None]
        real = rows < tokens
        inside = real & (cols < width)[None, :]
        xs = tl.load(x + rows * strides[0] + stream * strides[1] + cols[None, :], inside, other=0.0)
        g = tl.load(slopes + rows * PADDED + logits[None, :], real, other=0.0)
        if dphi is not None:
            gradient = _add_product(tl.trans(xs), g, gradient)
        if dx is not None:
            total = tl.load(shrinks + rows, real, other=0.0) * xs.to(tl.float32)
            if dcollapsed is not None:
                incoming = tl.load(dcollapsed + rows * collapsed_stride + cols[None, :], inside, other=0.0)
                total += tl.load(pre + rows * N + stream, real, other=0.0) * incoming.to(tl.float32)
            if passing is not None:
                start = passing + rows * passing_strides[0] + stream * passing_strides[1]
                total += tl.load(start + cols[None, :], inside, other=0.0).to(tl.float32)
            total = _add_product(g, block, total)
            tl.store(dx + (rows * N + stream) * width + cols[None, :], total, inside)
    if dphi is not None:
        at = ((part.to(tl.int64) * N + stream) * width + cols[:, None]) * LOGITS + logits[None, :]
        tl.store(dphi + at, gradient, (cols < width)[:, None] & (logits < LOGITS)[None, :])


def _padded(logits: int) -> int:
    return max(16, power_of_two(logits))


def forward_tiling(x: Tensor, padded: int) -> Tiling:
    if x.itemsize == 4 or padded > 32:
        return Tiling(32, 32 if padded <= 128 else 16, 4, 2)
    return Tiling(128, 64, 8, 4)


def backward_tiling(x: Tensor, padded: int) -> Tiling:
    if x.dtype != torch.bfloat16 or padded > 32:
        return Tiling(16, 64 if padded <= 64 else 16, 4, 2, 4)
    return Tiling(64, 64, 4, 2, 4)


def weights(
    x: Tensor, phi: Tensor, bias: Tensor, scales: Tensor, o: Options, out: Weights, projected: Tensor
) -> None:
    (tokens, n, width), logits, rows = x.shape, phi.shape[1], dense_rows(x)
    t, spans = forward_tiling(x, _padded(logits)), cdiv(width, _SPAN)
    shares = projected.new_empty((n * spans, *projected.shape))
    launch_often(
        _project_streams, (cdiv(tokens, t.tokens), n, spans), (rows, phi, shares),
        tokens, rows.stride()[:2], phi.stride(), width, logits, _padded(logits), _SPAN, t.tokens, t.columns,
        num_warps=t.warps, num_stages=t.stages,
    )  # fmt: skip
    sinkhorn.forward(x, shares, bias, scales, o, out, projected)


def weights_backward(
    x: Tensor, phi: Tensor, bias: Tensor, scales: Tensor, projected: Tensor, o: Options,
    dweights: Weights, dcollapsed: Maybe, passing: Maybe, dx: Maybe, dphi: Maybe, terms: Tensor,
) -> None:  # fmt: skip
    (tokens, n, width), padded = x.shape, _padded(phi.shape[1])
    # Beside bf16 they are rounded, as any Linear's incoming gradient is. In fp16 they could underflow.
    slopes = x.new_zeros((tokens, padded), dtype=x.dtype if x.dtype == torch.bfloat16 else torch.float32)
    pre, shrinks = sinkhorn.backward(x, projected, bias, scales, o, dweights, terms, slopes)
    if dx is None and dphi is None:
        return
    t, (rows, dcollapsed, passing) = backward_tiling(x, padded), map(dense_rows, (x, dcollapsed, passing))
    # One wave of programs: each further span of tokens adds a copy of phi's gradient to sum.
    blocks, steps = n * cdiv(width, t.columns), cdiv(tokens, t.tokens)
    span = cdiv(steps, max(1, t.resident * hardware(x.device).processors // blocks))
    shares = partials(cdiv(steps, span), dphi)
    launch_often(
        _project_streams_backward, (blocks, cdiv(steps, span)),
        (rows, phi, slopes, shrinks, pre, dcollapsed, passing, dx, shares), tokens, span,
        rows.stride()[:2], phi.stride(), 0 if dcollapsed is None else dcollapsed.stride(0),
        (0, 0) if passing is None else passing.stride()[:2], width, n, padded, t.tokens, t.columns,
        num_warps=t.warps, num_stages=t.stages,
    )  # fmt: skip
    sum_partials(shares, dphi)
