"""What surrounds the GEMMs of a mixture of experts. The reference describes the layout.

Nothing here is atomic, so a repeated call gives the same bits.
"""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.launch import as_rows, cdiv, hardware, launch_often, power_of_two, warps
from ...core.tensors import dense
from ..gemm import reference as ragged
from ..glu.kernel import gated
from . import reference as experts
from .reference import Gate, Routes

_TILE = tl.constexpr(ragged.TILE)
_DROPPED, _STRAY = tl.constexpr(experts.DROPPED), tl.constexpr(experts.STRAY)
_KEYS = 4096


@triton.jit(do_not_specialize=["pairs"])
def _count(
    index: tl.tensor, keys: tl.tensor, shares: tl.tensor, slots: tl.tensor, pairs: tl.tensor,
    EXPERTS: tl.constexpr, BINS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each expert's pairs in one block of them, and the slots of those without an expert."""
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    key = tl.load(index + pair, pair < pairs, other=0).to(tl.int64)
    real = (pair < pairs) & (key >= 0) & (key < EXPERTS)
    tl.store(slots + pair, tl.where(key == EXPERTS, _DROPPED, _STRAY), (pair < pairs) & ~real)
    narrow = tl.where(real, key, EXPERTS).to(tl.int32)
    tl.store(keys + pair, narrow)  # every expert's program reads them, without a mask
    counts = tl.histogram(narrow, BINS)
    tl.store(shares + tl.program_id(0) * BINS + tl.arange(0, BINS), counts)


@triton.jit
def _place(
    keys: tl.tensor, shares: tl.tensor, slots: tl.tensor, sources: tl.tensor, used: tl.tensor,
    starts: tl.tensor, counts: tl.tensor, owners: tl.tensor,
    EXPERTS: tl.constexpr, BINS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program gives one expert's pairs in one block their rows. Its first block fills in the rest."""
    block, expert = tl.program_id(0), tl.program_id(1)
    bins = tl.arange(0, BINS)
    totals, before = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32)
    for other in tl.range(tl.num_programs(0), loop_unroll_factor=8):
        some = tl.load(shares + other * BINS + bins)
        totals += some
        before += tl.where(other < block, some, 0)
    start = tl.sum(tl.where(bins < expert, tl.cdiv(totals, _TILE) * _TILE, 0))

    pair = block * BLOCK + tl.arange(0, BLOCK)
    mine = tl.load(keys + pair) == expert
    rows = start + tl.sum(tl.where(bins == expert, before, 0)) + tl.cumsum(mine.to(tl.int32), 0) - 1
    tl.store(slots + pair, rows, mine)
    tl.store(sources + rows, pair, mine)
    if block == 0:
        count = tl.sum(tl.where(bins == expert, totals, 0))
        end = start + tl.cdiv(count, _TILE) * _TILE
        spare = start + count + tl.arange(0, _TILE)
        tl.store(sources + spare, -1, spare < end)
        for tile in range(start // _TILE, end // _TILE):
            tl.store(owners + tile, expert)
        tl.store(starts + expert, start)
        tl.store(counts + expert, count)
        if expert == EXPERTS - 1:
            tl.store(used, end)


@triton.jit
def _spread(
    x: tl.tensor, slots: tl.tensor, starts: tl.tensor, counts: tl.tensor, out: tl.tensor, stride: tl.tensor,
    EXPERTS: tl.constexpr, CHOICES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program copies one token to its rows, so x is read once. The first ones write the rows of zeros."""
    program = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if program < EXPERTS:
        end = tl.load(starts + program) + tl.load(counts + program)
        spare = end.to(tl.int64) + tl.arange(0, 8)[:, None]
        bound = tl.cdiv(end, _TILE) * _TILE
        for row in range(0, bound - end, 8):
            mask = (spare + row < bound) & (cols < WIDTH)[None, :]
            tl.store(out + (spare + row) * WIDTH + cols[None, :], 0.0, mask)
    else:
        token = program - EXPERTS
        values = tl.load(x + token * stride + cols, cols < WIDTH).to(tl.float32)
        for choice in tl.static_range(CHOICES):
            slot = tl.load(slots + token * CHOICES + choice).to(tl.int64)
            tl.store(out + slot * WIDTH + cols, values, cols < tl.where(slot >= 0, WIDTH, 0))


@triton.jit(do_not_specialize=["n_rows"])
def _clear(
    out: tl.tensor, used: tl.tensor, n_rows: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    end = n_rows.to(tl.int64) * WIDTH
    first = tl.load(used).to(tl.int64) * WIDTH + tl.program_id(0) * BLOCK
    for start in range(first, end, tl.num_programs(0) * BLOCK):
        places = start + tl.arange(0, BLOCK)
        tl.store(out + places, 0.0, places < end)


@triton.jit
def _combine(
    rows: tl.tensor, bias: tl.tensor, weights: tl.tensor, slots: tl.tensor, owners: tl.tensor, out: tl.tensor,
    CHOICES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(CHOICES):
        slot = tl.load(slots + token * CHOICES + choice).to(tl.int64)
        mask = cols < tl.where(slot >= 0, WIDTH, 0)
        row = tl.load(rows + slot * WIDTH + cols, mask, other=0.0).to(tl.float32)
        if bias is not None:
            owner = tl.load(owners + slot // _TILE, slot >= 0, other=0)
            row += tl.load(bias + owner * WIDTH + cols, mask, other=0.0).to(tl.float32)
        if weights is not None:
            row *= tl.load(weights + token * CHOICES + choice, slot >= 0, other=0.0).to(tl.float32)
        total += row + tl.where(slot == _STRAY, float("nan"), 0.0)
    tl.store(out + token * WIDTH + cols, total, cols < WIDTH)


@triton.jit
def _load_sides(
    row: tl.tensor, start: tl.tensor, LAYOUT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Gate and up, from the column `start` of the result on."""
    cols = start + tl.arange(0, BLOCK)[None, :]
    if LAYOUT == "interleaved":
        both = 2 * start + tl.arange(0, 2 * BLOCK)[None, :]
        pairs = tl.load(row + both, both < 2 * WIDTH, other=0.0)
        gate, up = tl.split(tl.reshape(pairs, (pairs.shape[0], BLOCK, 2)))
    else:
        gate = tl.load(row + cols, cols < WIDTH, other=0.0)
        up = gate if LAYOUT == "ungated" else tl.load(row + WIDTH + cols, cols < WIDTH, other=0.0)
    return gate.to(tl.float32), up.to(tl.float32)


@triton.jit
def _activation(
    x: tl.tensor, bias: tl.tensor, weights: tl.tensor, dy: tl.tensor,
    y: tl.tensor, dx: tl.tensor, dweights: tl.tensor,
    sources: tl.tensor, used: tl.tensor, owners: tl.tensor,
    alpha: tl.tensor, lift: tl.tensor, bounds: tl.tensor, ACTIVATION: tl.constexpr, LAYOUT: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes whole rows. With `dy` it is backward, where y is multiplied by the pair's weight."""
    INPUTS: tl.constexpr = WIDTH if LAYOUT == "ungated" else 2 * WIDTH
    first = tl.program_id(0).to(tl.int64) * ROWS
    if first < tl.load(used):
        row = first + tl.arange(0, ROWS)[:, None]
        weight = 1.0
        if dy is not None:
            pair = tl.load(sources + row)
            weight = tl.load(weights + pair, pair >= 0, other=0.0).to(tl.float32)
        products = tl.zeros((ROWS, BLOCK), tl.float32)
        for start in range(0, WIDTH, BLOCK):
            cols = start + tl.arange(0, BLOCK)[None, :]
            g, u = _load_sides(x + row * INPUTS, start, LAYOUT, WIDTH, BLOCK)
            d = 0.0
            if dy is not None:
                d = tl.load(dy + row * WIDTH + cols, cols < WIDTH, other=0.0).to(tl.float32)
            if bias is not None:
                g_bias, u_bias = _load_sides(
                    bias + tl.load(owners + first // _TILE) * INPUTS, start, LAYOUT, WIDTH, BLOCK
                )
                g, u = g + g_bias, u + u_bias
            if LAYOUT == "ungated":
                u = tl.full(g.shape, 1.0, tl.float32)
            active, u, dg, du = gated(g, u, weight * d, alpha, lift, bounds, ACTIVATION)
            if y is not None:
                tl.store(y + row * WIDTH + cols, active * u * weight, cols < WIDTH)
            if dy is not None:
                products += d * active * u
            if dx is not None:
                if LAYOUT == "interleaved":
                    both = 2 * start + tl.arange(0, 2 * BLOCK)[None, :]
                    tl.store(dx + row * INPUTS + both, tl.interleave(dg, du), both < INPUTS)
                else:
                    tl.store(dx + row * INPUTS + cols, dg, cols < WIDTH)
                    if LAYOUT == "halves":
                        tl.store(dx + row * INPUTS + WIDTH + cols, du, cols < WIDTH)
        if dy is not None:
            tl.store(dweights + pair, tl.sum(products, 1)[:, None], pair >= 0)


def route(index: Tensor, routes: Routes) -> None:
    index, pairs, count = index.contiguous(), index.numel(), len(routes.counts)
    blocks, bins = cdiv(pairs, _KEYS), max(64, power_of_two(count + 1))
    shares = routes.used.new_empty((blocks, bins))
    keys = shares.new_empty(blocks * _KEYS, dtype=torch.int16 if count < 2**15 else torch.int32)
    launch_often(
        _count, (blocks,), (index, keys, shares, routes.slots), pairs, count, bins, _KEYS, num_warps=16
    )
    launch_often(_place, (blocks, count), (keys, shares, *routes), count, bins, _KEYS, num_warps=8)


def gather(x: Tensor, routes: Routes, out: Tensor) -> None:
    (rows, stride), (tokens, width), count = as_rows(x), x.shape, len(routes.counts)
    block = min(1024, power_of_two(width))
    launch_often(
        _spread, (count + tokens, cdiv(width, block)),
        (rows, routes.slots, routes.starts, routes.counts, out), stride,
        count, routes.slots.shape[1], width, block, num_warps=warps(block, 8),
    )  # fmt: skip


def clear(rows: Tensor, routes: Routes) -> None:
    programs = 8 * hardware(rows.device).processors
    launch_often(_clear, (programs,), (rows, routes.used), *rows.shape, 4096, num_warps=4)


def combine(rows: Tensor, bias: Tensor | None, weights: Tensor | None, routes: Routes, out: Tensor) -> None:
    (tokens, choices), width = routes.slots.shape, out.shape[1]
    block = min(1024, power_of_two(width))
    launch_often(
        _combine, (tokens, cdiv(width, block)),
        (rows, dense(bias), dense(weights), routes.slots, routes.owners, out), choices, width, block,
        num_warps=warps(block, 8),
    )  # fmt: skip


def _activate(x: Tensor, bias: Tensor | None, gate: Gate, routes: Routes, *tensors: Tensor | None) -> None:
    width = x.shape[1] // (1 if gate.layout == "ungated" else 2)
    block = min(256 if width <= 2048 else 1024, power_of_two(width))
    rows = min(ragged.TILE, 1024 // block)
    bounds = None if gate.limit == math.inf else tuple(min(b, 3e38) for b in (gate.limit, *gate.bounds()))
    launch_often(
        _activation, (len(x) // rows,),
        (x, dense(bias), *tensors, routes.sources, routes.used, routes.owners),
        float(gate.alpha), float(gate.lift), bounds,
        gate.activation, gate.layout, width, rows, block, num_warps=4,
    )  # fmt: skip


def activation(x: Tensor, bias: Tensor | None, gate: Gate, routes: Routes, out: Tensor) -> None:
    _activate(x, bias, gate, routes, None, None, out, None, None)


def activation_backward(
    x: Tensor, bias: Tensor | None, gate: Gate, routes: Routes, weights: Tensor, dy: Tensor,
    dx: Tensor | None, y: Tensor | None, dweights: Tensor,
) -> None:  # fmt: skip
    _activate(x, bias, gate, routes, weights.contiguous(), dy, y, dx, dweights)
