"""How the GEMMs load and store blocks of their matrices, and what the host passes for that.

With TMA they go through descriptors from the host. Without it Triton would lower those to 2-byte loads, as it
knows nothing of their alignment. There a kernel gets pointers and constant `Layout`s, for `cp.async`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...core.kernels.launch import cdiv, hardware, launch_often
from .loop import Tiling


class Layout(NamedTuple):
    """None of it depends on the number of tokens, so a new length compiles nothing."""

    width: int
    stride: int
    block_rows: int
    block_columns: int
    spacing: int  # of the matrices of a stack that is read


@triton.jit
def load(
    source: tl.tensor, index: tl.tensor, row: tl.tensor, col: tl.tensor, TRANSPOSE: tl.constexpr,
    n_rows: tl.tensor = None, LAYOUT: tl.constexpr = None,
) -> tl.tensor:  # fmt: skip
    """A block of a matrix, or of the one at `index` in a stack. `source` is a pointer if it has a LAYOUT."""
    if LAYOUT is None:
        if index is None:
            block = source.load([row, col])
        else:
            block = source.load([index, row, col]).reshape(source.block_shape[1], source.block_shape[2])
        if TRANSPOSE:
            block = block.T
    else:
        # The pointers have the result's shape: a reshape or a transpose would keep the load from `cp.async`.
        rows = tl.expand_dims(tl.arange(0, LAYOUT.block_rows), 0 if TRANSPOSE else 1)
        cols = tl.expand_dims(tl.arange(0, LAYOUT.block_columns), 1 if TRANSPOSE else 0)
        corner = source + tl.cast(row, tl.int64) * LAYOUT.stride + col
        if index is not None:
            corner += tl.cast(index, tl.int64) * LAYOUT.spacing
        inside = (rows < n_rows - row) & (cols < LAYOUT.width - col)
        block = tl.load(corner + (rows.to(tl.int64) * LAYOUT.stride + cols), inside, other=0.0)
    return block


@triton.jit
def load_weights(
    weights: tl.tensor, owner: tl.tensor, k: tl.tensor, col: tl.tensor, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    """A (k, n) block, through a descriptor from `weights_descriptor`."""
    return load(weights, owner, col, k, True) if TRANSPOSED else load(weights, owner, k, col, False)


def is_aligned(x: Tensor) -> bool:
    """Descriptors want dense rows on 16-byte bounds."""
    *strides, last = x.stride()
    return last == 1 and all(strides) and math.gcd(x.data_ptr(), x.itemsize * math.gcd(*strides)) % 16 == 0


def aligned(x: Tensor) -> Tensor:
    if is_aligned(x):
        return x
    return x.new_empty((*x.shape[:-1], cdiv(x.shape[-1], 8) * 8))[..., : x.shape[-1]].copy_(x)


def descriptor(x: Tensor | None, *block: int) -> Any:
    return None if x is None else TensorDescriptor.from_tensor(aligned(x), list(block))


def is_transposed(weights: Tensor) -> bool:
    """Whether a stack of (k, n) matrices is stored as `nn.Linear` stores its weight."""
    return weights.stride(2) != 1


def weights_descriptor(weights: Tensor | None, t: Tiling, transposed: bool) -> Any:
    if weights is None:
        return None
    return descriptor(weights.mT, 1, t.n, t.k) if transposed else descriptor(weights, 1, t.k, t.n)


def layout_of(x: Tensor, block: Sequence[int], read: bool) -> Layout:
    """A row is read up to its next 16-byte bound: a mask that ends inside a vector makes loads scalar."""
    vector = 16 // x.itemsize if read else 1
    spacing = x.stride(0) if read and x.dim() == 3 else 0
    return Layout(cdiv(x.shape[-1], vector) * vector, x.stride(-2), block[-2], block[-1], spacing)


def launch_tiles(
    kernel: Any, like: Tensor, tiles: int, t: Tiling, constants: Any,
    descriptors: Sequence[Any], tensors: Sequence[Any], *values: Any,
) -> None:  # fmt: skip
    """Launches a kernel of the main loop, whose last two arguments are T and C."""
    programs = min(tiles, hardware(like.device).processors * t.programs_per_processor)
    launch_often(
        kernel, (programs,), tuple(tensors), *values, t, constants,
        descriptors=tuple(descriptors), num_warps=t.warps, num_stages=t.stages,
    )  # fmt: skip
