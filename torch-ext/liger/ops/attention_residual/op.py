"""Attention residuals: a layer's input is a softmax-weighted sum of the earlier layers' outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ...core import checks
from ...core.autograd import distinct, first_derivative_only, gradient_like
from ...core.dispatch import backend
from ...core.registry import kernel_op, op
from ...core.tensors import Maybe, wide_dtype


@kernel_op("attention_residual", "forward")
def _forward(sources: Tensor, query: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Maybe, Tensor]:
    statistics = sources.new_empty((3, *sources.shape[:2]), dtype=wide_dtype(sources.dtype))
    y = sources.new_empty(sources.shape[1:])
    return y, torch.empty_like(y) if y.itemsize == 2 else None, statistics


def _gradients(sources: Tensor, direction: Tensor, *rest: Any) -> tuple[Maybe, Maybe]:
    needs = rest[-1]
    return gradient_like(sources, needs[0]), gradient_like(direction, needs[1])


@op("attention_residual_backward", _gradients)
def _backward(
    sources: Tensor,
    direction: Tensor,
    y: Tensor,
    lost: Maybe,
    statistics: Tensor,
    dy: Tensor,
    needs: list[bool],
) -> tuple[Maybe, Maybe]:
    gradients = _gradients(sources, direction, needs)
    backend("attention_residual", sources).backward(sources, direction, y, lost, statistics, dy, *gradients)
    return gradients


class _AttentionResidual(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sources: Tensor, query: Tensor, weight: Tensor, eps: float) -> Any:
        y, lost, statistics = _forward(sources, query, weight, eps)
        ctx.save_for_backward(sources, query, weight, y, lost, statistics)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        first_derivative_only("attention_residual")
        (sources, query, weight, y, lost, statistics), needs = ctx.saved_tensors, ctx.needs_input_grad
        direction = query.to(statistics.dtype) * weight.to(statistics.dtype)
        dsources, d = _backward(sources, direction, y, lost, statistics, dy, [needs[0], needs[1] or needs[2]])
        dquery = (d * weight).to(query.dtype) if needs[1] else None
        return dsources, dquery, (d * query).to(weight.dtype) if needs[2] else None, None


def attention_residual(
    sources: Tensor | Sequence[Tensor], query: Tensor, weight: Tensor, eps: float = 1e-6
) -> Tensor:
    """`Σ softmax(rms_norm(sources, weight) @ query) * sources` over the first dimension of `sources`.

    A list of sources is stacked, which copies them. Backward needs the result, so that must not be changed in
    place.
    """
    if isinstance(sources, (list, tuple)) and all(isinstance(source, Tensor) for source in sources):
        return attention_residual(torch.stack(sources), query, weight, eps)
    checks.floating("sources", sources)
    sources = cast(Tensor, sources)
    if sources.dim() < 2 or sources.shape[0] == 0:
        raise ValueError(f"sources has shape {tuple(sources.shape)}, expected (sources, ..., features)")
    for name, vector in (("query", query), ("weight", weight)):
        checks.floating(name, vector, ("sources", sources))
        checks.shape(name, vector, sources.shape[-1:], "the last dimension of sources")
    rows = sources[:, None] if sources.dim() == 2 else sources.flatten(1, -2)
    y = _AttentionResidual.apply(*distinct(rows, query, weight), checks.number("eps", eps, 0))
    return y.view(sources.shape[1:])
