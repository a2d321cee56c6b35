"""What turns a GEMM's output into logits: z = softcap * tanh(scale * (raw + bias) / softcap)."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ...core.tensors import dense, wide_dtype


class LogitTransform(NamedTuple):
    """None switches a step off."""

    bias: Tensor | None = None
    scale: float | None = None
    softcap: float | None = None

    @staticmethod
    def of(bias: Tensor | None, scale: float, softcap: float | None) -> LogitTransform:
        return LogitTransform(dense(bias), None if scale == 1 else scale, softcap)


def transformed(raw: Tensor, transform: LogitTransform) -> tuple[Tensor, Tensor | float]:
    """z as a new matrix in fp32, and its derivative with respect to `raw`."""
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


def picked(raw: Tensor, transform: LogitTransform, ids: Tensor) -> tuple[Tensor, Tensor | float]:
    """`transformed` at the classes `ids`, (tokens, k)."""
    raw = raw.gather(1, ids).to(wide_dtype(raw.dtype))
    return transformed(
        raw if transform.bias is None else raw + transform.bias[ids], transform._replace(bias=None)
    )


def summed_by_slot(slots: Tensor, values: Tensor) -> Tensor:
    """out[row, slot] = the sum of the row's `values` that name this slot.

    A GPU adds them in any order. In float64 that order does not show once the sum is rounded.
    """
    wide = values.double() if values.is_cuda else values
    return torch.zeros_like(wide).scatter_add_(1, slots, wide).to(values.dtype)


def balanced(values: Tensor, probabilities: Tensor) -> Tensor:
    """`values`, whose rows sum to 0, with a dominant class's entry taken as minus the sum of the others.

    A gradient through a softmax is such a row. Its own formula cancels where the probability is near 1.
    """
    dominant = probabilities > 0.75
    others = values.masked_fill(dominant, 0)
    return torch.where(dominant, -others.sum(-1, keepdim=True), others)
