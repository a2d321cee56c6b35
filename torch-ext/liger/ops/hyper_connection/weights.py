"""Each token's three mixing weights from its streams `x`, (tokens, n, width): registered ops and autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...core.autograd import dense_like, first_derivative_only, function_output, gradient_like
from ...core.dispatch import backend
from ...core.registry import kernel_op, op
from ...core.tensors import wide_dtype
from .mix import NO_STREAMS, mix
from .reference import HyperSettings, Streams, Weights


def _new_per_token(x: Tensor, *shape: int) -> Tensor:
    """An fp32 buffer with that shape for each token."""
    return x.new_empty((x.shape[0], *shape), dtype=wide_dtype(x.dtype))


@kernel_op("hyper_connection", "weights")
def _weights(
    x: Tensor, phi: Tensor, bias: Tensor, scales: Tensor, options: HyperSettings
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """pre, post and residual, and what backward needs of the projection."""
    n = x.shape[1]
    pre, post, residual = _new_per_token(x, n), _new_per_token(x, n), _new_per_token(x, n, n)
    return pre, post, residual, _new_per_token(x, n * n + 2 * n + 1)


def _new_gradients(x: Tensor, phi: Tensor, *rest: Any) -> tuple[Tensor | None, Tensor | None, Tensor]:
    needs = rest[-1]
    return gradient_like(x, needs[0]), gradient_like(phi, needs[1]), _new_per_token(x, phi.shape[1] + 3)


@op("hyper_connection_weights_backward", _new_gradients)
def _weights_backward(
    x: Tensor, phi: Tensor, bias: Tensor, scales: Tensor, projected: Tensor, options: HyperSettings,
    dweights: Weights, dcollapsed: Tensor | None, dbypass: Tensor | None, needs: list[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor]:  # fmt: skip
    """dx, dphi, and each token's terms of dbias and dscales. See `reference.weights_backward`."""
    kernels, outputs = backend("hyper_connection", x), _new_gradients(x, phi, needs)
    if dcollapsed is not None:
        # The collapse adds x @ dcollapsed to pre's gradient. A mix without outputs forms just those products,
        # and does not read its weights.
        dpre = dense_like(dweights.pre)
        products = dpre[:, None]
        kernels.mix(Streams(None, dcollapsed), products.mT, NO_STREAMS, Streams(x, None), products)
        dweights = dweights._replace(pre=dpre.add_(dweights.pre))
    kernels.weights_backward(
        x, phi, bias, scales, projected, options, dweights, dcollapsed, dbypass, *outputs
    )
    return outputs


class MixingWeights(torch.autograd.Function):
    """Returns pre, post and residual. With `collapses` it also returns the layer's input, and an alias of x.

    The mix after the layer takes that alias. Its gradient then arrives here, as `dbypass`, so one kernel
    writes all of dx, and autograd has no three gradients of the size of x to add up.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        phi: Tensor,
        bias: Tensor,
        scales: Tensor,
        options: HyperSettings,
        collapses: bool,
    ) -> tuple[Tensor, ...]:
        pre, post, residual, projected = _weights(x, phi, bias, scales, options)
        ctx.save_for_backward(x, phi, bias, scales, projected)
        ctx.options = options
        if not torch.compiler.is_compiling():  # compiled, an unused output's gradient is always zeros
            ctx.set_materialize_grads(False)
        if not collapses:
            return pre, post, residual
        return pre, post, residual, mix(x, None, pre[:, None], True), function_output(x)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        first_derivative_only("hyper_connection")
        (x, phi, bias, scales, projected), needs = ctx.saved_tensors, ctx.needs_input_grad
        n = x.shape[1]
        shapes = (n,), (n,), (n, n)
        dweights = [
            _new_per_token(x, *shape).zero_() if d is None else d for d, shape in zip(incoming, shapes)
        ]
        dcollapsed, dbypass = incoming[3:] or (None, None)
        dx, dphi, param_terms = _weights_backward(
            x, phi, bias, scales, projected, ctx.options, Weights(*dweights), dcollapsed, dbypass,
            list(needs[:2]),
        )  # fmt: skip
        # These are few but long sums, so float64 costs little and keeps an fp32 model's precision.
        sums = param_terms.sum(0, dtype=torch.float64 if x.is_cuda and x.itemsize == 4 else None)
        dbias = sums[:-3].to(bias.dtype) if needs[2] else None
        dscales = sums[-3:].to(scales.dtype) if needs[3] else None
        return dx, dphi, dbias, dscales, None, None
