"""The row kernel: one Triton kernel that runs the formula of any op over rows, forward or backward.

Forward reads x and writes y. Backward reads x and dy and writes dx. A program takes a tile of ROWS whole
rows, so short rows still fill its warps. Backward is persistent if the formula has parameters or reductions:
each program loops over tiles and accumulates the parameters' gradients in registers.

Three fusions are optional. With a residual, forward computes and also writes x + residual, and backward adds
that sum's incoming gradient to dx. Backward can recompute y, so that nothing has to save it. And y and dx
can be stored in FP8 too.

The formula
-----------
A formula is a `@triton.jit` function of one tile. It does no loads and no stores:

    def _formula(xs, dys, parameters, tile, reductions, OPTIONS):
        return ys, dxs, (terms0, terms1, terms2, terms3)

- `xs` and `dys` are (ROWS, BLOCK) tiles of x and dy in fp32, and 0 past the tensor's edges. For an op with
  `saves_output`, backward gets y as `xs`.
- `parameters` is always a tuple of four, in the order of `Formula.kinds`, and in fp32. A scalar kind is a
  scalar, any other a (1, BLOCK) row, and an absent parameter is None, which `if p is None` tests at compile
  time.
- `tile` is a `Tile`: the masks, the row's width, `eps`, and the input's dtype.
- `reductions` is only passed on to `row_sum` and `row_max`.
- `OPTIONS` is `Formula.options`, a compile-time constant.

The same function serves both directions. In forward `dys` is 0, and the compiler eliminates whatever is not
stored. `ys` and `dxs` are rounded and masked as they are stored.

`terms0` to `terms3` are the parameters' gradients before they are summed: a (ROWS, BLOCK) tile each, or 0.0
where there is no parameter. For the kind "reduced_scalar" they are a (ROWS, 1) column. They are accumulated
without a mask, so they must be 0 past the edges. A factor of `dys` ensures that, unless the other factor can
be infinite or NaN where x is 0. With eps = 0, a norm's rstd is infinite in the rows past the last one. So
pass `tile.row_mask` to `reciprocal_std` in `ops/norm/kernel.py`, or mask with it yourself.

Reductions
----------
A formula reduces rows with `row_sum` and `row_max`, never with `tl.sum`. The reason is that a row wider than
BLOCK is split among programs. The launcher then first runs the formula in *reduction passes*, which store
only each block's partial results, and the final pass loads the totals. So each call names:

- its LEVEL: 0, or 1 if its values depend on a reduction of level 0. Each level takes one pass, and is
  declared in `Formula.reductions`. A level has either sums or maxima.
- its SLOT, from 0 to 7 and unique within the level: where its result is kept between the passes. Forward
  keeps only the slots 0 to 2, so the reductions that y depends on must take those.

A reduction includes the elements past the row's end. Unless the values are 0 there (-inf for a maximum),
mask them with `tl.where(tile.mask, ...)`.

For example, y = w x / ‖x‖ with `Formula(_l2_norm, ("per_column",), reductions=("sum",))`. Neither sum depends
on the other, so they share a level:

    w, _, _, _ = parameters
    r = reciprocal_std(row_sum(xs * xs, reductions, LEVEL=0, SLOT=0), tile.eps, tile.row_mask)
    dot = row_sum(dys * w * xs, reductions, LEVEL=0, SLOT=3)  # only dx needs it
    normed = xs * r
    return normed * w, r * (dys * w - normed * r * dot), (dys * normed, 0.0, 0.0, 0.0)
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ...core.kernels.tiles import indices, load_tile, rounded
from ..fp8.kernel import store_rows

#: How many reductions a level can have, and how many of them y can depend on.
SLOTS, _FORWARD_SLOTS = tl.constexpr(8), tl.constexpr(3)


class Tile(NamedTuple):
    """What a formula gets to know besides the values of x, dy and the parameters."""

    mask: tl.tensor  # (ROWS, BLOCK): which elements lie inside the tensor
    row_mask: tl.tensor  # (ROWS, 1): which rows do
    width: tl.tensor  # the length of a whole row, which may be more or less than BLOCK
    eps: tl.tensor  # these two are those of `RowSettings`
    offset: tl.tensor
    x: tl.tensor  # a pointer, only for its type: `x.dtype.element_ty` is the dtype of x in memory
    weight: tl.tensor  # the same for the first parameter, or None


class Reductions(NamedTuple):
    """The state of `row_sum` and `row_max`, which a formula only passes on.

    The first three fields are (ROWS, 1) pointers to each row's slots. All are None unless rows are split, or
    the caller of the launch has supplied level 0.
    """

    level0: tl.tensor  # that level's totals, if an earlier pass has computed them
    level1: tl.tensor
    partial: tl.tensor  # in a reduction pass, where this block's partial results go
    row_mask: tl.tensor
    dy: tl.tensor  # only tells the direction: None in forward


class _Tensors(NamedTuple):
    """The pointers and row strides among the arguments of `over_rows`. Outputs are contiguous."""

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
    residual_stride: tl.tensor  # in backward, that of `dsummed`
    dy_stride: tl.tensor


class _Workspace(NamedTuple):
    """The buffers behind `Reductions`."""

    level0: tl.tensor  # (rows, SLOTS)
    level1: tl.tensor
    partial: tl.tensor  # (rows, blocks, SLOTS), already offset to this program's block
    blocks: tl.tensor


class _RowPart(NamedTuple):
    """Which `block` a program has, of the `blocks` into which a row of `width` columns is split."""

    block: tl.tensor
    blocks: tl.tensor
    width: tl.tensor


@triton.jit
def row_sum(
    values: tl.tensor, reductions: Reductions, LEVEL: tl.constexpr, SLOT: tl.constexpr,
    MAX: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """Each whole row's sum, as (ROWS, 1). The module's docstring explains LEVEL and SLOT."""
    totals = reductions.level0 if LEVEL == 0 else reductions.level1
    if totals is not None:
        result = tl.load(totals + SLOT, reductions.row_mask, other=0.0)
    else:
        result = tl.max(values, 1)[:, None] if MAX else tl.sum(values, 1)[:, None]
        needed: tl.constexpr = SLOT < _FORWARD_SLOTS or reductions.dy is not None
        # The pass for level 0 also evaluates level 1, but from a block's partial results: that is not stored.
        if reductions.partial is not None and (LEVEL == 0 or reductions.level0 is not None) and needed:
            tl.store(reductions.partial + SLOT, result, reductions.row_mask)
    return result


@triton.jit
def row_max(values: tl.tensor, reductions: Reductions, LEVEL: tl.constexpr, SLOT: tl.constexpr) -> tl.tensor:
    """Each whole row's maximum, as (ROWS, 1). Its level must be declared as "amax"."""
    return row_sum(values, reductions, LEVEL, SLOT, MAX=True)


@triton.jit
def _load_parameter(
    p: tl.tensor, group: tl.tensor, part: _RowPart, repeat: tl.tensor,
    KIND: tl.constexpr, BLOCK: tl.constexpr, RUN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The parameter's values for this program's columns, in fp32: a scalar, or a (1, BLOCK) row.

    Each run of RUN columns shares a value, which is loaded once and then broadcast in registers.
    """
    if KIND == "scalar" or KIND == "reduced_scalar":
        values = tl.load(p).to(tl.float32)
    else:
        runs, runs_in_row = indices(part.block, BLOCK // RUN), part.width // RUN
        index = runs if KIND == "per_column" else (group * runs_in_row + runs) // (repeat // RUN)
        values = tl.load(p + index, runs < runs_in_row, other=0.0).to(tl.float32)[None, :]
        if RUN > 1:
            values = tl.reshape(tl.broadcast_to(values[:, :, None], (1, BLOCK // RUN, RUN)), (1, BLOCK))
    return values


@triton.jit
def _store_partial_gradient(
    partial: tl.tensor,
    terms: tl.tensor,
    row: tl.tensor,
    part: _RowPart,
    KIND: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Reduces a program's accumulated `terms` over its rows, and stores that in `row` of the partial sums."""
    if KIND == "scalar" or KIND == "reduced_scalar":
        # The terms of a "reduced_scalar" are sums over whole rows, the same in each block, so one counts.
        counts = (KIND == "scalar") | (part.block == 0)
        tl.store(partial + row * part.blocks + part.block, tl.where(counts, tl.sum(terms), 0.0))
    else:
        count: tl.constexpr = terms.shape[1] // RUN
        sums = tl.sum(terms, 0)
        if RUN > 1:
            sums = tl.sum(tl.reshape(sums, (count, RUN)), 1)
        cols = part.block * count + tl.arange(0, count)
        tl.store(partial + row * (part.width // RUN) + cols, sums, cols < part.width // RUN)


@triton.jit
def _process_tile(
    t: _Tensors, parameters: tl.tensor, weight: tl.tensor, workspace: _Workspace,
    rows: tl.tensor, row_mask: tl.tensor, cols: tl.tensor, width: tl.tensor,
    eps: tl.tensor, offset: tl.tensor, FORMULA: tl.constexpr, OPTIONS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads a tile, applies the formula, and stores the outputs that are not None. Returns the terms."""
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
    """The row indices in x of a group's `tile`-th tile, and their mask."""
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
    """Runs FORMULA over x. None switches an input or an output off, and `dy` makes it backward.

    - `summed` receives x + `residual`, and `dsummed` is that sum's incoming gradient.
    - `dx_fp8` and `y_fp8` receive FP8 copies, with one scale for each row.
    - `p0` to `p3` are the parameters. `dp0` to `dp3` receive each program's partial sums of their gradients.
    - `level0`, `level1` and `partial` are the buffers of `Reductions`.
    - `groups`, `repeat` and INTERLEAVED are the `ParamLayout`. RUN is gcd(`repeat`, BLOCK): the length of the
      runs of columns that share a parameter's value in every block.

    The grid has `programs` programs for each of the `blocks` blocks of columns in each group of `n_rows`
    rows. With STAGES = 0 a program takes one tile. Otherwise the kernel is persistent, and STAGES is the
    depth of its loop's software pipeline.
    """
    block = (tl.program_id(0) % blocks).to(tl.int64)  # neighbouring programs read neighbouring memory
    group = (tl.program_id(0) // blocks % groups).to(tl.int64)
    program = tl.program_id(0) // blocks // groups
    cols, part = indices(block, BLOCK), _RowPart(block, blocks, width)
    # `p0 if p0 is None`: Triton 3.6 accepts an argument that is None in a plain tuple, but not the literal.
    parameters = (
        p0 if p0 is None else _load_parameter(p0, group, part, repeat, KIND0, BLOCK, RUN),
        p1 if p1 is None else _load_parameter(p1, group, part, repeat, KIND1, BLOCK, RUN),
        p2 if p2 is None else _load_parameter(p2, group, part, repeat, KIND2, BLOCK, RUN),
        p3 if p3 is None else _load_parameter(p3, group, part, repeat, KIND3, BLOCK, RUN),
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
            # In reverse order: the rows that the previous kernel wrote last are still in the L2 cache.
            rows, row_mask = _rows_of(tiles - 1 - tile, group, groups, n_rows, ROWS, INTERLEAVED)
            terms0, terms1, terms2, terms3 = _process_tile(
                tensors, parameters, p0, workspace, rows, row_mask, cols, width, eps, offset, FORMULA, OPTIONS
            )
            acc0, acc1, acc2, acc3 = acc0 + terms0, acc1 + terms1, acc2 + terms2, acc3 + terms3
        row = program.to(tl.int64) * groups + group
        if dp0 is not None:
            _store_partial_gradient(dp0, acc0, row, part, KIND0, RUN)
        if dp1 is not None:
            _store_partial_gradient(dp1, acc1, row, part, KIND1, RUN)
        if dp2 is not None:
            _store_partial_gradient(dp2, acc2, row, part, KIND2, RUN)
        if dp3 is not None:
            _store_partial_gradient(dp3, acc3, row, part, KIND3, RUN)
