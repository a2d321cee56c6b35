"""Small helpers for dtypes and layouts."""

from __future__ import annotations

import torch
from torch import Tensor


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of statistics and losses: fp32, or float64 for float64."""
    return torch.promote_types(dtype, torch.float32)


def widen(x: Tensor) -> Tensor:
    """`x` upcast to its `wide_dtype`."""
    return x.to(wide_dtype(x.dtype))


def dense(x: Tensor | None) -> Tensor | None:
    """`x.contiguous()`, for a tensor that may be absent."""
    return None if x is None else x.contiguous()
