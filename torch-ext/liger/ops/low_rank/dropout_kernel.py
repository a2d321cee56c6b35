"""LoRA's dropout mask in Triton. It is never saved: each kernel regenerates its tile in registers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.launch import cdiv, launch_cached
from ...core.kernels.tiles import indices
from .batching import SLOTS, fill_slots
from .reference import ROUNDS, Contraction, Expansion, Mask

_ROUNDS = tl.constexpr(ROUNDS)


class DropoutArguments(NamedTuple):
    """What a launch passes to its kernel. Without dropout the seed is None."""

    seed: Tensor | None
    threshold: int
    streams: tuple[int, ...]  # one for each slot


@triton.jit
def keep_mask(
    seed: tl.tensor,
    stream: tl.tensor,
    threshold: tl.tensor,
    rows: tl.tensor,
    block: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The elements of a tile that dropout keeps. One Philox call gives 16 bits to each of 8 adjacent ones."""
    octets = block * (COLUMNS // 8) + tl.arange(0, COLUMNS // 8)
    octets, rows = tl.broadcast(octets[None, :], rows.to(tl.int32)[:, None])
    zeros = tl.zeros_like(octets)
    w0, w1, w2, w3 = tl.philox(seed, octets, rows, zeros + stream, zeros, _ROUNDS)
    words = tl.join(tl.join(w0, w2), tl.join(w1, w3))
    draws = tl.join(words & 0xFFFF, words >> 16).to(tl.int32)
    return tl.reshape(draws >= threshold, (octets.shape[0], COLUMNS))


@triton.jit(do_not_specialize=["tokens", "stream", "threshold"])
def _dropout_mask(
    keep: tl.tensor, seed: tl.tensor,
    tokens: tl.tensor, width: tl.tensor, stream: tl.tensor, threshold: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the whole mask, one byte for each element, for the fallback to library GEMMs."""
    rows, block = indices(tl.program_id(0), ROWS), tl.program_id(1)
    cols = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tile = keep_mask(tl.load(seed), stream, threshold, rows, block, COLUMNS)
    tl.store(keep + rows[:, None] * width + cols, tile, (rows[:, None] < tokens) & (cols < width))


def draw(mask: Mask, keep: Tensor) -> None:
    tokens, width = keep.shape
    launch_cached(
        _dropout_mask, (cdiv(tokens, 16), cdiv(width, 256)), (keep, mask.seed),
        tokens, width, mask.stream, mask.threshold, 16, 256,
        num_warps=4,
    )  # fmt: skip


def dropout_arguments(batch: Sequence[Contraction | Expansion]) -> DropoutArguments:
    masks = [job.mask for job in batch if job.mask is not None]
    if not masks:
        return DropoutArguments(None, 0, (0,) * SLOTS)
    return DropoutArguments(masks[0].seed, masks[0].threshold, fill_slots([mask.stream for mask in masks]))
