"""One chunk's work for `linear_topk_kl_div`: a KL divergence over k + 1 buckets, and its gradient.

A token has a bucket for each of its ids, and a last one, the tail, for all other classes together. The tail's
logit is their log-sum-exp. With q the softmax over the buckets and m the teacher's mass in each, the gradient
with respect to a bucket's logit is q Σ m - m. A class in the tail gets its share of the tail's.

The tail is summed by itself, by cross entropy's statistics with holes at the ids. As 1 - Σ q it would cancel.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ....core.dispatch import backend
from ....core.tensors import wide_dtype
from ...cross_entropy.reference import Options, Tokens
from ...divergence.reference import Measure, pointwise
from ...logits.reference import LogitTransform, balanced, picked, summed_by_slot


class Entries(NamedTuple):
    """A teacher's k entries for each token, sorted by id. Repeats share their first entry's bucket."""

    classes: Tensor  # padding has the token's first class
    buckets: Tensor
    distinct: Tensor  # whether an entry is the first of its id, and no padding
    logp: Tensor  # -inf for padding

    @staticmethod
    def of(ids: Tensor, logp: Tensor, vocabulary: int) -> Entries:
        """Padding has the id `vocabulary`."""
        ids, order = ids.sort(stable=True)
        padding = ids == vocabulary
        buckets = torch.searchsorted(ids, ids).masked_fill_(padding, 0)
        distinct = (buckets == torch.arange(ids.shape[1], device=ids.device)) & ~padding
        classes = ids.gather(1, buckets).clamp_(max=vocabulary - 1)
        return Entries(classes, buckets, distinct, logp.gather(1, order).masked_fill_(padding, -math.inf))


def _tail(
    logits: Tensor, transform: LogitTransform, classes: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """The tail's largest logit, and its Σ exp(z - that), as columns. An empty tail has -inf and 1."""
    logits.scatter_(1, classes, -math.inf)
    weights = logits.new_zeros((len(labels), 3), dtype=wide_dtype(logits.dtype))
    weights[:, 0] = 1  # makes the slope `soft` the reciprocal of the sum
    tokens = Tokens(labels, weights, torch.empty_like(weights), weights.new_empty((len(labels), 4)), None)
    backend("cross_entropy", logits).statistics(logits, transform, tokens, Options(holes=True))
    shift, soft = tokens.slopes[:, :1], tokens.slopes[:, 1:2]
    empty = shift < -1e38
    return shift.masked_fill(empty, -math.inf), soft.reciprocal().masked_fill_(empty, 1)


def _teacher(entries: Entries, rest: str, vocabulary: int) -> Tensor:
    """The log-probability of each entry, and then of the tail."""
    logp = entries.logp if rest == "ignore" else entries.logp.masked_fill(~entries.distinct, -math.inf)
    tail = logp.new_full((len(logp), 1), -math.inf)
    if rest == "renormalize":
        logp = logp.log_softmax(1)
    elif rest == "tail":
        top, column = logp.max(1, keepdim=True)  # apart, because 1 - exp(top) would lose its digits
        mass = -top.expm1() - logp.exp().scatter_(1, column, 0).sum(1, keepdim=True)
        # Rounding can leave less than nothing, or something where no class is left.
        left = entries.distinct.sum(1, keepdim=True) < vocabulary
        tail = torch.where(left, mass.clamp_(min=0).log_(), tail)
    return torch.cat((logp, tail), 1)


def distil(
    logits: Tensor,
    transform: LogitTransform,
    entries: Entries,
    counted: Tensor,
    rest: str,
    weights: Tensor | None,
) -> Tensor:
    """Each token's loss. With `weights`, the logits are overwritten by the gradient of Σ weights * losses.

    `rest` says what becomes of the classes without an id: "ignore", "renormalize" or "tail".
    """
    classes, k = entries.classes, entries.classes.shape[1]
    labels = torch.where(counted, classes[:, 0], -1)
    z, slope = picked(logits, transform, classes)
    z.masked_fill_(~entries.distinct, -math.inf)
    if rest == "renormalize":
        shift, total = torch.full_like(z[:, :1], -math.inf), torch.ones_like(z[:, :1])
    else:
        shift, total = _tail(logits, transform, classes, labels)
    relative = torch.cat((z, shift), 1)
    relative -= relative.amax(1, keepdim=True)  # first, or a large logit would round the sum's digits away
    relative[:, k:] += total.log()
    log_q = relative.log_softmax(1)

    buckets = torch.nn.functional.pad(entries.buckets, (0, 1), value=k)
    log_p = _teacher(entries, rest, logits.shape[1])
    terms, minus_p, _ = pointwise(log_q.gather(1, buckets), log_p, Measure("log_kl"))
    if weights is not None:
        q, minus_mass = log_q.exp(), summed_by_slot(buckets, minus_p)
        dz = balanced(minus_mass - q * minus_mass.sum(1, keepdim=True), q) * weights[:, None]
        if rest == "renormalize":
            logits.zero_()
        else:
            shift = shift.masked_fill(shift.isinf(), 0)
            slopes = torch.cat((shift, dz[:, k:] / total, torch.zeros_like(z[:, :1]).expand(-1, 2)), 1)
            backend("cross_entropy", logits).gradient(logits, transform, labels, slopes, Options(), logits)
        own = torch.where(counted[:, None], (dz[:, :k] * slope).gather(1, entries.buckets), 0)
        logits.scatter_(1, classes, own.to(logits.dtype))
    return (
        terms.sum(1) if rest == "ignore" else terms.sum(1).clamp_(min=0)
    )  # only rounding makes a KL negative
