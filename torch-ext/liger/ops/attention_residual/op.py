"""The public function of attention residuals, and its autograd. `reference.py` has the mathematics."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ...core import checks
from ...core.autograd import first_derivative_only, function_inputs, gradient_like, needs_grad
from ...core.registry import kernel_op
from ...core.tensors import wide_dtype


@kernel_op("attention_residual", "forward")
def _forward(
    sources: Tensor, query: Tensor, weight: Tensor, eps: float, for_backward: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """y, and if `for_backward` what that needs besides: y's rounding error, and the statistics."""
    y = sources.new_empty(sources.shape[1:])
    if not for_backward:
        return y, None, None
    statistics = sources.new_empty((3, *sources.shape[:2]), dtype=wide_dtype(sources.dtype))
    return y, torch.empty_like(y) if y.itemsize == 2 else None, statistics


@kernel_op("attention_residual", "backward")
def _backward(
    sources: Tensor, direction: Tensor, y: Tensor, y_error: Tensor | None, statistics: Tensor, dy: Tensor,
    needs: list[bool],
) -> tuple[Tensor | None, Tensor | None]:  # fmt: skip
    """The gradients of `sources` and of `direction`, which is query * weight."""
    return gradient_like(sources, needs[0]), gradient_like(direction, needs[1])


class _AttentionResidual(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sources: Tensor, query: Tensor, weight: Tensor, eps: float) -> Tensor:
        y, y_error, statistics = _forward(sources, query, weight, eps, True)
        ctx.save_for_backward(sources, query, weight, y, y_error, statistics)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        first_derivative_only("attention_residual")
        sources, query, weight, y, y_error, statistics = ctx.saved_tensors
        needs_sources, needs_query, needs_weight = ctx.needs_input_grad[:3]
        # The scores depend only on the product of the two vectors, so the kernel accumulates one gradient.
        direction = query.to(statistics.dtype) * weight.to(statistics.dtype)
        needs = [needs_sources, needs_query or needs_weight]
        dsources, ddirection = _backward(sources, direction, y, y_error, statistics, dy, needs)
        dquery = (ddirection * weight).to(query.dtype) if needs_query else None
        dweight = (ddirection * query).to(weight.dtype) if needs_weight else None
        return dsources, dquery, dweight, None


def attention_residual(
    sources: Tensor | Sequence[Tensor], query: Tensor, weight: Tensor, eps: float = 1e-6
) -> Tensor:
    """`Σ softmax(rms_norm(sources, weight) @ query) * sources` over the first dimension of `sources`.

    A list of sources is stacked, which copies them. The result is saved for backward, so it must not be
    modified in place.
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
    eps = checks.number("eps", eps, 0)
    if needs_grad(rows) or needs_grad(query) or needs_grad(weight):
        y = _AttentionResidual.apply(*function_inputs(rows, query, weight), eps)
    else:
        y = _forward(rows, query, weight, eps, False)[0]
    return y.view(sources.shape[1:])
