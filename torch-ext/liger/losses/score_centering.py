"""Score centring: REINFORCE on tokens from a sampler q, such as an inference engine, that is not quite p.

Under the policy p, the score ∇ log p has mean 0. Under q it does not, which makes the policy drift whatever
the reward is. This loss subtracts that mean. The sampler reports only its top k classes, so on all other
classes q is taken to be a multiple of p.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..core import checks

#: Dual-clip PPO's upper bound on the ratio of a token with a negative advantage.
_DUAL_CLIP = 3.0


class ISCorrection(NamedTuple):
    """An importance-sampling correction: a token's weight is its ratio p / q, in a band from `low` to `high`.

    Beyond the band the weight is 0 with `outside="drop"`, and the nearer bound with "clamp".
    With `sign="ppo"` the band is (0, high] for an advantage of 0 or more, and [low, 3] for a negative one.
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


def _weighted(q: Tensor, p: Tensor, advantages: Tensor, correction: ISCorrection | None) -> Tensor:
    """q times the importance weight of the ratio p / q, without dividing by q."""
    if correction is None:
        return q
    low = correction.low * q
    high = correction.high * q if correction.high < math.inf else torch.full_like(q, math.inf)
    inside = (low <= p) & (p <= high)
    if correction.sign == "ppo":
        inside = torch.where(advantages >= 0, p <= high, (low <= p) & (p <= _DUAL_CLIP * q))
    return torch.where(inside, p, p.clamp(low, high) if correction.outside == "clamp" else 0)


class SampledTokens(NamedTuple):
    """The loss's inputs. The first four are (sequences, tokens, 1), and the rest (sequences, tokens, k)."""

    logp: Tensor  # of the sampled token, under the policy
    entropy: Tensor  # of the policy, detached
    advantages: Tensor
    logq: Tensor  # of the sampled token, under the sampler
    top_logp: Tensor  # of the sampler's top k classes, under the policy
    top_logq: Tensor
    present: Tensor  # False where one of the k slots is padding


def score_centering(
    sample: SampledTokens, centered: bool, correction: ISCorrection | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's loss, its KL(q ‖ p) with the unreported classes merged, and its importance weight."""
    top_logp, ones = sample.top_logp.detach(), torch.ones_like(sample.entropy)
    p, q = top_logp.exp() * sample.present, sample.top_logq.exp() * sample.present
    ratio = (sample.logp.detach() - sample.logq).clamp(-20, 20).exp()
    weight = _weighted(ones, ratio, sample.advantages, correction)
    unreported = 1 - q.sum(-1, keepdim=True)
    multiple = unreported.clamp(min=0) / (1 - p.sum(-1, keepdim=True)).clamp(min=eps)
    kl = torch.where(q > 0, q * (sample.top_logq - top_logp), 0).sum(-1, keepdim=True)
    kl = kl + unreported * multiple.clamp(min=1e-9).log()

    score = weight * sample.logp
    if centered:
        # The weighted q is `tail` times p, plus an `excess` at the reported classes. The score has mean 0
        # under p itself, so only the excess has a gradient. The entropy is a constant, which completes the
        # expectation of log p in the loss's value.
        tail = _weighted(multiple, ones, sample.advantages, correction)
        excess = _weighted(q, p, sample.advantages, correction) - tail * p
        score = score - ((excess * sample.top_logp).sum(-1, keepdim=True) - tail * sample.entropy)
    return -sample.advantages * score, kl, weight
