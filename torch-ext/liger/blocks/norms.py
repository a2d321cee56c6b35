"""The recipe of a model's norm: the constants with which our op reproduces it, including how it rounds."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.autograd import autocast_dtype
from ..core.tensors import wide_dtype
from ..ops.norm.op import NormSpec


class NormRecipe(NamedTuple):
    """y = normalise(x) * (offset + weight) + bias. `recognition/norm.py` finds these constants."""

    eps: float | None  # None is the machine epsilon of the statistics' dtype, as in `nn.RMSNorm`
    offset: int
    center: bool  # whether the mean is subtracted: LayerNorm, not RMSNorm
    casting_mode: str = "none"
    rounds_offset: bool = False  # it computes offset + weight in the weight's dtype, which in bf16 rounds
    follows_autocast: bool = False  # it returns the dtype of `F.layer_norm`: fp32 under autocast on a GPU
    casts_to_weight: bool = False  # like T5, it rounds the normalised x to the weight's dtype, not to x's
    casts_under_autocast: bool = False  # it has casts of its own under autocast, which our op does not have

    def always_serves(self) -> bool:
        """Whether `serves` is true for every floating-point input."""
        return not (self.casts_to_weight or self.casts_under_autocast)

    def serves(self, x: Tensor, weight: Tensor | None) -> bool:
        """Whether our op rounds as the model's norm does, for this input and the current autocast."""
        dtype = x.dtype
        if self.casts_under_autocast and (torch.is_autocast_enabled("cuda") or autocast_dtype(x) is not None):
            return False
        if self.casts_to_weight:
            return (
                weight is not None
                and dtype.is_floating_point
                and weight.dtype in (dtype, torch.float32)
                and dtype != torch.float64
            )
        return dtype.is_floating_point

    def to_norm(self, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> NormSpec:
        """The op's arguments, for these parameters and an input of that dtype."""
        eps = torch.finfo(wide_dtype(dtype)).eps if self.eps is None else self.eps
        # A cast to an fp32 weight's dtype does not round.
        unrounded = self.casts_to_weight and weight is not None and weight.dtype != dtype
        mode, offset = "none" if unrounded else self.casting_mode, self.offset
        if self.rounds_offset and weight is not None:
            weight, offset = offset + weight, 0
        return NormSpec(weight, bias, eps, offset, self.center, mode, self.follows_autocast)
