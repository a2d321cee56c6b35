"""The stage for RMSNorm and LayerNorm, fused with the residual add before it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...ops.norm import op as norm
from ...ops.norm.reference import NormSettings
from ..norms import NormRecipe
from .arithmetic import Add
from .base import Deferred, PassInfo, RecomputableStage, Values, add_gradient


@dataclass(frozen=True)
class Normalize(RecomputableStage):
    """y = norm(x). With `add`, the same kernel first computes x = a + b, and x is an output too.

    The backward kernel also adds in the gradient that x has received from later stages, which is that of the
    residual stream. The slots `weight` and `bias` may hold None.
    """

    x: int
    y: int
    weight: int
    bias: int
    recipe: NormRecipe
    add: Add | None = None

    @property
    def activations(self) -> tuple[int, ...]:
        """Its inputs that are not parameters."""
        return (self.x,) if self.add is None else self.add.inputs

    @property
    def inputs(self) -> tuple[int, ...]:
        return (*self.activations, self.weight, self.bias)

    @property
    def outputs(self) -> tuple[int, ...]:
        return (self.y,) if self.add is None else (self.y, self.x)

    def saved_slots(self) -> tuple[int, ...]:
        return (self.x, self.weight, self.bias)

    def norm_for(self, values: Values, dtype: torch.dtype) -> norm.NormSpec:
        """The op's parameters and constants, for an x of that dtype."""
        return self.recipe.to_norm(values[self.weight], values[self.bias], dtype)

    def recompute(self, values: Values) -> Tensor:
        x = values[self.x]
        n = self.norm_for(values, x.dtype)
        return norm.forward(x, None, n.weight, n.bias, n.settings(x, x.dtype))[0]

    def forward(self, values: Values, info: PassInfo) -> list[Tensor]:
        if self.add is not None and values[self.add.a].shape == values[self.add.b].shape:
            extras, residual, x = [], values[self.add.a], values[self.add.b]
            dtype = torch.promote_types(residual.dtype, x.dtype)
        else:  # the kernel cannot broadcast, so such a sum runs on its own
            extras = [] if self.add is None else self.add.forward(values, info)
            residual, x = None, values[self.x]
            dtype = x.dtype
        n = self.norm_for(values, dtype)
        values[self.y], summed = self._forward_op(x, residual, n, n.settings(x, dtype))
        if summed is not None:
            values[self.x] = summed
        return extras

    def backward(self, values: Values, grads: Values, extras: Sequence[Tensor], info: PassInfo) -> Deferred:
        if self.y in grads:
            needs = [*self._needs(info), self.y in info.needed]
            dx, dweight, dbias, y = norm.backward(*self._backward_arguments(values, grads), needs)
            self._add_gradients(grads, dx, dweight, dbias, info)
            if y is not None:
                values[self.y] = y
        self._backward_of_add(values, grads, extras, info)
        return None

    # The parts that `Fp8Normalize` overrides or shares.

    def _forward_op(
        self, x: Tensor, residual: Tensor | None, n: norm.NormSpec, settings: NormSettings
    ) -> tuple[Any, Tensor | None]:
        """What goes into the slot `y`, and x + residual if there is a residual."""
        return norm.forward(x, residual, n.weight, n.bias, settings)

    def _needs(self, info: PassInfo) -> list[bool]:
        """Whether dx, dweight and dbias are needed."""
        needs_dx = any(slot in info.requires_grad for slot in self.activations)
        return [needs_dx, self.weight in info.requires_grad, self.bias in info.requires_grad]

    def _backward_arguments(
        self, values: Values, grads: Values
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor, Tensor | None, NormSettings]:
        """The leading arguments of the backward op. It pops dy, and the gradient that x has so far."""
        x = values[self.x]
        n = self.norm_for(values, x.dtype)
        dresidual = grads.pop(self.x) if self.x in grads else None
        return x, n.weight, n.bias, grads.pop(self.y), dresidual, n.settings(x, x.dtype)

    def _add_gradients(
        self, grads: Values, dx: Tensor | None, dweight: Tensor | None, dbias: Tensor | None, info: PassInfo
    ) -> None:
        add_gradient(grads, self.x, dx, info)
        add_gradient(grads, self.weight, dweight, info)
        add_gradient(grads, self.bias, dbias, info)

    def _backward_of_add(
        self, values: Values, grads: Values, extras: Sequence[Tensor], info: PassInfo
    ) -> None:
        if self.add is not None and self.x in grads:
            self.add.backward(values, grads, extras, info)
