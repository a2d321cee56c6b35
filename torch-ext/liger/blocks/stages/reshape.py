"""Stages that only change a tensor's shape. Their outputs are views where the strides allow that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .base import Deferred, PassInfo, Stage, UnaryStage, Values, add_gradient


class FeatureLayout(NamedTuple):
    """The layout of each token's features."""

    sizes: tuple[int, ...]  # (width,) or (heads, head size)
    heads_first: bool = False  # whether the tensor is (batch, heads, tokens, head size)


def _rearrange(x: Tensor, before: FeatureLayout, after: FeatureLayout) -> Tensor:
    x = x.transpose(1, 2) if before.heads_first else x
    x = x.reshape(*x.shape[: -len(before.sizes)], *after.sizes)
    return x.transpose(1, 2) if after.heads_first else x


@dataclass(frozen=True)
class Rearrange(UnaryStage):
    """Splits the features into attention heads, merges the heads, or swaps the heads with the tokens."""

    before: FeatureLayout
    after: FeatureLayout

    def forward(self, values: Values, info: PassInfo) -> list[Tensor]:
        values[self.y] = _rearrange(values[self.x], self.before, self.after)
        return []

    def backward(self, values: Values, grads: Values, extras: Sequence[Tensor], info: PassInfo) -> Deferred:
        add_gradient(grads, self.x, _rearrange(grads.pop(self.y), self.after, self.before), info)
        return None


class SplitPart(NamedTuple):
    """One output of a `Split`: y = x[..., start:stop]."""

    start: int
    stop: int
    y: int


@dataclass(frozen=True)
class Split(Stage):
    """Slices the output of a packed projection, such as qkv. The parts are in order and do not overlap."""

    x: int
    width: int
    parts: tuple[SplitPart, ...]

    @property
    def inputs(self) -> tuple[int, ...]:
        return (self.x,)

    @property
    def outputs(self) -> tuple[int, ...]:
        return tuple(part.y for part in self.parts)

    def forward(self, values: Values, info: PassInfo) -> list[Tensor]:
        for start, stop, y in self.parts:
            values[y] = values[self.x][..., start:stop]
        return []

    def backward(self, values: Values, grads: Values, extras: Sequence[Tensor], info: PassInfo) -> Deferred:
        """Concatenates the parts' gradients, with zeros for the columns that have none."""
        parts = [part for part in self.parts if part.y in grads]
        like, pieces, filled = grads[parts[0].y], [], 0
        for start, stop, y in parts:
            if start > filled:
                pieces.append(like.new_zeros((*like.shape[:-1], start - filled)))
            pieces.append(grads.pop(y))
            filled = stop
        if self.width > filled:
            pieces.append(like.new_zeros((*like.shape[:-1], self.width - filled)))
        add_gradient(grads, self.x, torch.cat(pieces, -1), info)
        return None
