"""The recipe of a model's rotary embedding: how it reads cos and sin, pairs features, and casts."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.rope.reference import Pairing


class Rotation(NamedTuple):
    """`recognition/rope.py` finds these constants.

    | `tables` | cos and sin have a value for each |
    |---|---|
    | "feature" | feature |
    | "pair" | pair of features |
    | "first half" | feature, but the model reads only their first half |

    | `pairs` | A rotation mixes |
    |---|---|
    | "halves" | features i and i + size / 2, as `rotate_half` does |
    | "neighbours" | features 2i and 2i + 1: the interleaved layout |
    | "neighbours to halves" | the same, but the result is laid out in halves |
    """

    tables: str
    pairs: str
    backwards: bool  # it rotates by the negative angle
    widens: bool = False  # it computes in at least fp32, whatever the inputs' dtypes
    casts_back: bool = False  # its result has the input's dtype, not the promoted one

    def pairing(self) -> Pairing:
        """The op's settings: whether pairs are interleaved, and whether the tables have half the width."""
        return Pairing(self.pairs == "neighbours", self.tables != "feature")

    def angles(self, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Converts the model's cos and sin to those that our op takes."""
        if self.tables == "first half":
            cos, sin = cos[..., : cos.shape[-1] // 2], sin[..., : sin.shape[-1] // 2]
        if self.widens and cos.dtype != torch.float64:
            cos, sin = cos.float(), sin.float()
        return cos, -sin if self.backwards else sin
