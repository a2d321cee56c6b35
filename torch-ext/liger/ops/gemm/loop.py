"""The main loop of every GEMM that we write, and its schedulers.

A kernel gives it a `Schedule`, a function that loads the operands of one step, and an epilogue. The kernel is
persistent: a program takes every so-manyth tile, and runs one loop over the steps of all of them. So the
loads for a tile's first steps are in flight during the epilogue of the tile before it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Tiling(NamedTuple):
    """A tile has `m` rows and `n` columns, and a step sums over `k`."""

    m: int
    n: int
    k: int
    stored: int  # the columns that an epilogue takes at a time: a whole tile would not fit shared memory
    warps: int
    stages: int
    programs_per_processor: int = 1
    band: int = 8  # tiles go down this many rows of tiles first, so that both operands are reused from L2
    precision: str | None = None  # of fp32 operands


#: The largest tile that the registers hold. It moves the fewest bytes for a product, and so takes the least
#: energy, which is what bounds a card under a steady load.
HOPPER = Tiling(128, 256, 64, 128, 8, 4)


class Schedule(NamedTuple):
    """Which tiles there are, and how long the sum of each is. There are three kinds:

    - dense: each tile sums over `steps`, in `parts` that are stored apart if the sum is split;
    - ragged rows: the same, but `row_tiles` comes from the device, and `owners` gives each its weights;
    - ragged sums: each of `parts` groups sums over its `counts` rows from its `starts` on.
    """

    row_tiles: Any
    col_tiles: Any
    steps: Any = None
    parts: Any = 1
    owners: Any = None
    counts: Any = None
    starts: Any = None
    end: Any = None  # a row beyond the operands, from which an empty group reads its zeros


class Tile(NamedTuple):
    row: Any
    col: Any
    part: Any  # the matrix of the result that it lies in
    owner: Any  # the matrix of the weights that it reads


@triton.jit
def whole(size: tl.tensor, MULTIPLE: tl.constexpr) -> tl.tensor:
    return tl.cdiv(size, MULTIPLE) * MULTIPLE


@triton.jit
def steps_over(a: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """For a term whose left operand has this descriptor, or is None. TMA reads zeros past a row's end."""
    return 0 if a is None else tl.cdiv(a.shape[1], T.k)


@triton.jit
def steps_of_equal_tiles(s: Schedule) -> tl.tensor:
    """The steps that this program takes in a dense schedule, or in one of ragged rows."""
    tiles = s.row_tiles * s.col_tiles * s.parts
    return tl.cdiv(tiles - tl.program_id(0), tl.num_programs(0)) * s.steps


@triton.jit
def steps_of_ragged_sums(
    s: Schedule, K: tl.constexpr, GROUP_BLOCK: tl.constexpr, SKIPS_EMPTY: tl.constexpr
) -> tl.tensor:
    program, programs, tiles = tl.program_id(0), tl.num_programs(0), s.row_tiles * s.col_tiles
    groups = tl.arange(0, GROUP_BLOCK)
    mine = tl.cdiv((groups + 1) * tiles - program, programs) - tl.cdiv(groups * tiles - program, programs)
    lengths = tl.load(s.counts + groups, groups < s.parts, other=0)
    steps = tl.sum(tl.where(groups < s.parts, mine * tl.maximum(tl.cdiv(lengths, K), 1), 0))
    return tl.where(tl.max(lengths) == 0, 0, steps) if SKIPS_EMPTY else steps


@triton.jit
def _tile_at(s: Schedule, index: tl.tensor, T: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The fields of a `Tile`, then where its sum begins, and its steps."""
    if s.counts is None:
        part, index = index % s.parts, index // s.parts
    else:
        part, index = index // (s.row_tiles * s.col_tiles), index % (s.row_tiles * s.col_tiles)
    top = index // (T.band * s.col_tiles) * T.band
    height = tl.maximum(tl.minimum(s.row_tiles - top, T.band), 1)
    within = index % (T.band * s.col_tiles)
    row_tile, col_tile = top + within % height, within // height
    owner = 0 if s.owners is None else tl.load(s.owners + row_tile)
    if s.counts is None:
        first, steps = part * s.steps * T.k, s.steps
    else:
        length = tl.load(s.counts + part)
        first = tl.where(length == 0, s.end, 0 if s.starts is None else tl.load(s.starts + part))
        steps = tl.maximum(tl.cdiv(length, T.k), 1)
    return row_tile * T.m, col_tile * T.n, part, owner, first, steps


@triton.jit
def _add_product(total: tl.tensor, a: tl.tensor, b: tl.tensor, T: tl.constexpr) -> tl.tensor:
    if T.precision == "ieee":
        # Summed apart, or a long sum rounds more than the library's. `+` would be fused into the dot.
        total = tl.fma(tl.dot(a, b, input_precision=T.precision), 1.0, total)
    else:
        total = tl.dot(a, b, total, input_precision=T.precision)
    return total


@triton.jit
def main_loop(
    schedule: Schedule, steps: tl.tensor,
    LOAD: tl.constexpr, operands: tl.tuple,
    EPILOGUE: tl.constexpr, results: tl.tuple,
    T: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """Takes this program's `steps`. C holds the kernel's own constants.

    `LOAD(operands, tile, k, T, C)` returns the (m, k) and the (k, n) block at the position k of the sum.
    `EPILOGUE(results, tile, total, T, C)` gets the finished tile in fp32.
    """
    index, left = tl.program_id(0) - tl.num_programs(0), 0
    row, col, part, owner, k = 0, 0, 0, 0, 0
    total = tl.full((T.m, T.n), 0.0, tl.float32)
    for _ in range(steps):
        if left == 0:
            index += tl.num_programs(0)
            row, col, part, owner, k, left = _tile_at(schedule, index, T)
        a, b = LOAD(operands, Tile(row, col, part, owner), k, T, C)
        total = _add_product(total, a, b, T)
        if left == 1:  # before the decrement, which could otherwise not run ahead with the loads
            EPILOGUE(results, Tile(row, col, part, owner), total, T, C)
            total = tl.zeros_like(total)
        k += T.k
        left -= 1


@triton.jit
def columns(tile: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The tile in pieces of WIDTH columns, from left to right. No value leaves its register."""
    if tile.shape[1] <= WIDTH:
        pieces = (tile,)
    else:
        halves = tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2))
        left, right = tl.split(tl.permute(halves, (0, 2, 1)))
        pieces = columns(left, WIDTH) + columns(right, WIDTH)
    return pieces
