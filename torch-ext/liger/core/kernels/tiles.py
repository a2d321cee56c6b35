"""Pieces of kernels that work on a tile of rows, and the reduction of their partial sums."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import cdiv, launch_often


@triton.jit
def indices(block: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The indices of a block, in int64: they are multiplied by strides."""
    return block.to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def row_and_columns(
    program: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr, COLUMN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For a grid with a program for each block of each row. The columns are in the dtype COLUMN."""
    blocks = tl.cast((width - 1) // BLOCK + 1, tl.int32)  # `tl.cdiv` would overflow just under 2³¹
    return (program // blocks).to(tl.int64), (program % blocks).to(COLUMN) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def load_tile(
    base: tl.tensor, stride: tl.tensor, rows: tl.tensor, cols: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """A tile in fp32, zero outside the mask."""
    return tl.load(base + rows[:, None] * stride + cols[None, :], mask, other=0.0).to(tl.float32)


@triton.jit
def row_start(rows: tl.tensor, row: tl.tensor) -> tl.tensor:
    """A pointer to a row of a tensor that came through `launch.as_long_rows`."""
    base, group, group_stride, stride = rows
    return base + row // group * group_stride + row % group * stride


@triton.jit
def rounded(value: tl.tensor, like: tl.tensor) -> tl.tensor:
    """`value` as PyTorch would hold it between two operations, in the dtype that `like` points to."""
    return value.to(like.dtype.element_ty).to(tl.float32)


@triton.jit(do_not_specialize=["n_rows"])
def _sum_rows(
    partial: tl.tensor,
    out: tl.tensor,
    n_rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """out = Σ partial over rows, in a fixed order, so that a repeated call gives the same bits."""
    cols = indices(tl.program_id(0), BLOCK)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, n_rows, ROWS):
        rows = start + tl.arange(0, ROWS).to(tl.int64)
        mask = (rows < n_rows)[:, None] & (cols < width)[None, :]
        total += load_tile(partial, width, rows, cols, mask)
    tl.store(out + cols, tl.sum(total, 0), cols < width)


def partials(programs: int, out: Tensor | None) -> Tensor | None:
    """One fp32 row for each program that contributes to `out`, if that is wanted."""
    return None if out is None else out.new_empty((programs, out.numel()), dtype=torch.float32)


def sum_partials(partial: Tensor | None, out: Tensor | None) -> None:
    if partial is None:
        return
    n_rows, width = partial.shape
    # Few, narrow programs are bound by latency, so each takes many rows at once.
    rows, block = (512, 16) if n_rows > 16 else (16, 512)
    launch_often(_sum_rows, (cdiv(width, block),), (partial, out), n_rows, width, rows, block, num_warps=8)
