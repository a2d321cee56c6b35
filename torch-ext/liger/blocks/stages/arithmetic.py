"""Elementwise stages: a product with a constant, and a sum such as the residual connection."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .base import Deferred, PassInfo, Stage, UnaryStage, Values, add_gradient


def broadcast_markers(like: Tensor, a_shape: Sequence[int], b_shape: Sequence[int]) -> list[Tensor]:
    """The extras of a sum: none, unless it broadcasts.

    Then backward needs both operands' shapes. Extras have to be tensors, so each shape is carried by an empty
    bool tensor of shape (0, *shape).
    """
    if a_shape == b_shape:
        return []
    return [like.new_empty((0, *shape), dtype=torch.bool) for shape in (a_shape, b_shape)]


def gradients_of_sum(dy: Tensor, markers: Sequence[Tensor]) -> list[Tensor]:
    """The gradients of both operands of a sum, given its `broadcast_markers`."""
    return [dy.sum_to_size(marker.shape[1:]) for marker in markers] if markers else [dy, dy]


@dataclass(frozen=True)
class Scale(UnaryStage):
    """y = x * factor."""

    factor: float

    def forward(self, values: Values, info: PassInfo) -> list[Tensor]:
        values[self.y] = values[self.x] * self.factor
        return []

    def backward(self, values: Values, grads: Values, extras: Sequence[Tensor], info: PassInfo) -> Deferred:
        add_gradient(grads, self.x, grads.pop(self.y) * self.factor, info)
        return None


@dataclass(frozen=True)
class Add(Stage):
    """y = a + b."""

    a: int
    b: int
    y: int

    @property
    def inputs(self) -> tuple[int, ...]:
        return (self.a, self.b)

    @property
    def outputs(self) -> tuple[int, ...]:
        return (self.y,)

    def forward(self, values: Values, info: PassInfo) -> list[Tensor]:
        a, b = values[self.a], values[self.b]
        values[self.y] = a + b
        return broadcast_markers(a, a.shape, b.shape)

    def backward(self, values: Values, grads: Values, extras: Sequence[Tensor], info: PassInfo) -> Deferred:
        for slot, gradient in zip(self.inputs, gradients_of_sum(grads.pop(self.y), extras)):
            add_gradient(grads, slot, gradient, info)
        return None
