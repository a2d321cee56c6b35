"""Each token's cross entropy, and the total variation distance of two softmaxes q and p, from logits.

With σ = sign(q - p), the distance's gradient is q (σ - Σ σ q) / 2. A token's `summary` is each side's
largest logit and its log Σ exp(z - largest), and then Σ σ q. The last two serve a dominant class, whose own
formula would cancel: its 1 - q and its σ - Σ σ q, both from sums over the other classes.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ...core.tensors import widen
from ..logits.reference import balanced


def _rows(logits: Tensor) -> Tensor:
    return widen(logits).reshape(-1, logits.shape[-1])


def forward(student: Tensor, teacher: Tensor, labels: Tensor, losses: Tensor, summary: Tensor) -> None:
    """`labels` are -1 for an ignored token, whose outputs are arbitrary."""
    log_q, p = _rows(student).log_softmax(1), _rows(teacher).log_softmax(1).exp_()
    losses[0] = -log_q.gather(1, labels.clamp(min=0)[:, None])[:, 0]
    q = log_q.exp_()
    losses[1] = (q - p).abs().sum(1) / 2
    summary.zero_()  # backward here takes the softmaxes anew


def backward(
    student: Tensor, teacher: Tensor, labels: Tensor, summary: Tensor, upstream: Tensor, out: Tensor
) -> None:
    q, p = _rows(student).log_softmax(1).exp_(), _rows(teacher).log_softmax(1).exp_()
    hard, soft = upstream[:, :, None]
    sign = balanced(q - p, q).sign_()
    dz = q * (hard + soft * (sign - (sign * q).sum(1, keepdim=True)) / 2)
    dz.scatter_add_(1, labels.clamp(min=0)[:, None], -hard)
    out.copy_(torch.where(labels[:, None] < 0, 0, balanced(dz, q)).view(out.shape))
