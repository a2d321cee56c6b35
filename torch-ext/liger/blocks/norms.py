"""A model's norm as constants: which of our norms it is, and how it rounds."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.autograd import autocast_dtype
from ..core.tensors import Maybe, wide_dtype
from ..ops.norm.op import Norm


class NormRecipe(NamedTuple):
    eps: float | None  # None stands for that of the statistics' dtype, as in `nn.RMSNorm`
    offset: int
    center: bool
    casting_mode: str = "none"
    rounds_offset: bool = False  # it adds the offset in the weight's dtype, which in bf16 is another weight
    follows_autocast: bool = False  # it returns what `F.layer_norm` returns, which autocast widens on a GPU
    casts_to_weight: bool = False  # as T5's, it rounds the normed x to the weight's dtype, not to that of x
    casts_under_autocast: bool = False  # it does so by itself, which our op does not

    def always_serves(self) -> bool:
        return not (self.casts_to_weight or self.casts_under_autocast)

    def serves(self, x: Tensor, weight: Any) -> bool:
        """Whether our op rounds as the model does for this input."""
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

    def of(self, weight: Maybe, bias: Maybe, dtype: torch.dtype) -> Norm:
        """The norm of an input of that dtype."""
        eps = torch.finfo(wide_dtype(dtype)).eps if self.eps is None else self.eps
        unrounded = self.casts_to_weight and weight is not None and weight.dtype != dtype
        mode, offset = "none" if unrounded else self.casting_mode, self.offset
        if self.rounds_offset and weight is not None:
            weight, offset = offset + weight, 0
        return Norm(weight, bias, eps, offset, self.center, mode, self.follows_autocast)
