"""The logits' GEMM on Hopper in bf16, whose epilogue stores exp(z - shift) or the finished gradient.

With the former come fp32 sums over each tile's rows, so no pass over the logits follows and no logit is
rounded. The latter needs each row's statistics from an earlier pass.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.elementary import exp
from ...core.kernels.launch import cdiv
from ...core.tensors import Maybe
from ..logits.kernel import capped, times_exp
from ..logits.reference import LogitTransform
from .blocks import descriptor, launch_tiles, weights_descriptor
from .kernel import rows_and_weights
from .loop import Schedule, Tile, Tiling, columns, main_loop, steps_of_equal_tiles, steps_over


class _Constants(NamedTuple):
    vocabulary: int
    transposed: bool = True


def _tiling(hidden: int, transform: LogitTransform) -> Tiling:
    """Over a short sum the epilogue counts, and a second program's products can hide it."""
    short = hidden <= 1024 and transform.softcap is None  # which needs more registers
    return Tiling(128, 128, 64, 64, 4, 3, 2, 16) if short else Tiling(128, 256, 64, 128, 8, 3, 1, 16)


@triton.jit
def _finished(
    raw: tl.tensor, cols: tl.tensor, transform: tl.tuple, VOCABULARY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if transform[0] is not None:
        raw += tl.load(transform[0] + cols, cols < VOCABULARY, other=0.0).to(tl.float32)[None, :]
    return capped(raw, transform[1], transform[2])


@triton.jit
def _store_gradient(results: tl.tuple, tile: Tile, raw: tl.tensor, T: tl.constexpr, C: tl.constexpr) -> None:
    """What `cross_entropy._gradient` stores, with a tilt."""
    out, labels, slopes, n_rows = results[0]
    rows = tile.row + tl.arange(0, T.m)
    inside = rows < n_rows
    label = tl.load(labels + rows, inside, other=-1).to(tl.int32)[:, None]
    own = slopes + 5 * rows.to(tl.int64)
    # Loaded as vectors: as columns they would take the shared memory that the second program needs.
    shift, soft = tl.load(own, inside)[:, None], tl.load(own + 1, inside)[:, None]
    hard, flat = tl.load(own + 2, inside)[:, None], tl.load(own + 3, inside)[:, None]
    tilt = tl.load(own + 4, inside)[:, None]
    pieces = columns(raw, T.stored)
    for i in tl.static_range(len(pieces)):
        cols = tile.col + i * T.stored + tl.arange(0, T.stored)
        z, slope = _finished(pieces[i], cols, results[1], C.vocabulary)
        d = z - shift
        e = exp(d)
        dz = tl.where(cols[None, :] == label, hard, soft * e) + tilt * times_exp(d, e) - flat
        out.store([tile.row, tile.col + i * T.stored], (dz * slope).to(tl.bfloat16))


@triton.jit
def _store_exponentials(
    results: tl.tuple, tile: Tile, raw: tl.tensor, T: tl.constexpr, C: tl.constexpr
) -> None:
    """Stores exp(d) times the slope of z, with d = z - shift.

    With it go each row's Σ exp(d), max z and Σ d exp(d) without the label, and its Σ z. The compiler drops
    a sum that is not stored.
    """
    labels, shifts, sums, peaks, n_rows = results[0]
    rows = tile.row + tl.arange(0, T.m)
    inside = rows < n_rows
    label = tl.load(labels + rows, inside, other=-1).to(tl.int32)
    shift = tl.load(shifts + rows, inside, other=0.0)
    total, tilted, summed = tl.zeros_like(shift), tl.zeros_like(shift), tl.zeros_like(shift)
    peak = tl.full(shift.shape, -float("inf"), tl.float32)
    pieces = columns(raw, T.stored)
    for i in tl.static_range(len(pieces)):
        cols = tile.col + i * T.stored + tl.arange(0, T.stored)
        z, slope = _finished(pieces[i], cols, results[1], C.vocabulary)
        summed += tl.sum(z, 1)  # z is 0 beyond the vocabulary
        z = tl.where((cols < C.vocabulary)[None, :] & (cols[None, :] != label[:, None]), z, -float("inf"))
        bits = z * 1.4426950408889634 - (shift * 1.4426950408889634)[:, None]
        e = tl.exp2(bits)
        if results[2] is not None:
            results[2].store([tile.row, tile.col + i * T.stored], (e * slope).to(tl.bfloat16))
        total += tl.sum(e, 1)
        peak = tl.maximum(peak, tl.max(z, 1))
        tilted += tl.sum(times_exp(bits, e), 1)
    slots = rows.to(tl.int64) * tl.cdiv(C.vocabulary, T.n) + tile.col // T.n
    tl.store(sums + slots, total, inside)
    tl.store(peaks + slots, peak, inside)
    if results[3] is not None:
        tl.store(results[3] + slots, tilted * 0.6931471805599453, inside)
    if results[4] is not None:
        tl.store(results[4] + slots, summed, inside)


@triton.jit(do_not_specialize=["n_rows"], do_not_specialize_on_alignment=["labels", "used", "slopes"])
def _exponentials(
    x: tl.tensor, w: tl.tensor, low_x: tl.tensor, low_w: tl.tensor, out: tl.tensor,
    labels: tl.tensor, slopes: tl.tensor, shifts: tl.tensor,
    sums: tl.tensor, peaks: tl.tensor, tilted: tl.tensor, summed: tl.tensor, used: tl.tensor, bias: tl.tensor,
    n_rows: tl.tensor, scale: tl.tensor, softcap: tl.tensor, T: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """Over the first `used` rows. x stays in L2, and w streams once."""
    row_tiles = tl.cdiv(n_rows if used is None else tl.load(used), T.m)
    s = Schedule(row_tiles, tl.cdiv(C.vocabulary, T.n), steps_over(x, T) + steps_over(low_x, T))
    if slopes is not None:
        main_loop(
            s, steps_of_equal_tiles(s), rows_and_weights, (x, w, low_x, low_w),
            _store_gradient, ((out, labels, slopes, n_rows), (bias, scale, softcap)), T, C,
        )  # fmt: skip
    else:
        main_loop(
            s, steps_of_equal_tiles(s), rows_and_weights, (x, w, low_x, low_w), _store_exponentials,
            ((labels, shifts, sums, peaks, n_rows), (bias, scale, softcap), out, tilted, summed), T, C,
        )  # fmt: skip


def column_tiles(weight: Tensor, transform: LogitTransform) -> int:
    return cdiv(weight.shape[0], _tiling(weight.shape[1], transform).n)


def prepared(
    x: Tensor, weight: Tensor, low_x: Maybe, low_weight: Maybe, transform: LogitTransform, out: Maybe
) -> Any:
    """A function that launches the GEMM, given its arguments from `labels` to `used`."""
    t, n_rows, vocabulary = _tiling(x.shape[1], transform), len(x), weight.shape[0]
    descriptors = (
        descriptor(x, t.m, t.k),
        weights_descriptor(weight.T[None], t, True),
        descriptor(low_x, t.m, t.k),
        None if low_weight is None else weights_descriptor(low_weight.T[None], t, True),
        descriptor(out, t.m, t.stored),
    )
    c = _Constants(vocabulary)
    tiles = cdiv(n_rows, t.m) * cdiv(vocabulary, t.n)
    return lambda *tensors: launch_tiles(
        _exponentials, x, tiles, t, c, descriptors, (*tensors, transform.bias), n_rows, *transform[1:]
    )
