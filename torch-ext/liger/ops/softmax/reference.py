"""Softmax is y = exp(x) / Σ exp(x). Sparsemax is y = max(x - τ, 0), with the τ at which that sums to 1.

For both, dx = p * (dy - Σ p dy / Σ p): p is y for softmax, and the indicator of y > 0 for sparsemax.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ...core.tensors import widen
from ..logits.reference import fix_dominant_class
from ..rows.reference import ParamLayout, RowSettings


def _sparsemax(x: Tensor) -> Tensor:
    z = x - x.amax(-1, keepdim=True)
    ranks = torch.arange(1, x.shape[-1] + 1, device=x.device)
    tau = ((z.sort(descending=True).values.cumsum(-1) - 1) / ranks).amax(-1, keepdim=True)
    return (z - tau).relu()


def forward(
    x: Tensor, parameters: Sequence[Tensor | None], settings: RowSettings, layout: ParamLayout, y: Tensor
) -> None:
    if x.numel() > 0:
        y.copy_(widen(x).softmax(-1) if settings.variant == "softmax" else _sparsemax(widen(x)))


def backward(
    y: Tensor, dy: Tensor, parameters: Sequence[Tensor | None], settings: RowSettings, layout: ParamLayout,
    dx: Tensor, gradients: Sequence[Tensor | None],
) -> None:  # fmt: skip
    p, dy = widen(y), widen(dy)
    if settings.variant == "softmax":
        dx.copy_(fix_dominant_class(p * (dy - (p * dy).sum(-1, keepdim=True)), p))
    else:
        p, total = torch.where(p > 0, 1, p), (p > 0).sum(-1, keepdim=True)  # this propagates NaN
        dx.copy_(p * (dy - (p * dy).sum(-1, keepdim=True) / total))
