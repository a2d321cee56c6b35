"""The tile scheduler of `main_loop`: tile sizes, and which program computes which output tile.

Tiles are numbered, and of P programs the program p takes the tiles p, p + P, p + 2P and so on. A *step* is
one iteration of the main loop: it multiplies an (m, k) block by a (k, n) block.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl


class GemmTiling(NamedTuple):
    """Tile sizes and launch parameters. Kernels receive it as the constexpr `T`."""

    m: int  # rows of an output tile
    n: int  # columns of an output tile
    k: int  # length of the reduction in one step
    epilogue_n: int  # columns that an epilogue stores at a time: a whole tile would not fit shared memory
    warps: int
    stages: int  # depth of the software pipeline
    programs_per_processor: int = 1  # programs resident on each SM
    group_m: int = 8  # tiles run down this many rows of tiles first, so both operands are reused from L2
    precision: str | None = None  # `tl.dot`'s input_precision, for fp32 operands


#: The largest tile that fits Hopper's registers. It moves the fewest bytes per FLOP and so takes the least
#: energy, and under a sustained load the power limit is what bounds the GPU.
HOPPER = GemmTiling(128, 256, 64, 128, 8, 4)


class TileSchedule(NamedTuple):
    """The output tiles of a launch, and the length of each one's reduction. A kernel builds it on the device.

    - Dense: `row_tiles` x `col_tiles` tiles of `steps` steps each. With `parts` > 1 (split-K) every tile is
      computed in that many partial sums of `steps` steps, which are stored separately.
    - Ragged rows: the same, but `row_tiles` is read from device memory, and `owners` can give each row of
      tiles its own weight matrix.
    - Ragged sums: there are `parts` groups, each with its own output matrix. Group g reduces over the
      `counts[g]` operand rows that begin at `starts[g]`.
    """

    row_tiles: tl.tensor
    col_tiles: tl.tensor
    steps: tl.tensor | None = None
    parts: tl.tensor | int = 1
    owners: tl.tensor | None = None
    counts: tl.tensor | None = None
    starts: tl.tensor | None = None  # None if the only group begins at row 0
    end: tl.tensor | None = None  # a row beyond the operands; an empty group reads one step of zeros there


class OutputTile(NamedTuple):
    """The tile that a loader or an epilogue is working on."""

    row: tl.tensor  # its first row in the output, in elements
    col: tl.tensor  # its first column
    part: tl.tensor  # the output matrix that it belongs to: its split-K part, or its group in ragged sums
    owner: tl.tensor  # the weight matrix that it reads; 0 unless the schedule has `owners`


@triton.jit
def round_up(size: tl.tensor, MULTIPLE: tl.constexpr) -> tl.tensor:
    return tl.cdiv(size, MULTIPLE) * MULTIPLE


@triton.jit
def k_steps(a: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """The steps of a product whose left operand has the descriptor `a`, or 0 if `a` is None.

    A partial last step needs no mask, because TMA reads zeros past the end of a row.
    """
    return 0 if a is None else tl.cdiv(a.shape[1], T.k)


@triton.jit
def program_steps(s: TileSchedule) -> tl.tensor:
    """This program's steps over all its tiles, in a dense schedule or one of ragged rows."""
    tiles = s.row_tiles * s.col_tiles * s.parts
    return tl.cdiv(tiles - tl.program_id(0), tl.num_programs(0)) * s.steps


@triton.jit
def program_steps_of_ragged_sums(
    s: TileSchedule, K: tl.constexpr, GROUP_BLOCK: tl.constexpr, SKIP_IF_ALL_EMPTY: tl.constexpr
) -> tl.tensor:
    """This program's steps over all its tiles. GROUP_BLOCK is the number of groups, up to a power of two.

    An empty group still takes one step, so that its tiles are written as zeros. A kernel that adds to its
    output passes SKIP_IF_ALL_EMPTY, and takes no step at all if no group has a row.
    """
    program, programs, tiles = tl.program_id(0), tl.num_programs(0), s.row_tiles * s.col_tiles
    groups = tl.arange(0, GROUP_BLOCK)
    mine = tl.cdiv((groups + 1) * tiles - program, programs) - tl.cdiv(groups * tiles - program, programs)
    lengths = tl.load(s.counts + groups, groups < s.parts, other=0)
    steps = tl.sum(tl.where(groups < s.parts, mine * tl.maximum(tl.cdiv(lengths, K), 1), 0))
    return tl.where(tl.max(lengths) == 0, 0, steps) if SKIP_IF_ALL_EMPTY else steps


@triton.jit
def tile_at(s: TileSchedule, index: tl.tensor, T: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The tile numbered `index`: its `OutputTile`'s fields, the k at which it starts, and its steps."""
    if s.counts is None:
        part, index = index % s.parts, index // s.parts
    else:
        part, index = index // (s.row_tiles * s.col_tiles), index % (s.row_tiles * s.col_tiles)
    top = index // (T.group_m * s.col_tiles) * T.group_m
    height = tl.maximum(tl.minimum(s.row_tiles - top, T.group_m), 1)
    within = index % (T.group_m * s.col_tiles)
    row_tile, col_tile = top + within % height, within // height
    owner = 0 if s.owners is None else tl.load(s.owners + row_tile)
    if s.counts is None:
        first_k, steps = part * s.steps * T.k, s.steps
    else:
        length = tl.load(s.counts + part)
        first_k = tl.where(length == 0, s.end, 0 if s.starts is None else tl.load(s.starts + part))
        steps = tl.maximum(tl.cdiv(length, T.k), 1)
    return row_tile * T.m, col_tile * T.n, part, owner, first_k, steps
