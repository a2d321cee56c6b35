"""The gated activations: SwiGLU and GeGLU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import checks
from .dispatch import distinct, first_derivative_only, gradient_like, kernel_op, tracks
from .sharding import by_rows, is_dtensor


@kernel_op("glu", "forward", "(Tensor gate, Tensor up, str activation) -> Tensor")
def _forward(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return gate.new_empty(gate.shape)


@kernel_op(
    "glu",
    "backward",
    "(Tensor gate, Tensor up, Tensor dy, str activation, bool[] needs) -> (Tensor?, Tensor?)",
)
def _backward(
    gate: Tensor, up: Tensor, dy: Tensor, activation: str, needs: list[bool]
) -> tuple[Tensor | None, Tensor | None]:
    return gradient_like(gate, needs[0]), gradient_like(up, needs[1])


class _GLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: str) -> Any:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return _forward(gate, up, activation)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        first_derivative_only("swiglu" if ctx.activation == "silu" else "geglu")
        gate, up = ctx.saved_tensors
        dgate, dup = _backward(gate, up, dy, ctx.activation, ctx.needs_input_grad[:2])
        return dgate, dup, None


def glu(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    if is_dtensor(gate):
        return by_rows(lambda gate, up: glu(gate, up, activation), {"gate": gate, "up": up}, {}, False)
    checks.floating("gate", gate)
    checks.floating("up", up, ("gate", gate))
    checks.same_dtype("up", up, "gate", gate)
    checks.shape("up", up, gate.shape, "the shape of gate")
    run = _GLU.apply if tracks(gate) or tracks(up) else _forward
    return run(*distinct(gate, up), activation)


def promoting_glu(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """`glu` for a model's own tensors: under autocast, some adapters and mixers answer in fp32."""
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
