"""GRPO and its variants, as TRL's `GRPOTrainer` defines them.

Each token's loss is `beta * KL - surrogate`. A `loss_type` chooses the surrogate objective (`_surrogate`) and
how the tokens' losses are averaged (`_average`).
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..core import checks
from .completions import global_token_mean, in_top_share, sequence_means, token_mean

#: The loss types with PPO's clipped surrogate. They differ only in how they average.
_CLIPPED = ("grpo", "bnpo", "dr_grpo", "dapo", "luspo")


class GrpoSettings(NamedTuple):
    """The hyperparameters, under the names of the arguments of `nn.LigerFusedLinearGRPOLoss`."""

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


class GrpoBatch(NamedTuple):
    """The loss's inputs. All but `tokens` are (sequences, tokens) or (sequences, 1), and finite if masked."""

    logp: Tensor  # of each sampled token under the policy; the loss's gradient flows only through this
    old_logp: Tensor  # under the policy when it sampled
    ref_logp: Tensor  # under the frozen reference
    entropy: Tensor | None  # of the policy, if `top_entropy_quantile` is below 1
    advantages: Tensor
    mask: Tensor
    engine_ratio: Tensor | None  # the old policy's probability divided by the inference engine's (vLLM's)
    tokens: Tensor | None  # the number of unmasked tokens in all ranks and micro-batches, if known


def _where(condition: Tensor, yes: float, no: float, like: Tensor) -> Tensor:
    """`torch.where` between two numbers, in the dtype of `like`."""
    return torch.full_like(like, no).masked_fill(condition, yes)


def _vespo_weights(batch: GrpoBatch, settings: GrpoSettings) -> Tensor:
    """VESPO's φ(W) = Wᵏ exp(λ (1 - W)), where W is the whole sequence's importance weight. No gradient."""
    mask = batch.mask if batch.engine_ratio is None else batch.mask * (batch.engine_ratio > 0)
    low, high = math.log(1e-8), 20
    log_w = ((batch.logp.detach() - batch.old_logp).clamp(-high, high) * mask).sum(1, keepdim=True)
    if batch.engine_ratio is not None:
        logs = batch.engine_ratio.log().clamp(low, high)
        log_w = log_w + (logs if logs.shape[1] == 1 else (logs * mask).sum(1, keepdim=True))
    log_w = log_w.clamp(low, high)
    positive, like = batch.advantages >= 0, batch.advantages
    k = _where(positive, settings.vespo_k_pos, settings.vespo_k_neg, like)
    decay = _where(positive, settings.vespo_lambda_pos, settings.vespo_lambda_neg, like).clamp(min=1e-4)
    return (k * log_w - decay * torch.expm1(log_w)).exp() * (mask != 0)


def _surrogate(batch: GrpoBatch, settings: GrpoSettings) -> tuple[Tensor, Tensor]:
    """The objective to maximise for each token, and whether its importance ratio was clipped."""
    log_ratio, advantages = batch.logp - batch.old_logp, batch.advantages
    if settings.importance_sampling_level == "sequence":
        log_ratio = sequence_means(log_ratio, batch.mask)
    # An infinite ratio would turn the zero gradient of a clipped token into NaN.
    ratio, never_clipped = log_ratio.clamp(max=80).exp(), torch.zeros_like(advantages, dtype=torch.bool)
    if settings.loss_type == "cispo":
        weight = ratio.detach().clamp(max=settings.epsilon_high)
        return weight * advantages * batch.logp, (ratio > settings.epsilon_high) & (advantages > 0)
    if settings.loss_type == "sapo":
        tau = _where(advantages > 0, settings.sapo_temperature_pos, settings.sapo_temperature_neg, advantages)
        return 4 / tau * torch.sigmoid(tau * (ratio - 1)) * advantages, never_clipped
    if settings.loss_type == "vespo":
        return _vespo_weights(batch, settings) * advantages * batch.logp, never_clipped
    low, high = 1 - settings.epsilon_low, 1 + settings.epsilon_high
    capped = ratio if settings.delta is None else ratio.clamp(max=settings.delta)
    clipped = torch.where(advantages > 0, ratio > high, (ratio < low) & (advantages < 0))
    return torch.minimum(capped * advantages, ratio.clamp(low, high) * advantages), clipped


def _average(losses: Tensor, batch: GrpoBatch, settings: GrpoSettings) -> Tensor:
    sequences = max(batch.mask.shape[0], 1)
    if settings.loss_type in ("grpo", "sapo"):
        return sequence_means(losses, batch.mask).sum() / sequences
    if settings.loss_type == "luspo":
        return (losses * batch.mask).sum() / sequences
    if settings.loss_type == "dr_grpo":
        return (losses * batch.mask).sum() / (sequences * (settings.max_completion_length or 1))
    if settings.loss_type == "bnpo":
        return token_mean(losses, batch.mask)
    return global_token_mean(losses, batch.mask, batch.tokens)


def _kl_estimate(gap: Tensor) -> Tensor:
    """The k3 estimator of the KL divergence: exp(gap) - 1 - gap, where gap is ref_logp - logp.

    Training starts at the reference, where those terms cancel, so a small gap uses the Taylor series.
    """
    g = gap.clamp(-0.05, 0.05)
    return torch.where(
        g == gap,
        g * g * (1 + g / 3 * (1 + g / 4 * (1 + g / 5 * (1 + g / 6 * (1 + g / 7))))) / 2,
        torch.expm1(gap) - gap,
    )


class TokenTerms(NamedTuple):
    """Each token's results before they are masked and averaged. Each broadcasts to (sequences, tokens)."""

    loss: Tensor
    kl: Tensor | None  # None if beta is 0; detached
    clipped: Tensor


def token_terms(batch: GrpoBatch, settings: GrpoSettings) -> TokenTerms:
    surrogate, clipped = _surrogate(batch, settings)
    if batch.entropy is not None:
        surrogate = surrogate * in_top_share(batch.entropy, batch.mask != 0, settings.top_entropy_quantile)
    if batch.engine_ratio is not None and settings.loss_type != "vespo":
        surrogate = surrogate * batch.engine_ratio
    if settings.beta == 0:
        return TokenTerms(-surrogate, None, clipped)
    kl = _kl_estimate(batch.ref_logp - batch.logp)
    if settings.use_bias_correction_kl:
        kl = kl * (batch.logp - batch.old_logp).exp()
    return TokenTerms(settings.beta * kl - surrogate, kl.detach(), clipped)


def grpo(batch: GrpoBatch, settings: GrpoSettings) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The loss, and the metrics: the mean KL unless beta is 0, and the share of tokens that were clipped."""
    losses, *metrics = token_terms(batch, settings)
    means = tuple(token_mean(metric, batch.mask) for metric in metrics if metric is not None)
    return _average(losses, batch, settings), means
