"""The steps around the GEMMs of a mixture of experts, in Triton. `reference.py` describes the row layout.

Routing is a counting sort in two kernels, `_count` and `_place`. No kernel uses atomics on global memory, so
the results are reproducible bit for bit.
"""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.launch import as_rows, cdiv, hardware, launch_cached, power_of_two, warps
from ...core.tensors import dense
from ..gemm import ragged_reference as ragged
from ..glu.kernel import gated
from . import reference as experts
from .reference import ExpertGate, Routes

_TILE = tl.constexpr(ragged.TILE)
_DROPPED, _INVALID = tl.constexpr(experts.DROPPED), tl.constexpr(experts.INVALID)
_PAIRS_PER_BLOCK = 4096


@triton.jit(do_not_specialize=["pairs"])
def _count(
    index: tl.tensor, keys: tl.tensor, block_counts: tl.tensor, slots: tl.tensor, pairs: tl.tensor,
    EXPERTS: tl.constexpr, BINS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """block_counts[block] = the histogram of the experts in one block of pairs. Reads `index` once.

    It also writes the slots of the pairs without a valid expert, and `keys`: a compact copy of `index`,
    padded to whole blocks, in which all those pairs have the key EXPERTS.
    """
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    key = tl.load(index + pair, pair < pairs, other=0).to(tl.int64)
    valid = (pair < pairs) & (key >= 0) & (key < EXPERTS)
    tl.store(slots + pair, tl.where(key == EXPERTS, _DROPPED, _INVALID), (pair < pairs) & ~valid)
    clamped = tl.where(valid, key, EXPERTS).to(tl.int32)
    tl.store(keys + pair, clamped)  # unmasked, because `_place` reads whole blocks
    counts = tl.histogram(clamped, BINS)
    tl.store(block_counts + tl.program_id(0) * BINS + tl.arange(0, BINS), counts)


@triton.jit
def _place(
    keys: tl.tensor, block_counts: tl.tensor, slots: tl.tensor, sources: tl.tensor, used: tl.tensor,
    starts: tl.tensor, counts: tl.tensor, owners: tl.tensor,
    EXPERTS: tl.constexpr, BINS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """row = the expert's start + its pairs in earlier blocks + a prefix sum within the block.

    A program places one expert's pairs of one block, and reads all the histograms and that block's keys. The
    programs of the first block also write their expert's padding rows and its entries of `Groups`.
    """
    block, expert = tl.program_id(0), tl.program_id(1)
    bins = tl.arange(0, BINS)
    totals, before = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32)
    for other in tl.range(tl.num_programs(0), loop_unroll_factor=8):
        other_counts = tl.load(block_counts + other * BINS + bins)
        totals += other_counts
        before += tl.where(other < block, other_counts, 0)
    start = tl.sum(tl.where(bins < expert, tl.cdiv(totals, _TILE) * _TILE, 0))

    pair = block * BLOCK + tl.arange(0, BLOCK)
    mine = tl.load(keys + pair) == expert
    rows = start + tl.sum(tl.where(bins == expert, before, 0)) + tl.cumsum(mine.to(tl.int32), 0) - 1
    tl.store(slots + pair, rows, mine)
    tl.store(sources + rows, pair, mine)
    if block == 0:
        count = tl.sum(tl.where(bins == expert, totals, 0))
        end = start + tl.cdiv(count, _TILE) * _TILE
        padding = start + count + tl.arange(0, _TILE)
        tl.store(sources + padding, -1, padding < end)
        for tile in range(start // _TILE, end // _TILE):
            tl.store(owners + tile, expert)
        tl.store(starts + expert, start)
        tl.store(counts + expert, count)
        if expert == EXPERTS - 1:
            tl.store(used, end)


@triton.jit
def _gather(
    x: tl.tensor, slots: tl.tensor, starts: tl.tensor, counts: tl.tensor, out: tl.tensor, stride: tl.tensor,
    EXPERTS: tl.constexpr, CHOICES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """out[slot] = x[token], for each of the token's choices. Reads x once, and writes each used row once.

    The first EXPERTS programs along the grid's first axis write the padding rows; each other one copies a
    token.
    """
    program = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if program < EXPERTS:
        end = tl.load(starts + program) + tl.load(counts + program)
        padding = end.to(tl.int64) + tl.arange(0, 8)[:, None]
        bound = tl.cdiv(end, _TILE) * _TILE
        for row in range(0, bound - end, 8):
            mask = (padding + row < bound) & (cols < WIDTH)[None, :]
            tl.store(out + (padding + row) * WIDTH + cols[None, :], 0.0, mask)
    else:
        token = program - EXPERTS
        values = tl.load(x + token * stride + cols, cols < WIDTH).to(tl.float32)
        for choice in tl.static_range(CHOICES):
            slot = tl.load(slots + token * CHOICES + choice).to(tl.int64)
            tl.store(out + slot * WIDTH + cols, values, cols < tl.where(slot >= 0, WIDTH, 0))


@triton.jit(do_not_specialize=["n_rows"])
def _zero_unused_rows(
    out: tl.tensor, used: tl.tensor, n_rows: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """out[used:] = 0. The kernel is persistent, because only the device knows how many rows that is."""
    end = n_rows.to(tl.int64) * WIDTH
    first = tl.load(used).to(tl.int64) * WIDTH + tl.program_id(0) * BLOCK
    for start in range(first, end, tl.num_programs(0) * BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        tl.store(out + offsets, 0.0, offsets < end)


@triton.jit
def _combine(
    rows: tl.tensor, bias: tl.tensor, weights: tl.tensor, slots: tl.tensor, owners: tl.tensor, out: tl.tensor,
    CHOICES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """out[token] = Σ weight * (rows[slot] + bias[expert]) in fp32. Reads each row and writes out once."""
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
        total += row + tl.where(slot == _INVALID, float("nan"), 0.0)
    tl.store(out + token * WIDTH + cols, total, cols < WIDTH)


@triton.jit
def _load_gate_and_up(
    row: tl.tensor, start: tl.tensor, LAYOUT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Gate and up in fp32, for the BLOCK output columns that begin at `start`."""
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
    """y = gate(x + bias), or with `dy` its backward: see `activation_backward` in the reference.

    Reads x and dy once, and writes each output once. A program takes ROWS whole rows, so that it can sum the
    routing weight's gradient, y · dy. Programs past the used rows exit at once.
    """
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
            g, u = _load_gate_and_up(x + row * INPUTS, start, LAYOUT, WIDTH, BLOCK)
            d = 0.0
            if dy is not None:
                d = tl.load(dy + row * WIDTH + cols, cols < WIDTH, other=0.0).to(tl.float32)
            if bias is not None:
                g_bias, u_bias = _load_gate_and_up(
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
    blocks, bins = cdiv(pairs, _PAIRS_PER_BLOCK), max(64, power_of_two(count + 1))
    block_counts = routes.used.new_empty((blocks, bins))
    keys = block_counts.new_empty(
        blocks * _PAIRS_PER_BLOCK, dtype=torch.int16 if count < 2**15 else torch.int32
    )
    launch_cached(
        _count, (blocks,), (index, keys, block_counts, routes.slots),
        pairs, count, bins, _PAIRS_PER_BLOCK, num_warps=16,
    )  # fmt: skip
    launch_cached(
        _place, (blocks, count), (keys, block_counts, *routes), count, bins, _PAIRS_PER_BLOCK, num_warps=8
    )


def gather(x: Tensor, routes: Routes, out: Tensor) -> None:
    (rows, stride), (tokens, width), count = as_rows(x), x.shape, len(routes.counts)
    block = min(1024, power_of_two(width))
    launch_cached(
        _gather, (count + tokens, cdiv(width, block)),
        (rows, routes.slots, routes.starts, routes.counts, out), stride,
        count, routes.slots.shape[1], width, block, num_warps=warps(block, 8),
    )  # fmt: skip


def zero_unused_rows(rows: Tensor, routes: Routes) -> None:
    programs = 8 * hardware(rows.device).processors
    launch_cached(_zero_unused_rows, (programs,), (rows, routes.used), *rows.shape, 4096, num_warps=4)


def combine(rows: Tensor, bias: Tensor | None, weights: Tensor | None, routes: Routes, out: Tensor) -> None:
    (tokens, choices), width = routes.slots.shape, out.shape[1]
    block = min(1024, power_of_two(width))
    launch_cached(
        _combine, (tokens, cdiv(width, block)),
        (rows, dense(bias), dense(weights), routes.slots, routes.owners, out), choices, width, block,
        num_warps=warps(block, 8),
    )  # fmt: skip


def _launch_activation(
    x: Tensor, bias: Tensor | None, gate: ExpertGate, routes: Routes, *tensors: Tensor | None
) -> None:
    width = x.shape[1] // (1 if gate.layout == "ungated" else 2)
    block = min(256 if width <= 2048 else 1024, power_of_two(width))
    rows = min(ragged.TILE, 1024 // block)
    bounds = None if gate.limit == math.inf else tuple(min(b, 3e38) for b in (gate.limit, *gate.bounds()))
    launch_cached(
        _activation, (len(x) // rows,),
        (x, dense(bias), *tensors, routes.sources, routes.used, routes.owners),
        float(gate.alpha), float(gate.lift), bounds,
        gate.activation, gate.layout, width, rows, block, num_warps=4,
    )  # fmt: skip


def activation(x: Tensor, bias: Tensor | None, gate: ExpertGate, routes: Routes, out: Tensor) -> None:
    _launch_activation(x, bias, gate, routes, None, None, out, None, None)


def activation_backward(
    x: Tensor, bias: Tensor | None, gate: ExpertGate, routes: Routes, weights: Tensor, dy: Tensor,
    dx: Tensor | None, y: Tensor | None, dweights: Tensor,
) -> None:  # fmt: skip
    _launch_activation(x, bias, gate, routes, weights.contiguous(), dy, y, dx, dweights)
