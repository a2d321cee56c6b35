"""Matrix products over groups of rows whose sizes the host does not know. See the reference.

Both kernels are persistent, and read from the device how many tiles there are and how long each is.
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
    return (
        _Tiling(256, 64, 8, 4) if hardware(a.device).hopper else _Tiling(128, 32, 8, 3, 2, stored_bytes=128)
    )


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


@triton.jit(do_not_specialize_on_alignment=["used"])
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
) -> None:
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
                w = weights.load([owner, col_tile * N, k]).reshape(N, K).T
            else:
                w = weights.load([owner, k, col_tile * N]).reshape(K, N)
            total = _add_product(total, a.load([row_tile * M, k]), w, PRECISION)
        _store(out, split, row_tile * M, col_tile * N, total, None)


@triton.jit(do_not_specialize_on_alignment=["counts"])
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
) -> None:
    """One loop over the steps of all its tiles: the compiler flattens only inner loops of one length."""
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
            first = tl.where(length == 0, a.shape[0], 0 if starts is None else tl.load(starts + owner))
        total = _add_product(total, a.load([first, row * M]).T, b.load([first, col * N]), PRECISION)
        if left == 1:  # before the decrement, which could otherwise not run ahead with the loads
            _store(out, owner, row * M, col * N, total, ADD)
            total = tl.zeros((M, N), tl.float32)
        first += K
        left -= 1


def _is_aligned(x: Tensor) -> bool:
    """Descriptors want dense rows on 16-byte bounds."""
    *strides, last = x.stride()
    return last == 1 and all(strides) and math.gcd(x.data_ptr(), x.itemsize * math.gcd(*strides)) % 16 == 0


def _aligned(x: Tensor) -> Tensor:
    if _is_aligned(x):
        return x
    return x.new_empty((*x.shape[:-1], cdiv(x.shape[-1], 8) * 8))[..., : x.shape[-1]].copy_(x)


def _run(kernel: Any, tiles: int, operands: tuple[Any, ...], out: Tensor, *arguments: Any) -> None:
    """`operands` are two tensors, each with its block. `arguments` are `launch_often`'s."""
    t, target = _tiling(operands[0][0]), _aligned(out)
    blocks = (*operands, (target, [1, TILE, min(t.n, t.stored_bytes // out.itemsize)]))
    launch_often(
        kernel, (min(tiles, hardware(out.device).processors * t.programs_per_processor),),
        *arguments, TILE, t.n, t.k, 2 if out.shape[2] <= 2048 else 16,
        descriptors=tuple(TensorDescriptor.from_tensor(_aligned(x), block) for x, block in blocks),
        num_warps=t.warps, num_stages=t.stages,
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
