"""The one kernel for ops that treat their rows apart. An op supplies a formula, and nothing else.

A formula is a Triton function of a tile, `formula(xs, dys, parameters, row, like, numbers, FLAGS)`. It
returns y, dx, and each element's share of the gradient of each of up to four parameters. In forward
`dys` is 0, and the compiler drops what is not stored. A formula's sums over a row go through `total`.

Forward reads x and writes y. Backward reads x and dy and writes dx. A program takes ROWS whole rows, so
short rows still fill its warps. In backward it stays for many tiles, with its share of the parameters'
gradients in registers. Rows wider than a block are cut up, and each level of sums then takes a pass.

With a residual, x is a sum that forward writes too, and backward adds that sum's other gradient to dx.
Backward can also write y again, so that nothing has to keep it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..reference import dense
from ..reference.rows import Spread
from .launch import as_rows, cdiv, hardware, launch_often, power_of_two, warps
from .tiles import indices, load_tile, rounded, sum_partials

#: The sums that one level of a formula may have.
SLOTS = tl.constexpr(8)


@dataclass(frozen=True, eq=False)
class Formula:
    function: Any
    levels: tuple[str, ...]  # "sum" or "amax" for each round of sums; a round may use the one before
    flags: tuple[Any, ...] = ()
    guesses: bool = False  # the first round is Σ x, and the second makes up for an error in it


@triton.jit
def total(
    values: tl.tensor, row: tl.tensor, LEVEL: tl.constexpr, SLOT: tl.constexpr, LARGEST: tl.constexpr = False
) -> tl.tensor:
    """Each row's sum or maximum, as a column.

    `row` is the tile's mask, the width, which rows exist, each level's sums if a pass has found them, and
    where this pass is to leave its block's.
    """
    if row[3 + LEVEL] is not None:
        found = tl.load(row[3 + LEVEL] + SLOT, row[2], other=0.0)
    else:
        found = tl.max(values, 1)[:, None] if LARGEST else tl.sum(values, 1)[:, None]
        if row[5] is not None and (LEVEL == 0 or row[3] is not None):
            tl.store(row[5] + SLOT, found, row[2])
    return found


@triton.jit
def _parameter(p: tl.tensor, cols: tl.tensor, place: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "s" or KIND == "r":
        values = tl.load(p).to(tl.float32)
    else:
        index = cols if KIND == "c" else (place[0] * place[1] + cols) // place[2]
        values = tl.load(p + index, cols < place[1], other=0.0).to(tl.float32)[None, :]
    return values


@triton.jit
def _store_share(
    partial: tl.tensor, share: tl.tensor, at: tl.tensor, KIND: tl.constexpr, FOLD: tl.constexpr
) -> None:
    """`at` is (the program's row of partial sums, its block, the blocks, the width)."""
    if partial is not None:
        if KIND == "s" or KIND == "r":
            tl.store(
                partial + at[0] * at[2] + at[1], tl.where((KIND == "s") | (at[1] == 0), tl.sum(share), 0.0)
            )
        else:
            count: tl.constexpr = share.shape[1] // FOLD
            sums = tl.sum(share, 0)
            if FOLD > 1:
                sums = tl.sum(tl.reshape(sums, (count, FOLD)), 1)
            cols = at[1] * count + tl.arange(0, count)
            tl.store(partial + at[0] * (at[3] // FOLD) + cols, sums, cols < at[3] // FOLD)


@triton.jit
def _tile(
    inputs: tl.tensor,
    outputs: tl.tensor,
    parameters: tl.tensor,
    sums: tl.tensor,
    like: tl.tensor,
    strides: tl.tensor,
    rows: tl.tensor,
    inside: tl.tensor,
    cols: tl.tensor,
    width: tl.tensor,
    numbers: tl.tensor,
    FORMULA: tl.constexpr,
    FLAGS: tl.constexpr,
) -> tl.tensor:
    x, residual, dy, dsummed = inputs
    y, summed, dx = outputs
    mask = inside[:, None] & (cols < width)[None, :]
    out = rows[:, None] * width + cols[None, :]
    xs = load_tile(x, strides[0], rows, cols, mask)
    dys = tl.zeros(xs.shape, tl.float32) if dy is None else load_tile(dy, strides[2], rows, cols, mask)
    if dsummed is not None:
        passing = load_tile(dsummed, strides[1], rows, cols, mask)
    if residual is not None:
        xs = rounded(xs + load_tile(residual, strides[1], rows, cols, mask), summed)
        tl.store(summed + out, xs, mask)
    row = (
        mask,
        width,
        inside[:, None],
        sums[0] if sums[0] is None else sums[0] + rows[:, None] * SLOTS,
        sums[1] if sums[1] is None else sums[1] + rows[:, None] * SLOTS,
        sums[2] if sums[2] is None else sums[2] + rows[:, None] * sums[3] * SLOTS,
    )
    ys, dxs, shares = FORMULA(xs, dys, parameters, row, like, numbers, FLAGS)
    if y is not None:
        tl.store(y + out, ys, mask)
    if dx is not None:
        tl.store(dx + out, dxs if dsummed is None else dxs + passing, mask)
    return shares


@triton.jit(do_not_specialize=["n_rows", "programs"])
def _rows(
    x: tl.tensor, residual: tl.tensor, dy: tl.tensor, dsummed: tl.tensor,
    y: tl.tensor, summed: tl.tensor, dx: tl.tensor,
    p0: tl.tensor, p1: tl.tensor, p2: tl.tensor, p3: tl.tensor,
    d0: tl.tensor, d1: tl.tensor, d2: tl.tensor, d3: tl.tensor,
    known0: tl.tensor, known1: tl.tensor, own: tl.tensor,
    strides: tl.tensor, sizes: tl.tensor, numbers: tl.tensor,
    width: tl.tensor, n_rows: tl.tensor, programs: tl.tensor,
    FORMULA: tl.constexpr, FLAGS: tl.constexpr, SPREAD: tl.constexpr, TILING: tl.constexpr,
) -> None:  # fmt: skip
    """`n_rows` are those of one group, and `programs` share one block of their columns."""
    ROWS: tl.constexpr = TILING[0]
    BLOCK: tl.constexpr = TILING[1]
    STAGES: tl.constexpr = TILING[2]
    KIND0: tl.constexpr = SPREAD[0]
    KIND1: tl.constexpr = SPREAD[1]
    KIND2: tl.constexpr = SPREAD[2]
    KIND3: tl.constexpr = SPREAD[3]
    groups, blocks = sizes[0], sizes[1]
    program = tl.program_id(0) % programs
    block = (tl.program_id(0) // programs % sizes[1]).to(tl.int64)
    group = (tl.program_id(0) // programs // sizes[1] % sizes[0]).to(tl.int64)
    cols = block * BLOCK + tl.arange(0, BLOCK)
    parameters = (  # Triton 3.6 takes an argument that is None into a tuple, but not the literal
        p0 if p0 is None else _parameter(p0, cols, (group, width, sizes[2]), KIND0),
        p1 if p1 is None else _parameter(p1, cols, (group, width, sizes[2]), KIND1),
        p2 if p2 is None else _parameter(p2, cols, (group, width, sizes[2]), KIND2),
        p3 if p3 is None else _parameter(p3, cols, (group, width, sizes[2]), KIND3),
    )
    inputs, outputs = (x, residual, dy, dsummed), (y, summed, dx)
    sums = (known0, known1, own if own is None else own + block * SLOTS, blocks)
    like = (x if summed is None else summed, p0)
    if STAGES == 0:
        index = indices(program, ROWS)
        rows = index * groups + group if SPREAD[4] else group * n_rows + index
        _tile(
            inputs,
            outputs,
            parameters,
            sums,
            like,
            strides,
            rows,
            index < n_rows,
            cols,
            width,
            numbers,
            FORMULA,
            FLAGS,
        )
    else:
        zeros = tl.zeros((ROWS, 1 if KIND0 == "r" else BLOCK), tl.float32)
        a0, a1, a2, a3 = zeros, zeros, zeros, zeros
        tiles = tl.cdiv(n_rows, ROWS)
        for tile in tl.range(program, tiles, programs, num_stages=STAGES):
            index = indices(tl.cast(tiles - 1 - tile, tl.int64), ROWS)  # what was written last is still in L2
            rows = index * groups + group if SPREAD[4] else group * n_rows + index
            s0, s1, s2, s3 = _tile(
                inputs, outputs, parameters, sums, like, strides, rows, index < n_rows, cols, width, numbers,
                FORMULA, FLAGS,
            )  # fmt: skip
            a0, a1, a2, a3 = a0 + s0, a1 + s1, a2 + s2, a3 + s3
        at = program.to(tl.int64) * groups + group
        _store_share(d0, a0, (at, block, blocks, width), KIND0, SPREAD[5])
        _store_share(d1, a1, (at, block, blocks, width), KIND1, SPREAD[5])
        _store_share(d2, a2, (at, block, blocks, width), KIND2, SPREAD[5])
        _store_share(d3, a3, (at, block, blocks, width), KIND3, SPREAD[5])


class _Tiling(NamedTuple):
    rows: int
    block: int
    stages: int  # with 0 a program takes one tile
    warps: int
    programs_per_processor: int = 1


def _tiling(
    width: int, levels: int, vectors: int, read_bytes: int, stays: bool, backward: bool, nvidia: bool
) -> _Tiling:
    """`vectors` are parameters that take registers. `read_bytes` is one element of each input together."""
    widest = 2048 if levels == 0 else 8192 if stays else 32768
    block = power_of_two(width) if width <= widest else min(widest, 4096)
    if not stays:
        rows = max(1, 2048 // block)
        return _Tiling(rows, block, 0, warps(rows * block, 16))
    # A second level has as many barriers again, and each costs the less the fewer warps share a row.
    tile = max(block, 4096 if levels == 1 else 2048)
    # Tiles in flight hide the barriers, and are worth a fifth of the bandwidth.
    # They wait in shared memory, of which AMD has too little and many NVIDIA cards 99 KB.
    # Wide rows that cannot be read in vectors would spill their addresses.
    room = (96 << 10) // (tile * read_bytes) if nvidia and (width <= widest or width % 4 == 0) else 0
    per_thread, waiting, programs = 16, 2, 16384 // tile
    if vectors > 2:  # their registers leave room for fewer programs
        waiting, programs = (3, 1) if backward else (2, 3)
    elif backward:
        programs = 8192 // tile
        if levels and read_bytes <= 6:
            per_thread = 32
        elif levels == 1 and block >= 4096:
            per_thread = 8
    stages = 1 + min(waiting, room) if room >= 2 else 1
    return _Tiling(tile // block, block, stages, warps(tile, per_thread), programs)


class _Plan(NamedTuple):
    tiling: _Tiling
    blocks: int
    most_programs: int
    fold: int  # columns whose shares of a parameter's gradient a program adds up
    width: Any
    constants: tuple[Any, ...]
    serial: object  # stands for all the rest, and is quick to hash


@functools.lru_cache(1024)
def _plan(f: Formula, s: Spread, width: int, read_bytes: int, backward: bool, device: torch.device) -> _Plan:
    machine = hardware(device)
    # In forward too, if its group's parameters would cost a program more than its one tile.
    stays = "g" in s.kinds or (backward and bool(s.kinds or f.levels))
    vectors = s.kinds.count("c") + s.kinds.count("g")
    t = _tiling(width, len(f.levels), vectors, read_bytes, stays, backward, machine.nvidia)
    blocks, fold = cdiv(width, t.block), math.gcd(s.repeat, 16)
    most = max(1, machine.processors * t.programs_per_processor // (blocks * s.groups)) if stays else 2**31
    constants = (f.function, f.flags, (*s.kinds.ljust(4), s.interleaved, fold), t[:3])
    # A width that changes with the data must not compile anew.
    return _Plan(
        t, blocks, most, fold, tl.constexpr(width) if s.kinds[:1] == "c" else width, constants, object()
    )


def _finish(partial: Tensor, out: Tensor, kind: str) -> None:
    if kind in "sr":
        partial = partial.view(-1, 1)
    if partial.shape[1] == out.numel():
        sum_partials(partial, out)
    else:
        out.view(-1).copy_(partial.view(len(partial), out.numel(), -1).sum((0, 2)))


def run(
    f: Formula,
    s: Spread,
    numbers: tuple[float, ...],
    inputs: Sequence[Any],
    parameters: Sequence[Any],
    outputs: Sequence[Any],
    gradients: Sequence[Any] = (),
    known: Tensor | None = None,
) -> None:
    """`inputs` are x, the residual, dy and the sum's gradient; `outputs` are y, the sum and dx.

    Any but x may be None. `known` holds the first level's sums, (rows, SLOTS), if the caller has them.
    """
    x, residual, dy, dsummed = inputs
    width, other = x.shape[-1], dsummed if residual is None else residual
    read_bytes = x.itemsize + (0 if dy is None else dy.itemsize) + (0 if other is None else other.itemsize)
    p = _plan(f, s, width, read_bytes, dy is not None, x.device)
    all_rows = x.numel() // width
    n_rows, passes = all_rows // s.groups, f.levels if p.blocks > 1 and known is None else ()
    if residual is not None and passes:
        x, other, outputs = torch.add(x, residual, out=outputs[1]), None, (outputs[0], None, None)
    x, x_stride = as_rows(x)
    dy, dy_stride = (None, 0) if dy is None else as_rows(dy)
    other, other_stride = (None, 0) if other is None else as_rows(other)
    reads = (x, other, None, None) if dy is None else (x, None, dy, other)
    programs, strides = min(cdiv(n_rows, p.tiling.rows), p.most_programs), (x_stride, other_stride, dy_stride)
    four = (*map(dense, parameters), None, None, None, None)[:4]

    def launch(outputs: Sequence[Any], partials: Sequence[Any], sums: Sequence[Any]) -> None:
        launch_often(
            _rows, (programs * p.blocks * s.groups,), (*reads, *outputs, *four, *partials, *sums),
            strides, (s.groups, p.blocks, s.repeat), numbers, p.width, n_rows, programs, *p.constants,
            key=(p.serial, strides, n_rows), num_warps=p.tiling.warps,
        )  # fmt: skip

    sums = [known, None]
    for level, reduction in enumerate(passes):
        if level == 0 and f.guesses and x.itemsize == 2:  # from the first block, which spares a pass
            first = x.view(-1, width)[:, : p.tiling.block].sum(1, keepdim=True, dtype=torch.float32)
            sums[0] = first.expand(-1, SLOTS.value) * (width / p.tiling.block)
            continue
        own = x.new_empty((all_rows, p.blocks, SLOTS.value), dtype=torch.float32)
        launch((None,) * 3, (None,) * 4, (*sums, own))
        sums[level] = getattr(own, reduction)(1)
    partials: list[Any] = [None] * 4
    for i, gradient in enumerate(gradients):
        if gradient is not None:
            columns = p.blocks if s.kinds[i] in "sr" else width // p.fold
            shape = (programs, s.groups * columns) if s.kinds[i] == "g" else (programs * s.groups, columns)
            partials[i] = x.new_empty(shape, dtype=torch.float32)
    launch(outputs, partials, (*sums, None))
    for partial, gradient, kind in zip(partials, gradients, s.kinds):
        if gradient is not None:
            _finish(partial, gradient, kind)
