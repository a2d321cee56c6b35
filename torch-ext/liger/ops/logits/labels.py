"""Labels as users bring them, and as the kernels take them."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ...core import checks
from ...core.tensors import wide_dtype


def to_device_of(x: Tensor, value: Tensor) -> Tensor:
    # Only a copy towards the host has to wait.
    return value.to(x.device, non_blocking=not x.is_cpu)


def flat_labels(name: str, labels: Any, x_name: str, x: Tensor) -> Tensor:
    """One class index for each row of `x`, flat, in int64 and on its device."""
    checks.integral(name, labels)
    checks.shape(name, labels, x.shape[:-1], f"the leading dimensions of {x_name}")
    return to_device_of(x, labels).long().reshape(-1)


def classify_labels(
    target: Tensor, vocabulary: int, ignore_index: int, name: str = "target"
) -> tuple[Tensor, Tensor, Tensor]:
    """A class to read for each token, whether the token counts, and whether its label is stray.

    To raise on an accelerator, the host would have to wait. There the caller gives a stray label NaN.
    """
    counted, inside = target != ignore_index, (target >= 0) & (target < vocabulary)
    stray = counted & ~inside
    if target.is_cpu and stray.any():
        raise ValueError(
            f"{name} holds {target[stray][0].item()}, expected a class from 0 to {vocabulary - 1} "
            f"or ignore_index={ignore_index}"
        )
    return torch.where(inside, target, 0), counted, stray


def classes_per_token(name: str, ids: Any, x: Tensor) -> Tensor:
    """Some class indices for each row of `x`, (..., k), in int64 and on its device."""
    checks.integral(name, ids)
    checks.shape(name, ids, (*x.shape[:-1], *ids.shape[-1:]), "some classes for each token")
    return to_device_of(x, ids).long()


def flat_ids(ids: Any, x: Tensor) -> Tensor:
    """`classes_per_token` as (tokens, k), where k is at least 1."""
    ids = classes_per_token("ids", ids, x)
    if ids.dim() != x.dim() or ids.shape[-1] == 0:
        raise ValueError(f"ids has shape {tuple(ids.shape)}, expected (..., k) with at least one class")
    return ids.reshape(math.prod(x.shape[:-1]), ids.shape[-1])


def row_factors(counted: Tensor, width: int, reduction: str, dtype: torch.dtype) -> Tensor:
    """What a divergence's reduction multiplies each row's sum by: 0 for an ignored row."""
    factors = counted.to(dtype)
    if reduction in ("batchmean", "mean"):
        factors = factors / (factors.sum().clamp(min=1) * (width if reduction == "mean" else 1))
    return factors


def counted_rows(labels: Tensor | None, ignore_index: int, x: Tensor) -> Tensor:
    if labels is None:
        return x.new_ones(math.prod(x.shape[:-1]), dtype=torch.bool)
    return labels != ignore_index


def as_count(items: Tensor | int, beside: Tensor) -> Tensor:
    """A number of tokens, as a scalar in the dtype of a loss and on the device of `beside`."""
    dtype = wide_dtype(beside.dtype)
    if isinstance(items, Tensor):
        return to_device_of(beside, items).to(dtype).reshape(())
    return torch.ones((), dtype=dtype, device=beside.device) * items
