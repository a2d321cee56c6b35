"""The stage for a gated activation: SwiGLU or GeGLU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...ops.glu import op as glu
from .base import Deferred, PassInfo, RecomputableStage, Values, add_gradient


@dataclass(frozen=True)
class GatedActivation(RecomputableStage):
    """y = activation(gate) * up. If `up` is None, the slot `gate` holds both, side by side."""

    gate: int
    up: int | None
    y: int
    activation: str

    @property
    def inputs(self) -> tuple[int, ...]:
        return (self.gate,) if self.up is None else (self.gate, self.up)

    @property
    def outputs(self) -> tuple[int, ...]:
        return (self.y,)

    def saved_slots(self) -> tuple[int, ...]:
        return self.inputs

    def _operands(self, values: Values) -> tuple[Tensor, Tensor | None]:
        """gate and up, promoted to one dtype."""
        if self.up is None:
            return values[self.gate], None
        dtype = torch.promote_types(values[self.gate].dtype, values[self.up].dtype)
        return values[self.gate].to(dtype), values[self.up].to(dtype)

    def _needs(self, info: PassInfo) -> list[bool]:
        """Whether dgate and dup are needed."""
        return [self.gate in info.requires_grad, self.up is not None and self.up in info.requires_grad]

    def recompute(self, values: Values) -> Tensor:
        return glu.forward(*self._operands(values), self.activation)

    def forward(self, values: Values, info: PassInfo) -> list[Tensor]:
        values[self.y] = self.recompute(values)
        return []

    def backward(self, values: Values, grads: Values, extras: Sequence[Tensor], info: PassInfo) -> Deferred:
        needs = [*self._needs(info), self.y in info.needed]
        dgate, dup, y = glu.backward(*self._operands(values), grads.pop(self.y), self.activation, needs)
        add_gradient(grads, self.gate, dgate, info)
        add_gradient(grads, self.up, dup, info)
        if y is not None:
            values[self.y] = y
        return None
