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

import triton
import triton.language as tl

from ...core.kernels.tiles import indices, load_tile, rounded

#: The sums that one level of a formula may have. Forward gets only the first few.
SLOTS, _FORWARD_SLOTS = tl.constexpr(8), tl.constexpr(3)


@triton.jit
def total(
    values: tl.tensor, row: tl.tensor, LEVEL: tl.constexpr, SLOT: tl.constexpr, LARGEST: tl.constexpr = False
) -> tl.tensor:
    """Each row's sum or maximum, as a column.

    `row` is the tile's mask, the width, which rows exist, each level's sums if a pass has found them,
    where this pass is to leave its block's, and dy.
    """
    if row[3 + LEVEL] is not None:
        found = tl.load(row[3 + LEVEL] + SLOT, row[2], other=0.0)
    else:
        found = tl.max(values, 1)[:, None] if LARGEST else tl.sum(values, 1)[:, None]
        wanted: tl.constexpr = SLOT < _FORWARD_SLOTS or row[6] is not None
        if row[5] is not None and (LEVEL == 0 or row[3] is not None) and wanted:
            tl.store(row[5] + SLOT, found, row[2])
    return found


@triton.jit
def _parameter(
    p: tl.tensor, place: tl.tensor, KIND: tl.constexpr, BLOCK: tl.constexpr, FOLD: tl.constexpr
) -> tl.tensor:
    """`place` is (the group, the block, the width, the columns that one value serves)."""
    if KIND == "scalar" or KIND == "reduced_scalar":
        values = tl.load(p).to(tl.float32)
    else:
        folds, in_a_row = indices(place[1], BLOCK // FOLD), place[2] // FOLD
        index = folds if KIND == "per_column" else (place[0] * in_a_row + folds) // (place[3] // FOLD)
        values = tl.load(p + index, folds < in_a_row, other=0.0).to(tl.float32)[None, :]
        if FOLD > 1:
            values = tl.reshape(tl.broadcast_to(values[:, :, None], (1, BLOCK // FOLD, FOLD)), (1, BLOCK))
    return values


@triton.jit
def _store_share(
    partial: tl.tensor, share: tl.tensor, at: tl.tensor, KIND: tl.constexpr, FOLD: tl.constexpr
) -> None:
    """`at` is (the program's row of partial sums, its block, the blocks, the width)."""
    if partial is not None:
        if KIND == "scalar" or KIND == "reduced_scalar":
            tl.store(
                partial + at[0] * at[2] + at[1],
                tl.where((KIND == "scalar") | (at[1] == 0), tl.sum(share), 0.0),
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
        dy,
    )
    ys, dxs, shares = FORMULA(xs, dys, parameters, row, like, numbers, FLAGS)
    if y is not None:
        tl.store(y + out, ys, mask)
    if dx is not None:
        tl.store(dx + out, dxs if dsummed is None else dxs + passing, mask)
    return shares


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
    p0: tl.tensor, p1: tl.tensor, p2: tl.tensor, p3: tl.tensor,
    d0: tl.tensor, d1: tl.tensor, d2: tl.tensor, d3: tl.tensor,
    known0: tl.tensor, known1: tl.tensor, own: tl.tensor,
    strides: tl.tensor, sizes: tl.tensor, numbers: tl.tensor,
    width: tl.tensor, n_rows: tl.tensor, programs: tl.tensor,
    FORMULA: tl.constexpr, FLAGS: tl.constexpr, LAYOUT: tl.constexpr, TILING: tl.constexpr,
) -> None:  # fmt: skip
    """`n_rows` are those of one group, and `programs` share one block of their columns."""
    ROWS: tl.constexpr = TILING[0]
    BLOCK: tl.constexpr = TILING[1]
    STAGES: tl.constexpr = TILING[2]
    KIND0: tl.constexpr = LAYOUT[0]
    KIND1: tl.constexpr = LAYOUT[1]
    KIND2: tl.constexpr = LAYOUT[2]
    KIND3: tl.constexpr = LAYOUT[3]
    groups, blocks = sizes[0], sizes[1]
    block = (tl.program_id(0) % blocks).to(tl.int64)  # neighbouring programs read neighbouring memory
    group = (tl.program_id(0) // blocks % groups).to(tl.int64)
    program = tl.program_id(0) // blocks // groups
    cols = indices(block, BLOCK)
    parameters = (  # Triton 3.6 takes an argument that is None into a tuple, but not the literal
        p0 if p0 is None else _parameter(p0, (group, block, width, sizes[2]), KIND0, BLOCK, LAYOUT[5]),
        p1 if p1 is None else _parameter(p1, (group, block, width, sizes[2]), KIND1, BLOCK, LAYOUT[5]),
        p2 if p2 is None else _parameter(p2, (group, block, width, sizes[2]), KIND2, BLOCK, LAYOUT[5]),
        p3 if p3 is None else _parameter(p3, (group, block, width, sizes[2]), KIND3, BLOCK, LAYOUT[5]),
    )
    inputs, outputs = (x, residual, dy, dsummed), (y, summed, dx)
    sums = (known0, known1, own if own is None else own + block * SLOTS, blocks)
    like = (x if summed is None else summed, p0)
    if STAGES == 0:
        rows, inside = _rows_of(program, group, groups, n_rows, ROWS, LAYOUT[4])
        _tile(
            inputs, outputs, parameters, sums, like, strides, rows, inside, cols, width, numbers,
            FORMULA, FLAGS,
        )  # fmt: skip
    else:
        zeros = tl.zeros((ROWS, 1 if KIND0 == "reduced_scalar" else BLOCK), tl.float32)
        a0, a1, a2, a3 = zeros, zeros, zeros, zeros
        tiles = tl.cdiv(n_rows, ROWS)
        for tile in tl.range(program, tiles, programs, num_stages=STAGES):
            # From the end: what was written last is still in L2.
            rows, inside = _rows_of(tiles - 1 - tile, group, groups, n_rows, ROWS, LAYOUT[4])
            s0, s1, s2, s3 = _tile(
                inputs, outputs, parameters, sums, like, strides, rows, inside, cols, width, numbers,
                FORMULA, FLAGS,
            )  # fmt: skip
            a0, a1, a2, a3 = a0 + s0, a1 + s1, a2 + s2, a3 + s3
        at = program.to(tl.int64) * groups + group
        _store_share(d0, a0, (at, block, blocks, width), KIND0, LAYOUT[5])
        _store_share(d1, a1, (at, block, blocks, width), KIND1, LAYOUT[5])
        _store_share(d2, a2, (at, block, blocks, width), KIND2, LAYOUT[5])
        _store_share(d3, a3, (at, block, blocks, width), KIND3, LAYOUT[5])
