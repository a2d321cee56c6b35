"""Matrix products over groups of rows whose sizes the host does not know. See the reference.

Both kernels are persistent, and read from the device how many tiles there are and how long each is.

With TMA they load and store through descriptors from the host. Without it Triton would lower those to 2-byte
loads, as it knows nothing of their alignment. There they get pointers and constant strides, for `cp.async`.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...core.kernels.launch import cdiv, hardware, launch_often, power_of_two
from .reference import TILE, Groups


class _Tiling(NamedTuple):
    n: int
    k: int
    warps: int
    stages: int
    programs_per_processor: int = 1
    stored_bytes: int = 256  # of each row, at a time


def _tiling(a: Tensor) -> _Tiling:
    """A tile has `TILE` rows. Beside Hopper, many cards have under 100 KB of shared memory."""
    if a.itemsize == 4:
        return _Tiling(64, 16, 8, 2, 2, stored_bytes=128)
    card = hardware(a.device)
    if card.hopper:
        return _Tiling(256, 64, 8, 4)
    if card.nvidia and not card.tma:  # pointers take too many registers for two programs of eight warps
        return _Tiling(128, 32, 4, 3, 2, stored_bytes=128)
    return _Tiling(128, 32, 8, 3, 2, stored_bytes=128)


@triton.jit
def place(
    tile: tl.tensor, row_tiles: tl.tensor, col_tiles: tl.tensor, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's row and column. Tiles go down GROUP rows first, so that both operands are reused from L2."""
    top = tile // (GROUP * col_tiles) * GROUP
    height = tl.maximum(tl.minimum(row_tiles - top, GROUP), 1)
    within = tile % (GROUP * col_tiles)
    return top + within % height, within // height


@triton.jit
def halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def _add_product(total: tl.tensor, a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if PRECISION == "ieee":  # summed apart, or a long sum rounds more than the library's. `+` would be fused.
        total = tl.fma(tl.dot(a, b, input_precision=PRECISION), 1.0, total)
    else:
        total = tl.dot(a, b, total, input_precision=PRECISION)
    return total


@triton.jit
def _store(
    out: tl.tensor, index: tl.tensor, row: tl.tensor, col: tl.tensor, values: tl.tensor, ADD: tl.constexpr
) -> None:
    """In as many parts as the descriptor asks for: a whole tile would take the pipeline's shared memory."""
    if values.shape[1] > out.block_shape[2]:
        left, right = halves(values)
        _store(out, index, row, col, left, ADD)
        _store(out, index, row, col + left.shape[1], right, ADD)
    else:
        part = values.reshape(out.block_shape)
        if ADD == "in L2":  # the copy engine adds, and nothing waits for the old values
            out.atomic_add([index, row, col], part.to(out.dtype))
        else:
            if ADD == "here":
                part += out.load([index, row, col]).to(tl.float32)
            out.store([index, row, col], part.to(out.dtype))


@triton.jit
def _load(
    source: tl.tensor, index: tl.tensor, row: tl.tensor, col: tl.tensor, n_rows: tl.tensor,
    LAYOUT: tl.constexpr, TRANSPOSE: tl.constexpr,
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
        rows = tl.expand_dims(tl.arange(0, LAYOUT[2]), 0 if TRANSPOSE else 1)
        cols = tl.expand_dims(tl.arange(0, LAYOUT[3]), 1 if TRANSPOSE else 0)
        corner = source + tl.cast(row, tl.int64) * LAYOUT[1] + col
        if index is not None:
            corner += tl.cast(index, tl.int64) * LAYOUT[4]
        inside = (rows < n_rows - row) & (cols < LAYOUT[0] - col)
        block = tl.load(corner + (rows.to(tl.int64) * LAYOUT[1] + cols), inside, other=0.0)
    return block


@triton.jit
def _result(base: tl.tensor, count: tl.tensor, n_rows: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """The descriptor of a stack of matrices that follow each other without a gap."""
    spacing = tl.cast(n_rows, tl.int64) * LAYOUT[1]
    return tl.make_tensor_descriptor(
        base, [count, n_rows, LAYOUT[0]], [spacing, LAYOUT[1], 1], [1, LAYOUT[2], LAYOUT[3]]
    )


@triton.jit(do_not_specialize=["n_rows"], do_not_specialize_on_alignment=["used"])
def _multiply(
    a: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    used: tl.tensor,
    owners: tl.tensor,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
    SPLITS: tl.constexpr,
    INNER: tl.constexpr,
    COLUMNS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    n_rows: tl.tensor,
    A: tl.constexpr,
    WEIGHTS: tl.constexpr,
    OUT: tl.constexpr,
) -> None:
    if OUT is not None:
        out = _result(out, SPLITS, n_rows, OUT)
    col_tiles: tl.constexpr = (COLUMNS + N - 1) // N
    part: tl.constexpr = (INNER + SPLITS * K - 1) // (SPLITS * K) * K
    row_tiles = tl.cdiv(tl.load(used), M)
    for work in tl.range(tl.program_id(0), row_tiles * col_tiles * SPLITS, tl.num_programs(0), flatten=True):
        split = work % SPLITS
        row_tile, col_tile = place(work // SPLITS, row_tiles, col_tiles, GROUP)
        owner = 0 if owners is None else tl.load(owners + row_tile)
        total = tl.zeros((M, N), tl.float32)
        for step in range(0, part, K):
            k = split * part + step
            if TRANSPOSED:
                w = _load(weights, owner, col_tile * N, k, COLUMNS, WEIGHTS, True)
            else:
                w = _load(weights, owner, k, col_tile * N, INNER, WEIGHTS, False)
            x = _load(a, None, row_tile * M, k, n_rows, A, False)
            if A is not None and A[0] > INNER:  # the padding of a row may hold anything
                inside = k + tl.arange(0, K) < INNER
                x = tl.where(inside[None, :], x, 0.0)
                if TRANSPOSED:
                    w = tl.where(inside[:, None], w, 0.0)
            total = _add_product(total, x, w, PRECISION)
        _store(out, split, row_tile * M, col_tile * N, total, None)


@triton.jit(do_not_specialize=["n_rows"], do_not_specialize_on_alignment=["counts"])
def _outer(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    starts: tl.tensor,
    ADD: tl.constexpr,
    PRECISION: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    n_rows: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    OUT: tl.constexpr,
) -> None:
    """One loop over the steps of all its tiles: the compiler flattens only inner loops of one length."""
    if OUT is not None:
        out = _result(out, GROUPS, ROWS, OUT)
    row_tiles: tl.constexpr = (ROWS + M - 1) // M
    col_tiles: tl.constexpr = (COLUMNS + N - 1) // N
    tiles: tl.constexpr = row_tiles * col_tiles
    program, programs = tl.program_id(0), tl.num_programs(0)
    every = tl.arange(0, GROUP_BLOCK)
    mine = tl.cdiv((every + 1) * tiles - program, programs) - tl.cdiv(every * tiles - program, programs)
    lengths = tl.load(counts + every, every < GROUPS, other=0)
    total_steps = tl.sum(tl.where(every < GROUPS, mine * tl.maximum(tl.cdiv(lengths, K), 1), 0))
    if ADD is not None:
        total_steps = tl.where(tl.max(lengths) == 0, 0, total_steps)

    work, owner, row, col, first, left = program - programs, 0, 0, 0, 0, 0
    total = tl.zeros((M, N), tl.float32)
    for _ in range(total_steps):
        if left == 0:
            work += programs
            owner = work // tiles
            row, col = place(work % tiles, row_tiles, col_tiles, GROUP)
            length = tl.load(counts + owner)
            left = tl.maximum(tl.cdiv(length, K), 1)
            # An empty group takes one step, on the zeros beyond the last row.
            end = a.shape[0] if A is None else n_rows
            first = tl.where(length == 0, end, 0 if starts is None else tl.load(starts + owner))
        x = _load(a, None, first, row * M, n_rows, A, True)
        total = _add_product(total, x, _load(b, None, first, col * N, n_rows, B, False), PRECISION)
        if left == 1:  # before the decrement, which could otherwise not run ahead with the loads
            _store(out, owner, row * M, col * N, total, ADD)
            total = tl.zeros((M, N), tl.float32)
        first += K
        left -= 1


def _is_aligned(x: Tensor) -> bool:
    """Descriptors want dense rows on 16-byte bounds."""
    *strides, last = x.stride()
    return last == 1 and all(strides) and math.gcd(x.data_ptr(), x.itemsize * math.gcd(*strides)) % 16 == 0


def aligned(x: Tensor) -> Tensor:
    if _is_aligned(x):
        return x
    return x.new_empty((*x.shape[:-1], cdiv(x.shape[-1], 8) * 8))[..., : x.shape[-1]].copy_(x)


def _layout(x: Tensor, block: list[int], read: bool) -> tuple[int, ...]:
    """(width, row stride, the block's rows, its columns), and the spacing of a stack that is read.

    None of it depends on the number of tokens, so a new length compiles nothing. A row is read up to its
    next 16-byte bound, because a mask that ends inside a vector would make every load a scalar one.
    """
    vector = 16 // x.itemsize if read else 1
    layout = (cdiv(x.shape[-1], vector) * vector, x.stride(-2), *block[-2:])
    return (*layout, x.stride(0)) if read and x.dim() == 3 else layout


def _run(
    kernel: Any, tiles: int, operands: tuple[Any, ...], out: Tensor, tensors: tuple[Any, ...], *values: Any
) -> None:
    """`operands` are two tensors, each with its block. The matrices of `out` have no gaps between them."""
    t, target, card = _tiling(operands[0][0]), aligned(out), hardware(out.device)
    blocks = (*operands, (target, [1, TILE, min(t.n, t.stored_bytes // out.itemsize)]))
    layouts: list[Any]
    if card.tma:
        descriptors = tuple(TensorDescriptor.from_tensor(aligned(x), block) for x, block in blocks)
        n_rows, layouts = None, [None] * 3
    else:
        pointers = [aligned(x) for x, _ in blocks]
        descriptors, tensors, n_rows = (), (*pointers, *tensors), len(pointers[0])
        layouts = [_layout(x, block, x is not target) for x, (_, block) in zip(pointers, blocks)]
    launch_often(
        kernel, (min(tiles, card.processors * t.programs_per_processor),),
        tensors, *values, TILE, t.n, t.k, 2 if out.shape[2] <= 2048 else 16, n_rows, *layouts,
        descriptors=descriptors, num_warps=t.warps, num_stages=t.stages,
    )  # fmt: skip
    if target is not out:
        out.copy_(target)


def _precision(a: Tensor) -> str | None:
    if a.itemsize == 2:
        return None
    allowed = hardware(a.device).nvidia and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed else "ieee"


def splits(a: Tensor, columns: int) -> int:
    t = _tiling(a)
    programs = hardware(a.device).processors * t.programs_per_processor
    return max(1, min(8, programs // (cdiv(len(a), TILE) * cdiv(columns, t.n)), a.shape[1] // (2 * t.k)))


def multiply(a: Tensor, weights: Tensor, groups: Groups, out: Tensor) -> None:
    t, (parts, rows, columns) = _tiling(a), out.shape
    transposed = weights.stride(2) != 1
    second = (weights.mT, [1, t.n, t.k]) if transposed else (weights, [1, t.k, t.n])
    _run(
        _multiply, parts * cdiv(rows, TILE) * cdiv(columns, t.n), ((a, [TILE, t.k]), second), out,
        (groups.used, groups.owners), transposed, _precision(a), parts, a.shape[1], columns,
    )  # fmt: skip


def outer(a: Tensor, b: Tensor, groups: Groups, out: Tensor, add: bool = False) -> None:
    t, (count, rows, columns) = _tiling(a), out.shape
    how = None if not add else "in L2" if hardware(a.device).hopper else "here"
    _run(
        _outer, count * cdiv(rows, TILE) * cdiv(columns, t.n), ((a, [t.k, TILE]), (b, [t.k, t.n])), out,
        (groups.used if groups.starts is None else groups.counts, groups.starts),
        how, _precision(a), count, power_of_two(count), rows, columns,
    )  # fmt: skip
