"""y = act(gate) * up, for act in "silu", "gelu_tanh" and "gelu". Without `up`, `gate` holds both."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import widen

_APPROXIMATE = {"gelu_tanh": "tanh", "gelu": "none"}


def _activate(x: Tensor, activation: str) -> Tensor:
    return F.silu(x) if activation == "silu" else F.gelu(x, approximate=_APPROXIMATE[activation])


def halves(gate: Any, up: Tensor | None) -> tuple[Any, ...]:
    return gate.tensor_split(2, -1) if up is None else (gate, up)


def glu(gate: Tensor, up: Tensor | None, activation: str) -> Tensor:
    gate, factor = halves(gate, up)
    return _activate(gate, activation) * factor


def forward(gate: Tensor, up: Tensor | None, activation: str, y: Tensor) -> None:
    y.copy_(glu(gate, up, activation))


def backward(
    gate: Tensor,
    up: Any,
    dy: Tensor,
    activation: str,
    needs: list[bool],
    dgate: Tensor | None,
    dup: Tensor | None,
    y: Tensor | None,
) -> None:
    if up is None:
        (gate, up), (dgate, dup) = halves(gate, up), halves(dgate, dup)
    if y is not None:
        forward(gate, up, activation, y)
    if dgate is not None:
        d, x = widen(dy) * up, widen(gate)
        if activation == "silu":
            dgate.copy_(torch.ops.aten.silu_backward(d, x))
        else:
            dgate.copy_(torch.ops.aten.gelu_backward(d, x, approximate=_APPROXIMATE[activation]))
    if dup is not None:
        torch.mul(_activate(gate, activation), dy, out=dup)
