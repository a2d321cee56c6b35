"""The embedding's kernels: a gather in forward, and a segmented sum in backward.

Backward sorts the tokens by index, so that those which read one row of the table form a *run*. One program
sums a run in fp32 and writes the row once. Atomic adds would need no sort, but would round in the weight's
dtype after every token, in an order that changes from call to call.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.launch import as_rows, cdiv, launch_cached, power_of_two
from ...core.kernels.tiles import indices as block_indices
from ...core.kernels.tiles import load_tile
from .reference import refuse_strays

#: A run of more tokens than this is long, as those of a comma or of the padding are.
_SHORT_RUN = 32
#: The elements that a program holds at once, and for long runs also the columns among them.
_TILE, _LONG_TILE, _LONG_BLOCK = 2048, 8192, 64


@triton.jit(do_not_specialize=["n_tokens", "n_rows"])
def _look_up(
    weight: tl.tensor,
    indices: tl.tensor,
    y: tl.tensor,
    weight_stride: tl.tensor,
    n_tokens: tl.tensor,
    n_rows: tl.tensor,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """y[token] = weight[indices[token]], or NaN if there is no such row. Reads and writes one row a token."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    tokens = block_indices(tl.program_id(0) // blocks, TOKENS)
    cols = block_indices(tl.program_id(0) % blocks, BLOCK)
    rows = tl.load(indices + tokens, tokens < n_tokens, other=-1).to(tl.int64)
    mask = (tokens < n_tokens)[:, None] & (cols < WIDTH)[None, :]
    exists = ((rows >= 0) & (rows < n_rows))[:, None]
    values = tl.where(exists, load_tile(weight, weight_stride, rows, cols, mask & exists), float("nan"))
    tl.store(y + tokens[:, None] * WIDTH + cols[None, :], values, mask)


@triton.jit(do_not_specialize=["n_rows", "padding_idx"])
def _sum_short_runs(
    dy: tl.tensor,
    bounds: tl.tensor,
    tokens: tl.tensor,
    dweight: tl.tensor,
    dy_stride: tl.tensor,
    n_rows: tl.tensor,
    padding_idx: tl.tensor,
    WIDTH: tl.constexpr,
    SHORT_RUN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """dweight[row] = Σ dy[token] over the row's run, for every row whose run is short or empty.

    The run of a row is `tokens[bounds[row]:bounds[row + 1]]`. Reads each run's part of dy once and writes
    each row once, zeros included. A program takes ROWS rows, and in each step the next token of each.
    """
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    rows = block_indices(tl.program_id(0) // blocks, ROWS)
    cols = block_indices(tl.program_id(0) % blocks, BLOCK)
    is_trained = (rows < n_rows) & (rows != padding_idx)
    starts = tl.load(bounds + rows, is_trained, other=0)
    lengths = tl.load(bounds + rows + 1, is_trained, other=0) - starts
    is_short = lengths <= SHORT_RUN
    lengths = tl.where(is_short, lengths, 0).to(tl.int32)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    current = tl.load(tokens + starts, lengths > 0, other=0)
    for step in range(tl.max(lengths, 0)):
        # Loaded a step ahead, so that a step waits for one load and not for two in a row.
        following = tl.load(tokens + starts + step + 1, step + 1 < lengths, other=0)
        total += load_tile(dy, dy_stride, current, cols, (step < lengths)[:, None] & (cols < WIDTH)[None, :])
        current = following
    mask = ((rows < n_rows) & is_short)[:, None] & (cols < WIDTH)[None, :]
    tl.store(dweight + rows[:, None] * WIDTH + cols[None, :], total, mask)


@triton.jit(do_not_specialize=["n_rows", "padding_idx"])
def _sum_long_runs(
    dy: tl.tensor,
    bounds: tl.tensor,
    tokens: tl.tensor,
    sorted_rows: tl.tensor,
    dweight: tl.tensor,
    dy_stride: tl.tensor,
    n_rows: tl.tensor,
    padding_idx: tl.tensor,
    WIDTH: tl.constexpr,
    SHORT_RUN: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The same sum for the long runs. It takes TOKENS tokens in a step, and many programs share the columns.

    Programs look at every SHORT_RUN-th position of the sorted order. Each long run covers such a position,
    and belongs to the programs at the first one that it covers.
    """
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    position = (tl.program_id(0) // blocks).to(tl.int64) * SHORT_RUN
    row = tl.load(sorted_rows + position).to(tl.int64)
    is_trained = (row >= 0) & (row < n_rows) & (row != padding_idx)
    start, end = tl.load(bounds + row, is_trained, other=0), tl.load(bounds + row + 1, is_trained, other=0)
    if (end - start > SHORT_RUN) & (position - start < SHORT_RUN):
        cols = block_indices(tl.program_id(0) % blocks, BLOCK)
        total = tl.zeros((TOKENS, BLOCK), tl.float32)
        for first in range(start, end, TOKENS):
            positions = first + tl.arange(0, TOKENS)
            mask = (positions < end)[:, None] & (cols < WIDTH)[None, :]
            total += load_tile(dy, dy_stride, tl.load(tokens + positions, positions < end), cols, mask)
        tl.store(dweight + row * WIDTH + cols, tl.sum(total, 0), cols < WIDTH)


def forward(weight: Tensor, indices: Tensor, y: Tensor) -> None:
    if y.numel() == 0:
        return
    (n_rows, width), n_tokens = weight.shape, indices.numel()
    refuse_strays(indices, n_rows)
    weight, stride = as_rows(weight)
    block = min(power_of_two(width), _TILE)
    tokens = _TILE // block
    launch_cached(
        _look_up, (cdiv(n_tokens, tokens) * cdiv(width, block),),
        (weight, indices.contiguous(), y), stride, n_tokens, n_rows, width, tokens, block, num_warps=4,
    )  # fmt: skip


def backward(dy: Tensor, indices: Tensor, n_rows: int, padding_idx: int, dweight: Tensor) -> None:
    if n_rows == 0:
        return
    width, n_tokens = dy.shape[-1], indices.numel()
    if indices.dtype == torch.int64 and n_rows < 2**31:  # half the bits take half the passes of a radix sort
        indices = indices.clamp(-1, n_rows).int()
    sorted_rows, tokens = indices.flatten().sort(stable=True)
    bounds = torch.searchsorted(sorted_rows, torch.arange(n_rows + 1, dtype=indices.dtype, device=dy.device))
    dy, stride = as_rows(dy)
    shared = stride, n_rows, padding_idx, width, _SHORT_RUN

    block = min(power_of_two(width), _LONG_BLOCK)
    launch_cached(
        _sum_long_runs, (cdiv(n_tokens, _SHORT_RUN) * cdiv(width, block),),
        (dy, bounds, tokens, sorted_rows, dweight), *shared, _LONG_TILE // _LONG_BLOCK, block, num_warps=4,
    )  # fmt: skip
    block = min(power_of_two(width), _TILE)
    rows = min(_TILE // block, 128)
    launch_cached(
        _sum_short_runs, (cdiv(n_rows, rows) * cdiv(width, block),),
        (dy, bounds, tokens, dweight), *shared, rows, block, num_warps=4,
    )  # fmt: skip
