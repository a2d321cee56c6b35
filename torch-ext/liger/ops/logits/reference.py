"""The logit transform, z = softcap * tanh(scale * (raw + bias) / softcap), and other helpers in PyTorch.

Throughout the losses, `raw` is what a GEMM or the user provides, `z` is the logit after the transform, and
`slope` is the derivative of z with respect to raw.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ...core.tensors import dense, wide_dtype


class LogitTransform(NamedTuple):
    """What turns raw logits into z. None switches a step off."""

    bias: Tensor | None = None
    scale: float | None = None
    softcap: float | None = None

    @staticmethod
    def of(bias: Tensor | None, scale: float, softcap: float | None) -> LogitTransform:
        return LogitTransform(dense(bias), None if scale == 1 else scale, softcap)


def transform_logits(raw: Tensor, transform: LogitTransform) -> tuple[Tensor, Tensor | float]:
    """z as a new (tokens, vocabulary) matrix in at least fp32, and its slope."""
    z = (
        raw.new_empty(raw.shape, dtype=wide_dtype(raw.dtype))
        .copy_(raw)
        .view(raw.shape[:-1].numel(), raw.shape[-1])
    )
    scale = 1.0 if transform.scale is None else transform.scale
    if transform.bias is not None:
        z += transform.bias
    if transform.softcap is None:
        return z if scale == 1 else z.mul_(scale), scale
    slope = z.mul_(scale / transform.softcap).tanh_().square().sub_(1).mul_(-scale)
    return z.mul_(transform.softcap), slope


def logits_at(raw: Tensor, transform: LogitTransform, ids: Tensor) -> tuple[Tensor, Tensor | float]:
    """`transform_logits` for only the classes `ids`, (tokens, k)."""
    raw = raw.gather(1, ids).to(wide_dtype(raw.dtype))
    return transform_logits(
        raw if transform.bias is None else raw + transform.bias[ids], transform._replace(bias=None)
    )


def times_exp(d: Tensor) -> Tensor:
    """d exp(d), which is 0 at d = -inf, not NaN. Overwrites d."""
    return d.clamp_(min=-1e4).mul_(d.exp())


def sum_by_slot(slots: Tensor, values: Tensor) -> Tensor:
    """A scatter-add within each row: out[row, s] = Σ values[row, j] over the j with slots[row, j] == s.

    A GPU's atomics add in any order. In float64 that order no longer shows once the sum is rounded, so the
    result is reproducible.
    """
    wide = values.double() if values.is_cuda else values
    return torch.zeros_like(wide).scatter_add_(1, slots, wide).to(values.dtype)


def fix_dominant_class(values: Tensor, probabilities: Tensor) -> Tensor:
    """`values`, whose rows must sum to 0, with a dominant class's entry set to minus the sum of the others.

    Every gradient through a softmax has such rows. For a class whose probability is near 1 the direct formula
    suffers catastrophic cancellation, and the sum of the other entries does not.
    """
    dominant = probabilities > 0.75
    others = values.masked_fill(dominant, 0)
    return torch.where(dominant, -others.sum(-1, keepdim=True), others)
