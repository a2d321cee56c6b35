"""A model's rotary function as constants: how it reads its tables, pairs features and casts."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.rope.reference import Pairing


class Rotation(NamedTuple):
    tables: (
        str  # a value for each "feature" or each "pair"; or each feature, of which it reads the "first half"
    )
    pairs: str  # "halves", "neighbours", or "neighbours to halves" if the result is in that order
    backwards: bool
    widens: bool = False  # it computes in fp32, whatever comes in
    casts_back: bool = False  # the result has the dtype of the input, not the promoted one

    def pairing(self) -> Pairing:
        return Pairing(self.pairs == "neighbours", self.tables != "feature")

    def angles(self, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """The model's tables as our op takes them."""
        if self.tables == "first half":
            cos, sin = cos[..., : cos.shape[-1] // 2], sin[..., : sin.shape[-1] // 2]
        if self.widens and cos.dtype != torch.float64:
            cos, sin = cos.float(), sin.float()
        return cos, -sin if self.backwards else sin
