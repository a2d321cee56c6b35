"""y = (x - mean) * rstd * (offset + w) + b, with rstd = (variance + eps)^-½ in fp32.

LayerNorm sets CENTER. Without it the mean is taken as 0, which is RMSNorm.

Forward reads x and writes y. Backward reads x and dy and writes dx; it finds the statistics again
from x, which it holds anyway. A program takes ROWS whole rows, so short rows still fill its warps.
Rows wider than a block are cut into blocks, and a pass of `_row_means` supplies their statistics.

With a residual, x is a sum that forward writes too, and backward adds that sum's other gradient to dx.
Backward can also write y again, so that nothing has to keep it.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..reference import dense
from .launch import as_rows, cdiv, hardware, launch_often, power_of_two, warps
from .rows import indices, load_tile, partials, rounded, sum_partials

_WIDE_BLOCK = 4096


@triton.jit
def _gain(w: tl.tensor, cols: tl.tensor, offset: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    if w is None:
        gain = tl.full(cols.shape, 1.0, tl.float32)
    else:
        gain = offset + tl.load(w + cols, cols < WIDTH, other=0.0).to(tl.float32)
    return gain[None, :]


@triton.jit
def times_gain(
    normed: tl.tensor, gain: tl.tensor, x: tl.tensor, w: tl.tensor, ROUND_FIRST: tl.constexpr
) -> tl.tensor:
    if ROUND_FIRST:
        normed = rounded(normed, x)
        gain = rounded(gain, w)
    return normed * gain


@triton.jit
def _exact_mean(values: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """A plain `/` multiplies by a rounded reciprocal, and a constant row would not centre to 0."""
    total = tl.sum(values, 1)
    if WIDTH & (WIDTH - 1) == 0:
        mean = total / WIDTH
    else:
        mean = tl.div_rn(total, tl.full(total.shape, WIDTH, tl.float32))
    return mean


@triton.jit
def _row_means(
    x: tl.tensor,
    dy: tl.tensor,
    w: tl.tensor,
    means: tl.tensor,
    x_stride: tl.tensor,
    dy_stride: tl.tensor,
    offset: tl.tensor,
    CENTER: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """means[row] = the mean of x in two parts, then those of c², g * c and g; c is x, centred."""
    row = indices(tl.program_id(0), 1)
    zeros = tl.zeros((1, BLOCK), tl.float32)
    total = zeros
    if CENTER:
        for start in range(0, WIDTH, BLOCK):
            cols = start + tl.arange(0, BLOCK)
            total += load_tile(x, x_stride, row, cols, (cols < WIDTH)[None, :])
    mean = _exact_mean(total, WIDTH)
    rests, squares, products, gs = zeros, zeros, zeros, zeros
    for start in range(0, WIDTH, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        mask = (cols < WIDTH)[None, :]
        c = tl.where(mask, load_tile(x, x_stride, row, cols, mask) - mean[:, None], 0.0)
        squares += c * c
        if CENTER:
            rests += c
        if dy is not None:
            g = load_tile(dy, dy_stride, row, cols, mask) * _gain(w, cols, offset, WIDTH)
            products += g * c
            gs += g
    rest = tl.sum(rests, 1) / WIDTH
    g_mean = tl.sum(gs, 1) / WIDTH
    tl.store(means + 5 * row, mean)
    tl.store(means + 5 * row + 1, rest)
    tl.store(means + 5 * row + 2, tl.sum(squares, 1) / WIDTH - rest * rest)
    tl.store(means + 5 * row + 3, tl.sum(products, 1) / WIDTH - rest * g_mean)
    tl.store(means + 5 * row + 4, g_mean)


@triton.jit
def _mean(
    values: tl.tensor, means: tl.tensor, rows: tl.tensor, SLOT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Each row's mean of `values` as a column: from the tile if it holds whole rows."""
    if means is not None:
        mean = tl.load(means + 5 * rows + SLOT)
    elif SLOT == 0:
        mean = _exact_mean(values, WIDTH)
    else:
        mean = tl.sum(values, 1) / WIDTH
    return mean[:, None]


@triton.jit
def _centred(
    x: tl.tensor, xs: tl.tensor, means: tl.tensor, rows: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    xs = tl.where(mask, xs - _mean(xs, means, rows, 0, WIDTH), 0.0)
    if x.dtype.element_ty == tl.float32:  # only fp32 can show the rounding of a large mean
        xs = tl.where(mask, xs - _mean(xs, means, rows, 1, WIDTH), 0.0)
    return xs


@triton.jit
def _affine(
    normed: tl.tensor,
    gain: tl.tensor,
    x: tl.tensor,
    w: tl.tensor,
    b: tl.tensor,
    cols: tl.tensor,
    ROUND_FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    ys = times_gain(normed, gain, x, w, ROUND_FIRST)
    if b is not None:
        ys += tl.load(b + cols, cols < WIDTH).to(tl.float32)[None, :]
    return ys


@triton.jit(do_not_specialize=["n_rows"])
def _forward(
    addend: tl.tensor,
    residual: tl.tensor,
    w: tl.tensor,
    b: tl.tensor,
    means: tl.tensor,
    y: tl.tensor,
    summed: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    n_rows: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    CENTER: tl.constexpr,
    ROUND_FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = indices(tl.program_id(0), ROWS)
    cols = tl.arange(0, BLOCK)
    if means is not None:
        cols += tl.program_id(1) * BLOCK
    mask = (rows < n_rows)[:, None] & (cols < WIDTH)[None, :]
    x = addend if residual is None else summed
    xs = load_tile(addend, x_stride, rows, cols, mask)
    gain = _gain(w, cols, offset, WIDTH)
    out = rows[:, None] * WIDTH + cols[None, :]
    if residual is not None:
        xs = rounded(xs + load_tile(residual, residual_stride, rows, cols, mask), summed)
        tl.store(summed + out, xs, mask)
    if CENTER:
        xs = _centred(x, xs, means, rows, mask, WIDTH)
    normed = xs * tl.rsqrt(_mean(xs * xs, means, rows, 2, WIDTH) + eps)
    tl.store(y + out, _affine(normed, gain, x, w, b, cols, ROUND_FIRST, WIDTH), mask)


@triton.jit(do_not_specialize=["n_rows"])
def _backward(
    x: tl.tensor,
    w: tl.tensor,
    b: tl.tensor,
    dy: tl.tensor,
    dsummed: tl.tensor,
    means: tl.tensor,
    dx: tl.tensor,
    dw_partial: tl.tensor,
    db_partial: tl.tensor,
    y: tl.tensor,
    x_stride: tl.tensor,
    dy_stride: tl.tensor,
    dsummed_stride: tl.tensor,
    n_rows: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    CENTER: tl.constexpr,
    ROUND_FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """dx = rstd * (g - mean(g) - n * mean(g * n)), for g = dy * gain and the normed x, n.

    dw = Σ dy * n and db = Σ dy. A program stays for many tiles, with its share of both in registers.
    """
    cols = tl.arange(0, BLOCK)
    if means is not None:
        cols += tl.program_id(1) * BLOCK
    gain = _gain(w, cols, offset, WIDTH)
    dw = tl.zeros((ROWS, BLOCK), tl.float32)
    db = tl.zeros((ROWS, BLOCK), tl.float32)
    tiles = tl.cdiv(n_rows, ROWS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        rows = indices(tl.cast(tile, tl.int64), ROWS)
        mask = (rows < n_rows)[:, None] & (cols < WIDTH)[None, :]
        xs = load_tile(x, x_stride, rows, cols, mask)
        dys = load_tile(dy, dy_stride, rows, cols, mask)
        if dsummed is not None:
            passing = load_tile(dsummed, dsummed_stride, rows, cols, mask)
        out = rows[:, None] * WIDTH + cols[None, :]
        g = dys * gain
        if CENTER:
            xs = _centred(x, xs, means, rows, mask, WIDTH)
        rstd = tl.rsqrt(_mean(xs * xs, means, rows, 2, WIDTH) + eps)
        # With eps = 0, a row past the end would bring 0 * inf into dw.
        rstd = tl.where((rows < n_rows)[:, None], rstd, 0.0)
        normed = xs * rstd
        if dx is not None:
            along = _mean(g * xs, means, rows, 3, WIDTH) * rstd
            if CENTER:
                # A lone feature has no gradient, but a fused multiply-add would leave it a residue.
                g = (g - _mean(g, means, rows, 4, WIDTH)) * (1.0 if WIDTH > 1 else 0.0)
            dxs = rstd * (g - normed * along)
            tl.store(dx + out, dxs if dsummed is None else dxs + passing, mask)
        if y is not None:
            tl.store(y + out, _affine(normed, gain, x, w, b, cols, ROUND_FIRST, WIDTH), mask)
        dw += dys * normed
        db += dys
    if dw_partial is not None:
        tl.store(dw_partial + tl.program_id(0) * WIDTH + cols, tl.sum(dw, 0), cols < WIDTH)
    if db_partial is not None:
        tl.store(db_partial + tl.program_id(0) * WIDTH + cols, tl.sum(db, 0), cols < WIDTH)


class _Tiling(NamedTuple):
    rows: int
    block: int
    warps: int
    stages: int = 1
    programs_per_processor: int = 1


@functools.cache
def _forward_tiling(width: int) -> _Tiling:
    block = power_of_two(width) if width <= 32768 else _WIDE_BLOCK
    rows = max(1, 2048 // block)
    return _Tiling(rows, block, warps(rows * block, 16))


@functools.cache
def _backward_tiling(width: int, read_bytes: int, center: bool, nvidia: bool) -> _Tiling:
    """`read_bytes` is the size of one element of each input together."""
    block = power_of_two(width) if width <= 8192 else _WIDE_BLOCK
    tile = max(block, 2048 if center else 4096)
    # Two tiles in flight hide the reductions' barriers, and are worth a fifth of the bandwidth.
    # They wait in shared memory, of which AMD has too little and many NVIDIA cards 99 KB.
    stages = 3 if nvidia and 2 * tile * read_bytes <= 64 << 10 else 1
    # LayerNorm has twice the reductions, and each costs the less the fewer warps share a row.
    per_thread = 8 if block >= 4096 and not center else 32 if read_bytes <= 4 else 16
    return _Tiling(tile // block, block, warps(tile, per_thread), stages, 8192 // tile)


def _wide_means(
    x: Tensor, dy: Tensor | None, w: Tensor | None, strides: tuple[int, int], offset: float, center: bool
) -> Tensor:
    width = x.shape[-1]
    means = x.new_empty((x.numel() // width, 5), dtype=torch.float32)
    launch_often(
        _row_means, (len(means),), x, dy, w, means, *strides, offset, center, width, 2048, num_warps=16
    )
    return means


def forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    offset: float,
    center: bool,
    round_first: bool,
    dtype: torch.dtype,
    y: Tensor,
    summed: Tensor | None,
) -> None:
    width = x.shape[-1]
    n_rows = x.numel() // width
    t = _forward_tiling(width)
    if residual is not None and width > t.block:  # the statistics need a pass over the sum
        x, residual, summed = torch.add(x, residual, out=summed), None, None
    x, stride = as_rows(x)
    residual, residual_stride = (None, 0) if residual is None else as_rows(residual)
    means = _wide_means(x, None, None, (stride, 0), offset, center) if width > t.block else None
    launch_often(
        _forward, (cdiv(n_rows, t.rows), cdiv(width, t.block)),
        x, residual, dense(weight), dense(bias), means, y, summed, stride, residual_stride, n_rows,
        eps, offset, center, round_first, width, t.rows, t.block, num_warps=t.warps,
    )  # fmt: skip


def backward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    dy: Tensor,
    dsummed: Tensor | None,
    eps: float,
    offset: float,
    center: bool,
    round_first: bool,
    needs: list[bool],
    dx: Tensor | None,
    dw: Tensor | None,
    db: Tensor | None,
    y: Tensor | None,
) -> None:
    width = x.shape[-1]
    n_rows = x.numel() // width
    x, x_stride = as_rows(x)
    dy, dy_stride = as_rows(dy)
    dsummed, dsummed_stride = (None, 0) if dsummed is None else as_rows(dsummed)
    w, device = dense(weight), hardware(x.device)
    read_bytes = x.itemsize + dy.itemsize + (0 if dsummed is None else dsummed.itemsize)
    t = _backward_tiling(width, read_bytes, center, device.nvidia)
    means = _wide_means(x, dy, w, (x_stride, dy_stride), offset, center) if width > t.block else None
    blocks = cdiv(width, t.block)
    programs = min(cdiv(n_rows, t.rows), max(1, device.processors * t.programs_per_processor // blocks))
    dw_partial, db_partial = partials(programs, dw), partials(programs, db)
    launch_often(
        _backward, (programs, blocks),
        x, w, dense(bias), dy, dsummed, means, dx, dw_partial, db_partial, y,
        x_stride, dy_stride, dsummed_stride, n_rows, eps, offset,
        center, round_first, width, t.rows, t.block, t.stages, num_warps=t.warps,
    )  # fmt: skip
    sum_partials(dw_partial, dw)
    sum_partials(db_partial, db)
