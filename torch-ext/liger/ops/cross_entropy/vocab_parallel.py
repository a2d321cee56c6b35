"""Vocabulary-parallel cross entropy: the terms and coefs of `reference.py` when each rank has only a shard.

Each rank runs the ordinary `statistics` on its own logits. Four numbers for each token then cross the ranks,
and a fifth for the argmax. The ordinary `gradient` kernel follows, with no further collective.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ...core.dispatch import backend
from ..logits.reference import LogitTransform
from ..logits.sharded import VocabularyShard, merge_logsumexp
from .reference import TermOptions, TokenBuffers


def local_options(shard: VocabularyShard, options: TermOptions) -> TermOptions:
    """The options for the kernels, which see only this rank's classes."""
    weight = options.class_weight
    return TermOptions(None if weight is None else weight.narrow(0, shard.start, shard.size), options.smooth)


def statistics(
    shard: VocabularyShard, logits: Tensor, transform: LogitTransform, tokens: TokenBuffers,
    options: TermOptions,
) -> Tensor:  # fmt: skip
    """Fills the outputs in `tokens`. Returns the local labels, with which this rank computes its gradient."""
    labels = shard.local_labels(tokens.labels)
    unit_weights = torch.zeros_like(tokens.weights)
    unit_weights[:, 0] = 1  # makes exp_coef equal 1 / Σ exp(z - shift)
    local_tokens = tokens._replace(labels=labels, weights=unit_weights)
    backend("cross_entropy", logits).statistics(
        logits, transform, local_tokens, local_options(shard, options)
    )

    shift, inv_sum = tokens.coefs[:, 0], tokens.coefs[:, 1]
    masked = (shift < -1e38) & ~inv_sum.isfinite()  # all of this rank's logits are -inf
    local_nll = tokens.terms[:, 0].masked_fill(masked, math.inf)
    smoothing = tokens.terms[:, 1].masked_fill(masked, math.inf) if options.smooth else tokens.terms[:, 1]
    log_sum = -inv_sum.masked_fill(masked, 1).log()
    argmax = () if tokens.predicted is None else ((tokens.predicted + shard.start).to(shift.dtype),)
    shifts, log_sums, local_nlls, smoothings, *argmaxes = shard.all_gather(
        shift.masked_fill(masked, -math.inf), log_sum, local_nll, smoothing, *argmax
    )

    lse, log_shares, leader = merge_logsumexp(shifts, log_sums)
    nll = shard.from_owner(local_nlls - log_shares, tokens.labels)
    if options.smooth:
        weight = shift.new_ones(shard.vocabulary) if options.class_weight is None else options.class_weight
        class_sums = torch.stack([part.sum() for part in weight.split(shard.full_size)])
        smoothing, class_sum = (smoothings - class_sums[:, None] * log_shares).sum(0), class_sums.sum()
    else:
        class_sum = shift.new_zeros(())

    probability = (-nll).exp()
    factor = probability[:, None] if options.by_probability else 1
    nll_weight, uniform_coef, z_loss_weight = (factor * tokens.weights).unbind(1)
    lse_weight = uniform_coef * class_sum + lse * (2 * z_loss_weight)
    local_softmax_weight = (nll_weight + lse_weight) * log_shares[shard.rank].exp()
    exp_coef = local_softmax_weight * inv_sum.masked_fill(masked, 0)
    # On a rank that does not own the label, class 0 stands in for it and must get an ordinary gradient.
    label_grad = torch.where(
        shard.owns(tokens.labels),
        lse_weight * probability + nll_weight * (-nll).expm1(),
        local_softmax_weight * (-local_nll).exp(),
    )
    squared = lse.square().clamp(max=torch.finfo(lse.dtype).max)  # finite, so a weight of 0 gives 0
    tokens.terms.copy_(factor * torch.stack((nll, smoothing, squared), 1))
    tokens.coefs.copy_(torch.stack((shift.masked_fill(masked, 0), exp_coef, label_grad, uniform_coef), 1))
    if tokens.predicted is not None:
        tokens.predicted.copy_(argmaxes[0].gather(0, leader)[0])
    return labels
