"""A norm where a branch leaves the residual stream, with the add before it and the projections after it.

One kernel adds and norms. In backward one kernel norms, adds the stream's gradient, and writes the
norm's output again for the projections' gradients. So only the stream is kept.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...core import checks
from ...core.autograd import distinct, first_derivative_only
from ...core.sharding import by_rows, is_dtensor
from .. import linear
from . import op as norm


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: norm.NormSettings, *tensors: Any) -> Any:
        x, residual, *parameters = tensors  # see `distinct`
        y, summed = norm.forward(x, residual, *parameters[:2], settings)
        weights, biases = parameters[2::2], parameters[3::2]
        ctx.save_for_backward(x if summed is None else summed, *parameters[:2], *weights)
        ctx.settings = settings
        if not torch.compiler.is_compiling():  # the compiler always sends zeros
            ctx.set_materialize_grads(False)
        cast = y.to(weights[0].dtype) if weights and weights[0].dtype != y.dtype else y
        return (
            y,
            x.detach() if summed is None else summed,
            *(linear.forward(cast, weight, bias) for weight, bias in zip(weights, biases)),
        )

    @staticmethod
    def backward(ctx: Any, dy: Any, dsummed: Any, *incoming: Any) -> Any:
        first_derivative_only("add_rms_norm")
        (summed, weight, bias, *weights), needs = ctx.saved_tensors, ctx.needs_input_grad
        gradients, asks_y = list(map(linear.rows, incoming)), any(needs[5::2])
        used = [(g, w) for g, w in zip(gradients, weights) if g is not None]
        if used:
            through = linear.input_gradient(*used[0], [g for g, _ in used[1:]], [w for _, w in used[1:]])
            dy = through if dy is None else through + linear.rows(dy)
        dx, dweight, dbias, y = dsummed, None, None, None
        if dy is not None:  # the kernel takes it as rows, whatever its shape
            asked = [needs[1] or needs[2], needs[3], needs[4], asks_y and len(used) > 0]
            dx, dweight, dbias, y = norm.backward(summed, weight, bias, dy, dsummed, ctx.settings, asked)
        if y is not None and y.dtype != weights[0].dtype:
            y = y.to(weights[0].dtype)
        rest: list[Any] = []
        for i, g in enumerate(gradients):
            rest += (
                (None, None) if g is None else linear.parameter_gradients(y, g, needs[5 + 2 * i : 7 + 2 * i])
            )
        return None, dx if needs[1] else None, dx if needs[2] else None, dweight, dbias, *rest


def add_norm(x: Tensor, residual: Tensor | None, n: norm.Norm, projections: Any = ()) -> tuple[Tensor, ...]:
    """The norm of `x + residual`, that sum, and the norm's `projections` if all are bare `Linear`s."""
    checks.floating("x", x)
    dtype = x.dtype
    if residual is not None:
        checks.floating("residual", residual, ("x", x))
        checks.shape("residual", residual, x.shape, "the shape of x")
        dtype = torch.promote_types(dtype, residual.dtype)
    settings = n.settings(x, dtype)
    parameters = linear.parameters(projections, settings.dtype, x) if projections else None
    return _AddNorm.apply(settings, *distinct(x, residual, n.weight, n.bias, *(parameters or ())))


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

    Backward needs the sum, so that must not be changed in place.
    """
    if is_dtensor(x):
        options = (eps, offset, False, casting_mode)
        rows = {"x": x, "residual": residual}
        return by_rows(
            lambda x, r, w: add_norm(x, r, norm.Norm(w, None, *options)), rows, {"weight": weight}, True
        )
    checks.floating("residual", residual)
    normed, summed = add_norm(x, residual, norm.Norm(weight, None, eps, offset, False, casting_mode))
    return normed, summed
