"""REINFORCE on tokens from a sampler q that is not quite the policy p, with the expected score taken out.

Under q the score ∇ log p has a mean that is not 0, which drifts the policy whatever the reward. The
sampler reports only its likeliest classes, so the rest of q is taken to be a multiple of p.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..core import checks

_DUAL_CLIP = 3.0


class ISCorrection(NamedTuple):
    """A token's importance weight: its ratio p / q from `low` to `high`, and beyond those 0 or the bound.

    `outside` is "drop" or "clamp". With `sign="ppo"` the band is (0, high] for an advantage of 0 or more,
    and [low, 3] for a negative one.
    """

    low: float = 0.0
    high: float = math.inf
    outside: str = "drop"
    sign: str = "both"

    def check(self) -> ISCorrection:
        checks.number("high", self.high, checks.number("low", self.low, 0))
        checks.one_of("outside", self.outside, ("drop", "clamp"))
        checks.one_of("sign", self.sign, ("both", "ppo"))
        return self


def _weighted(q: Tensor, p: Tensor, advantages: Tensor, c: ISCorrection | None) -> Tensor:
    """q times the importance weight at p / q."""
    if c is None:
        return q
    low, high = c.low * q, c.high * q if c.high < math.inf else torch.full_like(q, math.inf)
    inside = (low <= p) & (p <= high)
    if c.sign == "ppo":
        inside = torch.where(advantages >= 0, p <= high, (low <= p) & (p <= _DUAL_CLIP * q))
    return torch.where(inside, p, p.clamp(low, high) if c.outside == "clamp" else 0)


class Sample(NamedTuple):
    """Each is (sequences, tokens, 1), and those of the sampler's likeliest classes (sequences, tokens, k)."""

    logp: Tensor
    entropy: Tensor
    advantages: Tensor
    logq: Tensor
    top_logp: Tensor
    top_logq: Tensor
    present: Tensor  # whether a slot holds a class


def score_centering(
    s: Sample, centered: bool, correction: ISCorrection | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's loss, its KL(q ‖ p) with the unreported classes as one, and its importance weight."""
    top_logp, ones = s.top_logp.detach(), torch.ones_like(s.entropy)
    p, q = top_logp.exp() * s.present, s.top_logq.exp() * s.present
    weight = _weighted(ones, (s.logp.detach() - s.logq).clamp(-20, 20).exp(), s.advantages, correction)
    rest = 1 - q.sum(-1, keepdim=True)
    multiple = rest.clamp(min=0) / (1 - p.sum(-1, keepdim=True)).clamp(min=eps)
    kl = torch.where(q > 0, q * (s.top_logq - top_logp), 0).sum(-1, keepdim=True)
    kl = kl + rest * multiple.clamp(min=1e-9).log()

    score = weight * s.logp
    if centered:
        # The weighted q is `tail` times p, plus an excess at the reported classes. p's own score has mean 0.
        tail = _weighted(multiple, ones, s.advantages, correction)
        excess = _weighted(q, p, s.advantages, correction) - tail * p
        score = score - ((excess * s.top_logp).sum(-1, keepdim=True) - tail * s.entropy)
    return -s.advantages * score, kl, weight
