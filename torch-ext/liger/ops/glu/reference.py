"""y = act(gate) * up in plain PyTorch. If `up` is None, `gate` holds both, side by side."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.tensors import widen

_APPROXIMATE = {"gelu_tanh": "tanh", "gelu": "none"}


def activate(x: Tensor, activation: str) -> Tensor:
    if activation in ("identity", "relu_squared"):
        return x if activation == "identity" else x.relu().square()
    return F.silu(x) if activation == "silu" else F.gelu(x, approximate=_APPROXIMATE[activation])


def activate_backward(dy: Tensor, x: Tensor, activation: str) -> Tensor:
    if activation in ("identity", "relu_squared"):
        return dy if activation == "identity" else 2 * x.relu() * dy
    if activation == "silu":
        return torch.ops.aten.silu_backward(dy, x)
    return torch.ops.aten.gelu_backward(dy, x, approximate=_APPROXIMATE[activation])


def halves(gate: Tensor, up: Tensor | None) -> tuple[Any, ...]:
    """gate and up as two tensors: views of the two halves of `gate`, if `up` is None."""
    return gate.tensor_split(2, -1) if up is None else (gate, up)


def glu(gate: Tensor, up: Tensor | None, activation: str) -> Tensor:
    """y, out of differentiable ops. Recognition compares a model's own MLP with this."""
    gate, factor = halves(gate, up)
    return activate(gate, activation) * factor


def forward(gate: Tensor, up: Tensor | None, activation: str, y: Tensor) -> None:
    y.copy_(glu(gate, up, activation))


def backward(
    gate: Tensor, up: Tensor | None, dy: Tensor, activation: str, needs: list[bool],
    dgate: Tensor | None, dup: Tensor | None, y: Tensor | None,
) -> None:  # fmt: skip
    if up is None:
        gate, up = halves(gate, None)
        if dgate is not None:
            dgate, dup = halves(dgate, None)
    dy = dy.reshape(gate.shape)
    if y is not None:
        forward(gate, up, activation, y.view(gate.shape))
    if dgate is not None:
        dgate.copy_(activate_backward(widen(dy) * up, widen(gate), activation))
    if dup is not None:
        torch.mul(activate(gate, activation), dy, out=dup)
