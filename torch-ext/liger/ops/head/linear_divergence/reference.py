"""The step of distillation in plain PyTorch: a divergence between two rows of logits, and its gradient.

q and p are the student's and the teacher's softmax at the temperature. A token's loss is the sum over the
vocabulary of `pointwise(log q, log p)`. With u the derivative of that with respect to log q, the gradient
with respect to the student's logits is (u - q Σ u) / temperature. Two kinds of `DivergenceSpec` differ:

    "kl"       the teacher's row holds p itself, not logits
    "cosine"   the loss is 1 - the cosine similarity of the two rows of logits

Two cancellations are avoided:

- If the student is close to the teacher, log q - log p cancels, so it is computed from the difference of the
  logits. Each term of a KL also gets ±(q - p), which sums to 0 and makes every term non-negative.
- A dominant class's gradient cancels, so `fix_dominant_class` derives it from those of the other classes.

If the student has a smaller vocabulary than the teacher, its missing logits count as 0.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...cross_entropy.reference import label_gradient
from ...divergence.reference import DivergenceSpec, jensen_shannon, pointwise
from ...logits.reference import LogitTransform, fix_dominant_class, transform_logits

#: Temporary bytes for each pair of logits, which the head counts against its budget: 12 tensors in fp32.
WORKING_BYTES = 48


class SideLogits(NamedTuple):
    """The student's or the teacher's raw logits for a chunk, and their transform."""

    logits: Tensor
    transform: LogitTransform


class DistillationBuffers(NamedTuple):
    """The per-token inputs and output of `distil`, all contiguous. An ignored token's loss is arbitrary."""

    labels: Tensor  # int64; -1 for an ignored token, whose gradient is 0
    weights: Tensor  # the gradient is that of Σ weights * losses
    coefs: Tensor | None  # (tokens, 4): of a cross entropy on the labels, whose gradient is added
    losses: Tensor  # output


def _cosine(s: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's loss, and its gradient with respect to the student's logits `s`."""
    s_scale, t_scale = (side.square().sum(1, keepdim=True).clamp(min=1e-24).rsqrt() for side in (s, t))
    cosine = (s * t).sum(1, keepdim=True) * s_scale * t_scale
    return 1 - cosine[:, 0], s_scale * (cosine * s_scale * s - t_scale * t)


def _log_ratio(s: Tensor, t: Tensor, log_q: Tensor, log_p: Tensor, temperature: float) -> Tensor:
    """log q - log p. For a student close to its teacher it comes from s - t, which does not cancel."""
    logit_gap = (s - t).masked_fill_(s == t, 0).div_(temperature)
    lse_gap = logit_gap.expm1().mul_(log_p.exp()).sum(1, keepdim=True).log1p_()
    return torch.where(lse_gap.abs() < 0.25, logit_gap.sub_(lse_gap), log_q - log_p)


def _compare(
    s: Tensor, t: Tensor, measure: DivergenceSpec, temperature: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's loss, and then u and q for each class."""
    log_q = (s / temperature).log_softmax(1)
    if measure.kind == "kl":
        loss, u, _ = pointwise(log_q, t, measure)
        return loss.sum(1), u, log_q.exp_()
    log_p = (t / temperature).log_softmax(1)
    gap = _log_ratio(s, t, log_q, log_p, temperature)
    q, p = log_q.exp_(), log_p.exp_()
    gap.masked_fill_(q + p == 0, 0)
    if measure.kind == "jsd":
        loss, u, _ = jensen_shannon(q, p, gap.clamp_(-1e30, 1e30), measure.beta)
    else:
        difference = (gap / 2).tanh_().mul_(q + p)  # q - p
        if measure.kind == "log_kl":
            loss, u = difference - gap.mul_(p).masked_fill_(p == 0, 0), difference
        else:
            u = gap.mul_(q).masked_fill_(q == 0, 0)
            loss = u - difference
    return loss.sum(1).clamp_(min=0), u, q


def _divergence(s: Tensor, t: Tensor, measure: DivergenceSpec, temperature: float) -> tuple[Tensor, Tensor]:
    """Each token's loss, and its gradient with respect to the student's logits `s`."""
    losses, u, q = _compare(s, t, measure, temperature)
    return losses, fix_dominant_class(u - q * u.sum(1, keepdim=True), q).div_(temperature)


def distil(
    student: SideLogits,
    teacher: SideLogits,
    tokens: DistillationBuffers,
    measure: DivergenceSpec,
    temperature: float,
    gradient: bool,
) -> None:
    """Fills `tokens.losses`. With `gradient`, it overwrites the student's logits with their gradient."""
    s, slope = transform_logits(*student)
    t = transform_logits(*teacher)[0].to(s.dtype)
    padded = s if s.shape == t.shape else F.pad(s, (0, t.shape[1] - s.shape[1]))
    losses, ds = (
        _cosine(padded, t) if measure.kind == "cosine" else _divergence(padded, t, measure, temperature)
    )
    tokens.losses.copy_(losses)
    if gradient:
        dz = ds[:, : s.shape[1]].mul_(tokens.weights[:, None])
        if tokens.coefs is not None:
            dz += label_gradient(s, tokens.labels, tokens.coefs)
        student.logits.copy_(dz.mul_(slope).masked_fill_(tokens.labels[:, None] < 0, 0))
