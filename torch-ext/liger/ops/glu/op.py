"""The gated activations: the public functions, and the registered ops that planned layers also call.

`activation` is "silu", "gelu", "gelu_tanh", "relu_squared" or "identity".
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...core import checks
from ...core.autograd import dense_like, first_derivative_only, function_inputs, gradient_like, needs_grad
from ...core.registry import kernel_op
from ...core.sharding import is_dtensor, run_on_shards


@kernel_op("glu", "forward")
def forward(gate: Tensor, up: Tensor | None, activation: str) -> Tensor:
    """act(gate) * up. If `up` is None, the two are the halves of the last dimension of `gate`."""
    return gate.new_empty((*gate.shape[:-1], gate.shape[-1] // 2)) if up is None else dense_like(gate)


@kernel_op("glu", "backward")
def backward(
    gate: Tensor, up: Tensor | None, dy: Tensor, activation: str, needs: list[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """dgate, dup and a recomputed y: each of them if its flag in `needs` is set, and otherwise None."""
    return gradient_like(gate, needs[0]), gradient_like(up, needs[1]), gradient_like(dy, needs[2])


class _GLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return forward(gate, up, activation)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        first_derivative_only("swiglu" if ctx.activation == "silu" else "geglu")
        # The last flag is that of `activation`, so it is False: y is not recomputed, and None stands there.
        return backward(*ctx.saved_tensors, dy, ctx.activation, ctx.needs_input_grad)


def glu(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """act(gate) * up, with its checks and autograd."""
    if is_dtensor(gate):
        return run_on_shards(lambda gate, up: glu(gate, up, activation), {"gate": gate, "up": up}, {}, False)
    checks.floating("gate", gate)
    checks.floating("up", up, ("gate", gate))
    checks.same_dtype("up", up, "gate", gate)
    checks.shape("up", up, gate.shape, "the shape of gate")
    if needs_grad(gate) or needs_grad(up):
        return _GLU.apply(*function_inputs(gate, up), activation)
    return forward(gate, up, activation)


def promoting_glu(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """`glu` with type promotion, for a model's own tensors: under autocast some modules return fp32."""
    if gate.dtype != up.dtype:
        dtype = torch.promote_types(gate.dtype, up.dtype)
        gate, up = gate.to(dtype), up.to(dtype)
    return glu(gate, up, activation)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, for two tensors of one shape and dtype."""
    return glu(gate, up, "silu")


def geglu(gate: Tensor, up: Tensor, *, approximate: str = "tanh") -> Tensor:
    """`gelu(gate, approximate=approximate) * up`, where `approximate` is "tanh" or "none"."""
    checks.one_of("approximate", approximate, ("tanh", "none"))
    return glu(gate, up, "gelu_tanh" if approximate == "tanh" else "gelu")
