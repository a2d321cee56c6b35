"""The gated activations: SwiGLU and GeGLU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...core import checks
from ...core.autograd import dense_like, distinct, first_derivative_only, gradient_like, needs_grad
from ...core.modules import is_plain
from ...core.registry import kernel_op
from ...core.sharding import by_rows, is_dtensor
from ...core.tensors import Maybe
from ...core.torch_private import saving_is_hooked
from .. import linear
from .reference import halves


@kernel_op("glu", "forward")
def _forward(gate: Tensor, up: Tensor | None, activation: str) -> Tensor:
    return gate.new_empty((*gate.shape[:-1], gate.shape[-1] // 2)) if up is None else dense_like(gate)


@kernel_op("glu", "backward")
def _backward(
    gate: Tensor, up: Maybe, dy: Tensor, activation: str, needs: list[bool]
) -> tuple[Maybe, Maybe, Maybe]:
    """The two gradients, and the product again."""
    return gradient_like(gate, needs[0]), gradient_like(up, needs[1]), gradient_like(dy, needs[2])


class _GLU(torch.autograd.Function):
    """With a weight, the product goes through that projection and is not kept."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Any, weight: Any, bias: Any, activation: str) -> Any:
        ctx.save_for_backward(gate, up, weight)
        ctx.activation = activation
        y = _forward(gate, up, activation)
        return y if weight is None else linear.forward(y, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        first_derivative_only("swiglu" if ctx.activation == "silu" else "geglu")
        (gate, up, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        if weight is None:
            return *_backward(gate, up, dy, ctx.activation, needs[:3]), None, None
        dy = linear.rows(dy)  # the kernel takes the product's gradient as rows too
        dgate, dup, y = _backward(gate, up, dy.mm(weight), ctx.activation, needs[:3])
        return dgate, dup, *linear.parameter_gradients(y, dy, needs[2:4]), None


def glu(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    if is_dtensor(gate):
        return by_rows(lambda gate, up: glu(gate, up, activation), {"gate": gate, "up": up}, {}, False)
    checks.floating("gate", gate)
    checks.floating("up", up, ("gate", gate))
    checks.same_dtype("up", up, "gate", gate)
    checks.shape("up", up, gate.shape, "the shape of gate")
    if needs_grad(gate) or needs_grad(up):
        return _GLU.apply(*distinct(gate, up), None, None, activation)
    return _forward(gate, up, activation)


def promoting_glu(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """`glu` for a model's own tensors: under autocast, some adapters and mixers answer in fp32."""
    if gate.dtype != up.dtype:
        dtype = torch.promote_types(gate.dtype, up.dtype)
        gate, up = gate.to(dtype), up.to(dtype)
    return glu(gate, up, activation)


def projected_glu(gate: Tensor, up: Tensor | None, activation: str, down: torch.nn.Module) -> Tensor:
    """`down(promoting_glu(gate, up))`. Without `up`, `gate` holds both, and their gradient is not copied."""
    if up is None:
        regular = gate.shape[-1] % 2 == 0
    else:
        regular = (up.shape, up.dtype, up.device) == (gate.shape, gate.dtype, gate.device)
    if not (regular and needs_grad(gate) and is_plain(gate) and (up is None or is_plain(up))):
        return down(promoting_glu(*halves(gate, up), activation))  # type: ignore[call-arg]
    # A checkpoint stops its replay before a last `Linear`, but would have to run all of a `Function`.
    found = None if saving_is_hooked() else linear.parameters([down], gate.dtype, gate)
    if found is None or found[0].dtype != gate.dtype:
        return down(_GLU.apply(*distinct(gate, up), None, None, activation))
    return _GLU.apply(*distinct(gate, up, *found), activation)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, for two tensors of one shape and dtype."""
    return glu(gate, up, "silu")


def geglu(gate: Tensor, up: Tensor, *, approximate: str = "tanh") -> Tensor:
    """`gelu(gate, approximate=approximate) * up`, where `approximate` is "tanh" or "none"."""
    checks.one_of("approximate", approximate, ("tanh", "none"))
    return glu(gate, up, "gelu_tanh" if approximate == "tanh" else "gelu")
