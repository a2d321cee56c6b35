"""For each token, outputs = weights @ inputs, and products = inputs @ othersᵀ. See `reference.mix`.

One kernel collapses the streams, expands them, and is the backward of both. It reads and writes each vector
once. The matrices are tiny, so it is unrolled over the streams and uses no tensor cores. A program is a
single warp, so its reductions need no barrier.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.launch import cdiv, dense_rows, launch_cached, power_of_two
from ...core.kernels.tiles import row_and_columns
from .reference import Streams


@triton.jit
def _load_vectors(
    streams: tl.tensor, single: tl.tensor, strides: tl.tuple, token: tl.tensor, cols: tl.tensor,
    mask: tl.tensor, STREAMS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """One token's `Streams` in fp32. `strides` are those of the tokens and the streams, and of `single`."""
    vectors = ()  # type: tuple[tl.tensor, ...]
    if streams is not None:
        for i in tl.static_range(STREAMS):
            start = streams + token * strides[0] + tl.cast(strides[1], tl.int64) * i
            vectors += (tl.load(start + cols, mask, other=0.0).to(tl.float32),)
    if single is not None:
        vectors += (tl.load(single + token * strides[2] + cols, mask, other=0.0).to(tl.float32),)
    return vectors


@triton.jit
def _weighted_sum(row: tl.tensor, stride: tl.tensor, vectors: tl.tuple) -> tl.tensor:
    total = tl.load(row) * vectors[0]
    for i in tl.static_range(1, len(vectors)):
        total += tl.load(row + i * stride) * vectors[i]
    return total


@triton.jit
def _mix(
    weights: tl.tensor, streams: tl.tensor, single: tl.tensor, out_streams: tl.tensor, out_single: tl.tensor,
    other_streams: tl.tensor, other_single: tl.tensor, products: tl.tensor,
    weight_strides: tl.tuple, strides: tl.tuple, other_strides: tl.tuple, width: tl.tensor,
    STREAMS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one block of one token's columns. `products` receives that block's partial sums."""
    token, cols = row_and_columns(tl.program_id(0), width, BLOCK, tl.int64)
    mask, weights = cols < width, weights + token * weight_strides[0]
    inputs = _load_vectors(streams, single, strides, token, cols, mask, STREAMS)
    if products is not None:
        others = _load_vectors(other_streams, other_single, other_strides, token, cols, mask, STREAMS)
    if out_streams is not None:
        for out in tl.static_range(STREAMS):
            total = _weighted_sum(weights + out * weight_strides[1], weight_strides[2], inputs)
            tl.store(out_streams + (token * STREAMS + out) * width + cols, total, mask)
    if out_single is not None:
        total = _weighted_sum(weights + (ROWS - 1) * weight_strides[1], weight_strides[2], inputs)
        tl.store(out_single + token * width + cols, total, mask)
    if products is not None:
        products += tl.program_id(0).to(tl.int64) * (len(inputs) * len(others))
        for i in tl.static_range(len(inputs)):
            for j in tl.static_range(len(others)):
                tl.store(products + i * len(others) + j, tl.sum(inputs[i] * others[j]))


def _strides(streams: Tensor | None, single: Tensor | None) -> tuple[int, ...]:
    return *((0, 0) if streams is None else streams.stride()[:2]), 0 if single is None else single.stride(0)


def _widest_block(vectors: int) -> int:
    """The widest block at which a thread holds at most about 160 values, up to 40 vectors."""
    return 512 if vectors <= 10 else 256 if vectors <= 20 else 128


def mix(inputs: Streams, weights: Tensor, outputs: Streams, others: Streams, products: Tensor | None) -> None:
    tokens, n, width = next(t.shape for t in (*inputs, *others, *outputs) if t is not None and t.dim() == 3)
    inputs = Streams(*map(dense_rows, inputs))
    others = Streams(None, None) if products is None else Streams(*map(dense_rows, others))
    vectors = weights.shape[2] + (0 if products is None else weights.shape[1])
    block = min(_widest_block(vectors), power_of_two(width))
    blocks = cdiv(width, block)
    partial = None if products is None else products.new_empty((tokens, blocks, *products.shape[1:]))
    launch_cached(
        _mix, (tokens * blocks,), (weights, *inputs, *outputs, *others, partial),
        weights.stride(), _strides(*inputs), _strides(*others), width, n, weights.shape[1], block,
        num_warps=1,
    )  # fmt: skip
    if partial is not None:
        torch.sum(partial, 1, out=products)
