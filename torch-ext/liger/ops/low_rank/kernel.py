"""The products of `reference.py`, for up to three adapters in a launch. All are bound by memory.

`_contract` reads a wide matrix once, for its thin product and its weight's gradient, and `_add_up` sums what
its programs leave, in a fixed order. `_expand` writes a wide matrix once. The weights are read in their own
dtype, and the dropout mask exists only in registers.

Every launch has three slots for adapters, and repeats the first in those that it does not need, so that all
the groups of a layer share their compiled kernels.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.elementary import split_dot
from ...core.kernels.launch import as_rows, cdiv, hardware, launch_often
from ...core.kernels.tiles import indices
from . import reference
from .reference import Contraction, Expansion, Mask

Job = TypeVar("Job", Contraction, Expansion)

_SLOTS = 3
_SUMMED = tl.constexpr(8192)  # the elements that a program of `_add_up` loads at a time
_ROUNDS = tl.constexpr(reference.ROUNDS)


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int = 1
    #: Of a persistent kernel, the programs for each processor.
    resident: int = 1


@triton.jit
def pick(slot: tl.tensor, values: tl.tuple) -> tl.tensor:
    return tl.where(slot == 0, values[0], tl.where(slot == 1, values[1], values[2]))


@triton.jit
def first_blocks(widths: tl.tuple, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The slots' blocks of columns are numbered in one run. Returns where the second and the third begin."""
    second = (widths[0] + COLUMNS - 1) // COLUMNS
    return second, second + (widths[1] + COLUMNS - 1) // COLUMNS


@triton.jit
def _locate(block: tl.tensor, widths: tl.tuple, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A block's slot, and that slot's first block."""
    second, third = first_blocks(widths, COLUMNS)
    slot = (block >= second).to(tl.int32) + (block >= third).to(tl.int32)
    return slot, pick(slot, (0, second, third))


@triton.jit
def _stays(
    seed: tl.tensor,
    stream: tl.tensor,
    threshold: tl.tensor,
    rows: tl.tensor,
    block: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The dropout mask of a tile. One call of Philox gives 16 bits to each of 8 adjacent elements."""
    octets = block * (COLUMNS // 8) + tl.arange(0, COLUMNS // 8)
    octets, rows = tl.broadcast(octets[None, :], rows.to(tl.int32)[:, None])
    zeros = tl.zeros_like(octets)
    w0, w1, w2, w3 = tl.philox(seed, octets, rows, zeros + stream, zeros, _ROUNDS)
    words = tl.join(tl.join(w0, w2), tl.join(w1, w3))
    draws = tl.join(words & 0xFFFF, words >> 16).to(tl.int32)
    return tl.reshape(draws >= threshold, (octets.shape[0], COLUMNS))


@triton.jit
def in_weight(
    cols: tl.tensor, ranks: tl.tensor, width: tl.tensor, rank: tl.tensor, IS_B: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Offsets into B, which is (width, rank), or A, which is (rank, width), and which of them exist."""
    return cols * rank + ranks if IS_B else ranks * width + cols, (cols < width) & (ranks < rank)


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
    """A program keeps one block of a weight's columns, and walks down `span` tokens of the wide matrix.

    `products` gets each block's share of the thin product, and `gradients` each span's share of the weights'
    gradients, both in fp32. Either may be None.
    """
    block, part = tl.program_id(0), tl.program_id(1)
    slot, first = _locate(block, widths, COLUMNS)
    wide, stride, width = pick(slot, (wide0, wide1, wide2)), pick(slot, strides), pick(slot, widths)
    cols, ranks = (block - first) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, RANK)[None, :]
    offsets, exists = in_weight(cols[:, None], ranks, width, pick(slot, true_ranks), IS_B)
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
        inside, in_thin = rows[:, None] < end, rows[:, None] * RANK + ranks
        tile = tl.load(
            wide + rows[:, None] * stride + cols[None, :], inside & (cols[None, :] < width), other=0.0
        )
        if seed is not None:
            stays = _stays(key, pick(slot, streams), threshold, rows, block - first, COLUMNS)
            tile = tl.where(stays, tile, tl.zeros_like(tile))
        if gradients is not None:
            thin = tl.load(pick(slot, (thin0, thin1, thin2)) + in_thin, inside, other=0.0)
            gradient = split_dot(tl.trans(tile), thin, gradient)
        if products is not None:
            tl.store(products + in_thin, split_dot(tile, weight, tl.zeros((ROWS, RANK), tl.float32)), inside)
    if gradients is not None:
        gradients += (part.to(tl.int64) * tl.num_programs(0) + first) * (COLUMNS * RANK)
        tl.store(gradients + offsets, gradient, exists)


@triton.jit
def _sum_parts(
    partial: tl.tensor, count: tl.tensor, stride: tl.tensor, out: tl.tensor, size: tl.tensor,
    factor: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A block of out = factor * the sum of `count` vectors of `size` that lie `stride` apart."""
    at = indices(tl.program_id(0), BLOCK)
    if tl.program_id(0) * BLOCK < size:  # the grid covers the longest result
        total = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, count, _SUMMED // BLOCK):
            parts = start + tl.arange(0, _SUMMED // BLOCK).to(tl.int64)[:, None]
            inside = (parts < count) & (at < size)
            total += tl.sum(tl.load(partial + parts * stride + at, inside, other=0.0), 0)
        tl.store(out + at, total * factor, at < size)


@triton.jit(do_not_specialize=["first_kind", "tokens", "blocks", "spans"])
def _add_up(
    products: tl.tensor, product0: tl.tensor, product1: tl.tensor, product2: tl.tensor,
    gradients: tl.tensor, gradient0: tl.tensor, gradient1: tl.tensor, gradient2: tl.tensor,
    first_kind: tl.tensor, tokens: tl.tensor, blocks: tl.tensor, spans: tl.tensor,
    widths: tl.tuple, sizes: tl.tuple, factors: tl.tuple,
    RANK: tl.constexpr, COLUMNS: tl.constexpr, PRODUCT_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Sums what `_contract` has left: each slot's product (kind 0), and its gradient (kind 1) of `sizes`."""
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
    """A program writes one tile: for B, of its slot's output; for A, of the sum over `count` slots."""
    block, rows = tl.program_id(0) % blocks, indices(tl.program_id(0) // blocks, ROWS)
    slot, first = _locate(block, widths, COLUMNS)
    width, ranks = pick(slot, widths), tl.arange(0, RANK)
    cols = (block - first) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, at = (rows[:, None] < tokens) & (cols < width), rows[:, None] * width + cols
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(1 if IS_B else count):
        term = slot + step
        thin = pick(term, (thin0, thin1, thin2)) + rows[:, None] * RANK + ranks[None, :]
        thin = tl.load(thin, rows[:, None] < tokens, other=0.0)
        offsets, exists = in_weight(cols, ranks[:, None], width, pick(term, true_ranks), IS_B)
        weight = tl.load(pick(term, (weight0, weight1, weight2)) + offsets, exists, other=0.0)
        if seed is None:
            total = split_dot(thin, weight.to(thin.dtype), total)
        else:
            stays = _stays(tl.load(seed), pick(term, streams), threshold, rows, block, COLUMNS)
            total += tl.where(stays, split_dot(thin, weight.to(thin.dtype), tl.zeros_like(total)), 0.0)
    if base0 is not None:
        total += tl.load(pick(slot, (base0, base1, base2)) + at, inside).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + rows[:, None] * residual_stride + cols, inside).to(tl.float32)
    tl.store(pick(slot, (out0, out1, out2)) + at, total, inside)


@triton.jit(do_not_specialize=["tokens", "stream", "threshold"])
def _draw(
    stays: tl.tensor, seed: tl.tensor,
    tokens: tl.tensor, width: tl.tensor, stream: tl.tensor, threshold: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the mask out, for the library's GEMMs."""
    rows, block = indices(tl.program_id(0), ROWS), tl.program_id(1)
    cols = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tile = _stays(tl.load(seed), stream, threshold, rows, block, COLUMNS)
    tl.store(stays + rows[:, None] * width + cols, tile, (rows[:, None] < tokens) & (cols < width))


def contract_tiling(rank: int, masked: bool, in_fp32: bool, hopper: bool) -> Tiling:
    """Hopper's are the fastest of a sweep on an H100 at rank 16."""
    if not hopper:  # at most 64 KiB of shared memory
        return Tiling(32, 4096 // rank, 4, 2, 2)
    if rank == 16 and masked:  # some programs draw while others load
        return Tiling(32, 256, 4, 3, 3)
    if rank == 16 and not in_fp32:
        return Tiling(64, 256, 8, 4, 1)
    # A third stage would leave no shared memory for the second program.
    return Tiling(64, 256, 8 if masked or rank > 32 else 4, 2, 2)


def expand_tiling(rank: int, masked: bool) -> Tiling:
    if rank == 16 and masked:
        return Tiling(32, 128, 4)
    return Tiling(64, 64 if masked or rank > 32 else 128, 4)


def _launches(jobs: Sequence[Job], is_b: bool) -> Iterator[list[Job]]:
    """The jobs in batches that can share a launch."""
    alike: dict[Hashable, list[Job]] = {}
    for job in jobs:
        alike.setdefault(_kind(job, is_b), []).append(job)
    for same in alike.values():
        for start in range(0, len(same), _SLOTS):
            yield same[start : start + _SLOTS]


def _kind(job: Contraction | Expansion, is_b: bool) -> Hashable:
    """What a launch's jobs share: each tensor's presence and dtype, the padded rank and the dropout."""
    dtypes = [field.dtype if isinstance(field, Tensor) else field is None for field in job]
    return *dtypes, reference.padded(job.weight.shape[is_b]), job.mask and job.mask.threshold


def slots(values: Sequence[Any]) -> tuple[Any, ...]:
    return (*values, *[values[0]] * (_SLOTS - len(values)))


def _dropout(batch: Sequence[Contraction | Expansion]) -> tuple[Tensor | None, int, tuple[int, ...]]:
    """The seed, the threshold and the slots' streams."""
    masks = [job.mask for job in batch if job.mask is not None]
    if not masks:
        return None, 0, (0,) * _SLOTS
    return masks[0].seed, masks[0].threshold, slots([mask.stream for mask in masks])


def _contract_batch(batch: list[Contraction], is_b: bool) -> None:
    wide, _, mask, _, thin, product, gradient, used = batch[0]
    some_thin: Any = thin if product is None else product
    (tokens, rank), card = some_thin.shape, hardware(wide.device)
    in_fp32 = some_thin.itemsize == 4
    tiling = contract_tiling(rank, mask is not None, in_fp32, card.hopper)
    widths = [job.wide.shape[1] for job in batch]
    blocks = sum(cdiv(width, tiling.columns) for width in widths)
    # One wave of programs: each further span of tokens adds a copy of the gradients to sum.
    steps = cdiv(tokens, tiling.rows)
    span = cdiv(steps, max(1, tiling.resident * card.processors // blocks))
    spans, per_block = cdiv(steps, span), tiling.columns * rank
    products = None if product is None else wide.new_empty(blocks * tokens * rank, dtype=torch.float32)
    gradients = None if gradient is None else wide.new_empty(spans * blocks * per_block, dtype=torch.float32)
    wides, strides = zip(*(as_rows(job.wide) for job in batch))
    weights = [None if product is None else job.weight.contiguous() for job in batch]
    thins = [None if job.thin is None else job.thin.contiguous() for job in batch]
    seed, threshold, streams = _dropout(batch)
    launch_often(
        _contract, (blocks, spans),
        (*slots(wides), *slots(weights), *slots(thins), seed, products, gradients, used),
        tokens, span, threshold,
        slots(strides), slots(widths), slots([job.weight.shape[is_b] for job in batch]), streams,
        is_b, in_fp32, rank, tiling.rows, tiling.columns,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    # The grid leaves out a kind that is not wanted, and tensors of the same dtypes stand in for its own, so
    # that forward and backward share one compiled kernel.
    sizes = [job.weight.numel() for job in batch]
    # Over a vocabulary, a short product has hundreds of parts: narrow blocks spread them over the processors.
    block = 32 if blocks > 256 else 512
    programs = [cdiv(tokens * rank, block)] * (product is not None)
    programs += [cdiv(max(sizes), 512)] * (gradient is not None)
    thin_outs = [job.thin if product is None else job.product for job in batch]
    weight_outs = [job.weight if gradient is None else job.gradient for job in batch]
    launch_often(
        _add_up, (max(programs), len(batch), len(programs)),
        (
            gradients if products is None else products, *slots(thin_outs),
            products if gradients is None else gradients, *slots(weight_outs),
        ),
        int(product is None), tokens, blocks, spans,
        slots(widths), slots(sizes), slots([job.factor for job in batch]), rank, tiling.columns,
        block, 512, num_warps=4,
    )  # fmt: skip


def contract(jobs: Sequence[Contraction], is_b: bool) -> None:
    for batch in _launches(jobs, is_b):
        _contract_batch(batch, is_b)


def expand(jobs: Sequence[Expansion], is_b: bool) -> None:
    """The jobs of A all have one `out`, and are summed there. Only a single job may have a residual."""
    for index, batch in enumerate(_launches(jobs, is_b)):
        out, thin, _, mask, _, residual = batch[0]
        tokens, rank = thin.shape
        tiling = expand_tiling(rank, mask is not None)
        widths = [job.out.shape[1] for job in batch]
        blocks = sum(cdiv(width, tiling.columns) for width in (widths if is_b else widths[:1]))
        outs, weights, thins, bases = zip(*(
            (job.out, job.weight.contiguous(), job.thin.contiguous(), job.base if is_b or not index else out)
            for job in batch
        ))  # fmt: skip
        residual, residual_stride = (None, 0) if residual is None else as_rows(residual)
        seed, threshold, streams = _dropout(batch)
        launch_often(
            _expand, (cdiv(tokens, tiling.rows) * blocks,),
            (*slots(outs), *slots(weights), *slots(thins), *slots(bases), residual, seed),
            tokens, blocks, len(batch), threshold, residual_stride,
            slots(widths), slots([job.weight.shape[is_b] for job in batch]), streams,
            is_b, rank, tiling.rows, tiling.columns,
            num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip


def draw(mask: Mask, stays: Tensor) -> None:
    tokens, width = stays.shape
    launch_often(
        _draw, (cdiv(tokens, 16), cdiv(width, 256)), (stays, mask.seed),
        tokens, width, mask.stream, mask.threshold, 16, 256,
        num_warps=4,
    )  # fmt: skip
