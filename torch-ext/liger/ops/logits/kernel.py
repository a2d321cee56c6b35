"""Device functions for kernels that loop over a long row of logits: loading it, and its online log-sum-exp.

A block of the row has the shape (LANES, 8). The eight logits of a *lane* belong to one thread, which keeps
its own running maximum and sum. So the loop needs no barrier, and the lanes are reduced once, after it:

    maxima, sums = init_lanes(LANES)
    for start in range(0, VOCABULARY, 8 * LANES):
        cols = block_columns(start, LANES, VOCABULARY)
        z, slope = load_logits(row, cols, transform, VOCABULARY)
        maxima, sums = update_lanes(maxima, sums, z, cols < VOCABULARY, None)
    z_max, sum_exp = reduce_lanes(maxima, sums, None)
"""

from __future__ import annotations

import triton
import triton.language as tl

from ...core.kernels.elementary import exp, tanh
from ...core.kernels.launch import cdiv, power_of_two, warps


def lanes_and_warps(vocabulary: int, max_lanes: int = 1024) -> tuple[int, int]:
    """LANES and `num_warps`, for a kernel in which one program loops over a whole row."""
    lanes = min(max_lanes, power_of_two(cdiv(vocabulary, 8)))
    return lanes, warps(8 * lanes, 16)


@triton.jit
def block_columns(start: tl.tensor, LANES: tl.constexpr, VOCABULARY: tl.constexpr) -> tl.tensor:
    """The (LANES, 8) column indices of the block that begins at `start`."""
    lanes, eight = tl.arange(0, LANES)[:, None], tl.arange(0, 8)[None, :]
    if VOCABULARY % 16 == 0:
        cols = 8 * lanes + eight
    else:  # unaligned rows cannot use vector loads, so neighbouring threads take neighbouring logits
        cols = lanes + LANES * eight
    return start + cols


@triton.jit
def scale_and_softcap(raw: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """z = softcap * tanh(scale * raw / softcap), and its slope dz/draw. None switches either step off."""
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
    """The transformed logits in fp32, 0 past the row's end, and their slope.

    `transform` is a `LogitTransform` as a plain tuple: (bias, scale, softcap).
    """
    raw = tl.load(row + cols, cols < VOCABULARY, other=0.0).to(tl.float32)
    if transform[0] is not None:
        raw += tl.load(transform[0] + cols, cols < VOCABULARY, other=0.0).to(tl.float32)
    return scale_and_softcap(raw, transform[1], transform[2])


@triton.jit
def times_exp(d: tl.tensor, e: tl.tensor) -> tl.tensor:
    """d exp(d), given e = exp(d). At d = -inf it is 0, not NaN."""
    return tl.maximum(d, -1e4) * e


@triton.jit
def init_lanes(LANES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each lane's running maximum and sum, before the first block."""
    # The maximum starts at the lowest finite fp32, or a block of -inf would give inf - inf.
    return tl.full((LANES,), -3.4028234663852886e38, tl.float32), tl.zeros((LANES,), tl.float32)


@triton.jit
def tempered(logits: tl.tensor, inv_temperature: tl.tensor) -> tl.tensor:
    """logits / temperature. `inv_temperature` is 1 / temperature, or None for 1."""
    if inv_temperature is not None:
        logits = logits * inv_temperature
    return logits


@triton.jit
def update_lanes(
    maxima: tl.tensor, sums: tl.tensor, z: tl.tensor, mask: tl.tensor, inv_temperature: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Adds the block's `z[mask]` to each lane's maximum and its Σ exp((z - maximum) / temperature)."""
    z = tl.where(mask, z, -float("inf"))
    new_maxima = tl.maximum(maxima, tl.max(z, 1))
    added = tl.sum(exp(tempered(z - new_maxima[:, None], inv_temperature)), 1)
    return new_maxima, sums * exp(tempered(maxima - new_maxima, inv_temperature)) + added


@triton.jit
def reduce_lanes(
    maxima: tl.tensor, sums: tl.tensor, inv_temperature: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The whole row's maximum, and its Σ exp((z - maximum) / temperature)."""
    z_max = tl.max(maxima)
    return z_max, tl.sum(sums * exp(tempered(maxima - z_max, inv_temperature)))
