"""Runs a group's projections on our own GEMM (`ops/gemm/dense_kernel.py`), with LoRA in its accumulator.

That GEMM takes one low-rank term, so the group's adapters are joined first. Their thin matrices are
concatenated along the rank, and their weights are cast to 16 bits. The As are stacked, because all their
terms go to dx. The Bs form a block-diagonal matrix, because each term goes to its own y.
"""

from __future__ import annotations

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.launch import cdiv, launch_cached
from ...core.kernels.tiles import indices
from ..gemm import dense_kernel as dense
from ..gemm.ragged_reference import LowRankTerm
from ..gemm.schedule import HOPPER
from .batching import fill_slots, first_blocks, pick, weight_offsets
from .reference import MAX_KERNEL_RANK, padded


@triton.jit(do_not_specialize=["tokens"])
def _join(
    thin0: tl.tensor, thin1: tl.tensor, thin2: tl.tensor,
    weight0: tl.tensor, weight1: tl.tensor, weight2: tl.tensor,
    joint_thin: tl.tensor, joint_weights: tl.tensor, tokens: tl.tensor, joint_rank: tl.tensor,
    widths: tl.tuple, true_ranks: tl.tuple, thin_strides: tl.tuple,
    IS_B: tl.constexpr, RANK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Copies the members' thin matrices and weights into the joint ones. Reads and writes each once.

    A program copies one block of a member's tokens, and one block of its features. A member without an
    adapter has rank 0, and gets zeros.
    """
    positions, slot = indices(tl.program_id(0), BLOCK)[:, None], tl.program_id(1)
    ranks, rank, width = tl.arange(0, RANK)[None, :], pick(slot, true_ranks), pick(slot, widths)
    thin = pick(slot, (thin0, thin1, thin2)) + positions * pick(slot, thin_strides) + ranks
    thin = tl.load(thin, (positions < tokens) & (ranks < rank), other=0.0)
    tl.store(joint_thin + positions * joint_rank + slot * RANK + ranks, thin, positions < tokens)

    offsets, exists = weight_offsets(positions, ranks, width, rank, IS_B)
    weight = tl.load(pick(slot, (weight0, weight1, weight2)) + offsets, exists, other=0.0)
    if IS_B:
        second, third = first_blocks(widths, BLOCK)
        rows = joint_weights + (pick(slot, (0, second, third)) * BLOCK + positions) * joint_rank + ranks
        if tl.program_id(0) * BLOCK < width:
            for other in range(tl.num_programs(1)):
                tl.store(rows + other * RANK, tl.where(other == slot, weight, tl.zeros_like(weight)))
    else:
        tl.store(joint_weights + (slot * RANK + ranks) * width + positions, weight, positions < width)


def _joint_rank(factors: Sequence[Tensor | None], is_b: bool) -> int:
    """Each member gets as many columns as the largest padded rank."""
    return len(factors) * max((padded(f.shape[is_b]) for f in factors if f is not None), default=0)


def _can_join(like: Tensor, thins: Sequence[Tensor | None], factors: Sequence[Tensor | None]) -> bool:
    """The joint term is in 16 bits, so an adapter that computes in fp32 would lose precision."""
    return len({factor.dtype for factor in factors if factor is not None}) <= 1 and all(
        thin.dtype == like.dtype and thin.shape[1] <= MAX_KERNEL_RANK for thin in thins if thin is not None
    )


def _join_adapters(
    thins: Sequence[Tensor | None], factors: Sequence[Tensor | None], widths: Sequence[int], is_b: bool
) -> LowRankTerm:
    some_thin, some_factor = (next(t for t in tensors if t is not None) for tensors in (thins, factors))
    tokens, rank, block = len(some_thin), _joint_rank(factors, is_b), HOPPER.n
    thin = some_thin.new_empty((tokens, rank))
    if is_b:
        weights = thin.new_empty((sum(cdiv(width, block) for width in widths) * block, rank)).T
    else:
        weights = thin.new_empty((rank, widths[0]))
    sources = [(some_thin if t is None else t).contiguous() for t in thins]
    present = [(some_factor if f is None else f).contiguous() for f in factors]
    launch_cached(
        _join, (cdiv(max(tokens, *widths), block), len(factors)),
        (*fill_slots(sources), *fill_slots(present), thin, weights),
        tokens, rank, fill_slots(widths), fill_slots([0 if f is None else f.shape[is_b] for f in factors]),
        fill_slots([source.shape[1] for source in sources]), is_b, rank // len(factors), block,
        num_warps=4,
    )  # fmt: skip
    return LowRankTerm(thin, weights)


def project(
    x: Tensor, weights: Sequence[Tensor], thins: Sequence[Tensor | None], b: Sequence[Tensor | None],
    biases: Sequence[Tensor | None], residual: Tensor | None, ys: Sequence[Tensor],
) -> bool:  # fmt: skip
    """Fills `ys`, if our GEMM supports them and should beat cuBLAS plus `_expand`. Returns whether it did."""
    widths, rank = [len(weight) for weight in weights], _joint_rank(b, True)
    if not (
        rank
        and dense.supports(x, weights)
        and _can_join(x, thins, b)
        and all(t is None or t.dtype == x.dtype for t in (*ys, residual))
        and len({bias is None for bias in biases}) == 1
        and dense.is_faster(x, widths, x.shape[1], rank, passes=1 + (residual is not None))
    ):
        return False
    dense.project(x, weights, _join_adapters(thins, b, widths, True), biases, residual, ys)
    return True


def input_gradient(
    dys: Sequence[Tensor],
    weights: Sequence[Tensor],
    thins: Sequence[Tensor | None],
    a: Sequence[Tensor | None],
    dx: Tensor,
) -> bool:
    """Like `project`, for `dx`. With cuBLAS, each term after the first would read and write `dx` again."""
    rank, inner = _joint_rank(a, False), sum(map(len, weights))
    if not (
        dense.supports(dx, weights)
        and _can_join(dx, thins, a)
        and all(dy.dtype == dx.dtype for dy in dys)
        and dense.is_faster(dx, dx.shape[1:], inner, rank, passes=len(dys) - 1 + (rank > 0))
    ):
        return False
    dense.input_gradient(
        dys, weights, _join_adapters(thins, a, [dx.shape[1]] * len(a), False) if rank else None, dx
    )
    return True
