"""The step of `linear_topk_kl_div`: a KL divergence over k + 1 buckets, and its gradient.

A token has one bucket for each of its k ids, and a last one, the *tail*, for all other classes together. The
tail's logit is their log-sum-exp. With q the student's softmax over the buckets and m the teacher's mass in
each, the gradient with respect to a bucket's logit is q Σ m - m. Each class in the tail gets a share of the
tail's gradient, in proportion to its probability.

The tail's mass is summed directly, by cross entropy's `statistics` on logits that are -inf at the ids.
Computing it as 1 - Σ q would cancel.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ....core.dispatch import backend
from ....core.tensors import wide_dtype
from ...cross_entropy.reference import TermOptions, TokenBuffers
from ...divergence.reference import DivergenceSpec, pointwise
from ...logits.reference import LogitTransform, fix_dominant_class, logits_at, sum_by_slot


class TeacherEntries(NamedTuple):
    """A teacher's k entries for each token, sorted by id. A repeated id shares its first entry's bucket."""

    classes: Tensor  # safe as indices: padding has the token's first class
    buckets: Tensor  # the position of the first entry with the same id; 0 for padding
    is_first: Tensor  # whether an entry is the first with its id, and is not padding
    logp: Tensor  # -inf for padding

    @staticmethod
    def of(ids: Tensor, logp: Tensor, vocabulary: int) -> TeacherEntries:
        """In `ids`, padding is marked by the id `vocabulary`."""
        ids, order = ids.sort(stable=True)
        padding = ids == vocabulary
        buckets = torch.searchsorted(ids, ids).masked_fill_(padding, 0)
        is_first = (buckets == torch.arange(ids.shape[1], device=ids.device)) & ~padding
        classes = ids.gather(1, buckets).clamp_(max=vocabulary - 1)
        return TeacherEntries(
            classes, buckets, is_first, logp.gather(1, order).masked_fill_(padding, -math.inf)
        )


def _tail_statistics(
    logits: Tensor, transform: LogitTransform, classes: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """The tail's largest logit and its Σ exp(z - largest), each (tokens, 1); -inf and 1 for an empty tail.

    Overwrites the logits at `classes` with -inf.
    """
    logits.scatter_(1, classes, -math.inf)
    weights = logits.new_zeros((len(labels), 3), dtype=wide_dtype(logits.dtype))
    weights[:, 0] = 1  # makes exp_coef equal 1 / Σ exp(z - shift)
    tokens = TokenBuffers(
        labels, weights, torch.empty_like(weights), weights.new_empty((len(labels), 4)), None
    )
    backend("cross_entropy", logits).statistics(logits, transform, tokens, TermOptions(exclude_neg_inf=True))
    shift, exp_coef = tokens.coefs[:, :1], tokens.coefs[:, 1:2]
    empty = shift < -1e38
    return shift.masked_fill(empty, -math.inf), exp_coef.reciprocal().masked_fill_(empty, 1)


def _teacher_log_probs(entries: TeacherEntries, rest: str, vocabulary: int) -> Tensor:
    """The teacher's log-probability of each entry, and then of the tail: (tokens, k + 1)."""
    logp = entries.logp if rest == "ignore" else entries.logp.masked_fill(~entries.is_first, -math.inf)
    tail = logp.new_full((len(logp), 1), -math.inf)
    if rest == "renormalize":
        logp = logp.log_softmax(1)
    elif rest == "tail":
        top, column = logp.max(1, keepdim=True)  # handled separately, because 1 - exp(top) would cancel
        mass = -top.expm1() - logp.exp().scatter_(1, column, 0).sum(1, keepdim=True)
        # Rounding can make the mass negative, or positive although no class is left for the tail.
        has_tail = entries.is_first.sum(1, keepdim=True) < vocabulary
        tail = torch.where(has_tail, mass.clamp_(min=0).log_(), tail)
    return torch.cat((logp, tail), 1)


def distil(
    logits: Tensor,
    transform: LogitTransform,
    entries: TeacherEntries,
    counted: Tensor,
    rest: str,
    weights: Tensor | None,
) -> Tensor:
    """Each token's loss. With `weights`, it overwrites the logits with the gradient of Σ weights * losses.

    `rest` says how the classes without an id are treated: "ignore", "renormalize" or "tail".
    """
    classes, k = entries.classes, entries.classes.shape[1]
    labels = torch.where(counted, classes[:, 0], -1)
    z, slope = logits_at(logits, transform, classes)
    z.masked_fill_(~entries.is_first, -math.inf)
    if rest == "renormalize":
        shift, tail_sum = torch.full_like(z[:, :1], -math.inf), torch.ones_like(z[:, :1])
    else:
        shift, tail_sum = _tail_statistics(logits, transform, classes, labels)
    relative = torch.cat((z, shift), 1)
    # First, or adding log(tail_sum) to a large logit would round its digits away.
    relative -= relative.amax(1, keepdim=True)
    relative[:, k:] += tail_sum.log()
    log_q = relative.log_softmax(1)

    buckets = torch.nn.functional.pad(entries.buckets, (0, 1), value=k)
    log_p = _teacher_log_probs(entries, rest, logits.shape[1])
    terms, minus_p, _ = pointwise(log_q.gather(1, buckets), log_p, DivergenceSpec("log_kl"))
    if weights is not None:
        q, minus_mass = log_q.exp(), sum_by_slot(buckets, minus_p)
        dz = fix_dominant_class(minus_mass - q * minus_mass.sum(1, keepdim=True), q) * weights[:, None]
        if rest == "renormalize":
            logits.zero_()
        else:
            shift = shift.masked_fill(shift.isinf(), 0)
            coefs = torch.cat((shift, dz[:, k:] / tail_sum, torch.zeros_like(z[:, :1]).expand(-1, 2)), 1)
            backend("cross_entropy", logits).gradient(logits, transform, labels, coefs, TermOptions(), logits)
        dz_at_ids = torch.where(counted[:, None], (dz[:, :k] * slope).gather(1, entries.buckets), 0)
        logits.scatter_(1, classes, dz_at_ids.to(logits.dtype))
    losses = terms.sum(1)
    if rest == "ignore":
        return losses
    # Between two whole distributions, only rounding can make a KL negative. The teacher's is whole unless it
    # lists every class, which leaves no tail for the mass that it lacks.
    if k < logits.shape[1]:
        return losses.clamp_(min=0)
    return torch.where(log_p.exp().sum(1) > 1 - 1e-5, losses.clamp(min=0), losses)
