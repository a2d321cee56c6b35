"""The sums over a row of logits from which its entropy and its mean follow, in plain PyTorch.

A token's *moments* are five numbers. With d = z - shift, for a shift that keeps exp(d) in range:

    0  shift
    1  Σ exp(d)
    2  Σ d exp(d)
    3  Σ z
    4  1 if its label is the argmax, and else 0
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from ...logits.reference import LogitTransform, times_exp, transform_logits

#: Temporary bytes for each logit: cross entropy's 8, and two more fp32 copies for d exp(d).
WORKING_BYTES = 16


class Moments(NamedTuple):
    values: Tensor  # (tokens, 5), contiguous
    entropy: bool  # whether Σ d exp(d) is wanted; it is arbitrary otherwise
    mean: bool  # whether Σ z is wanted


def fill_moments(logits: Tensor, transform: LogitTransform, labels: Tensor, moments: Moments) -> None:
    """Fills Σ d exp(d) and Σ z, given the shift. They are arbitrary for a token with a negative label."""
    z, _ = transform_logits(logits, transform)
    moments.values[:, 3] = z.sum(1)
    if moments.entropy:
        moments.values[:, 2] = times_exp(z.sub_(moments.values[:, :1])).sum(1)
