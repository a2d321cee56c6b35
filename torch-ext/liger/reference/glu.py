"""y = act(gate) * up, for act in "silu", "gelu_tanh" and "gelu"."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from . import widen

_APPROXIMATE = {"gelu_tanh": "tanh", "gelu": "none"}


def _activate(x: Tensor, activation: str) -> Tensor:
    return F.silu(x) if activation == "silu" else F.gelu(x, approximate=_APPROXIMATE[activation])


def glu(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return _activate(gate, activation) * up


def forward(gate: Tensor, up: Tensor, activation: str, y: Tensor) -> None:
    torch.mul(_activate(gate, activation), up, out=y)


def backward(
    gate: Tensor,
    up: Tensor,
    dy: Tensor,
    activation: str,
    needs: list[bool],
    dgate: Tensor | None,
    dup: Tensor | None,
) -> None:
    if dgate is not None:
        d, x = widen(dy) * up, widen(gate)
        if activation == "silu":
            dgate.copy_(torch.ops.aten.silu_backward(d, x))
        else:
            dgate.copy_(torch.ops.aten.gelu_backward(d, x, approximate=_APPROXIMATE[activation]))
    if dup is not None:
        torch.mul(_activate(gate, activation), dy, out=dup)
