"""Checks the labels that users pass, and converts them to what the kernels take.

A token is *counted* unless its label is `ignore_index`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...core import checks
from ...core.tensors import wide_dtype


class ClassifiedLabels(NamedTuple):
    """Three tensors in the labels' shape."""

    classes: Tensor  # the labels, with 0 for those outside the vocabulary, so that all are safe as indices
    counted: Tensor  # whether the label differs from `ignore_index`
    invalid: Tensor  # whether it is counted, but outside the vocabulary


def to_device_of(x: Tensor, value: Tensor) -> Tensor:
    # Only a copy to the CPU has to block, because the host reads its result at once.
    return value.to(x.device, non_blocking=not x.is_cpu)


def flat_labels(name: str, labels: Tensor, x_name: str, x: Tensor) -> Tensor:
    """Checks for one class index for each row of `x`. Returns them flat, in int64 and on its device."""
    checks.integral(name, labels)
    checks.shape(name, labels, x.shape[:-1], f"the leading dimensions of {x_name}")
    return to_device_of(x, labels).long().reshape(-1)


def classify_labels(
    target: Tensor, vocabulary: int, ignore_index: int, name: str = "target"
) -> ClassifiedLabels:
    """Sorts the labels into ignored, valid and invalid ones.

    An invalid label raises on the CPU. On an accelerator that would need a host sync, so there the caller has
    to turn the token's loss into NaN.
    """
    counted, inside = target != ignore_index, (target >= 0) & (target < vocabulary)
    invalid = counted & ~inside
    if target.is_cpu and invalid.any():
        raise ValueError(
            f"{name} holds {target[invalid][0].item()}, expected a class from 0 to {vocabulary - 1} "
            f"or ignore_index={ignore_index}"
        )
    return ClassifiedLabels(torch.where(inside, target, 0), counted, invalid)


def classes_per_token(name: str, ids: Tensor, x: Tensor) -> Tensor:
    """Checks k class indices for each row of `x`, (..., k). Returns them in int64, on its device."""
    checks.integral(name, ids)
    checks.shape(name, ids, (*x.shape[:-1], *ids.shape[-1:]), "some classes for each token")
    return to_device_of(x, ids).long()


def flat_ids(ids: Tensor, x: Tensor) -> Tensor:
    """`classes_per_token` as (tokens, k), where k is at least 1."""
    ids = classes_per_token("ids", ids, x)
    if ids.dim() != x.dim() or ids.shape[-1] == 0:
        raise ValueError(f"ids has shape {tuple(ids.shape)}, expected (..., k) with at least one class")
    return ids.reshape(math.prod(x.shape[:-1]), ids.shape[-1])


def row_factors(counted: Tensor, width: int, reduction: str, dtype: torch.dtype) -> Tensor:
    """The factor by which a divergence's `reduction` multiplies each row's sum: 0 for an ignored row."""
    factors = counted.to(dtype)
    if reduction in ("batchmean", "mean"):
        factors = factors / (factors.sum().clamp(min=1) * (width if reduction == "mean" else 1))
    return factors


def counted_rows(labels: Tensor | None, ignore_index: int, x: Tensor) -> Tensor:
    """Whether each row of `x` is counted, as a flat mask. Without labels, all are."""
    if labels is None:
        return x.new_ones(math.prod(x.shape[:-1]), dtype=torch.bool)
    return labels != ignore_index


def as_count(items: Tensor | int, beside: Tensor) -> Tensor:
    """A number of tokens as a 0-d tensor, on the device of `beside` and in the dtype of a loss over it."""
    dtype = wide_dtype(beside.dtype)
    if isinstance(items, Tensor):
        return to_device_of(beside, items).to(dtype).reshape(())
    return torch.ones((), dtype=dtype, device=beside.device) * items
