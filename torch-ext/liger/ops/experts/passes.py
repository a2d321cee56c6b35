"""The registered ops of a mixture of experts: the routing, and each projection forward and backward.

A projection may have a LoRA adapter, `a` and `b`. Its rank-sized products, S = x Aᵀ and dS = dy B, are
grouped GEMMs of their own. The terms S Bᵀ and dS A are then added in the accumulators of the big GEMMs.
Backward recomputes S, and gathers x again.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ...core.autograd import gradient_like
from ...core.dispatch import backend
from ...core.registry import op
from ...core.tensors import wide_dtype
from ..gemm.ragged_dispatch import ragged_backend
from ..gemm.ragged_reference import TILE, LowRankTerm
from .reference import INVALID, ExpertGate, Routes


def _allocate_routes(x: Tensor, index: Tensor, experts: int) -> Routes:
    """The rows are sized for the worst case, in which every expert needs TILE - 1 rows of padding."""
    tiles = (index.numel() + experts * (TILE - 1) + 1) // TILE
    shapes = (index.shape, (tiles * TILE,), (1,), (experts,), (experts,), (tiles,))
    return Routes(*(index.new_empty(shape, dtype=torch.int32) for shape in shapes))


@op("experts_route", _allocate_routes)
def route(x: Tensor, index: Tensor, experts: int) -> Routes:
    if index.is_cpu and (invalid := (index < 0) | (index.long() > experts)).any():
        raise ValueError(
            f"index holds {index[invalid][0].item()}, expected an expert from 0 to {experts - 1}"
        )
    routes = _allocate_routes(x, index, experts)
    # The kernels leave the entries past the used rows alone.
    for unwritten in (routes.sources, routes.owners):
        unwritten.fill_(-1)
    backend("experts", x).route(index, routes)
    return routes


class _ExpertRows:
    """The steps of one op on its sorted rows, in the dtype of `weight`, on the back end that serves `x`."""

    def __init__(self, x: Tensor, weight: Tensor, routes: Routes) -> None:
        self.routes, self.like = routes, weight
        probe = x if self.routes.slots.numel() else self.routes.slots  # with no pairs, picks the reference
        self.kernels, self.ragged = backend("experts", probe), ragged_backend(probe)

    def new_rows(self, width: int) -> Tensor:
        return self.like.new_empty((len(self.routes.sources), width))

    def gather(self, x: Tensor) -> Tensor:
        rows = self.new_rows(x.shape[1])
        self.kernels.gather(x, self.routes, rows)
        return rows

    def matmul(self, rows: Tensor, weights: Tensor, term: LowRankTerm | None = None) -> Tensor:
        """Each row times its expert's matrix of `weights`, (experts, k, n), plus the low-rank term."""
        out = self.new_rows(weights.shape[2])
        self.ragged.multiply(rows, weights, self.routes.groups(), out[None], term)
        return out

    def project(self, rows: Tensor, weight: Tensor, a: Tensor | None, b: Tensor | None) -> Tensor:
        """rows @ (weight + b @ a).T, for each expert."""
        term = None if a is None or b is None else LowRankTerm(self.matmul(rows, a.mT), b.mT)
        return self.matmul(rows, weight.mT, term)

    def backward_low_rank_term(self, dy: Tensor, a: Tensor | None, b: Tensor | None) -> LowRankTerm | None:
        """The adapter's term in dX, (dy B) @ A: its `thin` is dS, and its `weights` are A."""
        return None if a is None or b is None else LowRankTerm(self.matmul(dy, b), a)

    def adapter_gradients(
        self, dy: Tensor, x: Any, term: Any, needs: list[bool]
    ) -> tuple[Tensor | None, Tensor | None]:
        """dAᵀ and dB. Both have the rank as their last dimension, so that no 128-row tile is mostly empty."""
        da = self._outer(x, term.thin) if needs[0] else None
        return da, self._outer(dy, self.matmul(x, term.weights.mT)) if needs[1] else None

    def _outer(self, wide: Tensor, thin: Tensor) -> Tensor:
        out = wide.new_empty((len(self.routes.counts), wide.shape[1], thin.shape[1]))
        self.ragged.outer(wide, thin, self.routes.groups(), out)
        return out

    def combine(
        self, rows: Tensor, bias: Tensor | None, weights: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        out = rows.new_empty((len(self.routes.slots), rows.shape[1]), dtype=dtype)
        self.kernels.combine(rows, bias, weights, self.routes, out)
        return out

    def weight_gradient(self, dy: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        out = _empty_gradient(weight)
        a, b, target = (dy, x, out) if out.is_contiguous() else (x, dy, out.mT)
        self.ragged.outer(a, b, self.routes.groups(), target)
        return out

    def bias_gradient(self, dy: Tensor, weights: Tensor | None) -> Tensor:
        """Each expert's Σ weight * dy over its rows, as a grouped GEMM with a matrix of 8 equal columns."""
        sources = self.routes.sources
        column = sources >= 0
        if weights is not None and weights.numel():
            column = torch.where(column, weights.flatten()[sources.clamp(min=0)], 0)
        out = self._outer(dy, self.new_rows(8).copy_(column[:, None]))
        return out[..., 0].clone(memory_format=torch.contiguous_format)


def _empty_gradient(weight: Tensor) -> Tensor:
    """An empty dW in the weight's own memory order, which is transposed in some models."""
    transposed = not weight.is_contiguous() and weight.mT.is_contiguous()
    return weight.new_empty(weight.mT.shape).mT if transposed else weight.new_empty(weight.shape)


def _fake_adapter_gradients(a: Any, b: Any, needs: list[bool]) -> tuple[Tensor | None, Tensor | None]:
    return a.new_empty(a.mT.shape) if needs[0] else None, b.new_empty(b.shape) if needs[1] else None


def _fake_up(x: Tensor, weight: Tensor, a: Tensor | None, b: Tensor | None, routes: Routes) -> Tensor:
    return weight.new_empty((routes.sources.shape[0], weight.shape[1]))


@op("experts_up", _fake_up)
def up(x: Tensor, weight: Tensor, a: Tensor | None, b: Tensor | None, routes: Routes) -> Tensor:
    """The first projection, without its bias: a row for each pair."""
    moe = _ExpertRows(x, weight, routes)
    inner = moe.project(moe.gather(x), weight, a, b)
    moe.kernels.zero_unused_rows(inner, routes)
    return inner


def _fake_up_backward(
    x: Tensor,
    weight: Tensor,
    a: Tensor | None,
    b: Tensor | None,
    dy: Tensor,
    routes: Routes,
    needs: list[bool],
) -> tuple[Tensor | None, ...]:
    dweight = _empty_gradient(weight) if needs[1] else None
    return gradient_like(x, needs[0]), dweight, *_fake_adapter_gradients(a, b, needs[2:])


@op("experts_up_backward", _fake_up_backward)
def up_backward(
    x: Tensor,
    weight: Tensor,
    a: Tensor | None,
    b: Tensor | None,
    dy: Tensor,
    routes: Routes,
    needs: list[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """dx, dW, dAᵀ and dB."""
    moe = _ExpertRows(x, weight, routes)
    term = moe.backward_low_rank_term(dy, a, b)
    dx = moe.combine(moe.matmul(dy, weight, term), None, None, x.dtype) if needs[0] else None
    rows: Any = moe.gather(x) if any(needs[1:]) else None
    dweight = moe.weight_gradient(dy, rows, weight) if needs[1] else None
    return dx, dweight, *moe.adapter_gradients(dy, rows, term, needs[2:])


def _fake_down(
    inner: Tensor, _: Tensor | None, weight: Tensor, bias: Tensor | None, weights: Tensor, *rest: Any
) -> Tensor:
    return inner.new_empty((weights.shape[0], weight.shape[1]), dtype=rest[-1])


@op("experts_down", _fake_down)
def down(
    inner: Tensor, inner_bias: Tensor | None, weight: Tensor, bias: Tensor | None, weights: Tensor,
    a: Tensor | None, b: Tensor | None, routes: Routes, gate: ExpertGate, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """The activation, the second projection and the weighted sum. `inner_bias` is the first projection's."""
    moe = _ExpertRows(inner, weight, routes)
    active = moe.new_rows(weight.shape[2])
    moe.kernels.activation(inner, inner_bias, gate, routes, active)
    return moe.combine(moe.project(active, weight, a, b), bias, weights, dtype)


def _fake_down_backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    needs = arguments[-1]
    gradients = list(map(gradient_like, arguments[:5], needs))
    gradients[2] = _empty_gradient(arguments[2]) if needs[2] else None
    return *gradients, *_fake_adapter_gradients(arguments[5], arguments[6], needs[5:])


@op("experts_down_backward", _fake_down_backward)
def down_backward(
    inner: Tensor,
    inner_bias: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    weights: Tensor,
    a: Tensor | None,
    b: Tensor | None,
    dy: Tensor,
    routes: Routes,
    gate: ExpertGate,
    needs: list[bool],
) -> tuple[
    Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None
]:
    """The gradients of the first seven arguments. That of `a` is transposed."""
    moe = _ExpertRows(inner, weight, routes)
    rows, slots, wide = moe.gather(dy), routes.slots, wide_dtype(weight.dtype)
    dinner: Any = gradient_like(inner, needs[0] or needs[1])
    # The activation, recomputed and multiplied by its pair's weight.
    active: Any = moe.new_rows(weight.shape[2]) if needs[2] or any(needs[5:]) else None
    dweights = torch.zeros_like(slots, dtype=wide).masked_fill_(slots == INVALID, math.nan)
    term = moe.backward_low_rank_term(rows, a, b)
    moe.kernels.activation_backward(
        inner, inner_bias, gate, routes, weights, moe.matmul(rows, weight, term), dinner, active, dweights
    )
    if needs[0]:
        moe.kernels.zero_unused_rows(dinner, routes)
    if bias is not None and needs[4]:
        with torch.autocast(dy.device.type, enabled=False):
            bias_dots = dy.to(wide) @ bias.to(wide).T
        owners = routes.owners[slots.clamp(0, len(rows) - 1) // TILE].clamp(min=0).long()
        dweights += torch.where(slots >= 0, bias_dots.gather(1, owners), 0)
    return (
        dinner if needs[0] else None,
        moe.bias_gradient(dinner, None) if needs[1] else None,
        moe.weight_gradient(rows, active, weight) if needs[2] else None,
        moe.bias_gradient(rows, weights) if needs[3] else None,
        dweights.to(weights.dtype) if needs[4] else None,
        *moe.adapter_gradients(rows, active, term, needs[5:]),
    )
