"""The ops under a mixture of experts: the routing, and each of the two projections both ways.

A projection may have an adapter, `a` and `b`. Its thin products, S = x Aᵀ and dS = dy B, are grouped GEMMs of
their own, and their terms go into the accumulators of the big ones. Backward computes S again.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ...core.autograd import gradient_like
from ...core.dispatch import backend
from ...core.registry import op
from ...core.tensors import Maybe, wide_dtype
from ..gemm.dispatch import ragged_backend
from ..gemm.reference import TILE, LowRankTerm
from .reference import STRAY, Gate, Routes


def _allocate_routes(x: Tensor, index: Tensor, experts: int) -> Routes:
    tiles = (index.numel() + experts * (TILE - 1) + 1) // TILE
    shapes = (index.shape, (tiles * TILE,), (1,), (experts,), (experts,), (tiles,))
    return Routes(*(index.new_empty(shape, dtype=torch.int32) for shape in shapes))


@op("experts_route", _allocate_routes)
def route(x: Tensor, index: Tensor, experts: int) -> Routes:
    if index.is_cpu and (stray := (index < 0) | (index.long() > experts)).any():
        raise ValueError(f"index holds {index[stray][0].item()}, expected an expert from 0 to {experts - 1}")
    routes = _allocate_routes(x, index, experts)
    for unwritten in (routes.sources, routes.owners):  # past the used rows
        unwritten.fill_(-1)
    backend("experts", x).route(index, routes)
    return routes


class _Rows:
    """The steps over one call's rows, in the dtype of `weight`, on the back end that serves `x`."""

    def __init__(self, x: Tensor, weight: Tensor, routes: Routes) -> None:
        self.routes, self.like = routes, weight
        served = x if self.routes.slots.numel() else self.routes.slots
        self.kernels, self.ragged = backend("experts", served), ragged_backend(served)

    def new(self, width: int) -> Tensor:
        return self.like.new_empty((len(self.routes.sources), width))

    def gathered(self, x: Tensor) -> Tensor:
        rows = self.new(x.shape[1])
        self.kernels.gather(x, self.routes, rows)
        return rows

    def times(self, rows: Tensor, weights: Tensor, term: LowRankTerm | None = None) -> Tensor:
        out = self.new(weights.shape[2])
        self.ragged.multiply(rows, weights, self.routes.groups(), out[None], term)
        return out

    def projected(self, rows: Tensor, weight: Tensor, a: Maybe, b: Maybe) -> Tensor:
        term = None if a is None or b is None else LowRankTerm(self.times(rows, a.mT), b.mT)
        return self.times(rows, weight.mT, term)

    def backward_term(self, dy: Tensor, a: Maybe, b: Maybe) -> LowRankTerm | None:
        """dS and A."""
        return None if a is None or b is None else LowRankTerm(self.times(dy, b), a)

    def adapter_gradients(self, dy: Tensor, x: Any, term: Any, needs: list[bool]) -> tuple[Maybe, Maybe]:
        """dAᵀ and dB, which both have the rank last, so that no tile is mostly empty."""
        da = self._outer(x, term.thin) if needs[0] else None
        return da, self._outer(dy, self.times(x, term.weights.mT)) if needs[1] else None

    def _outer(self, wide: Tensor, thin: Tensor) -> Tensor:
        out = wide.new_empty((len(self.routes.counts), wide.shape[1], thin.shape[1]))
        self.ragged.outer(wide, thin, self.routes.groups(), out)
        return out

    def combined(
        self, rows: Tensor, bias: Tensor | None, weights: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        out = rows.new_empty((len(self.routes.slots), rows.shape[1]), dtype=dtype)
        self.kernels.combine(rows, bias, weights, self.routes, out)
        return out

    def weight_gradient(self, dy: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        out = _gradient_of(weight)
        a, b, target = (dy, x, out) if out.is_contiguous() else (x, dy, out.mT)
        self.ragged.outer(a, b, self.routes.groups(), target)
        return out

    def bias_gradient(self, dy: Tensor, weights: Tensor | None) -> Tensor:
        """Each expert's Σ weight * dy, as a product with a narrow matrix."""
        sources = self.routes.sources
        column = sources >= 0
        if weights is not None and weights.numel():
            column = torch.where(column, weights.flatten()[sources.clamp(min=0)], 0)
        out = self._outer(dy, self.new(8).copy_(column[:, None]))
        return out[..., 0].clone(memory_format=torch.contiguous_format)


def _gradient_of(weight: Tensor) -> Tensor:
    """In the weight's own order, which for some models is the transposed one."""
    transposed = not weight.is_contiguous() and weight.mT.is_contiguous()
    return weight.new_empty(weight.mT.shape).mT if transposed else weight.new_empty(weight.shape)


def _fake_adapter_gradients(a: Any, b: Any, needs: list[bool]) -> tuple[Maybe, Maybe]:
    return a.new_empty(a.mT.shape) if needs[0] else None, b.new_empty(b.shape) if needs[1] else None


def _fake_up(x: Tensor, weight: Tensor, a: Maybe, b: Maybe, routes: Routes) -> Tensor:
    return weight.new_empty((routes.sources.shape[0], weight.shape[1]))


@op("experts_up", _fake_up)
def up(x: Tensor, weight: Tensor, a: Maybe, b: Maybe, routes: Routes) -> Tensor:
    r = _Rows(x, weight, routes)
    inner = r.projected(r.gathered(x), weight, a, b)
    r.kernels.clear(inner, routes)
    return inner


def _fake_up_backward(
    x: Tensor, weight: Tensor, a: Maybe, b: Maybe, dy: Tensor, routes: Routes, needs: list[bool]
) -> Any:
    dweight = _gradient_of(weight) if needs[1] else None
    return gradient_like(x, needs[0]), dweight, *_fake_adapter_gradients(a, b, needs[2:])


@op("experts_up_backward", _fake_up_backward)
def up_backward(
    x: Tensor, weight: Tensor, a: Maybe, b: Maybe, dy: Tensor, routes: Routes, needs: list[bool]
) -> tuple[Maybe, Maybe, Maybe, Maybe]:
    """dx, dW, dAᵀ and dB."""
    r = _Rows(x, weight, routes)
    term = r.backward_term(dy, a, b)
    dx = r.combined(r.times(dy, weight, term), None, None, x.dtype) if needs[0] else None
    rows: Any = r.gathered(x) if any(needs[1:]) else None
    dweight = r.weight_gradient(dy, rows, weight) if needs[1] else None
    return dx, dweight, *r.adapter_gradients(dy, rows, term, needs[2:])


def _fake_down(inner: Tensor, _: Maybe, weight: Tensor, bias: Maybe, weights: Tensor, *rest: Any) -> Tensor:
    return inner.new_empty((weights.shape[0], weight.shape[1]), dtype=rest[-1])


@op("experts_down", _fake_down)
def down(
    inner: Tensor, inner_bias: Maybe, weight: Tensor, bias: Maybe, weights: Tensor, a: Maybe, b: Maybe,
    routes: Routes, gate: Gate, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    r = _Rows(inner, weight, routes)
    active = r.new(weight.shape[2])
    r.kernels.activation(inner, inner_bias, gate, routes, active)
    return r.combined(r.projected(active, weight, a, b), bias, weights, dtype)


def _fake_down_backward(*arguments: Any) -> Any:
    needs = arguments[-1]
    gradients = list(map(gradient_like, arguments[:5], needs))
    gradients[2] = _gradient_of(arguments[2]) if needs[2] else None
    return *gradients, *_fake_adapter_gradients(arguments[5], arguments[6], needs[5:])


@op("experts_down_backward", _fake_down_backward)
def down_backward(
    inner: Tensor, inner_bias: Maybe, weight: Tensor, bias: Maybe, weights: Tensor, a: Maybe, b: Maybe,
    dy: Tensor, routes: Routes, gate: Gate, needs: list[bool],
) -> tuple[Maybe, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe]:  # fmt: skip
    """The gradients of the first seven arguments, with that of `a` transposed."""
    r = _Rows(inner, weight, routes)
    rows, slots, wide = r.gathered(dy), routes.slots, wide_dtype(weight.dtype)
    dinner: Any = gradient_like(inner, needs[0] or needs[1])
    active: Any = r.new(weight.shape[2]) if needs[2] or any(needs[5:]) else None  # times its pair's weight
    dweights = torch.zeros_like(slots, dtype=wide).masked_fill_(slots == STRAY, math.nan)
    term = r.backward_term(rows, a, b)
    r.kernels.activation_backward(
        inner, inner_bias, gate, routes, weights, r.times(rows, weight, term), dinner, active, dweights
    )
    if needs[0]:
        r.kernels.clear(dinner, routes)
    if bias is not None and needs[4]:
        with torch.autocast(dy.device.type, enabled=False):
            of_bias = dy.to(wide) @ bias.to(wide).T
        owners = routes.owners[slots.clamp(0, len(rows) - 1) // TILE].clamp(min=0).long()
        dweights += torch.where(slots >= 0, of_bias.gather(1, owners), 0)
    return (
        dinner if needs[0] else None,
        r.bias_gradient(dinner, None) if needs[1] else None,
        r.weight_gradient(rows, active, weight) if needs[2] else None,
        r.bias_gradient(rows, weights) if needs[3] else None,
        dweights.to(weights.dtype) if needs[4] else None,
        *r.adapter_gradients(rows, active, term, needs[5:]),
    )
