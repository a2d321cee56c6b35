"""Autograd for the losses whose op can give their value and their gradients in one pass.

Such an op is called as `op(*tensors, weights, needs, *settings)`. It returns the losses, then any
extras, then a gradient for each entry of `needs`: those of Σ weights * losses with respect to the
leading tensors. `weights` has the losses' shape, and None stands for ones.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.autograd import distinct, first_derivative_only
from ..core.dispatch import backend
from ..core.registry import op


class LossPlan(NamedTuple):
    name: str  # the function that the user called
    op: Any
    settings: tuple[Any, ...]
    needs: tuple[bool, ...]
    reduced: bool  # whether the result is the losses' sum
    early: bool  # whether forward forms the gradients, which spares backward a pass of its own


def can_be_early(differentiated: Sequence[Tensor | None]) -> bool:
    """In fp16, gradients formed before the loss scale is known would underflow."""
    return all(t is None or t.dtype != torch.float16 for t in differentiated)


@op("scale_in_place", lambda *_: None)
def _scale_in_place(x: Tensor, factor: Tensor) -> None:
    backend("scale", x).scale_rows(x, factor, x)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: LossPlan, weights: Tensor | None, *tensors: Tensor | None) -> Any:
        count = len(plan.needs)
        outputs = plan.op(*tensors, weights, [need and plan.early for need in plan.needs], *plan.settings)
        losses, extras, formed = outputs[0], outputs[1:-count], outputs[-count:]
        saved = (weights, None if weights is None else losses, *tensors)
        ctx.plan, ctx.shape, ctx.compiled = plan, losses.shape, torch.compiler.is_compiling()
        if ctx.compiled:
            ctx.save_for_backward(*saved, *formed)
        else:
            ctx.save_for_backward(*saved)
            ctx.formed = formed
        ctx.mark_non_differentiable(*[extra for extra in extras if extra is not None])
        if weights is not None:
            losses = losses * weights
        return losses.sum() if plan.reduced else losses, *extras

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Any) -> Any:
        plan = ctx.plan
        first_derivative_only(plan.name)
        count = len(plan.needs)
        weights, losses, *tensors = ctx.saved_tensors
        if ctx.compiled:
            tensors, formed = tensors[:-count], tensors[-count:]

        def gradients(weights: Tensor | None) -> Any:
            return plan.op(*tensors, weights, list(plan.needs), *plan.settings)[-count:]

        if not any(plan.needs):
            grads = [None] * count
        elif not plan.early:
            grads = gradients(upstream.expand(ctx.shape) if weights is None else upstream * weights)
        elif ctx.compiled:  # Inductor would clone before a write in place, but can fuse a product
            column = upstream[:, None] if upstream.dim() else upstream
            grads = [None if g is None else (g * column).to(g.dtype) for g in formed]
        else:
            # The buffers are scaled in place and given away: a copy of a head's dW would be the
            # step's largest tensor. A second backward repeats the first one's steps, and its bits.
            grads, ctx.formed = ctx.formed or gradients(weights), None
            for gradient in grads:
                if gradient is not None:
                    _scale_in_place(gradient, upstream)
        dweights = upstream * losses if ctx.needs_input_grad[1] else None
        return None, dweights, *grads, *[None] * (len(tensors) - count)


def differentiate(plan: LossPlan, weights: Tensor | None, *tensors: Tensor | None) -> Any:
    """The loss, with its gradient, and then the op's extras, without."""
    return _Loss.apply(plan, *distinct(weights, *tensors))
