"""A divergence between a student's rows of logits and a teacher's, and its gradient in place.

With q and p the two softmaxes at the temperature, a token's loss is the sum of `pointwise` of
(log q, log p). With u its derivative with respect to log q, the gradient with respect to the
student's logits is (u - q Σ u) / temperature. Two kinds differ:

    "kl"       the teacher's row holds p itself
    "cosine"   the loss is 1 - the cosine between the two rows of logits

Two things would cancel. With a student close to its teacher it is log q - log p, which therefore comes from
the logits' difference; each term of a KL also gets ±(q - p), which sums to 0 and leaves no term negative.
With one dominant class it is that class's gradient, which `balanced` takes from the others'.

A student with fewer columns than the teacher has logits of 0 in the rest.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...cross_entropy.reference import label_gradient
from ...divergence.reference import Measure, jensen_shannon, pointwise
from ...logits.reference import LogitTransform, balanced, transformed

#: Bytes that a pair of logits takes beside its slots in the scratch buffers: 12 temporaries in fp32.
WORKING_BYTES = 48


class Side(NamedTuple):
    logits: Tensor
    transform: LogitTransform


class Tokens(NamedTuple):
    """One dense row for each token. The loss of an ignored token is arbitrary."""

    labels: Tensor  # int64; -1 for an ignored token, whose gradient is 0
    weights: Tensor  # the gradient is that of Σ weights * losses
    slopes: Tensor | None  # those of a cross entropy on the labels, whose gradient is added
    losses: Tensor  # written


def _cosine(s: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    s_scale, t_scale = (side.square().sum(1, keepdim=True).clamp(min=1e-24).rsqrt() for side in (s, t))
    cosine = (s * t).sum(1, keepdim=True) * s_scale * t_scale
    return 1 - cosine[:, 0], s_scale * (cosine * s_scale * s - t_scale * t)


def _gap(s: Tensor, t: Tensor, log_q: Tensor, log_p: Tensor, temperature: float) -> Tensor:
    """log q - log p. A student that is close to its teacher gets it from s - t, which has the digits."""
    apart = (s - t).masked_fill_(s == t, 0).div_(temperature)
    lse_gap = apart.expm1().mul_(log_p.exp()).sum(1, keepdim=True).log1p_()
    return torch.where(lse_gap.abs() < 0.25, apart.sub_(lse_gap), log_q - log_p)


def _compare(s: Tensor, t: Tensor, measure: Measure, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's loss, u and q."""
    log_q = (s / temperature).log_softmax(1)
    if measure.kind == "kl":
        loss, u, _ = pointwise(log_q, t, measure)
        return loss.sum(1), u, log_q.exp_()
    log_p = (t / temperature).log_softmax(1)
    gap = _gap(s, t, log_q, log_p, temperature)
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


def _divergence(s: Tensor, t: Tensor, measure: Measure, temperature: float) -> tuple[Tensor, Tensor]:
    losses, u, q = _compare(s, t, measure, temperature)
    return losses, balanced(u - q * u.sum(1, keepdim=True), q).div_(temperature)


def distil(
    student: Side,
    teacher: Side,
    tokens: Tokens,
    measure: Measure,
    temperature: float,
    gradient: bool,
    dtype: torch.dtype,
) -> None:
    """Fill `tokens.losses`. With `gradient`, the student's logits are overwritten by theirs.

    That gradient will be rounded to `dtype`, which tells a kernel how precise it has to be.
    """
    s, slope = transformed(*student)
    t = transformed(*teacher)[0].to(s.dtype)
    padded = s if s.shape == t.shape else F.pad(s, (0, t.shape[1] - s.shape[1]))
    losses, ds = (
        _cosine(padded, t) if measure.kind == "cosine" else _divergence(padded, t, measure, temperature)
    )
    tokens.losses.copy_(losses)
    if gradient:
        dz = ds[:, : s.shape[1]].mul_(tokens.weights[:, None])
        if tokens.slopes is not None:
            dz += label_gradient(s, tokens.labels, tokens.slopes)
        student.logits.copy_(dz.mul_(slope).masked_fill_(tokens.labels[:, None] < 0, 0))
