"""Reading a long row of logits, and its running log-sum-exp.

A block is (LANES, 8): a lane's eight logits belong to one thread, which keeps a running
maximum and sum. The loop over a row therefore has no barrier; lanes meet once, at its end.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ...core.kernels.elementary import exp, tanh
from ...core.kernels.launch import cdiv, power_of_two, warps


def walk(vocabulary: int, most_lanes: int = 1024) -> tuple[int, int]:
    """The lanes and the warps of a program that takes a whole row."""
    lanes = min(most_lanes, power_of_two(cdiv(vocabulary, 8)))
    return lanes, warps(8 * lanes, 16)


@triton.jit
def columns(start: tl.tensor, LANES: tl.constexpr, VOCABULARY: tl.constexpr) -> tl.tensor:
    lanes, eight = tl.arange(0, LANES)[:, None], tl.arange(0, 8)[None, :]
    if VOCABULARY % 16 == 0:
        cols = 8 * lanes + eight
    else:  # a thread then loads one element at a time, and its neighbour the next
        cols = lanes + LANES * eight
    return start + cols


@triton.jit
def capped(raw: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The logit after scale and softcap, either of which may be None, and its derivative."""
    z = raw
    slope = 1.0
    if scale is not None:
        z = raw * scale
        slope = scale
    if softcap is not None:
        t = tanh(z * (1 / softcap))
        z = softcap * t
        slope = slope * (1 - t * t)
    return z, slope


@triton.jit
def load_logits(
    row: tl.tensor, cols: tl.tensor, transform: tl.tensor, VOCABULARY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Logits in fp32, 0 past the row's end, and their slope. `transform` is (bias, scale, softcap)."""
    raw = tl.load(row + cols, cols < VOCABULARY, other=0.0).to(tl.float32)
    if transform[0] is not None:
        raw += tl.load(transform[0] + cols, cols < VOCABULARY, other=0.0).to(tl.float32)
    return capped(raw, transform[1], transform[2])


@triton.jit
def times_exp(d: tl.tensor, e: tl.tensor) -> tl.tensor:
    """d exp(d), given e = exp(d). It is 0 at -inf."""
    return tl.maximum(d, -1e4) * e


@triton.jit
def start_lanes(LANES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    # A finite start keeps blocks of -inf from giving inf - inf.
    return tl.full((LANES,), -3.4028234663852886e38, tl.float32), tl.zeros((LANES,), tl.float32)


@triton.jit
def tempered(logits: tl.tensor, inv_temperature: tl.tensor) -> tl.tensor:
    """`inv_temperature` is 1 / temperature, or None for 1."""
    if inv_temperature is not None:
        logits = logits * inv_temperature
    return logits


@triton.jit
def add_to_lanes(
    peaks: tl.tensor, sums: tl.tensor, z: tl.tensor, mask: tl.tensor, inv_temperature: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each lane's maximum and its Σ exp(tempered(z - maximum)), with the block's `z[mask]` added."""
    z = tl.where(mask, z, -float("inf"))
    tops = tl.maximum(peaks, tl.max(z, 1))
    added = tl.sum(exp(tempered(z - tops[:, None], inv_temperature)), 1)
    return tops, sums * exp(tempered(peaks - tops, inv_temperature)) + added


@triton.jit
def merge_lanes(peaks: tl.tensor, sums: tl.tensor, inv_temperature: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    peak = tl.max(peaks)
    return peak, tl.sum(sums * exp(tempered(peaks - peak, inv_temperature)))
