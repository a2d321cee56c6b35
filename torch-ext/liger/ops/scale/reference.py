"""out[row] = x[row] * factor[row], and exactly 0 where the factor is 0, whatever x holds there."""

from __future__ import annotations

import torch
from torch import Tensor


def scale_rows(x: Tensor, factor: Tensor, out: Tensor) -> None:
    column = factor.unsqueeze(-1) if factor.dim() else factor
    torch.mul(x, column, out=out).masked_fill_(column == 0, 0)
