"""Each token's cross entropy, and the total variation distance Σ |q - p| / 2, in plain PyTorch.

q is the softmax of the student's logits, and p that of the teacher's. With σ = sign(q - p), the distance's
gradient with respect to the student's logits is q (σ - Σ σ q) / 2.

The Triton forward saves a `summary` of seven numbers for each token:

    0, 1   the student's largest logit, and its log Σ exp(z - largest)
    2, 3   the same for the teacher
    4      Σ σ q
    5, 6   1 - q and σ - Σ σ q for a dominant class. The direct formulas would cancel there, so both
           come from sums over the other classes.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ...core.tensors import widen
from ..logits.reference import fix_dominant_class


def _rows(logits: Tensor) -> Tensor:
    return widen(logits).reshape(-1, logits.shape[-1])


def forward(student: Tensor, teacher: Tensor, labels: Tensor, losses: Tensor, summary: Tensor) -> None:
    """Fills `losses`, (2, tokens). An ignored token has the label -1, and arbitrary outputs."""
    log_q, p = _rows(student).log_softmax(1), _rows(teacher).log_softmax(1).exp_()
    picked = labels.clamp(min=0)[:, None]
    nll = -log_q.gather(1, picked)[:, 0]
    q = log_q.exp_()
    # The other classes' mass keeps a loss below 1e-7, which `log_softmax` rounds to 0.
    losses[0] = torch.where(nll < 0.25, -(-q.scatter(1, picked, 0).sum(1)).log1p(), nll)
    losses[1] = (q - p).abs().sum(1) / 2
    summary.zero_()  # unused: this backward recomputes the softmaxes


def backward(
    student: Tensor, teacher: Tensor, labels: Tensor, summary: Tensor, upstream: Tensor, out: Tensor
) -> None:
    q, p = _rows(student).log_softmax(1).exp_(), _rows(teacher).log_softmax(1).exp_()
    ce_weight, tvd_weight = upstream[:, :, None]
    sign = fix_dominant_class(q - p, q).sign_()
    dz = q * (ce_weight + tvd_weight * (sign - (sign * q).sum(1, keepdim=True)) / 2)
    dz.scatter_add_(1, labels.clamp(min=0)[:, None], -ce_weight)
    out.copy_(torch.where(labels[:, None] < 0, 0, fix_dominant_class(dz, q)).view(out.shape))
