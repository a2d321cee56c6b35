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
from ...logits.reference import LogitTransform, transformed
from .reference import Moments, times_exp


class Upstream(NamedTuple):
    """The incoming gradients, a row for each token. None stands for zeros."""

    logp: Tensor | None
    lse: Tensor | None
    entropy: Tensor | None
    mean_logit: Tensor | None
    scores: Tensor | None

    def logp_alone(self) -> bool:
        return self.logp is not None and all(other is None for other in self[1:])


def measure(logits: Tensor, transform: LogitTransform, tokens: Tokens, moments: Moments) -> None:
    """Fill `tokens` and `moments`. The tokens' weights are 1, so their slope `soft` is 1 / Σ exp(d)."""
    backend("cross_entropy", logits).statistics(logits, transform, tokens, Options())
    moments.values[:, 0], moments.values[:, 1] = tokens.slopes[:, 0], 1 / tokens.slopes[:, 1]
    if tokens.predicted is not None:
        moments.values[:, 4] = tokens.predicted == tokens.labels
    if moments.entropy or moments.mean:
        backend("head.token_stats", logits).add_up(logits, transform, moments)


def picked(
    logits: Tensor, transform: LogitTransform, ids: Tensor, moments: Tensor
) -> tuple[Tensor, Tensor | float]:
    """d at the classes `ids`, (tokens, k), and the slope of the logits there."""
    raw = logits.gather(1, ids).to(moments.dtype)
    z, slope = transformed(
        raw if transform.bias is None else raw + transform.bias[ids], transform._replace(bias=None)
    )
    return z - moments[:, :1], slope


def _summed_by_id(ids: Tensor, values: Tensor) -> Tensor:
    """Each entry becomes the sum over those of its row that have its id."""
    slots = torch.searchsorted(ids.sort().values, ids.contiguous())
    return torch.zeros_like(values).scatter_add_(1, slots, values).gather(1, slots)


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
    known: Any = (*tokens.slopes.unbind(1)[:3], tokens.terms[:, 0], moments[:, 2])
    shift, soft, hard, flat, tilts = slopes_for(*known, g=g, classes=logits.shape[1])  # type: ignore[misc]

    exact = None
    if ids is not None and g.scores is not None:
        # A likely class's two parts nearly cancel, so they are added before they are rounded.
        d, slope = picked(logits, transform, ids, moments)
        exact = torch.where(ids == tokens.labels[:, None], hard[:, None], soft[:, None] * d.exp())
        exact = exact + _summed_by_id(ids, g.scores) - flat[:, None]
        exact = (exact if tilts is None else exact + tilts[:, None] * times_exp(d)) * slope

    slopes, o = torch.stack((shift, soft, hard, flat), 1), Options(smooth=g.mean_logit is not None)
    backend("cross_entropy", logits).gradient(logits, transform, tokens.labels, slopes, o, logits, tilts)
    if ids is not None and exact is not None:
        logits.scatter_(1, ids, exact.masked_fill(tokens.labels[:, None] < 0, 0).to(logits.dtype))
