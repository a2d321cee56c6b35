"""The one kernel for ops that work on each row independently. An op supplies only its formula.

A formula is a Triton function of one tile, `formula(xs, dys, parameters, tile, reductions, OPTIONS)`. It
returns y, dx, and for each of four parameters the terms whose sum is its gradient. In forward `dys` is 0,
and the compiler eliminates what is not stored. A formula reduces a row with `row_sum` and `row_max`.

Forward reads x and writes y. Backward reads x and dy and writes dx. A program takes ROWS whole rows, so
short rows still fill its warps. Backward is persistent: each program loops over tiles and accumulates the
parameters' gradients in registers.

A row that is wider than BLOCK is split among programs. A formula's reductions therefore come in two levels,
of which the second may depend on the first, and each level then takes a reduction pass of its own.

With a residual, forward also writes the sum x + residual, and backward adds that sum's own gradient to dx.
Backward can also recompute y, so that nothing has to save it. Both can store y and dx in FP8 too.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ...core.kernels.tiles import indices, load_tile, rounded
from ..fp8.kernel import store_rows

#: Each reduction of a level has a slot of its own. Those that y depends on must take the first three.
SLOTS, _FORWARD_SLOTS = tl.constexpr(8), tl.constexpr(3)


class Tile(NamedTuple):
    """What a formula may know of its tile, besides the values."""

    mask: tl.tensor  # which elements exist
    row_mask: tl.tensor  # which rows exist, as a column
    width: tl.tensor  # of a whole row
    eps: tl.tensor
    offset: tl.tensor
    x: tl.tensor  # a pointer, for the dtype that `xs` had
    weight: tl.tensor  # the same for the first parameter, or None


class Reductions(NamedTuple):
    """Where reductions over split rows are kept: columns of pointers to each row's slots, or None."""

    level0: tl.tensor  # the results of an earlier pass
    level1: tl.tensor
    partial: tl.tensor  # where a reduction pass stores its block's results
    row_mask: tl.tensor
    dy: tl.tensor  # None in forward


class _Tensors(NamedTuple):
    """The pointers and row strides of the kernel's arguments. Outputs are dense."""

    x: tl.tensor
    residual: tl.tensor
    dy: tl.tensor
    dsummed: tl.tensor
    y: tl.tensor
    summed: tl.tensor
    dx: tl.tensor
    dx_fp8: tl.tensor
    dx_scales: tl.tensor
    y_fp8: tl.tensor
    y_scales: tl.tensor
    x_stride: tl.tensor
    residual_stride: tl.tensor  # also of `dsummed`
    dy_stride: tl.tensor


class _Workspace(NamedTuple):
    """The buffers behind `Reductions`."""

    level0: tl.tensor  # (rows, SLOTS)
    level1: tl.tensor
    partial: tl.tensor  # (rows, blocks, SLOTS), from this program's block on
    blocks: tl.tensor


class _Columns(NamedTuple):
    """Which block of a row's columns a program has."""

    block: tl.tensor
    blocks: tl.tensor
    width: tl.tensor


@triton.jit
def row_sum(
    values: tl.tensor, reductions: Reductions, LEVEL: tl.constexpr, SLOT: tl.constexpr,
    MAX: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """Each whole row's sum, as a column."""
    known = reductions.level0 if LEVEL == 0 else reductions.level1
    if known is not None:
        result = tl.load(known + SLOT, reductions.row_mask, other=0.0)
    else:
        result = tl.max(values, 1)[:, None] if MAX else tl.sum(values, 1)[:, None]
        needed: tl.constexpr = SLOT < _FORWARD_SLOTS or reductions.dy is not None
        if reductions.partial is not None and (LEVEL == 0 or reductions.level0 is not None) and needed:
            tl.store(reductions.partial + SLOT, result, reductions.row_mask)
    return result


@triton.jit
def row_max(values: tl.tensor, reductions: Reductions, LEVEL: tl.constexpr, SLOT: tl.constexpr) -> tl.tensor:
    """Each whole row's maximum, as a column. A level has either sums or maxima."""
    return row_sum(values, reductions, LEVEL, SLOT, MAX=True)


@triton.jit
def _load_parameter(
    p: tl.tensor, group: tl.tensor, at: _Columns, repeat: tl.tensor,
    KIND: tl.constexpr, BLOCK: tl.constexpr, RUN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """In fp32, as a scalar or as a row of BLOCK values."""
    if KIND == "scalar" or KIND == "reduced_scalar":
        values = tl.load(p).to(tl.float32)
    else:
        runs, runs_in_row = indices(at.block, BLOCK // RUN), at.width // RUN
        index = runs if KIND == "per_column" else (group * runs_in_row + runs) // (repeat // RUN)
        values = tl.load(p + index, runs < runs_in_row, other=0.0).to(tl.float32)[None, :]
        if RUN > 1:
            values = tl.reshape(tl.broadcast_to(values[:, :, None], (1, BLOCK // RUN, RUN)), (1, BLOCK))
    return values


@triton.jit
def _store_partial_gradient(
    partial: tl.tensor, terms: tl.tensor, row: tl.tensor, at: _Columns, KIND: tl.constexpr, RUN: tl.constexpr
) -> None:
    """Sums a program's accumulator into its `row` of the partial sums."""
    if KIND == "scalar" or KIND == "reduced_scalar":
        counts = (KIND == "scalar") | (at.block == 0)  # every block has the same sums over whole rows
        tl.store(partial + row * at.blocks + at.block, tl.where(counts, tl.sum(terms), 0.0))
    else:
        count: tl.constexpr = terms.shape[1] // RUN
        sums = tl.sum(terms, 0)
        if RUN > 1:
            sums = tl.sum(tl.reshape(sums, (count, RUN)), 1)
        cols = at.block * count + tl.arange(0, count)
        tl.store(partial + row * (at.width // RUN) + cols, sums, cols < at.width // RUN)


@triton.jit
def _process_tile(
    t: _Tensors, parameters: tl.tensor, weight: tl.tensor, workspace: _Workspace,
    rows: tl.tensor, row_mask: tl.tensor, cols: tl.tensor, width: tl.tensor,
    eps: tl.tensor, offset: tl.tensor, FORMULA: tl.constexpr, OPTIONS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads, applies the formula and stores. Returns the terms of the parameters' gradients."""
    mask = row_mask[:, None] & (cols < width)[None, :]
    out = rows[:, None] * width + cols[None, :]
    xs = load_tile(t.x, t.x_stride, rows, cols, mask)
    dys = tl.zeros(xs.shape, tl.float32) if t.dy is None else load_tile(t.dy, t.dy_stride, rows, cols, mask)
    if t.dsummed is not None:
        dsummed = load_tile(t.dsummed, t.residual_stride, rows, cols, mask)
    if t.residual is not None:
        xs = rounded(xs + load_tile(t.residual, t.residual_stride, rows, cols, mask), t.summed)
        tl.store(t.summed + out, xs, mask)
    tile = Tile(mask, row_mask[:, None], width, eps, offset, t.x if t.summed is None else t.summed, weight)
    level0, level1, partial, blocks = workspace
    reductions = Reductions(
        None if level0 is None else level0 + rows[:, None] * SLOTS,
        None if level1 is None else level1 + rows[:, None] * SLOTS,
        None if partial is None else partial + rows[:, None] * blocks * SLOTS,
        tile.row_mask,
        t.dy,
    )
    ys, dxs, terms = FORMULA(xs, dys, parameters, tile, reductions, OPTIONS)
    if t.y is not None:
        tl.store(t.y + out, ys, mask)
    if t.dx is not None:
        tl.store(t.dx + out, dxs if t.dsummed is None else dxs + dsummed, mask)
    if t.y_fp8 is not None:
        store_rows(t.y_fp8, out, t.y_scales + rows[:, None], ys, tile.x, mask, tile.row_mask)
    if t.dx_fp8 is not None:
        dxs = dxs if t.dsummed is None else dxs + dsummed
        store_rows(t.dx_fp8, out, t.dx_scales + rows[:, None], dxs, tile.x, mask, tile.row_mask)
    return terms


@triton.jit
def _rows_of(
    tile: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    n_rows: tl.tensor,
    ROWS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's rows among those of all groups, and which of them exist."""
    index = indices(tl.cast(tile, tl.int64), ROWS)
    return index * groups + group if INTERLEAVED else group * n_rows + index, index < n_rows


@triton.jit(do_not_specialize=["n_rows", "programs"])
def over_rows(
    x: tl.tensor, residual: tl.tensor, dy: tl.tensor, dsummed: tl.tensor,
    y: tl.tensor, summed: tl.tensor, dx: tl.tensor,
    dx_fp8: tl.tensor, dx_scales: tl.tensor, y_fp8: tl.tensor, y_scales: tl.tensor,
    p0: tl.tensor, p1: tl.tensor, p2: tl.tensor, p3: tl.tensor,
    dp0: tl.tensor, dp1: tl.tensor, dp2: tl.tensor, dp3: tl.tensor,
    level0: tl.tensor, level1: tl.tensor, partial: tl.tensor,
    x_stride: tl.tensor, residual_stride: tl.tensor, dy_stride: tl.tensor,
    groups: tl.tensor, blocks: tl.tensor, repeat: tl.tensor, eps: tl.tensor, offset: tl.tensor,
    width: tl.tensor, n_rows: tl.tensor, programs: tl.tensor,
    FORMULA: tl.constexpr, OPTIONS: tl.constexpr,
    KIND0: tl.constexpr, KIND1: tl.constexpr, KIND2: tl.constexpr, KIND3: tl.constexpr,
    INTERLEAVED: tl.constexpr, RUN: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """`p0` to `p3` are the parameters, and `dp0` to `dp3` receive the partial sums of their gradients.

    A group has `n_rows` rows, and `programs` programs for each block of its columns. RUN neighbouring
    columns are known to share each parameter's value. STAGES is 0 unless the kernel is persistent.
    """
    block = (tl.program_id(0) % blocks).to(tl.int64)  # neighbouring programs read neighbouring memory
    group = (tl.program_id(0) // blocks % groups).to(tl.int64)
    program = tl.program_id(0) // blocks // groups
    cols, at = indices(block, BLOCK), _Columns(block, blocks, width)
    parameters = (  # Triton 3.6 takes an argument that is None into a plain tuple, but not the literal
        p0 if p0 is None else _load_parameter(p0, group, at, repeat, KIND0, BLOCK, RUN),
        p1 if p1 is None else _load_parameter(p1, group, at, repeat, KIND1, BLOCK, RUN),
        p2 if p2 is None else _load_parameter(p2, group, at, repeat, KIND2, BLOCK, RUN),
        p3 if p3 is None else _load_parameter(p3, group, at, repeat, KIND3, BLOCK, RUN),
    )
    tensors = _Tensors(
        x, residual, dy, dsummed, y, summed, dx, dx_fp8, dx_scales, y_fp8, y_scales,
        x_stride, residual_stride, dy_stride,
    )  # fmt: skip
    workspace = _Workspace(level0, level1, None if partial is None else partial + block * SLOTS, blocks)
    if STAGES == 0:
        rows, row_mask = _rows_of(program, group, groups, n_rows, ROWS, INTERLEAVED)
        _process_tile(
            tensors, parameters, p0, workspace, rows, row_mask, cols, width, eps, offset, FORMULA, OPTIONS
        )
    else:
        zeros = tl.zeros((ROWS, 1 if KIND0 == "reduced_scalar" else BLOCK), tl.float32)
        acc0, acc1, acc2, acc3 = zeros, zeros, zeros, zeros
        tiles = tl.cdiv(n_rows, ROWS)
        for tile in tl.range(program, tiles, programs, num_stages=STAGES):
            # In reverse: what the kernel before this one wrote last is still in L2.
            rows, row_mask = _rows_of(tiles - 1 - tile, group, groups, n_rows, ROWS, INTERLEAVED)
            terms0, terms1, terms2, terms3 = _process_tile(
                tensors, parameters, p0, workspace, rows, row_mask, cols, width, eps, offset, FORMULA, OPTIONS
            )
            acc0, acc1, acc2, acc3 = acc0 + terms0, acc1 + terms1, acc2 + terms2, acc3 + terms3
        row = program.to(tl.int64) * groups + group
        if dp0 is not None:
            _store_partial_gradient(dp0, acc0, row, at, KIND0, RUN)
        if dp1 is not None:
            _store_partial_gradient(dp1, acc1, row, at, KIND1, RUN)
        if dp2 is not None:
            _store_partial_gradient(dp2, acc2, row, at, KIND2, RUN)
        if dp3 is not None:
            _store_partial_gradient(dp3, acc3, row, at, KIND3, RUN)
