"""Loads of the operands' blocks, for `main_loop`.

With TMA (sm90 and later) they go through descriptors that the host builds. Without TMA, Triton would lower a
descriptor to 2-byte loads, because it knows nothing of its alignment. There a kernel gets plain pointers and
constant `PointerLayout`s, from which Triton generates `cp.async`.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from .schedule import OutputTile, round_up


class PointerLayout(NamedTuple):
    """A descriptor's facts as constants. None depends on the token count, so no new length recompiles."""

    width: int
    stride: int  # between rows
    block_rows: int
    block_columns: int
    matrix_stride: int  # between the matrices of a stack; 0 unless the tensor is an input and a stack


class RowsAndWeights(NamedTuple):
    """The descriptors for a @ weights + low_a @ low_weights. The last two are None without that term."""

    a: tl.tensor
    weights: tl.tensor  # from `weights_descriptor`, like `low_weights`
    low_a: tl.tensor | None
    low_weights: tl.tensor | None


@triton.jit
def load_block(
    source: tl.tensor, index: tl.tensor, row: tl.tensor, col: tl.tensor, TRANSPOSE: tl.constexpr,
    n_rows: tl.tensor = None, LAYOUT: tl.constexpr = None,
) -> tl.tensor:  # fmt: skip
    """The block at (row, col) of a matrix, or of the matrix `index` of a stack, with zeros out of bounds.

    `source` is a descriptor, or with a LAYOUT a pointer to matrices of `n_rows` rows.
    """
    if LAYOUT is None:
        if index is None:
            block = source.load([row, col])
        else:
            block = source.load([index, row, col]).reshape(source.block_shape[1], source.block_shape[2])
        if TRANSPOSE:
            block = block.T
    else:
        # The pointers are built in the result's shape: a later reshape or transpose would prevent `cp.async`.
        rows = tl.expand_dims(tl.arange(0, LAYOUT.block_rows), 0 if TRANSPOSE else 1)
        cols = tl.expand_dims(tl.arange(0, LAYOUT.block_columns), 1 if TRANSPOSE else 0)
        corner = source + tl.cast(row, tl.int64) * LAYOUT.stride + col
        if index is not None:
            corner += tl.cast(index, tl.int64) * LAYOUT.matrix_stride
        inside = (rows < n_rows - row) & (cols < LAYOUT.width - col)
        block = tl.load(corner + (rows.to(tl.int64) * LAYOUT.stride + cols), inside, other=0.0)
    return block


@triton.jit
def load_rows_and_weights(
    operands: RowsAndWeights, tile: OutputTile, k: tl.tensor, T: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The loader for a @ weights[tile.owner], by TMA. `C.transposed` says that a weight is stored as (n, k).

    A low-rank term extends the reduction by a few steps, so its loads are pipelined with the others.
    """
    a, weights = operands.a, operands.weights
    if operands.low_a is not None:
        main_length = round_up(a.shape[1], T.k)
        if k >= main_length:
            a, weights, k = operands.low_a, operands.low_weights, k - main_length
    a_block = a.load([tile.row, k])
    if C.transposed:
        weight_block = load_block(weights, tile.owner, tile.col, k, True)
    else:
        weight_block = load_block(weights, tile.owner, k, tile.col, False)
    return a_block, weight_block
