"""The expansions of `reference.py` in Triton: an adapter's term in y or in dx."""

from __future__ import annotations

from collections.abc import Sequence

import triton
import triton.language as tl

from ...core.kernels.elementary import split_dot
from ...core.kernels.launch import as_rows, cdiv, launch_cached
from ...core.kernels.tiles import indices
from .batching import LowRankTiling, batches, fill_slots, locate_block, pick, weight_offsets
from .dropout_kernel import dropout_arguments, keep_mask
from .reference import Expansion


@triton.jit(do_not_specialize=["tokens", "blocks", "count", "threshold"])
def _expand(
    out0: tl.tensor, out1: tl.tensor, out2: tl.tensor,
    weight0: tl.tensor, weight1: tl.tensor, weight2: tl.tensor,
    thin0: tl.tensor, thin1: tl.tensor, thin2: tl.tensor,
    base0: tl.tensor, base1: tl.tensor, base2: tl.tensor,
    residual: tl.tensor, seed: tl.tensor,
    tokens: tl.tensor, blocks: tl.tensor, count: tl.tensor, threshold: tl.tensor, residual_stride: tl.tensor,
    widths: tl.tuple, true_ranks: tl.tuple, streams: tl.tuple,
    IS_B: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """out = base + residual + thin @ Bᵀ, or out = base + residual + Σ (thin @ A) ∘ M over `count` slots.

    Reads base and the residual once, and writes out once. A program takes one tile. With B each slot has its
    own output; with A all slots add to the same one.
    """
    block, rows = tl.program_id(0) % blocks, indices(tl.program_id(0) // blocks, ROWS)
    slot, first = locate_block(block, widths, COLUMNS)
    width, ranks = pick(slot, widths), tl.arange(0, RANK)
    cols = (block - first) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, out_offsets = (rows[:, None] < tokens) & (cols < width), rows[:, None] * width + cols
    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(1 if IS_B else count):
        term = slot + step
        thin = pick(term, (thin0, thin1, thin2)) + rows[:, None] * RANK + ranks[None, :]
        thin = tl.load(thin, rows[:, None] < tokens, other=0.0)
        offsets, exists = weight_offsets(cols, ranks[:, None], width, pick(term, true_ranks), IS_B)
        weight = tl.load(pick(term, (weight0, weight1, weight2)) + offsets, exists, other=0.0)
        if seed is None:
            acc = split_dot(thin, weight.to(thin.dtype), acc)
        else:
            keep = keep_mask(tl.load(seed), pick(term, streams), threshold, rows, block, COLUMNS)
            acc += tl.where(keep, split_dot(thin, weight.to(thin.dtype), tl.zeros_like(acc)), 0.0)
    if base0 is not None:
        acc += tl.load(pick(slot, (base0, base1, base2)) + out_offsets, inside).to(tl.float32)
    if residual is not None:
        acc += tl.load(residual + rows[:, None] * residual_stride + cols, inside).to(tl.float32)
    tl.store(pick(slot, (out0, out1, out2)) + out_offsets, acc, inside)


def _tiling(rank: int, masked: bool) -> LowRankTiling:
    if rank == 16 and masked:
        return LowRankTiling(32, 128, 4)
    return LowRankTiling(64, 64 if masked or rank > 32 else 128, 4)


def expand(jobs: Sequence[Expansion], is_b: bool) -> None:
    """Jobs with A all have the same `out`, and are summed there. A residual requires a single job."""
    for index, batch in enumerate(batches(jobs, is_b)):
        out, thin, _, mask, _, residual = batch[0]
        tokens, rank = thin.shape
        tiling = _tiling(rank, mask is not None)
        widths = [job.out.shape[1] for job in batch]
        blocks = sum(cdiv(width, tiling.columns) for width in (widths if is_b else widths[:1]))
        outs, weights, thins, bases = zip(*(
            (job.out, job.weight.contiguous(), job.thin.contiguous(), job.base if is_b or not index else out)
            for job in batch
        ))  # fmt: skip
        residual, residual_stride = (None, 0) if residual is None else as_rows(residual)
        seed, threshold, streams = dropout_arguments(batch)
        launch_cached(
            _expand, (cdiv(tokens, tiling.rows) * blocks,),
            (*fill_slots(outs), *fill_slots(weights), *fill_slots(thins), *fill_slots(bases), residual, seed),
            tokens, blocks, len(batch), threshold, residual_stride,
            fill_slots(widths), fill_slots([job.weight.shape[is_b] for job in batch]), streams,
            is_b, rank, tiling.rows, tiling.columns,
            num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip
