"""Device functions that address and load tiles, and a deterministic reduction across programs.

A kernel that sums over all rows, such as for a weight's gradient, uses no atomics. Each program writes its
own row of a buffer from `partials`, and `sum_partials` adds those rows up in a second launch.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import cdiv, launch_cached


@triton.jit
def indices(block: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The SIZE indices of that block. They are int64, since their products with strides can exceed 2³¹."""
    return block.to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def row_and_columns(
    program: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr, COLUMN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A program's row and columns, in a grid of one program for each block of each row.

    COLUMN is the integer dtype of the columns.
    """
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
    """A pointer to a row of a tensor that came through `launch.strided_rows`."""
    base, group, group_stride, stride = rows
    return base + row // group * group_stride + row % group * stride


@triton.jit
def rounded(value: tl.tensor, like: tl.tensor) -> tl.tensor:
    """`value` rounded to the dtype that `like` points to, and back in fp32.

    A fused kernel calls this where unfused PyTorch would store an intermediate result, to match its bits.
    """
    return value.to(like.dtype.element_ty).to(tl.float32)


@triton.jit(do_not_specialize=["n_rows"])
def _sum_rows(
    partial: tl.tensor, out: tl.tensor, second_partial: tl.tensor, second_out: tl.tensor,
    n_rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """out = Σ partial over rows, in a fixed order, so that a repeated call gives the same bits.

    Reads `partial` once. The grid's second axis picks between the two reductions, if there are two.
    """
    if second_out is not None:
        if tl.program_id(1) == 1:
            partial = second_partial
    cols = indices(tl.program_id(0), BLOCK)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, n_rows, ROWS):
        rows = start + tl.arange(0, ROWS).to(tl.int64)
        mask = (rows < n_rows)[:, None] & (cols < width)[None, :]
        total += load_tile(partial, width, rows, cols, mask)
    sums = tl.sum(total, 0)
    if second_out is None:
        tl.store(out + cols, sums, cols < width)
    elif tl.program_id(1) == 0:  # the pointer cannot be selected as `partial` is: the dtypes may differ
        tl.store(out + cols, sums, cols < width)
    else:
        tl.store(second_out + cols, sums, cols < width)


def partials(programs: int, out: Tensor | None) -> Tensor | None:
    """An uninitialised fp32 buffer with a row for each program's partial sum of `out`. None if `out` is."""
    return None if out is None else out.new_empty((programs, out.numel()), dtype=torch.float32)


def sum_partials(
    partial: Tensor | None,
    out: Tensor | None,
    second_partial: Tensor | None = None,
    second_out: Tensor | None = None,
) -> None:
    """Sums the rows of `partial` into `out`. Does nothing if `partial` is None.

    A second buffer of the same shape, as a bias has beside its weight, is summed in the same launch.
    """
    if partial is None:
        return
    n_rows, width = partial.shape
    # With many rows, the few programs are bound by latency, so each loads a tall and narrow tile.
    rows, block = (512, 16) if n_rows > 16 else (16, 512)
    launch_cached(
        _sum_rows, (cdiv(width, block), 1 if second_out is None else 2),
        (partial, out, second_partial, second_out), n_rows, width, rows, block, num_warps=8,
    )  # fmt: skip
