"""Cross entropy's gradient straight from the epilogue of the logits' GEMM, on Hopper in bf16.

The logits' GEMM stores exp(z - shift). The shift must be known before the row is: it is the label's logit,
computed first. A row's normalisation is returned as a factor for the caller to fold into the next GEMMs.

Where another logit exceeds the label's by more than `_HEADROOM`, the exponentials would leave
the range of bf16. Such a row gets its true maximum as its shift, and a second launch of the GEMM,
which otherwise exits at once, does the chunk again. The host never waits for that decision.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....core.kernels.elementary import exp
from ....core.kernels.launch import as_rows, hardware, launch_often, power_of_two
from ...cross_entropy.kernel import finish_row
from ...cross_entropy.reference import Options, Tokens
from ...gemm import logits_kernel as head_gemm
from ...logits.kernel import capped, times_exp
from ...logits.reference import LogitTransform
from ..products import Chunk
from ..token_stats.reference import Moments

# e⁵⁰ is 2⁷², which leaves the row's factor, 1 / (sum * tokens), far above 2⁻¹²⁶.
_HEADROOM = 50.0


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    products = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        values = tl.load(a + cols, cols < WIDTH, other=0.0).to(tl.float32)
        products += values * tl.load(b + cols, cols < WIDTH, other=0.0).to(tl.float32)
    return tl.sum(products)


@triton.jit(do_not_specialize_on_alignment=["labels", "used"])
def _label_logits(
    x: tl.tensor,
    w: tl.tensor,
    low_x: tl.tensor,
    low_w: tl.tensor,
    bias: tl.tensor,
    labels: tl.tensor,
    picked: tl.tensor,
    shifts: tl.tensor,
    used: tl.tensor,
    launches: tl.tensor,
    w_stride: tl.tensor,
    low_w_stride: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    HIDDEN: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """picked = the label's raw logit, and the first shifts. Gives each launch of the GEMM its rows."""
    token = tl.program_id(0).to(tl.int64)
    label = tl.load(labels + token)
    column = tl.maximum(label, 0)
    raw = _dot(x + token * HIDDEN, w + column * w_stride, HIDDEN, BLOCK)
    if low_x is not None:
        raw += _dot(low_x + token * RANK, low_w + column * low_w_stride, RANK, 128)
    if bias is not None:
        raw += tl.load(bias + column).to(tl.float32)
    tl.store(picked + token, raw)
    z, _ = capped(raw, scale, softcap)
    tl.store(shifts + token, tl.where(label < 0, float("inf"), z))  # an ignored row becomes zeros
    if token == 0:
        tl.store(launches, tl.num_programs(0) if used is None else tl.load(used))
        tl.store(launches + 1, 0)


@triton.jit
def _raise_shifts(
    peaks: tl.tensor,
    shifts: tl.tensor,
    launches: tl.tensor,
    HEADROOM: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    tiles = tl.arange(0, BLOCK)
    shift = tl.load(shifts + token)
    peak = tl.max(tl.load(peaks + token * TILES + tiles, tiles < TILES, other=-float("inf")))
    if peak - shift > HEADROOM:
        tl.store(shifts + token, peak)
        tl.store(launches + 1, tl.load(launches))


@triton.jit(do_not_specialize_on_alignment=["labels", "weights", "terms"])
def _finish(
    sums: tl.tensor,
    out: tl.tensor,
    picked: tl.tensor,
    shifts: tl.tensor,
    labels: tl.tensor,
    weights: tl.tensor,
    terms: tl.tensor,
    factors: tl.tensor,
    out_stride: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    BY_PROBABILITY: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row's terms, its factor, and the gradient in its label's slot."""
    token = tl.program_id(0).to(tl.int64)
    tiles = tl.arange(0, BLOCK)
    others = tl.sum(tl.load(sums + token * TILES + tiles, tiles < TILES, other=0.0))
    z, slope = capped(tl.load(picked + token), scale, softcap)
    soft, hard, _ = finish_row(
        terms + 3 * token, weights + 3 * token, z, tl.load(shifts + token), others,
        0.0, None, BY_PROBABILITY,
    )  # fmt: skip
    if out is not None:
        label = tl.load(labels + token)
        # With a z-loss, `soft` alone can cancel; the label's slot must still come out as `hard`.
        soft = tl.where(soft == 0, hard * 1e-8 / (1 + others), soft)
        tl.store(factors + token, tl.where(label < 0, 0.0, soft))
        slot = tl.where(soft == 0, 0.0, hard / soft * slope)
        tl.store(out + token * out_stride + label, slot, label >= 0)


@triton.jit(do_not_specialize_on_alignment=["moments"])
def _moments(
    sums: tl.tensor,
    peaks: tl.tensor,
    tilted: tl.tensor,
    summed: tl.tensor,
    picked: tl.tensor,
    shifts: tl.tensor,
    moments: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    TILES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row's moments, from its tiles' and its label's parts. In a tie, the label is not the arg max."""
    token = tl.program_id(0).to(tl.int64)
    slots, inside = token * TILES + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < TILES
    z, _ = capped(tl.load(picked + token), scale, softcap)
    shift = tl.load(shifts + token)
    own = exp(z - shift)
    moments += 5 * token
    tl.store(moments, shift)
    tl.store(moments + 1, own + tl.sum(tl.load(sums + slots, inside, other=0.0)))
    if tilted is not None:
        tl.store(moments + 2, times_exp(z - shift, own) + tl.sum(tl.load(tilted + slots, inside, other=0.0)))
    if summed is not None:
        tl.store(moments + 3, tl.sum(tl.load(summed + slots, inside, other=0.0)))
    tl.store(moments + 4, (z > tl.max(tl.load(peaks + slots, inside, other=-float("inf")))).to(tl.float32))


def supports(weight: Tensor, o: Options) -> bool:
    """Smoothing needs the logits themselves; TMA needs rows on 16-byte bounds."""
    return (
        hardware(weight.device).hopper
        and weight.dtype == torch.bfloat16
        and not o.smooth
        and weight.stride(1) == 1
        and weight.stride(0) >= weight.shape[1]
        and weight.shape[1] % 8 == weight.stride(0) % 8 == weight.data_ptr() % 16 == 0
    )


def _gemm(chunk: Chunk, transform: LogitTransform, out: Tensor | None) -> Any:
    return head_gemm.prepared(chunk.x, chunk.weight, chunk.low_x, chunk.low_weight, transform, out)


def from_slopes(chunk: Chunk, transform: LogitTransform, labels: Tensor, slopes: Tensor, out: Tensor) -> None:
    """Fill `out` with the gradient. `slopes` holds each token's four, and then its tilt."""
    _gemm(chunk, transform, out)(labels, slopes, *[None] * 5, chunk.used)


def from_hidden(
    chunk: Chunk,
    transform: LogitTransform,
    tokens: Tokens,
    o: Options,
    out: Tensor | None,
    moments: Moments | None = None,
) -> Tensor:
    """Fill `tokens.terms` and `moments`. Return `factors`: factors[:, None] * out is the gradient."""
    x, weight, low_x = chunk.x, chunk.weight, chunk.low_x
    low_weight, low_stride = (None, 0) if low_x is None else as_rows(chunk.low_weight)
    bias, scale, softcap = transform
    n_rows, hidden = x.shape
    tiles = head_gemm.column_tiles(weight, transform)
    row = tiles, power_of_two(tiles)
    picked, shifts, factors = (x.new_empty(n_rows, dtype=torch.float32) for _ in range(3))
    sums, peaks = (x.new_empty((n_rows, tiles), dtype=torch.float32) for _ in range(2))
    tilted = torch.empty_like(sums) if moments and moments.entropy else None
    summed = torch.empty_like(sums) if moments and moments.mean else None
    launches = x.new_empty(2, dtype=torch.int32)
    exponentials = partial(
        _gemm(chunk, transform, out), tokens.labels, None, shifts, sums, peaks, tilted, summed
    )

    launch_often(
        _label_logits, (n_rows,),
        (x, weight, low_x, low_weight, bias, tokens.labels, picked, shifts, chunk.used, launches),
        weight.stride(0), low_stride, scale, softcap,
        hidden, 0 if low_x is None else low_x.shape[1], min(power_of_two(hidden), 2048),
    )  # fmt: skip
    exponentials(launches)
    launch_often(_raise_shifts, (n_rows,), (peaks, shifts, launches), _HEADROOM, *row, num_warps=1)
    exponentials(launches[1:])
    launch_often(
        _finish, (n_rows,),
        (sums, out, picked, shifts, tokens.labels, tokens.weights, tokens.terms, factors),
        0 if out is None else out.stride(0), scale, softcap, o.by_probability, *row, num_warps=1,
    )  # fmt: skip
    if moments is not None:
        launch_often(
            _moments, (n_rows,), (sums, peaks, tilted, summed, picked, shifts, moments.values),
            scale, softcap, *row, num_warps=1,
        )  # fmt: skip
    return factors
