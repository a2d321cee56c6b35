"""out[row] = x[row] * factor[row]. Where the factor is 0 the result is exactly 0, even if x holds NaN."""

from __future__ import annotations

import torch
from torch import Tensor


def scale_rows(x: Tensor, factor: Tensor, out: Tensor) -> None:
    column = factor.unsqueeze(-1) if factor.dim() else factor
    torch.mul(x, column, out=out).masked_fill_(column == 0, 0)
