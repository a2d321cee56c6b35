"""Matrix products over groups of rows whose sizes the host does not know. See the reference.

Both kernels read from the device how many tiles there are and how long each is. They run on every card with
tensor cores.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.launch import cdiv, hardware, power_of_two
from .blocks import (
    Layout,
    aligned,
    descriptor,
    is_transposed,
    launch_tiles,
    layout_of,
    load,
    load_weights,
    weights_descriptor,
)
from .loop import (
    HOPPER,
    Schedule,
    Tile,
    Tiling,
    columns,
    main_loop,
    steps_of_equal_tiles,
    steps_of_ragged_sums,
    steps_over,
    whole,
)
from .reference import TILE, Groups, LowRankTerm


class _Constants(NamedTuple):
    """Triton 3.6 passes a field to a function only once it is named as a `tl.constexpr`."""

    rows: int | None  # of the result of ragged sums
    columns: int
    inner: int | None  # the length of the sum for ragged rows
    parts: int
    transposed: bool = False
    add: str | None = None  # onto the result: "in L2" by the copy engine, or "here"
    a: Layout | None = None
    b: Layout | None = None
    out: Layout | None = None


def _tiling(a: Tensor, columns: int) -> Tiling:
    """A tile has `TILE` rows. Beside Hopper, many cards have under 100 KB of shared memory."""
    card, band = hardware(a.device), 2 if columns <= 2048 else 16
    if a.itemsize == 4:
        allowed = card.nvidia and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return Tiling(TILE, 64, 16, 64, 8, 2, 2, band, "tf32" if allowed else "ieee")
    if columns <= 64:  # an adapter's rank: bound by memory
        n = max(16, power_of_two(columns))
        return Tiling(TILE, n, 64, n, 4, 4 if card.hopper else 2, 2, band)
    if card.hopper:
        return HOPPER._replace(band=band)
    if card.nvidia and not card.tma:  # pointers take too many registers for two programs of eight warps
        return Tiling(TILE, 128, 32, 64, 4, 3, 2, band)
    return Tiling(TILE, 128, 32, 64, 8, 3, 2, band)


@triton.jit
def _described(out: tl.tensor, n_rows: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The descriptor of a result that came as a pointer. Its matrices follow each other without a gap."""
    rows = C.rows if n_rows is None else n_rows
    return tl.make_tensor_descriptor(
        out,
        [C.parts, rows, C.out.width],
        [tl.cast(rows, tl.int64) * C.out.stride, C.out.stride, 1],
        [1, C.out.block_rows, C.out.block_columns],
    )


@triton.jit
def _store(results: tl.tuple, tile: Tile, total: tl.tensor, T: tl.constexpr, C: tl.constexpr) -> None:
    out, pieces = results[0], columns(total, T.stored)
    for i in tl.static_range(len(pieces)):
        piece, col = pieces[i].reshape(out.block_shape), tile.col + i * T.stored
        if C.add == "in L2":  # nothing waits for the old values
            out.atomic_add([tile.part, tile.row, col], piece.to(out.dtype))
        else:
            if C.add == "here":
                piece += out.load([tile.part, tile.row, col]).to(tl.float32)
            out.store([tile.part, tile.row, col], piece.to(out.dtype))


@triton.jit
def rows_and_weights(
    operands: tl.tuple, tile: Tile, k: tl.tensor, T: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A low-rank term lengthens the sum, so that its loads are pipelined with the others."""
    a, weights = operands[0], operands[1]
    if operands[2] is not None:
        long = whole(a.shape[1], T.k)
        if k >= long:
            a, weights, k = operands[2], operands[3], k - long
    return a.load([tile.row, k]), load_weights(weights, tile.owner, k, tile.col, C.transposed)


@triton.jit
def _rows_and_weights_by_pointer(
    operands: tl.tuple, tile: Tile, k: tl.tensor, T: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    a, weights, n_rows = operands
    A: tl.constexpr = C.a
    B: tl.constexpr = C.b
    WEIGHT_ROWS: tl.constexpr = C.columns if C.transposed else C.inner
    if C.transposed:
        w = load(weights, tile.owner, tile.col, k, True, WEIGHT_ROWS, B)
    else:
        w = load(weights, tile.owner, k, tile.col, False, WEIGHT_ROWS, B)
    x = load(a, None, tile.row, k, False, n_rows, A)
    if C.a.width > C.inner:  # the padding of a row may hold anything
        inside = k + tl.arange(0, T.k) < C.inner
        x = tl.where(inside[None, :], x, 0.0)
        if C.transposed:
            w = tl.where(inside[:, None], w, 0.0)
    return x, w


@triton.jit(do_not_specialize=["n_rows"], do_not_specialize_on_alignment=["used"])
def _multiply(
    low_a: tl.tensor, low_weights: tl.tensor, a: tl.tensor, weights: tl.tensor, out: tl.tensor,
    used: tl.tensor, owners: tl.tensor, n_rows: tl.tensor, T: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    each = tl.cdiv(C.inner, C.parts * T.k) + steps_over(low_a, T)
    s = Schedule(tl.cdiv(tl.load(used), T.m), tl.cdiv(C.columns, T.n), each, C.parts, owners)
    steps = steps_of_equal_tiles(s)
    if C.out is None:
        main_loop(s, steps, rows_and_weights, (a, weights, low_a, low_weights), _store, (out,), T, C)
    else:
        results = (_described(out, n_rows, C),)
        main_loop(s, steps, _rows_and_weights_by_pointer, (a, weights, n_rows), _store, results, T, C)


@triton.jit
def _both_by_rows(
    operands: tl.tuple, tile: Tile, k: tl.tensor, T: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    a, b, n_rows = operands
    A: tl.constexpr = C.a
    B: tl.constexpr = C.b
    return load(a, None, k, tile.row, True, n_rows, A), load(b, None, k, tile.col, False, n_rows, B)


@triton.jit(do_not_specialize=["n_rows"], do_not_specialize_on_alignment=["counts"])
def _outer(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, counts: tl.tensor, starts: tl.tensor, n_rows: tl.tensor,
    GROUP_BLOCK: tl.constexpr, T: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    if C.out is not None:
        out = _described(out, None, C)
    s = Schedule(tl.cdiv(C.rows, T.m), tl.cdiv(C.columns, T.n), None, C.parts, None, counts, starts, n_rows)
    steps = steps_of_ragged_sums(s, T.k, GROUP_BLOCK, C.add is not None)
    main_loop(s, steps, _both_by_rows, (a, b, n_rows), _store, (out,), T, C)


def _run(
    kernel: Any, t: Tiling, c: _Constants, leading: tuple[Any, ...], operands: tuple[Any, ...], out: Tensor,
    tensors: tuple[Any, ...], *values: Any,
) -> None:  # fmt: skip
    """`operands` are two tensors, each with its block. The matrices of `out` have no gaps between them."""
    target, n_rows = aligned(out), len(operands[0][0])
    t = t._replace(stored=min(t.stored, max(16, 2 * t.stored // out.itemsize)))
    blocks = (*operands, (target, (1, t.m, t.stored)))
    if hardware(out.device).tma:
        leading += tuple(descriptor(x, *block) for x, block in blocks)
    else:
        pointers = [aligned(x) for x, _ in blocks]
        layouts = [layout_of(x, block, x is not target) for x, (_, block) in zip(pointers, blocks)]
        tensors, c = (*pointers, *tensors), c._replace(a=layouts[0], b=layouts[1], out=layouts[2])
    tiles = len(out) * cdiv(out.shape[1], t.m) * cdiv(out.shape[2], t.n)
    launch_tiles(kernel, out, tiles, t, c, leading, tensors, n_rows, *values)
    if target is not out:
        out.copy_(target)


def _adding(add: bool, out: Tensor) -> str | None:
    return None if not add else "in L2" if hardware(out.device).hopper else "here"


def splits(a: Tensor, columns: int) -> int:
    t = _tiling(a, columns)
    programs = hardware(a.device).processors * t.programs_per_processor
    return max(1, min(8, programs // (cdiv(len(a), TILE) * cdiv(columns, t.n)), a.shape[1] // (2 * t.k)))


def multiply(
    a: Tensor, weights: Tensor, groups: Groups, out: Tensor, low_rank: LowRankTerm | None = None
) -> None:
    if low_rank is None or hardware(a.device).tma:
        _launch_multiply(a, weights, groups, out, low_rank, add=False)
    else:  # the strides of a pointer are constants, which cannot change within the sum
        _launch_multiply(*low_rank, groups, out, None, add=False)
        _launch_multiply(a, weights, groups, out, None, add=True)


def _launch_multiply(
    a: Tensor, weights: Tensor, groups: Groups, out: Tensor, low_rank: LowRankTerm | None, add: bool
) -> None:
    (parts, _, columns), transposed = out.shape, is_transposed(weights)
    t, (low_a, low_weights) = _tiling(a, columns), low_rank or (None, None)
    c = _Constants(None, columns, a.shape[1], parts, transposed, _adding(add, out))
    low = descriptor(low_a, t.m, t.k), weights_descriptor(low_weights, t, transposed)
    second = (weights.mT, (1, t.n, t.k)) if transposed else (weights, (1, t.k, t.n))
    _run(_multiply, t, c, low, ((a, (t.m, t.k)), second), out, (groups.used, groups.owners))


def outer(a: Tensor, b: Tensor, groups: Groups, out: Tensor, add: bool = False) -> None:
    count, rows, columns = out.shape
    t, c = _tiling(a, columns), _Constants(rows, columns, None, count, add=_adding(add, out))
    tensors = groups.used if groups.starts is None else groups.counts, groups.starts
    _run(_outer, t, c, (), ((a, (t.k, t.m)), (b, (t.k, t.n))), out, tensors, power_of_two(count))
