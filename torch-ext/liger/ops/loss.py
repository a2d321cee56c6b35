"""The autograd function of the losses whose op computes the value and the gradients in one pass.

Such an op is called as `op(*tensors, weights, needs, *settings)`. The first `len(needs)` tensors are the
differentiable ones. It returns the losses, then any extra outputs, then for each of those tensors the
gradient of Σ weights * losses, or None if its entry in `needs` is False. `weights` has the losses' shape, and
None stands for ones.

Where it can, forward asks for the gradients at once, and backward only multiplies them by the upstream
gradient. Otherwise backward calls the op again, with the upstream gradient as `weights`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.autograd import first_derivative_only, function_inputs
from ..core.dispatch import backend
from ..core.registry import op


class LossPlan(NamedTuple):
    """How one call of a loss is to be run and differentiated."""

    name: str  # the public function, for error messages
    op: Callable[..., tuple[Any, ...]]
    settings: tuple[Any, ...]  # the op's last arguments
    needs: tuple[bool, ...]  # whether each differentiable tensor needs a gradient
    reduced: bool  # whether the result is the losses' sum
    grads_in_forward: bool  # whether forward computes the gradients, which saves backward a pass of its own


def can_differentiate_in_forward(differentiated: Sequence[Tensor | None]) -> bool:
    """Not in fp16: gradients that are computed before the loss scale is known would underflow."""
    return all(t is None or t.dtype != torch.float16 for t in differentiated)


@op("scale_in_place", lambda *_: None)
def _scale_in_place(x: Tensor, factor: Tensor) -> None:
    backend("scale", x).scale_rows(x, factor, x)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plan: LossPlan, weights: Tensor | None, *tensors: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        count = len(plan.needs)
        outputs = plan.op(
            *tensors, weights, [need and plan.grads_in_forward for need in plan.needs], *plan.settings
        )
        losses, extras, forward_grads = outputs[0], outputs[1:-count], outputs[-count:]
        saved = (weights, None if weights is None else losses, *tensors)
        ctx.plan, ctx.shape, ctx.compiled = plan, losses.shape, torch.compiler.is_compiling()
        if ctx.compiled:
            ctx.save_for_backward(*saved, *forward_grads)
        else:  # backward overwrites the gradients, which it must not do to saved tensors
            ctx.save_for_backward(*saved)
            ctx.forward_grads = forward_grads
        ctx.mark_non_differentiable(*[extra for extra in extras if extra is not None])
        if weights is not None:
            losses = losses * weights
        return losses.sum() if plan.reduced else losses, *extras

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Tensor | None) -> tuple[Tensor | None, ...]:
        plan = ctx.plan
        first_derivative_only(plan.name)
        count = len(plan.needs)
        weights, losses, *tensors = ctx.saved_tensors
        if ctx.compiled:
            tensors, forward_grads = tensors[:-count], tensors[-count:]

        def gradients(weights: Tensor | None) -> Any:
            return plan.op(*tensors, weights, list(plan.needs), *plan.settings)[-count:]

        if not any(plan.needs):
            grads = [None] * count
        elif not plan.grads_in_forward:
            grads = gradients(upstream.expand(ctx.shape) if weights is None else upstream * weights)
        elif ctx.compiled:  # Inductor would clone before an in-place write, but it can fuse a product
            column = upstream[:, None] if upstream.dim() else upstream
            grads = [None if g is None else (g * column).to(g.dtype) for g in forward_grads]
        else:
            # The buffers are scaled in place and handed to autograd, because a copy of an LM head's dW would
            # be the step's largest tensor. A second backward (`retain_graph`) finds them gone, and recomputes
            # them the way forward did, so it gives the same bits.
            grads, ctx.forward_grads = ctx.forward_grads or gradients(weights), None
            for gradient in grads:
                if gradient is not None:
                    _scale_in_place(gradient, upstream)
        dweights = upstream * losses if ctx.needs_input_grad[1] else None
        return None, dweights, *grads, *[None] * (len(tensors) - count)


def differentiate(plan: LossPlan, weights: Tensor | None, *tensors: Tensor | None) -> Any:
    """Runs the op under autograd. Returns the differentiable loss, and then the op's extra outputs."""
    return _Loss.apply(plan, *function_inputs(weights, *tensors))
