"""The terms of cross entropy and their gradient, over rows of logits.

With logits z and lse = log Σ exp(z), a token has three terms:

    lse - z[label]        Σ class_weight * (lse - z)        lse²

Its loss is their weighted sum. Class weights, smoothing, z-loss, token weights and the reduction
all end up in those three weights, so the kernels know nothing else about them.

Four numbers, the token's `slopes`, then give the gradient with respect to z. It is
soft * exp(z - shift) - flat * class_weight, with `hard` for the first product at the label.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..head.token_stats.reference import times_exp
from ..logits.reference import LogitTransform, transformed

#: Bytes that a logit takes beside its slot in a head's scratch buffer: a copy and a slope, in fp32.
WORKING_BYTES = 8


class Options(NamedTuple):
    class_weight: Tensor | None = None  # fp32, dense
    smooth: bool = False  # whether the second term is wanted; it is 0 otherwise
    by_probability: bool = False  # multiply the terms by the label's probability, taken as a constant
    holes: bool = False  # a raw logit of -inf leaves its class out, whatever the transform; the label is one


class Tokens(NamedTuple):
    """One dense row for each token. The outputs of an ignored token are arbitrary."""

    labels: Tensor  # int64; -1 for an ignored token, whose gradient is 0
    weights: Tensor  # (tokens, 3): the gradient is that of Σ weights * terms
    terms: Tensor  # (tokens, 3), written
    slopes: Tensor  # (tokens, 4), written: shift, soft, hard, flat
    predicted: Tensor | None  # the arg max, written


def _class_weight(z: Tensor, o: Options) -> Tensor:
    return z.new_ones(z.shape[1]) if o.class_weight is None else o.class_weight


def statistics(logits: Tensor, transform: LogitTransform, tokens: Tokens, o: Options) -> None:
    """Fill the outputs in `tokens`."""
    z, _ = transformed(logits, transform)
    if o.holes:
        z.masked_fill_(logits == -math.inf, -math.inf)
    label = tokens.labels.clamp(min=0)[:, None]
    picked = z.gather(1, label)
    peak, best = z.max(1, keepdim=True)
    if tokens.predicted is not None:
        tokens.predicted.copy_(best[:, 0])
    class_weight = _class_weight(z, o)
    class_total = class_weight.sum()
    z -= peak
    class_dot = z @ class_weight[:, None] if o.smooth else None

    own = z.exp_().gather(1, label)
    others = z.scatter_(1, label, 0).sum(1, keepdim=True)
    total = others + own
    log_total = total.log() + (others - (total - own)) / total  # what the sum rounded away
    lse = peak + log_total
    factor = own / total if o.by_probability else 1
    spread = torch.zeros_like(lse) if class_dot is None else class_total * log_total - class_dot
    squared = lse.square().clamp(max=torch.finfo(lse.dtype).max)  # finite, for a weight of 0
    tokens.terms.copy_(factor * torch.cat((peak - picked + log_total, spread, squared), 1))

    nll, flat, square = (factor * tokens.weights).split(1, 1)
    pull = flat * class_total + lse * (2 * square)
    torch.cat((peak, (nll + pull) / total, (pull * own - nll * others) / total, flat), 1, out=tokens.slopes)


def label_gradient(z: Tensor, labels: Tensor, slopes: Tensor) -> Tensor:
    """The gradient with respect to z, without the flat part, in the place of z."""
    shift, soft, hard, _ = slopes.split(1, 1)
    return z.sub_(shift).exp_().mul_(soft).scatter_(1, labels.clamp(min=0)[:, None], hard)


def gradient(
    logits: Tensor,
    transform: LogitTransform,
    labels: Tensor,
    slopes: Tensor,
    o: Options,
    out: Tensor,
    tilts: Tensor | None = None,
) -> None:
    """`out` may be `logits`. `tilts` adds that multiple of d exp(d), with d = z - shift, for an entropy."""
    z, slope = transformed(logits, transform)
    tilted = None if tilts is None else times_exp(z - slopes[:, :1]).mul_(tilts[:, None])
    dz = label_gradient(z, labels, slopes)
    if tilted is not None:
        dz += tilted
    if o.smooth:
        dz.addcmul_(slopes[:, 3:], _class_weight(z, o), value=-1)
    out.copy_(dz.mul_(slope).masked_fill_(labels[:, None] < 0, 0).view(out.shape))
