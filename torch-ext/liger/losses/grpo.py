"""GRPO and its descendants: a surrogate for each token, a KL term, and a way to average them."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..core import checks
from .completions import global_token_mean, highest, sequence_means, token_mean

_CLIPPED = ("grpo", "bnpo", "dr_grpo", "dapo", "luspo")


class Grpo(NamedTuple):
    loss_type: str
    beta: float
    epsilon_low: float
    epsilon_high: float
    delta: float | None
    max_completion_length: int | None
    importance_sampling_level: str
    use_bias_correction_kl: bool
    top_entropy_quantile: float
    sapo_temperature_pos: float
    sapo_temperature_neg: float
    vespo_k_pos: float
    vespo_lambda_pos: float
    vespo_k_neg: float
    vespo_lambda_neg: float

    def check(self) -> None:
        checks.one_of("loss_type", self.loss_type, (*_CLIPPED, "cispo", "sapo", "vespo"))
        levels = ("token", "sequence") if self.loss_type in _CLIPPED else ("token",)
        checks.one_of(
            f"for {self.loss_type}, importance_sampling_level", self.importance_sampling_level, levels
        )
        for name in ("beta", "epsilon_low", "epsilon_high"):
            checks.number(name, getattr(self, name), 0)
        checks.number("top_entropy_quantile", self.top_entropy_quantile, 0, 1)
        if self.loss_type == "sapo":
            checks.positive("sapo_temperature_pos", self.sapo_temperature_pos)
            checks.positive("sapo_temperature_neg", self.sapo_temperature_neg)
        if self.delta is not None:
            checks.positive("delta", self.delta)
        if self.loss_type == "dr_grpo" and not (self.max_completion_length or 0) > 0:
            raise ValueError(
                f"max_completion_length is {self.max_completion_length}, but dr_grpo divides by it"
            )


class Batch(NamedTuple):
    """Each is (sequences, tokens) or (sequences, 1), and finite where masked. `logp` has a gradient."""

    logp: Tensor
    old_logp: Tensor
    ref_logp: Tensor
    entropy: Tensor | None
    advantages: Tensor
    mask: Tensor
    engine_ratio: Tensor | None  # the old policy's probability over the inference engine's
    tokens: Tensor | None  # of all ranks and micro-batches


def _either(condition: Tensor, yes: float, no: float, like: Tensor) -> Tensor:
    return torch.full_like(like, no).masked_fill(condition, yes)


def _vespo_weights(b: Batch, o: Grpo) -> Tensor:
    """φ(W) = Wᵏ exp(λ (1 - W)), of the whole sequence's importance weight W."""
    mask = b.mask if b.engine_ratio is None else b.mask * (b.engine_ratio > 0)
    low, high = math.log(1e-8), 20
    log_w = ((b.logp.detach() - b.old_logp).clamp(-high, high) * mask).sum(1, keepdim=True)
    if b.engine_ratio is not None:
        logs = b.engine_ratio.log().clamp(low, high)
        log_w = log_w + (logs if logs.shape[1] == 1 else (logs * mask).sum(1, keepdim=True))
    log_w = log_w.clamp(low, high)
    k = _either(b.advantages >= 0, o.vespo_k_pos, o.vespo_k_neg, b.advantages)
    decay = _either(b.advantages >= 0, o.vespo_lambda_pos, o.vespo_lambda_neg, b.advantages).clamp(min=1e-4)
    return (k * log_w - decay * torch.expm1(log_w)).exp() * (mask != 0)


def _surrogate(b: Batch, o: Grpo) -> tuple[Tensor, Tensor]:
    """What is maximised for each token, and whether its ratio was clipped."""
    log_ratio, a = b.logp - b.old_logp, b.advantages
    if o.importance_sampling_level == "sequence":
        log_ratio = sequence_means(log_ratio, b.mask)
    # An infinite ratio would turn the zero gradient of a clipped token into NaN.
    ratio, never = log_ratio.clamp(max=80).exp(), torch.zeros_like(a, dtype=torch.bool)
    if o.loss_type == "cispo":
        return ratio.detach().clamp(max=o.epsilon_high) * a * b.logp, (ratio > o.epsilon_high) & (a > 0)
    if o.loss_type == "sapo":
        tau = _either(a > 0, o.sapo_temperature_pos, o.sapo_temperature_neg, a)
        return 4 / tau * torch.sigmoid(tau * (ratio - 1)) * a, never
    if o.loss_type == "vespo":
        return _vespo_weights(b, o) * a * b.logp, never
    low, high = 1 - o.epsilon_low, 1 + o.epsilon_high
    capped = ratio if o.delta is None else ratio.clamp(max=o.delta)
    clipped = torch.where(a > 0, ratio > high, (ratio < low) & (a < 0))
    return torch.minimum(capped * a, ratio.clamp(low, high) * a), clipped


def _average(losses: Tensor, b: Batch, o: Grpo) -> Tensor:
    sequences = max(b.mask.shape[0], 1)
    if o.loss_type in ("grpo", "sapo"):
        return sequence_means(losses, b.mask).sum() / sequences
    if o.loss_type == "luspo":
        return (losses * b.mask).sum() / sequences
    if o.loss_type == "dr_grpo":
        return (losses * b.mask).sum() / (sequences * (o.max_completion_length or 1))
    return (
        token_mean(losses, b.mask) if o.loss_type == "bnpo" else global_token_mean(losses, b.mask, b.tokens)
    )


def _kl_estimate(gap: Tensor) -> Tensor:
    """exp(gap) - 1 - gap. Near the reference, where training starts, those terms cancel: take the series."""
    g = gap.clamp(-0.05, 0.05)
    return torch.where(
        g == gap,
        g * g * (1 + g / 3 * (1 + g / 4 * (1 + g / 5 * (1 + g / 6 * (1 + g / 7))))) / 2,
        torch.expm1(gap) - gap,
    )


class TokenTerms(NamedTuple):
    """Each broadcasts to (sequences, tokens)."""

    loss: Tensor
    kl: Tensor | None  # unless beta is 0; without a gradient
    clipped: Tensor


def token_terms(b: Batch, o: Grpo) -> TokenTerms:
    surrogate, clipped = _surrogate(b, o)
    if b.entropy is not None:
        surrogate = surrogate * highest(b.entropy, b.mask != 0, o.top_entropy_quantile)
    if b.engine_ratio is not None and o.loss_type != "vespo":
        surrogate = surrogate * b.engine_ratio
    if o.beta == 0:
        return TokenTerms(-surrogate, None, clipped)
    kl = _kl_estimate(b.ref_logp - b.logp)
    if o.use_bias_correction_kl:
        kl = kl * (b.logp - b.old_logp).exp()
    return TokenTerms(o.beta * kl - surrogate, kl.detach(), clipped)


def grpo(b: Batch, o: Grpo) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The loss, and the metrics: the mean KL unless beta is 0, and the share of tokens that were clipped."""
    losses, *metrics = token_terms(b, o)
    return _average(losses, b, o), tuple(token_mean(m, b.mask) for m in metrics if m is not None)
