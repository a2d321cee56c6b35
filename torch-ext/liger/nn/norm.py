"""The norms as modules."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..ops import checks
from ..ops.add_norm import add_rms_norm
from ..ops.norm import CASTING_MODES, layer_norm, rms_norm


def _initial_weight(size: int, init_fn: str) -> nn.Parameter:
    checks.one_of("init_fn", init_fn, ("ones", "zeros"))
    return nn.Parameter(getattr(torch, init_fn)(size))


class LigerRMSNorm(nn.Module):
    """`functional.rms_norm` with a weight of its own. `in_place` and `row_mode` have no effect."""

    weight: nn.Parameter | None

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        offset: float = 0.0,
        casting_mode: str = "llama",
        init_fn: str = "ones",
        in_place: bool = True,
        row_mode: bool | None = None,
        elementwise_affine: bool = True,
    ) -> None:
        super().__init__()
        checks.one_of("casting_mode", casting_mode, CASTING_MODES)
        self.register_parameter(
            "weight", _initial_weight(hidden_size, init_fn) if elementwise_affine else None
        )
        self.variance_epsilon = eps
        self.offset = offset
        self.casting_mode = casting_mode
        self.in_place = in_place
        self.row_mode = row_mode
        self.elementwise_affine = elementwise_affine

    def forward(self, hidden_states: Tensor) -> Tensor:
        return rms_norm(
            hidden_states,
            self.weight,
            self.variance_epsilon,
            offset=self.offset,
            casting_mode=self.casting_mode,
        )

    def extra_repr(self) -> str:
        width = "no weight" if self.weight is None else len(self.weight)
        return (
            f"{width}, eps={self.variance_epsilon}, offset={self.offset}, casting_mode={self.casting_mode!r}"
        )


class LigerFusedAddRMSNorm(LigerRMSNorm):
    """`functional.add_rms_norm` with a weight of its own."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        offset: float = 0.0,
        casting_mode: str = "llama",
        init_fn: str = "ones",
        in_place: bool = False,
    ) -> None:
        super().__init__(hidden_size, eps, offset, casting_mode, init_fn, in_place)

    def forward(self, hidden_states: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        options: dict[str, Any] = {"offset": self.offset, "casting_mode": self.casting_mode}
        return add_rms_norm(hidden_states, residual, self.weight, self.variance_epsilon, **options)


class LigerLayerNorm(nn.Module):
    """`functional.layer_norm` with a weight and a bias of its own.

    As in liger-kernel, the bias is a parameter either way: `bias` starts it at random, not at zero.
    `impl`, `mode` and `backend` have no effect.
    """

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        bias: bool = False,
        init_fn: str = "ones",
        impl: str | None = None,
        mode: str | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.variance_epsilon = eps
        self.weight = _initial_weight(hidden_size, init_fn)
        self.bias = nn.Parameter(torch.randn(hidden_size) if bias else torch.zeros(hidden_size))

    def forward(self, hidden_states: Tensor) -> Tensor:
        return layer_norm(hidden_states, self.weight, self.bias, self.variance_epsilon)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.variance_epsilon}"
