"""Describes a projection by its shapes and options. A description holds no tensor, so layers can share it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch


class Quantization(NamedTuple):
    """bitsandbytes' 4-bit format: NF4 or FP4, which differ only in their table of 16 values."""

    block_size: int  # the weights that share a scale
    double: bool  # double quantisation: whether the scales are quantised too


class Adapter(NamedTuple):
    """A LoRA adapter, which adds scale * (dropout(x) Aᵀ Bᵀ + its own bias) to the projection's output."""

    rank: int
    scale: float
    dropout: float = 0.0  # 0 in evaluation mode
    bias: bool = False
    name: str = "default"  # PEFT's name for it


class Projection(NamedTuple):
    """y = x Wᵀ + bias, plus the adapter's term.

    Its tensors are, in order and where it has them: the weight, the `Scales` of a 4-bit weight, the bias, and
    the adapter's A, B and bias.
    """

    in_features: int
    out_features: int
    dtype: torch.dtype | None  # the weight's. For a 4-bit weight the compute dtype, or None to follow x.
    bias: bool = False
    quantization: Quantization | None = None
    adapter: Adapter | None = None

    @property
    def scale_count(self) -> int:
        """How many of its tensors are `Scales`."""
        return 0 if self.quantization is None else 5 if self.quantization.double else 2

    @property
    def tensor_count(self) -> int:
        adapter = 0 if self.adapter is None else 3 if self.adapter.bias else 2
        return (2 if self.bias else 1) + self.scale_count + adapter

    @property
    def has_dropout(self) -> bool:
        """Whether its adapter has dropout, and so needs a seed."""
        return self.adapter is not None and self.adapter.dropout > 0


class Group(NamedTuple):
    """Projections that share an input, which are its *members*."""

    projections: tuple[Projection, ...]
    autocast: torch.dtype | None


def weight_positions(projections: Sequence[Projection]) -> list[int]:
    """The index of each member's weight in a group's `tensors`. It is the first of that member's tensors."""
    return [0, *itertools.accumulate([projection.tensor_count for projection in projections])][:-1]


def has_adapter(projections: Sequence[Projection]) -> bool:
    return any(projection.adapter is not None for projection in projections)
