"""The sums over a row of logits from which its entropy and its mean follow.

A token's `moments` are five numbers, with d = z - shift for a shift near the largest logit:

    shift        Σ exp(d)        Σ d exp(d)        Σ z        whether its label is the arg max
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from ...logits.reference import LogitTransform, transformed

#: As cross entropy's, and two more copies for d exp(d).
WORKING_BYTES = 16


class Moments(NamedTuple):
    values: Tensor  # (tokens, 5), dense
    entropy: bool  # whether the third is wanted; it is arbitrary otherwise
    mean: bool  # the same for the fourth


def add_up(logits: Tensor, transform: LogitTransform, labels: Tensor, moments: Moments) -> None:
    """Fill the third and the fourth, given the first. They are arbitrary where the label is negative."""
    z, _ = transformed(logits, transform)
    moments.values[:, 3] = z.sum(1)
    if moments.entropy:
        moments.values[:, 2] = times_exp(z.sub_(moments.values[:, :1])).sum(1)


def times_exp(d: Tensor) -> Tensor:
    """d exp(d), which is 0 at -inf, in the place of d."""
    return d.clamp_(min=-1e4).mul_(d.exp())
