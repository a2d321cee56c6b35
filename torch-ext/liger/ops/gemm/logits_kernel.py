"""The logits' GEMM on Hopper in bf16, whose epilogue stores exp(z - shift) or the finished gradient.

With the former come fp32 sums over each tile's rows, so no pass over the logits follows and no logit is
rounded. The latter needs each row's statistics from an earlier pass.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...core.kernels.elementary import exp
from ...core.kernels.launch import cdiv, hardware, launch_often
from ...core.tensors import Maybe
from ..logits.kernel import capped, times_exp
from ..logits.reference import LogitTransform
from .kernel import aligned, halves, place


class _Tiling(NamedTuple):
    m: int = 128
    n: int = 256
    k: int = 64
    warps: int = 8
    stages: int = 3
    group: int = 16
    programs_per_processor: int = 1


def _tiling(hidden: int, transform: LogitTransform) -> _Tiling:
    """Over a short sum the epilogue counts, and a second program's products can hide it."""
    short = hidden <= 1024 and transform.softcap is None  # which needs more registers
    return _Tiling(n=128, warps=4, programs_per_processor=2) if short else _Tiling()


@triton.jit
def _finished(
    raw: tl.tensor,
    cols: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    if bias is not None:
        raw += tl.load(bias + cols, cols < VOCABULARY, other=0.0).to(tl.float32)[None, :]
    return capped(raw, scale, softcap)


@triton.jit
def _store_gradient(
    raw: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    label: tl.tensor,
    slopes: tl.tensor,
    first_row: tl.tensor,
    first_col: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> None:
    """What `cross_entropy._gradient` stores, with a tilt, for a tile."""
    shift, soft, hard, flat, tilt = slopes
    cols = first_col + tl.arange(0, raw.shape[1])
    z, slope = _finished(raw, cols, bias, scale, softcap, VOCABULARY)
    d = z - shift
    e = exp(d)
    dz = tl.where(cols[None, :] == label[:, None], hard, soft * e) + tilt * times_exp(d, e) - flat
    out.store([first_row, first_col], (dz * slope).to(tl.bfloat16))


@triton.jit
def _store_exponentials(
    raw: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    label: tl.tensor,
    shift: tl.tensor,
    first_row: tl.tensor,
    first_col: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Store a tile's exp(d) times the slope of z, with d = z - shift.

    Returns each row's Σ exp(d), max z and Σ d exp(d) without the label, and its Σ z. The compiler drops
    a sum that is not stored.
    """
    cols = first_col + tl.arange(0, raw.shape[1])
    z, slope = _finished(raw, cols, bias, scale, softcap, VOCABULARY)
    summed = tl.sum(z, 1)  # z is 0 beyond the vocabulary
    z = tl.where((cols < VOCABULARY)[None, :] & (cols[None, :] != label[:, None]), z, -float("inf"))
    bits = z * 1.4426950408889634 - (shift * 1.4426950408889634)[:, None]
    e = tl.exp2(bits)
    if out is not None:
        out.store([first_row, first_col], (e * slope).to(tl.bfloat16))
    return tl.sum(e, 1), tl.max(z, 1), tl.sum(times_exp(bits, e), 1) * 0.6931471805599453, summed


@triton.jit(do_not_specialize=["n_rows"], do_not_specialize_on_alignment=["labels", "used", "slopes"])
def _exponentials(
    x: tl.tensor,
    w: tl.tensor,
    low_x: tl.tensor,
    low_w: tl.tensor,
    out: tl.tensor,
    labels: tl.tensor,
    slopes: tl.tensor,
    shifts: tl.tensor,
    sums: tl.tensor,
    peaks: tl.tensor,
    tilted: tl.tensor,
    summed: tl.tensor,
    used: tl.tensor,
    bias: tl.tensor,
    n_rows: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    VOCABULARY: tl.constexpr,
    HIDDEN: tl.constexpr,
    RANK: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """A persistent GEMM over the first `used` rows. x stays in L2, and w streams once.

    A low-rank term lengthens the sum over k, so that its loads are pipelined with the others.
    """
    long: tl.constexpr = (HIDDEN + K - 1) // K * K
    col_tiles: tl.constexpr = (VOCABULARY + N - 1) // N
    row_tiles = tl.cdiv(n_rows if used is None else tl.load(used), M)
    for tile in tl.range(tl.program_id(0), row_tiles * col_tiles, tl.num_programs(0), flatten=True):
        row_tile, col_tile = place(tile, row_tiles, col_tiles, GROUP)
        first_row, first_col = row_tile * M, col_tile * N

        raw = tl.zeros((M, N), tl.float32)
        for step in range(0, long + RANK, K):
            a, b, k = x, w, step
            if RANK > 0:
                if step >= long:
                    a, b, k = low_x, low_w, step - long
            raw = tl.dot(a.load([first_row, k]), b.load([first_col, k]).T, raw)

        rows = first_row + tl.arange(0, M)
        inside = rows < n_rows
        label = tl.load(labels + rows, inside, other=-1).to(tl.int32)
        left, right = halves(raw)  # the whole tile's softcap would not fit the registers
        if slopes is not None:
            own = slopes + 5 * rows.to(tl.int64)
            five = (
                tl.load(own, inside)[:, None],
                tl.load(own + 1, inside)[:, None],
                tl.load(own + 2, inside)[:, None],
                tl.load(own + 3, inside)[:, None],
                tl.load(own + 4, inside)[:, None],
            )
            _store_gradient(left, out, bias, label, five, first_row, first_col, scale, softcap, VOCABULARY)
            _store_gradient(
                right, out, bias, label, five, first_row, first_col + N // 2, scale, softcap, VOCABULARY
            )
        else:
            shift = tl.load(shifts + rows, inside, other=0.0)
            left_sum, left_peak, left_tilted, left_summed = _store_exponentials(
                left, out, bias, label, shift, first_row, first_col, scale, softcap, VOCABULARY
            )
            right_sum, right_peak, right_tilted, right_summed = _store_exponentials(
                right, out, bias, label, shift, first_row, first_col + N // 2, scale, softcap, VOCABULARY
            )
            slots = rows.to(tl.int64) * col_tiles + col_tile
            tl.store(sums + slots, left_sum + right_sum, inside)
            tl.store(peaks + slots, tl.maximum(left_peak, right_peak), inside)
            if tilted is not None:
                tl.store(tilted + slots, left_tilted + right_tilted, inside)
            if summed is not None:
                tl.store(summed + slots, left_summed + right_summed, inside)


def column_tiles(weight: Tensor, transform: LogitTransform) -> int:
    return cdiv(weight.shape[0], _tiling(weight.shape[1], transform).n)


def prepared(
    x: Tensor, weight: Tensor, low_x: Maybe, low_weight: Maybe, transform: LogitTransform, out: Maybe
) -> Any:
    """A function that launches the GEMM, given its arguments from `labels` to `used`."""
    t, (n_rows, hidden), vocabulary = _tiling(x.shape[1], transform), x.shape, weight.shape[0]
    descriptors = (
        TensorDescriptor.from_tensor(x, [t.m, t.k]),
        TensorDescriptor.from_tensor(weight, [t.n, t.k]),
        None if low_x is None else TensorDescriptor.from_tensor(low_x, [t.m, t.k]),
        None if low_weight is None else TensorDescriptor.from_tensor(aligned(low_weight), [t.n, t.k]),
        None if out is None else TensorDescriptor.from_tensor(out, [t.m, t.n // 2]),
    )
    rank = 0 if low_x is None else cdiv(low_x.shape[1], t.k) * t.k  # TMA reads zeros past a row's end
    most = hardware(x.device).processors * t.programs_per_processor
    return lambda *tensors: launch_often(
        _exponentials, (min(most, cdiv(n_rows, t.m) * cdiv(vocabulary, t.n)),),
        (*tensors, transform.bias), n_rows, *transform[1:], vocabulary, hidden, rank, t.m, t.n, t.k, t.group,
        descriptors=descriptors, num_warps=t.warps, num_stages=t.stages,
    )  # fmt: skip
