"""The registered ops from which `blocks/projection/` builds a group of projections that share an input.

The projections are the group's *members*. A list argument has an entry for each member, which is None if the
member has no such tensor. `reference.py` defines the notation. An op's first argument must be a tensor, so
some take `first`, which repeats the first entry of a list.

The big GEMMs are cuBLAS's, unless `fused_kernel.py` takes them. They and the low-rank terms accumulate in
place. That has to happen inside an op, where neither the compiler nor activation checkpointing can see it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

from ...core.autograd import dense_like
from ...core.dispatch import backend, load, runs_kernels
from ...core.gemm import before_ampere, multiply
from ...core.registry import op
from . import reference
from .reference import MAX_KERNEL_RANK, Contraction, Expansion, Mask, padded


class Adapters(NamedTuple):
    """The settings of a group's adapters, with an entry for each member in each list."""

    # The dtype in which the adapters compute. None means that each uses its own.
    autocast: Optional[torch.dtype]  # noqa: UP045 (the registry reads it at run time)
    factors: list[float]  # c: LoRA's scale, including dropout's 1 / (1 - p)
    seed: Tensor | None  # this and the rest make each member's `Mask`
    streams: list[int]
    thresholds: list[int]  # 0 for no dropout


def _mask(adapters: Adapters, member: int) -> Mask | None:
    if adapters.seed is None or not adapters.thresholds[member]:
        return None
    return Mask(adapters.seed, adapters.streams[member], adapters.thresholds[member])


def _kernels_support(wide: Tensor, thin: Tensor) -> bool:
    """The kernels multiply in 16 bits. They split fp32 into a sum of bf16 terms, which have its range."""
    if thin.shape[1] > MAX_KERNEL_RANK or before_ampere(wide.device):
        return False
    if thin.itemsize == 2:
        return wide.dtype == thin.dtype
    return thin.dtype == torch.float32 and wide.dtype == torch.bfloat16


def _contract(jobs: Sequence[Contraction], is_b: bool) -> None:
    """Runs each job on the kernels if they support it, and otherwise on library GEMMs."""
    supported = [_kernels_support(job.wide, job.thin if job.product is None else job.product) for job in jobs]  # type: ignore[arg-type]
    if any(supported):
        backend("low_rank", jobs[0].wide).contract([job for job, ok in zip(jobs, supported) if ok], is_b)
    reference.contract([job for job, ok in zip(jobs, supported) if not ok], is_b)


def expand(jobs: Sequence[Expansion], is_b: bool) -> None:
    # The kernel can also add a 16-bit adapter's term to an fp32 output, such as the residual stream.
    if jobs and all(
        _kernels_support(job.thin if job.thin.itemsize == 2 else job.out, job.thin) for job in jobs
    ):
        backend("low_rank", jobs[0].out).expand(jobs, is_b)
    else:
        reference.expand(jobs, is_b)


def _contractions(
    first: Tensor,
    wides: list[Tensor],
    weights: list[Tensor | None],
    thins: list[Tensor | None],
    products: list[bool],
    adapters: Adapters,
    is_b: bool,
) -> list[Contraction]:
    """The jobs for the arguments of `contract`, with their outputs allocated."""
    jobs = []
    for member, (wide, weight, thin) in enumerate(zip(wides, weights, thins)):
        if weight is None or (thin is None and not products[member]):
            continue
        shape, dtype = (wide.shape[0], padded(weight.shape[is_b])), adapters.autocast or weight.dtype
        product = first.new_empty(shape, dtype=dtype) if products[member] else None
        gradient = None if thin is None else dense_like(weight)
        mask = None if is_b else _mask(adapters, member)
        jobs.append(Contraction(wide, weight, mask, adapters.factors[member], thin, product, gradient))
    return jobs


def _results(jobs: Sequence[Contraction]) -> tuple[list[Tensor], list[Tensor]]:
    products = [job.product for job in jobs if job.product is not None]
    return products, [job.gradient for job in jobs if job.gradient is not None]


@op("low_rank_contract", lambda *arguments: _results(_contractions(*arguments)))
def contract(
    first: Tensor,
    wides: list[Tensor],
    weights: list[Tensor | None],
    thins: list[Tensor | None],
    products: list[bool],
    adapters: Adapters,
    is_b: bool,
) -> tuple[list[Tensor], list[Tensor]]:
    """One pass over each of `wides`, for the members' thin products and their weights' gradients.

    A member gets a product if its entry in `products` is True, and a gradient if it has an entry in `thins`.
    The two returned lists have no gaps for the others. The weights are the Bs if `is_b`, and otherwise the
    As.
    """
    jobs = _contractions(first, wides, weights, thins, products, adapters, is_b)
    _contract(jobs, is_b)
    return _results(jobs)


def _down_projections(x: Tensor, a: list[Tensor | None], adapters: Adapters) -> list[Contraction]:
    """The jobs that compute each adapter's S."""
    return _contractions(x, [x] * len(a), a, [None] * len(a), [True] * len(a), adapters, False)


def _fake_project(
    x: Tensor, weights: list[Tensor], dtype: torch.dtype, a: list[Tensor | None], adapters: Adapters, *_: Any
) -> tuple[list[Tensor], list[Tensor]]:
    ys = [x.new_empty((x.shape[0], weight.shape[0]), dtype=dtype) for weight in weights]
    return ys, _results(_down_projections(x, a, adapters))[0]


def _linear(x: Tensor, weight: Tensor, addend: Tensor | None, out: Tensor) -> Tensor:
    """addend + x Wᵀ, written to `out` if that has the weight's dtype. Autocast ignores calls with `out=`."""
    out = out if out.dtype == weight.dtype else dense_like(out, weight.dtype)
    if addend is None:
        return torch.mm(x, weight.t(), out=out)
    return torch.addmm(addend, x, weight.t(), out=out)


@op("low_rank_project", _fake_project)
def project(
    x: Tensor,
    weights: list[Tensor],
    dtype: torch.dtype,
    a: list[Tensor | None],
    adapters: Adapters,
    b: list[Tensor | None],
    biases: list[Tensor | None],
    residual: Tensor | None,
) -> tuple[list[Tensor], list[Tensor]]:
    """Each member's y = x Wᵀ + bias + S Bᵀ + residual in `dtype`, and the S of those that have an adapter."""
    down = _down_projections(x, a, adapters)
    _contract(down, False)
    thins = _results(down)[0]
    ys = [x.new_empty((x.shape[0], weight.shape[0]), dtype=dtype) for weight in weights]
    if thins and runs_kernels(x):
        rest = iter(thins)
        member_thins = [None if up is None else next(rest) for up in b]
        if load("low_rank", "fused_kernel").project(x, weights, member_thins, b, biases, residual, ys):
            return ys, thins
    inputs = {kind: x.to(kind) for kind in {weight.dtype for weight in weights}}
    expansions: list[Expansion] = []
    # In 16 bits the residual is added after y is rounded, as in eager PyTorch. The sum of two 16-bit numbers
    # is often a rounding tie, which even the smallest adapter term in the same accumulator would tip.
    residual_goes_last = b[0] is not None and dtype.itemsize == 2
    for weight, bias, up, y in zip(weights, biases, b, ys):
        x = inputs[weight.dtype]
        if up is not None:
            # The GEMM goes first, as in PEFT. Rounding S Bᵀ first would add error where that term is large.
            base = _linear(x, weight, bias, y)
            expansions.append(
                Expansion(y, thins[len(expansions)], up, None, base, None if residual_goes_last else residual)
            )
        elif bias is None and residual is not None and weight.dtype == residual.dtype == dtype:
            _linear(x, weight, residual, y)
        elif residual is not None:
            torch.add(_linear(x, weight, bias, y), residual, out=y)
        elif (base := _linear(x, weight, bias, y)) is not y:
            y.copy_(base)
    expand(expansions, True)
    if residual_goes_last and residual is not None:
        ys[0].add_(residual)
    return ys, thins


def input_terms(
    out: Tensor,
    thins: list[Tensor | None],
    a: list[Tensor | None],
    adapters: Adapters,
    base: Tensor | None = None,
) -> list[Expansion]:
    """The jobs that write base + Σ (dS A) ∘ M to `out`."""
    return [
        Expansion(out, thin, down, _mask(adapters, member), base)
        for member, (thin, down) in enumerate(zip(thins, a))
        if thin is not None and down is not None
    ]


def _fake_input_gradient(first: Tensor, dys: list[Tensor], weights: list[Tensor], *_: object) -> Tensor:
    return first.new_empty((first.shape[0], weights[0].shape[1]))


@op("low_rank_input_gradient", _fake_input_gradient)
def input_gradient(
    first: Tensor,
    dys: list[Tensor],
    weights: list[Tensor],
    thins: list[Tensor | None],
    a: list[Tensor | None],
    adapters: Adapters,
) -> Tensor:
    """dx = Σ dy W + (dS A) ∘ M over the members, in the dtype of `first`. `thins` are the dS."""
    dx = _fake_input_gradient(first, dys, weights)
    expansions = input_terms(dx, thins, a, adapters)
    # A dropout mask applies to dS A alone, so that term cannot share the GEMM's accumulator.
    if runs_kernels(dx) and not any(job.mask for job in expansions):
        if load("low_rank", "fused_kernel").input_gradient(dys, weights, thins, a, dx):
            return dx
    expand(expansions, False)
    for member, (dy, weight) in enumerate(zip(dys, weights)):
        if dy.dtype == dx.dtype:
            multiply(dy, weight, dx, add=bool(member or expansions))
        else:
            dx.add_(multiply(dy, weight, dense_like(dx, dy.dtype)))
    return dx


def _gemm_can_write(dtype: torch.dtype, dy: Tensor) -> bool:
    """Whether the GEMM dyᵀ x can write its result in `dtype`."""
    return dtype == dy.dtype or (dtype == torch.float32 and dy.itemsize == 2 and dy.numel() > 0)


def _fake_weight_gradient(dy: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    return dy.new_empty((dy.shape[1], x.shape[1]), dtype=dtype)


@op("low_rank_weight_gradient", _fake_weight_gradient)
def weight_gradient(dy: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """dW = dyᵀ x in `dtype`. For an fp32 weight under autocast the GEMM writes fp32, which saves a cast."""
    out = _fake_weight_gradient(dy, x, dtype if _gemm_can_write(dtype, dy) else dy.dtype)
    return multiply(dy.t(), x, out).to(dtype)


def add_weight_gradient(total: Tensor, dy: Tensor, x: Tensor) -> None:
    """total += dyᵀ x, within the GEMM if that can write the dtype of `total`."""
    if _gemm_can_write(total.dtype, dy):
        multiply(dy.t(), x, total, add=True)
    else:
        total.add_(weight_gradient(dy, x, total.dtype))
