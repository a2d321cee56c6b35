"""RMSNorm fused with the residual add before it.

Forward is one kernel, which returns both the norm and the sum. Backward is one kernel too, which adds the
residual stream's gradient to the norm's.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ...core import checks
from ...core.autograd import first_derivative_only, function_inputs
from ...core.sharding import is_dtensor, run_on_shards
from . import op as norm
from .reference import NormSettings


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, settings: NormSettings, x: Tensor, residual: Tensor, weight: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        y, summed = norm.forward(x, residual, weight, None, settings)
        ctx.save_for_backward(summed, weight)
        ctx.settings = settings
        if not torch.compiler.is_compiling():  # compiled, an unused output's gradient is always zeros
            ctx.set_materialize_grads(False)
        return y, summed

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dsummed: Tensor | None) -> tuple[Tensor | None, ...]:
        first_derivative_only("add_rms_norm")
        (summed, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        dx, dweight = dsummed, None
        if dy is not None:
            wanted = [needs[1] or needs[2], needs[3], False, False]  # x and the residual share dx
            dx, dweight, _, _ = norm.backward(summed, weight, None, dy, dsummed, ctx.settings, wanted)
        return None, dx if needs[1] else None, dx if needs[2] else None, dweight


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    casting_mode: str = "llama",
) -> tuple[Tensor, Tensor]:
    """`rms_norm(x + residual, ...)` and `x + residual`, in one pass each way.

    The sum is saved for backward, so it must not be modified in place.
    """
    if is_dtensor(x):
        local = functools.partial(add_rms_norm, eps=eps, offset=offset, casting_mode=casting_mode)
        return run_on_shards(local, {"x": x, "residual": residual}, {"weight": weight}, True)
    checks.floating("x", x)
    checks.floating("residual", residual, ("x", x))
    checks.shape("residual", residual, x.shape, "the shape of x")
    spec = norm.NormSpec(weight, None, eps, offset, False, casting_mode)
    settings = spec.settings(x, torch.promote_types(x.dtype, residual.dtype))
    normed, summed = _AddNorm.apply(settings, *function_inputs(x, residual, weight))
    return normed, summed
