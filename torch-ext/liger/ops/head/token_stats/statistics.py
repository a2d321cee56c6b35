"""The step of `token_stats`: a chunk's statistics, or the gradient of their weighted sum.

With p = softmax(z) and d = z - shift, the gradients with respect to z are

    logp        [label] - p
    lse         p
    entropy     -p (d - Σ p d)
    mean_logit  1 / vocabulary

So their weighted sum has the form of cross entropy's gradient, with other coefs, plus a multiple of d exp(d).
A *score* is the log-probability of one of the extra classes `ids`, which differentiates like `logp`.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ....core.dispatch import backend
from ...cross_entropy.reference import TermOptions, TokenBuffers
from ...logits.reference import LogitTransform, logits_at, sum_by_slot, times_exp
from .reference import Moments


class UpstreamGradients(NamedTuple):
    """The gradients that backward receives, with a row for each token. None stands for zeros."""

    logp: Tensor | None
    lse: Tensor | None = None
    entropy: Tensor | None = None
    mean_logit: Tensor | None = None
    scores: Tensor | None = None

    def only_logp(self) -> bool:
        return self.logp is not None and all(other is None for other in self[1:])


class GradientCoefs(NamedTuple):
    """Each token's coefficients of dz, as `ops/cross_entropy/reference.py` defines them."""

    shift: Tensor
    exp_coef: Tensor
    label_grad: Tensor
    uniform_coef: Tensor
    entropy_coef: Tensor | None


def fill_statistics(
    logits: Tensor, transform: LogitTransform, tokens: TokenBuffers, moments: Moments
) -> None:
    """Fills `tokens` and `moments`. The tokens' weights are 1, so their exp_coef is 1 / Σ exp(d)."""
    backend("cross_entropy", logits).statistics(logits, transform, tokens, TermOptions())
    moments.values[:, 0], moments.values[:, 1] = tokens.coefs[:, 0], 1 / tokens.coefs[:, 1]
    if tokens.predicted is not None:
        moments.values[:, 4] = tokens.predicted == tokens.labels
    if moments.entropy or moments.mean:
        backend("head.token_stats", logits).fill_moments(logits, transform, tokens.labels, moments)


def relabel_to_likeliest(
    logits: Tensor, transform: LogitTransform, tokens: TokenBuffers, ids: Tensor
) -> None:
    """For tokens that have `ids` but no target: makes the likeliest id the label.

    Only the label's formula keeps the digits of a probability near 1.
    """
    likeliest = ids.gather(1, logits_at(logits, transform, ids)[0].argmax(1, keepdim=True))[:, 0]
    tokens.labels.copy_(likeliest.masked_fill_(tokens.labels < 0, -1))


def scores_at(
    logits: Tensor, transform: LogitTransform, tokens: TokenBuffers, moments: Tensor, ids: Tensor
) -> Tensor:
    """The log-probabilities of the classes `ids`, (tokens, k). Call it after `fill_statistics`."""
    scores = (logits_at(logits, transform, ids)[0] - moments[:, :1]) - moments[:, 1:2].log()
    return torch.where(ids == tokens.labels[:, None], -tokens.terms[:, :1].clamp(min=0), scores)


def _sum_by_id(ids: Tensor, values: Tensor) -> Tensor:
    """Replaces each value by the sum of those in its row that have the same id."""
    slots = torch.searchsorted(ids.sort().values, ids.contiguous())
    return sum_by_slot(slots, values).gather(1, slots)


def gradient_coefs(
    shift: Tensor,
    inv_sum: Tensor,
    p_minus_one: Tensor,
    loss: Tensor,
    sum_d_exp: Tensor,
    g: UpstreamGradients,
    vocabulary: int,
) -> GradientCoefs:
    """The coefs for these upstream gradients. `inv_sum` is 1 / Σ exp(d), and `loss` is -logp.

    `p_minus_one` is the label's probability minus 1, computed without cancellation.
    """
    zeros = torch.zeros_like(shift)
    nll_weight = zeros if g.logp is None else -g.logp
    lse_weight = zeros if g.lse is None else g.lse
    if g.scores is not None:
        lse_weight = lse_weight - g.scores.sum(1)
    if g.entropy is not None:
        lse_weight = lse_weight + g.entropy * sum_d_exp * inv_sum
    entropy_coef = None if g.entropy is None else -g.entropy * inv_sum
    uniform_coef = zeros if g.mean_logit is None else g.mean_logit / -vocabulary
    exp_coef = (nll_weight + lse_weight) * inv_sum
    label_grad = nll_weight * p_minus_one + lse_weight * (-loss).exp()
    return GradientCoefs(shift, exp_coef, label_grad, uniform_coef, entropy_coef)


def coefs_from_summary(summary: Tensor, counted: Tensor, g: UpstreamGradients, vocabulary: int) -> Tensor:
    """`gradient_coefs` as one (tokens, 5) matrix, from the `summary` that forward saved."""
    shift, sum_exp, sum_d_exp, loss = summary.unbind(1)
    _, exp_coef, label_grad, uniform_coef, entropy_coef = gradient_coefs(
        shift, 1 / sum_exp, (-loss).expm1(), loss, sum_d_exp, g, vocabulary
    )
    coefs = torch.stack(
        (
            exp_coef,
            label_grad,
            uniform_coef,
            torch.zeros_like(shift) if entropy_coef is None else entropy_coef,
        ),
        1,
    )
    return torch.cat((shift[:, None], torch.where(counted[:, None], coefs, 0)), 1)


def differentiate(
    logits: Tensor,
    transform: LogitTransform,
    tokens: TokenBuffers,
    moments: Tensor,
    ids: Tensor | None,
    g: UpstreamGradients,
) -> None:
    """Overwrites the logits with their gradient. Call it after `fill_statistics`."""
    # A score at the label joins `logp`, whose formula does not cancel.
    if ids is not None and g.scores is not None:
        at_label = ids == tokens.labels[:, None]
        label_upstream = g.scores.masked_fill(~at_label, 0).sum(1)
        g = g._replace(
            logp=label_upstream if g.logp is None else g.logp + label_upstream,
            scores=g.scores.masked_fill(at_label, 0),
        )
    shift, inv_sum, p_minus_one, _ = tokens.coefs.unbind(1)  # what the coefs are for a weight of 1
    shift, exp_coef, label_grad, uniform_coef, entropy_coef = gradient_coefs(
        shift, inv_sum, p_minus_one, tokens.terms[:, 0], moments[:, 2], g, logits.shape[1]
    )

    dz_at_ids = None
    if ids is not None and g.scores is not None:
        # For a likely id, the softmax's part and the score's own nearly cancel. So they are added here in
        # fp32, before anything is rounded to the logits' dtype.
        z, slope = logits_at(logits, transform, ids)
        d = z - moments[:, :1]
        dz_at_ids = torch.where(
            ids == tokens.labels[:, None], label_grad[:, None], exp_coef[:, None] * d.exp()
        )
        dz_at_ids = dz_at_ids + _sum_by_id(ids, g.scores) - uniform_coef[:, None]
        dz_at_ids = (
            dz_at_ids if entropy_coef is None else dz_at_ids + entropy_coef[:, None] * times_exp(d)
        ) * slope

    coefs, options = (
        torch.stack((shift, exp_coef, label_grad, uniform_coef), 1),
        TermOptions(smooth=g.mean_logit is not None),
    )
    backend("cross_entropy", logits).gradient(
        logits, transform, tokens.labels, coefs, options, logits, entropy_coef
    )
    if ids is not None and dz_at_ids is not None:
        logits.scatter_(1, ids, dz_at_ids.masked_fill(tokens.labels[:, None] < 0, 0).to(logits.dtype))
