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

from ...core.kernels.launch import as_rows, cdiv, launch_cached, power_of_two, warps
from ...core.kernels.tiles import indices as block_indices
from ...core.kernels.tiles import load_tile
from .reference import refuse_strays

#: A run of more tokens than this is long, as those of a comma or of the padding are.
_SHORT_RUN = 32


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


@triton.jit
def _row_at(rows: tl.tensor, position: tl.tensor, n_tokens: tl.tensor) -> tl.tensor:
    """The table's row at a position of the sorted order, and -1 outside that order."""
    return tl.load(rows + position, (position >= 0) & (position < n_tokens), other=-1)


@triton.jit(do_not_specialize=["n_tokens", "n_rows", "padding_idx"])
def _sum_runs(
    dy: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    dweight: tl.tensor,
    dy_stride: tl.tensor,
    n_tokens: tl.tensor,
    n_rows: tl.tensor,
    padding_idx: tl.tensor,
    WIDTH: tl.constexpr,
    SHORT_RUN: tl.constexpr,
    LONG: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """dweight[row] = Σ dy[token] over the row's run, for the LONG runs or for the others.

    `rows` are the sorted indices and `tokens` their places in dy. Reads each run's part of dy once. A program
    searches a window of the sorted order, in which at most one run of its kind can start.
    """
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    window = block_indices(tl.program_id(0) // blocks, SHORT_RUN if LONG else 1)
    here = _row_at(rows, window, n_tokens)
    starts_run = here != _row_at(rows, window - 1, n_tokens)
    is_long = here == _row_at(rows, window + SHORT_RUN, n_tokens)
    is_trained = (here >= 0) & (here < n_rows) & (here != padding_idx)
    chosen = starts_run & is_trained & (is_long if LONG else ~is_long)
    row = tl.max(tl.where(chosen, here, -1), 0)
    if row >= 0:
        start = tl.max(tl.where(chosen, window, 0), 0)
        cols = block_indices(tl.program_id(0) % blocks, BLOCK)
        total = tl.zeros((TOKENS, BLOCK), tl.float32)
        goes_on = row >= 0
        while goes_on:
            positions = start + tl.arange(0, TOKENS)
            mask = (_row_at(rows, positions, n_tokens) == row)[:, None] & (cols < WIDTH)[None, :]
            start += TOKENS
            goes_on = _row_at(rows, start, n_tokens) == row
            total += load_tile(dy, dy_stride, tl.load(tokens + positions, positions < n_tokens), cols, mask)
        tl.store(dweight + row.to(tl.int64) * WIDTH + cols, tl.sum(total, 0), cols < WIDTH)


def forward(weight: Tensor, indices: Tensor, y: Tensor) -> None:
    if y.numel() == 0:
        return
    (n_rows, width), n_tokens = weight.shape, indices.numel()
    refuse_strays(indices, n_rows)
    weight, stride = as_rows(weight)
    block = min(power_of_two(width), 4096)
    tokens = 4096 // block
    launch_cached(
        _look_up, (cdiv(n_tokens, tokens) * cdiv(width, block),),
        (weight, indices.contiguous(), y), stride, n_tokens, n_rows, width, tokens, block, num_warps=4,
    )  # fmt: skip


def _tile(width: int, long: bool) -> tuple[int, int]:
    """(tokens, columns). A long run is cut into narrow columns, so that many programs share it."""
    block = min(power_of_two(width), 64 if long else 2048)
    return (128 if long else min(8, 4096 // block)), block


def backward(dy: Tensor, indices: Tensor, n_rows: int, padding_idx: int, dweight: Tensor) -> None:
    width, n_tokens = dy.shape[-1], indices.numel()
    if indices.dtype == torch.int64 and n_rows < 2**31:  # half the bits take half the passes of a radix sort
        indices = indices.clamp(-1, n_rows).int()
    rows, tokens = indices.flatten().sort(stable=True)
    dy, stride = as_rows(dy)
    dweight.zero_()
    for long in (True, False):
        tile = _tile(width, long)
        windows = cdiv(n_tokens, _SHORT_RUN) if long else n_tokens
        launch_cached(
            _sum_runs, (windows * cdiv(width, tile[1]),),
            (dy, rows, tokens, dweight), stride, n_tokens, n_rows, padding_idx,
            width, _SHORT_RUN, long, *tile, num_warps=warps(tile[0] * tile[1], 32),
        )  # fmt: skip
