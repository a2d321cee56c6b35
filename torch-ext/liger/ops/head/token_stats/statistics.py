"""One chunk's work for `token_stats`: its tokens' statistics, or the gradient of their weighted sum.

With p = softmax(z), d = z - shift and H the entropy, the gradients with respect to z are

    logp: [label] - p        lse: p        H: -p (d - Σ p d)        mean: 1 / vocabulary

so their weighted sum is cross entropy's gradient under other slopes, plus a multiple of d exp(d).
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....core.dispatch import backend
from ...cross_entropy.reference import Options, Tokens
from ...logits.reference import LogitTransform, picked, summed_by_slot
from .reference import Moments, times_exp


class Upstream(NamedTuple):
    """The incoming gradients, a row for each token. None stands for zeros."""

    logp: Tensor | None
    lse: Tensor | None = None
    entropy: Tensor | None = None
    mean_logit: Tensor | None = None
    scores: Tensor | None = None

    def logp_alone(self) -> bool:
        return self.logp is not None and all(other is None for other in self[1:])


def measure(logits: Tensor, transform: LogitTransform, tokens: Tokens, moments: Moments) -> None:
    """Fill `tokens` and `moments`. The tokens' weights are 1, so their slope `soft` is 1 / Σ exp(d)."""
    backend("cross_entropy", logits).statistics(logits, transform, tokens, Options())
    moments.values[:, 0], moments.values[:, 1] = tokens.slopes[:, 0], 1 / tokens.slopes[:, 1]
    if tokens.predicted is not None:
        moments.values[:, 4] = tokens.predicted == tokens.labels
    if moments.entropy or moments.mean:
        backend("head.token_stats", logits).add_up(logits, transform, tokens.labels, moments)


def label_the_likeliest(logits: Tensor, transform: LogitTransform, tokens: Tokens, ids: Tensor) -> None:
    """For tokens that have only `ids`. A probability near 1 keeps its digits in the label's place alone."""
    likeliest = ids.gather(1, picked(logits, transform, ids)[0].argmax(1, keepdim=True))[:, 0]
    tokens.labels.copy_(likeliest.masked_fill_(tokens.labels < 0, -1))


def scores_at(
    logits: Tensor, transform: LogitTransform, tokens: Tokens, moments: Tensor, ids: Tensor
) -> Tensor:
    """The log-probabilities of the classes `ids`, (tokens, k), once `measure` has seen the logits."""
    scores = (picked(logits, transform, ids)[0] - moments[:, :1]) - moments[:, 1:2].log()
    return torch.where(ids == tokens.labels[:, None], -tokens.terms[:, :1].clamp(min=0), scores)


def _summed_by_id(ids: Tensor, values: Tensor) -> Tensor:
    """Each entry becomes the sum over those of its row that have its id."""
    slots = torch.searchsorted(ids.sort().values, ids.contiguous())
    return summed_by_slot(slots, values).gather(1, slots)


def slopes_for(
    shift: Tensor,
    reciprocal: Tensor,
    minus_others: Tensor,
    loss: Tensor,
    tilted: Tensor,
    g: Upstream,
    classes: int,
) -> tuple[Any, ...]:
    """Each token's four slopes and its tilt, from 1 / Σ exp(d), p[label] - 1, -logp and Σ d exp(d)."""
    zeros = torch.zeros_like(shift)
    nll = zeros if g.logp is None else -g.logp
    pull = zeros if g.lse is None else g.lse
    if g.scores is not None:
        pull = pull - g.scores.sum(1)
    if g.entropy is not None:
        pull = pull + g.entropy * tilted * reciprocal
    tilts = None if g.entropy is None else -g.entropy * reciprocal
    flat = zeros if g.mean_logit is None else g.mean_logit / -classes
    return shift, (nll + pull) * reciprocal, nll * minus_others + pull * (-loss).exp(), flat, tilts


def slopes_from(summary: Tensor, counted: Tensor, g: Upstream, classes: int) -> Tensor:
    """The same as one matrix, from the `summary` that forward kept: shift, Σ exp(d), Σ d exp(d), -logp."""
    shift, total, tilted, loss = summary.unbind(1)
    _, soft, hard, flat, tilts = slopes_for(shift, 1 / total, (-loss).expm1(), loss, tilted, g, classes)
    slopes = torch.stack((soft, hard, flat, torch.zeros_like(shift) if tilts is None else tilts), 1)
    return torch.cat((shift[:, None], torch.where(counted[:, None], slopes, 0)), 1)


def differentiate(
    logits: Tensor,
    transform: LogitTransform,
    tokens: Tokens,
    moments: Tensor,
    ids: Tensor | None,
    g: Upstream,
) -> None:
    """Overwrite the logits, which `measure` has seen, with their gradient."""
    if ids is not None and g.scores is not None:  # the label's own formula does not cancel
        at_label = ids == tokens.labels[:, None]
        own = g.scores.masked_fill(~at_label, 0).sum(1)
        g = g._replace(logp=own if g.logp is None else g.logp + own, scores=g.scores.masked_fill(at_label, 0))
    known: Any = (*tokens.slopes.unbind(1)[:3], tokens.terms[:, 0], moments[:, 2])
    shift, soft, hard, flat, tilts = slopes_for(*known, g=g, classes=logits.shape[1])  # type: ignore[misc]

    exact = None
    if ids is not None and g.scores is not None:
        # A likely class's two parts nearly cancel, so they are added before they are rounded.
        z, slope = picked(logits, transform, ids)
        d = z - moments[:, :1]
        exact = torch.where(ids == tokens.labels[:, None], hard[:, None], soft[:, None] * d.exp())
        exact = exact + _summed_by_id(ids, g.scores) - flat[:, None]
        exact = (exact if tilts is None else exact + tilts[:, None] * times_exp(d)) * slope

    slopes, o = torch.stack((shift, soft, hard, flat), 1), Options(smooth=g.mean_logit is not None)
    backend("cross_entropy", logits).gradient(logits, transform, tokens.labels, slopes, o, logits, tilts)
    if ids is not None and exact is not None:
        logits.scatter_(1, ids, exact.masked_fill(tokens.labels[:, None] < 0, 0).to(logits.dtype))
