"""The GEMMs of up to three projections that share an input, each with its adapters' term, on Hopper.

`_project` lays their outputs side by side, so that one launch fills the processors. `_input_gradient` lays
their sums end to end, so that dX is rounded and written once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.launch import cdiv, hardware
from ...core.tensors import Maybe
from .blocks import descriptor, is_aligned, launch_tiles
from .loop import HOPPER, Schedule, Tile, columns, main_loop, steps_of_equal_tiles, steps_over, whole
from .reference import LowRankTerm

_MEMBERS = 3
#: Reading and writing a result once more takes as long as this many more terms in each of its sums.
_PASS = 330
#: The library has many sizes of tiles, so that its last wave leaves only about this share of the card idle.
_LIBRARYS_WASTE = 0.03


@triton.jit
def _starts(weights: tl.tuple, MULTIPLE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where the second and the third member begin, and where the last ends, if each is rounded up."""
    second = whole(weights[0].shape[0], MULTIPLE)
    third = second if weights[1] is None else second + whole(weights[1].shape[0], MULTIPLE)
    return second, third, third if weights[2] is None else third + whole(weights[2].shape[0], MULTIPLE)


@triton.jit
def _member_at(members: tl.tuple, position: tl.tensor, starts: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """The member that covers a position, and the position within it."""
    member, within = members[0], position
    for i in tl.static_range(1, 3):
        if members[i] is not None:
            if position >= starts[i - 1]:
                member, within = members[i], position - starts[i - 1]
    return member, within


@triton.jit
def _side_by_side(
    operands: tl.tuple, tile: Tile, k: tl.tensor, T: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    x = operands[0]
    weight, col = _member_at(operands[1], tile.col, operands[4])
    long = whole(x.shape[1], T.k)
    if k >= long:
        x, weight, k, col = operands[2], operands[3], k - long, tile.col
    return x.load([tile.row, k]), weight.load([col, k]).T


@triton.jit
def _add_and_store(results: tl.tuple, tile: Tile, total: tl.tensor, T: tl.constexpr, C: tl.constexpr) -> None:
    """y = total + bias + residual."""
    y, col = _member_at(results[0], tile.col, results[3])
    pieces = columns(total, T.stored)
    for i in tl.static_range(len(pieces)):
        piece, first = pieces[i], col + i * T.stored
        if results[1][0] is not None:
            cols, bias = first + tl.arange(0, T.stored), _member_at(results[1], tile.col, results[3])[0]
            piece += tl.load(bias + cols, cols < y.shape[1], other=0.0).to(tl.float32)[None, :]
        if results[2] is not None:
            piece = piece.to(y.dtype).to(tl.float32) + results[2].load([tile.row, first]).to(tl.float32)
        y.store([tile.row, first], piece.to(y.dtype))


@triton.jit
def _project(
    x: tl.tensor, weight0: tl.tensor, weight1: tl.tensor, weight2: tl.tensor,
    low_x: tl.tensor, low_weight: tl.tensor, y0: tl.tensor, y1: tl.tensor, y2: tl.tensor, residual: tl.tensor,
    bias0: tl.tensor, bias1: tl.tensor, bias2: tl.tensor, T: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    starts = _starts((weight0, weight1, weight2), T.n)
    s = Schedule(tl.cdiv(x.shape[0], T.m), starts[2] // T.n, steps_over(x, T) + steps_over(low_x, T))
    main_loop(
        s, steps_of_equal_tiles(s),
        _side_by_side, (x, (weight0, weight1, weight2), low_x, low_weight, starts),
        _add_and_store, ((y0, y1, y2), (bias0, bias1, bias2), residual, starts), T, C,
    )  # fmt: skip


@triton.jit
def _end_to_end(
    operands: tl.tuple, tile: Tile, k: tl.tensor, T: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    dy, within = _member_at(operands[0], k, operands[4])
    weight, _ = _member_at(operands[1], k, operands[4])
    if operands[2] is not None:
        if k >= operands[4][2]:
            dy, weight, within = operands[2], operands[3], k - operands[4][2]
    return dy.load([tile.row, within]), weight.load([within, tile.col])


@triton.jit
def _store(results: tl.tuple, tile: Tile, total: tl.tensor, T: tl.constexpr, C: tl.constexpr) -> None:
    pieces = columns(total, T.stored)
    for i in tl.static_range(len(pieces)):
        results[0].store([tile.row, tile.col + i * T.stored], pieces[i].to(results[0].dtype))


@triton.jit
def _input_gradient(
    dy0: tl.tensor, dy1: tl.tensor, dy2: tl.tensor,
    weight0: tl.tensor, weight1: tl.tensor, weight2: tl.tensor,
    low_dy: tl.tensor, low_weight: tl.tensor, dx: tl.tensor, T: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    starts = _starts((weight0, weight1, weight2), T.k)
    steps = starts[2] // T.k + steps_over(low_dy, T)
    s = Schedule(tl.cdiv(dx.shape[0], T.m), tl.cdiv(dx.shape[1], T.n), steps)
    main_loop(
        s, steps_of_equal_tiles(s),
        _end_to_end, ((dy0, dy1, dy2), (weight0, weight1, weight2), low_dy, low_weight, starts),
        _store, (dx,), T, C,
    )  # fmt: skip


def takes(x: Tensor, weights: Sequence[Tensor]) -> bool:
    """Whether the kernels can multiply tensors such as `x` by these weights, without copying one."""
    return (
        hardware(x.device).hopper
        and x.itemsize == 2
        and len(weights) <= _MEMBERS
        and all(w.dtype == x.dtype and w.numel() and len(w) % 8 == w.shape[1] % 8 == 0 for w in weights)
        and all(map(is_aligned, weights))
    )


def is_faster(x: Tensor, widths: Sequence[int], inner: int, rank: int, passes: int) -> bool:
    """Than the library's GEMMs with as many further `passes` over results of these widths.

    The two multiply equally fast. We lose by the tiles that are not full, and by the processors that have
    none in the last wave.
    """
    t, processors = HOPPER, hardware(x.device).processors
    waves = cdiv(cdiv(len(x), t.m) * sum(cdiv(width, t.n) for width in widths), processors)
    ours = waves * processors * t.m * t.n * (cdiv(inner, t.k) + cdiv(rank, t.k)) * t.k
    return passes > 0 and ours < len(x) * sum(widths) * (inner + passes * _PASS) * (1 + _LIBRARYS_WASTE)


def _slots(values: Sequence[Any]) -> list[Any]:
    return [*values, *[None] * (_MEMBERS - len(values))]


def project(
    x: Tensor, weights: Sequence[Tensor], low_rank: LowRankTerm, biases: Sequence[Maybe], residual: Maybe,
    ys: Sequence[Tensor],
) -> None:  # fmt: skip
    """y = x Wᵀ + the low-rank term + bias, rounded, + residual. All have a bias, or none.

    In the term's weights, each member's columns begin with a tile.
    """
    t = HOPPER if residual is None else HOPPER._replace(stored=64, stages=3)  # it takes shared memory too
    descriptors = (
        descriptor(x, t.m, t.k), *_slots([descriptor(weight, t.n, t.k) for weight in weights]),
        descriptor(low_rank.thin, t.m, t.k), descriptor(low_rank.weights.T, t.n, t.k),
        *_slots([descriptor(y, t.m, t.stored) for y in ys]), descriptor(residual, t.m, t.stored),
    )  # fmt: skip
    tiles = cdiv(len(x), t.m) * sum(cdiv(len(weight), t.n) for weight in weights)
    biases = [None if bias is None else bias.contiguous() for bias in biases]
    launch_tiles(_project, x, tiles, t, None, descriptors, _slots(biases))


def input_gradient(
    dys: Sequence[Tensor], weights: Sequence[Tensor], low_rank: LowRankTerm | None, dx: Tensor
) -> None:
    """dx = Σ dy W + the low-rank term."""
    t, (low_dy, low_weight) = HOPPER, low_rank or (None, None)
    descriptors = (
        *_slots([descriptor(dy, t.m, t.k) for dy in dys]),
        *_slots([descriptor(weight, t.k, t.n) for weight in weights]),
        descriptor(low_dy, t.m, t.k), descriptor(low_weight, t.k, t.n), descriptor(dx, t.m, t.stored),
    )  # fmt: skip
    launch_tiles(_input_gradient, dx, cdiv(len(dx), t.m) * cdiv(dx.shape[1], t.n), t, None, descriptors, ())
