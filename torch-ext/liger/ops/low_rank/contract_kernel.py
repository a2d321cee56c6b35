"""The contractions of `reference.py` in Triton: S and dA from x, or dS and dB from dy.

`_contract` reads the wide matrix once for both products, and leaves partial sums in fp32. `_reduce` reduces
those in a fixed order, so there are no atomics and the results are reproducible.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ...core.kernels.elementary import split_dot
from ...core.kernels.launch import as_rows, cdiv, hardware, launch_cached
from ...core.kernels.tiles import indices
from .batching import LowRankTiling, batches, fill_slots, first_blocks, locate_block, pick, weight_offsets
from .dropout_kernel import dropout_arguments, keep_mask
from .reference import Contraction

_REDUCE_ELEMENTS = tl.constexpr(8192)  # the elements that a program of `_reduce` loads at a time


@triton.jit(do_not_specialize=["tokens", "span", "threshold"], do_not_specialize_on_alignment=["used"])
def _contract(
    wide0: tl.tensor, wide1: tl.tensor, wide2: tl.tensor,
    weight0: tl.tensor, weight1: tl.tensor, weight2: tl.tensor,
    thin0: tl.tensor, thin1: tl.tensor, thin2: tl.tensor,
    seed: tl.tensor, products: tl.tensor, gradients: tl.tensor, used: tl.tensor,
    tokens: tl.tensor, span: tl.tensor, threshold: tl.tensor,
    strides: tl.tuple, widths: tl.tuple,
    true_ranks: tl.tuple, streams: tl.tuple,
    IS_B: tl.constexpr, IN_FP32: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """product = (wide ∘ M) @ weight and gradient = (wide ∘ M)ᵀ @ thin, as partial sums. Reads `wide` once.

    A program holds one block of a weight's features in registers, and loops over `span` row tiles of the wide
    matrix. `products` gets each block's partial product, and `gradients` each span's partial gradient. Either
    may be None.
    """
    block, part = tl.program_id(0), tl.program_id(1)
    slot, first = locate_block(block, widths, COLUMNS)
    wide, stride, width = pick(slot, (wide0, wide1, wide2)), pick(slot, strides), pick(slot, widths)
    cols, ranks = (block - first) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, RANK)[None, :]
    offsets, exists = weight_offsets(cols[:, None], ranks, width, pick(slot, true_ranks), IS_B)
    if products is not None:
        weight = tl.load(pick(slot, (weight0, weight1, weight2)) + offsets, exists, other=0.0)
        weight = weight.to(tl.float32 if IN_FP32 else wide0.dtype.element_ty)
        products += block.to(tl.int64) * tokens * RANK
    if seed is not None:
        key = tl.load(seed)
    gradient = tl.zeros((COLUMNS, RANK), tl.float32)
    end = tokens if used is None else tl.load(used)
    for step in range(part * span, tl.minimum((part + 1) * span, tl.cdiv(end, ROWS))):
        rows = step * ROWS + tl.arange(0, ROWS).to(tl.int64)
        inside, thin_offsets = rows[:, None] < end, rows[:, None] * RANK + ranks
        tile = tl.load(
            wide + rows[:, None] * stride + cols[None, :], inside & (cols[None, :] < width), other=0.0
        )
        if seed is not None:
            keep = keep_mask(key, pick(slot, streams), threshold, rows, block - first, COLUMNS)
            tile = tl.where(keep, tile, tl.zeros_like(tile))
        if gradients is not None:
            thin = tl.load(pick(slot, (thin0, thin1, thin2)) + thin_offsets, inside, other=0.0)
            gradient = split_dot(tl.trans(tile), thin, gradient)
        if products is not None:
            tl.store(
                products + thin_offsets, split_dot(tile, weight, tl.zeros((ROWS, RANK), tl.float32)), inside
            )
    if gradients is not None:
        gradients += (part.to(tl.int64) * tl.num_programs(0) + first) * (COLUMNS * RANK)
        tl.store(gradients + offsets, gradient, exists)


@triton.jit
def _sum_parts(
    partial: tl.tensor, count: tl.tensor, stride: tl.tensor, out: tl.tensor, size: tl.tensor,
    factor: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One block of out = factor * the sum of `count` vectors of `size` elements, `stride` apart."""
    offsets = indices(tl.program_id(0), BLOCK)
    if tl.program_id(0) * BLOCK < size:  # the grid covers the longest result
        total = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, count, _REDUCE_ELEMENTS // BLOCK):
            parts = start + tl.arange(0, _REDUCE_ELEMENTS // BLOCK).to(tl.int64)[:, None]
            inside = (parts < count) & (offsets < size)
            total += tl.sum(tl.load(partial + parts * stride + offsets, inside, other=0.0), 0)
        tl.store(out + offsets, total * factor, offsets < size)


@triton.jit(do_not_specialize=["first_kind", "tokens", "blocks", "spans"])
def _reduce(
    products: tl.tensor, product0: tl.tensor, product1: tl.tensor, product2: tl.tensor,
    gradients: tl.tensor, gradient0: tl.tensor, gradient1: tl.tensor, gradient2: tl.tensor,
    first_kind: tl.tensor, tokens: tl.tensor, blocks: tl.tensor, spans: tl.tensor,
    widths: tl.tuple, sizes: tl.tuple, factors: tl.tuple,
    RANK: tl.constexpr, COLUMNS: tl.constexpr, PRODUCT_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """product = factor * Σ over blocks, and gradient = Σ over spans, of the partial sums of `_contract`.

    Reads each partial sum once. The grid is (blocks of the result, slots, kinds). Kind 0 is the product and
    kind 1 the gradient, which has `sizes` elements; the grid's kinds begin at `first_kind`.
    """
    slot = tl.program_id(1)
    second, third = first_blocks(widths, COLUMNS)
    first = pick(slot, (0, second, third)).to(tl.int64)
    if first_kind + tl.program_id(2) == 0:
        size, count = tokens.to(tl.int64) * RANK, (pick(slot, widths) + COLUMNS - 1) // COLUMNS
        product = pick(slot, (product0, product1, product2))
        _sum_parts(products + first * size, count, size, product, size, pick(slot, factors), PRODUCT_BLOCK)
    else:
        gradient, stride = pick(slot, (gradient0, gradient1, gradient2)), blocks * (COLUMNS * RANK)
        _sum_parts(
            gradients + first * (COLUMNS * RANK), spans, stride, gradient, pick(slot, sizes), 1.0, BLOCK
        )


def _tiling(rank: int, masked: bool, in_fp32: bool, hopper: bool) -> LowRankTiling:
    """Hopper's tilings were the fastest in a sweep on an H100, at rank 16."""
    if not hopper:  # at most 64 KiB of shared memory
        return LowRankTiling(32, 4096 // rank, 4, 2, 2)
    if rank == 16 and masked:  # some programs run Philox while others load
        return LowRankTiling(32, 256, 4, 3, 3)
    if rank == 16 and not in_fp32:
        return LowRankTiling(64, 256, 8, 4, 1)
    # A third stage would leave no shared memory for the second program.
    return LowRankTiling(64, 256, 8 if masked or rank > 32 else 4, 2, 2)


def _contract_batch(batch: list[Contraction], is_b: bool) -> None:
    wide, _, mask, _, thin, product, gradient, used = batch[0]
    any_thin: Any = thin if product is None else product
    (tokens, rank), gpu = any_thin.shape, hardware(wide.device)
    in_fp32 = any_thin.itemsize == 4
    tiling = _tiling(rank, mask is not None, in_fp32, gpu.hopper)
    widths = [job.wide.shape[1] for job in batch]
    blocks = sum(cdiv(width, tiling.columns) for width in widths)
    # A single wave of programs: each further span of tokens would add another partial gradient to reduce.
    steps = cdiv(tokens, tiling.rows)
    span = cdiv(steps, max(1, tiling.programs_per_processor * gpu.processors // blocks))
    spans, per_block = cdiv(steps, span), tiling.columns * rank
    products = None if product is None else wide.new_empty(blocks * tokens * rank, dtype=torch.float32)
    gradients = None if gradient is None else wide.new_empty(spans * blocks * per_block, dtype=torch.float32)
    wides, strides = zip(*(as_rows(job.wide) for job in batch))
    weights = [None if product is None else job.weight.contiguous() for job in batch]
    thins = [None if job.thin is None else job.thin.contiguous() for job in batch]
    seed, threshold, streams = dropout_arguments(batch)
    launch_cached(
        _contract, (blocks, spans),
        (*fill_slots(wides), *fill_slots(weights), *fill_slots(thins), seed, products, gradients, used),
        tokens, span, threshold,
        fill_slots(strides), fill_slots(widths), fill_slots([job.weight.shape[is_b] for job in batch]),
        streams, is_b, in_fp32, rank, tiling.rows, tiling.columns,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    # The grid leaves out a kind that is not wanted, and tensors of the same dtypes stand in for its
    # arguments, so that forward and backward share one compiled kernel.
    sizes = [job.weight.numel() for job in batch]
    # Over a vocabulary, a short product has hundreds of parts. Narrow blocks spread them over the SMs.
    block = 32 if blocks > 256 else 512
    programs = [cdiv(tokens * rank, block)] * (product is not None)
    programs += [cdiv(max(sizes), 512)] * (gradient is not None)
    thin_outs = [job.thin if product is None else job.product for job in batch]
    weight_outs = [job.weight if gradient is None else job.gradient for job in batch]
    launch_cached(
        _reduce, (max(programs), len(batch), len(programs)),
        (
            gradients if products is None else products, *fill_slots(thin_outs),
            products if gradients is None else gradients, *fill_slots(weight_outs),
        ),
        int(product is None), tokens, blocks, spans,
        fill_slots(widths), fill_slots(sizes), fill_slots([job.factor for job in batch]),
        rank, tiling.columns, block, 512, num_warps=4,
    )  # fmt: skip


def contract(jobs: Sequence[Contraction], is_b: bool) -> None:
    for batch in batches(jobs, is_b):
        _contract_batch(batch, is_b)
