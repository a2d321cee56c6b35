"""Mixing a token's streams with its own small matrix of weights: the registered ops and their autograd.

`x` is (tokens, n, width), and `weights` is (tokens, outputs, inputs). There are two uses:

- Collapsing, before the layer: the inputs are the n streams, and the one output is the layer's input.
- Expanding, after it: the inputs are the n streams and `single`, the layer's output, and the outputs are the
  n new streams.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...core.autograd import first_derivative_only, gradient_like
from ...core.dispatch import backend
from ...core.registry import op
from .reference import Streams

NO_STREAMS = Streams(None, None)


def _new_output(x: Tensor, single: Tensor | None, weights: Tensor, collapses: bool) -> Tensor:
    return x.new_empty((x.shape[0], x.shape[2]) if collapses else x.shape)


@op("hyper_connection_mix", _new_output)
def mix(x: Tensor, single: Tensor | None, weights: Tensor, collapses: bool) -> Tensor:
    y = _new_output(x, single, weights, collapses)
    outputs = Streams(None, y) if collapses else Streams(y, None)
    backend("hyper_connection", x).mix(Streams(x, single), weights, outputs, NO_STREAMS, None)
    return y


def _new_gradients(
    x: Tensor, single: Tensor | None, weights: Tensor, dy: Tensor, needs: list[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    return gradient_like(x, needs[0]), gradient_like(single, needs[1]), gradient_like(weights, needs[2])


@op("hyper_connection_mix_backward", _new_gradients)
def _mix_backward(
    x: Tensor, single: Tensor | None, weights: Tensor, dy: Tensor, needs: list[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The same mix with transposed weights, which also forms the weights' gradient."""
    dx, dsingle, dweights = _new_gradients(x, single, weights, dy, needs)
    incoming = Streams(dy, None) if dy.dim() == 3 else Streams(None, dy)
    kernels = backend("hyper_connection", x)
    kernels.mix(incoming, weights.mT, Streams(dx, dsingle), Streams(x, single), dweights)
    return dx, dsingle, dweights


class MixStreams(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, single: Tensor | None, weights: Tensor, collapses: bool) -> Tensor:
        ctx.save_for_backward(x, single, weights)
        return mix(x, single, weights, collapses)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        first_derivative_only("hyper_connection")
        return *_mix_backward(*ctx.saved_tensors, dy, list(ctx.needs_input_grad[:3])), None
