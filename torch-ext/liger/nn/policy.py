"""The policy-gradient losses, fused with the head. A masked position may hold anything, even NaN."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from ..core import checks
from ..losses.completions import global_token_mean, token_mean
from ..losses.grpo import GrpoBatch, GrpoSettings, grpo
from ..losses.score_centering import ISCorrection, SampledTokens, score_centering
from ..ops.logits.labels import as_count, classes_per_token
from .sequences import SequenceLoss, as_constant, checked_operands, checked_token_ids

#: The `ignore_index` that masked tokens are given. It is not -100, so that only the mask can ignore a token:
#: an unmasked id of -100 is out of range, like any other negative id.
MASKED = -(2**62)


class Completions:
    """A batch's `mask` and `target`. Its methods check the other inputs, and zero them where masked."""

    def __init__(self, x: Tensor, ids: Tensor, mask: Tensor) -> None:
        ids = checked_token_ids("selected_token_ids", ids, x)
        self.mask = as_constant("attention_mask", mask, x, ids.shape)
        self.target = ids.masked_fill(self.mask == 0, MASKED)

    def per_token(self, name: str, value: Any) -> Tensor:
        return as_constant(name, value, self.mask, self.mask.shape).masked_fill(self.mask == 0, 0)

    def per_token_or_sequence(self, name: str, value: Tensor) -> Tensor:
        """As (sequences, tokens), or as (sequences, 1) if it has one value for each sequence."""
        sequences, ignored = self.mask.shape[0], self.mask == 0
        value = as_constant(name, value, self.mask, (sequences,), (sequences, 1), self.mask.shape)
        value = value[:, None] if value.dim() == 1 else value
        return value.masked_fill(ignored.all(1, keepdim=True) if value.shape[1] == 1 else ignored, 0)

    def count(self, items: Tensor | int | None) -> Tensor | None:
        """`num_items_in_batch` as a tensor on the batch's device."""
        return None if items is None else as_count(items, self.mask)

    def grpo_batch(
        self, logp: Tensor, entropy: Tensor | None, old_logp: Tensor | None, ref_logp: Tensor | None,
        advantages: Tensor, vllm_is_ratio: Tensor | None, num_items_in_batch: Tensor | int | None,
    ) -> GrpoBatch:  # fmt: skip
        """The inputs of the GRPO objective. `old_logp` and `ref_logp` have been through `per_token`."""
        advantages = self.per_token_or_sequence("advantages", advantages)
        ratio = None if vllm_is_ratio is None else self.per_token_or_sequence("vllm_is_ratio", vllm_is_ratio)
        # On-policy, the importance ratio is 1. Without a reference, the KL term is 0.
        old, ref = (logp.detach() if other is None else other for other in (old_logp, ref_logp))
        return GrpoBatch(
            logp, old, ref, entropy, advantages, self.mask, ratio, self.count(num_items_in_batch)
        )


@dataclass(eq=False, repr=False)
class LigerFusedLinearGRPOLoss(SequenceLoss):
    """Group relative policy optimisation, and its variants by `loss_type`.

    Returns the loss, and as metrics the mean KL, unless `beta` is 0, and the share of clipped tokens.
    Below 1, `top_entropy_quantile` keeps the policy term of only that share of the batch's tokens: those
    with the highest entropy. `compiled` and `chunk_size` have no effect.
    """

    beta: float = 0.04
    compiled: bool = True
    use_ref_model: bool = True
    chunk_size: int = 1
    epsilon_low: float = 0.2
    epsilon_high: float = 0.2
    loss_type: str = "dapo"
    max_completion_length: int | None = None
    importance_sampling_level: str = "token"
    sapo_temperature_pos: float = 1.0
    sapo_temperature_neg: float = 1.05
    temperature: float = 1.0
    delta: float | None = None
    use_bias_correction_kl: bool = False
    vespo_k_pos: float = 2.0
    vespo_lambda_pos: float = 3.0
    vespo_k_neg: float = 3.0
    vespo_lambda_neg: float = 2.0
    _: KW_ONLY
    top_entropy_quantile: float = 1.0
    ignore_index = MASKED

    def _check(self) -> GrpoSettings:
        checks.positive("temperature", self.temperature)
        settings = GrpoSettings(*(getattr(self, name) for name in GrpoSettings._fields))
        settings.check()
        return settings

    def forward(
        self,
        _input: Tensor,
        lin_weight: Tensor,
        selected_token_ids: Tensor,
        attention_mask: Tensor,
        advantages: Tensor,
        bias: Tensor | None = None,
        ref_per_token_logps: Tensor | None = None,
        old_per_token_logps: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
        vllm_is_ratio: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        operands = checked_operands(_input, lin_weight, bias)
        settings = self._check()
        completions = Completions(_input, selected_token_ids, attention_mask)
        old = ref = None
        if old_per_token_logps is not None:
            old = completions.per_token("old_per_token_logps", old_per_token_logps)
        if self.use_ref_model and settings.beta != 0:
            ref = (
                self._reference_logp(
                    ref_input, ref_weight, ref_bias, completions.target, "ref_per_token_logps"
                )
                if ref_per_token_logps is None
                else completions.per_token("ref_per_token_logps", ref_per_token_logps)
            )
        stats = self._token_stats(operands, completions.target, entropy=settings.top_entropy_quantile < 1)[0]
        batch = completions.grpo_batch(
            stats.logp, stats.entropy, old, ref, advantages, vllm_is_ratio, num_items_in_batch
        )
        return grpo(batch, settings)


@dataclass(eq=False, repr=False)
class LigerFusedLinearScoreCenteringLoss(SequenceLoss):
    """REINFORCE with an importance `correction`, minus the expected score under the sampler.

    `sampler_topk_ids` and `sampler_topk_logps` are (sequences, tokens, k); a negative id is padding.
    Returns the loss, and the means `entropy`, `kl_head` and `frac_masked`. `chunk_size` has no effect.
    """

    score_center: bool = True
    correction: ISCorrection | None = None
    temperature: float = 1.0
    eps: float = 1e-6
    chunk_size: int | None = None
    ignore_index = MASKED

    def _check(self) -> None:
        checks.positive("temperature", self.temperature)
        checks.positive("eps", self.eps)
        self.correction = None if self.correction is None else ISCorrection(*self.correction).check()

    def forward(
        self,
        _input: Tensor,
        lin_weight: Tensor,
        selected_token_ids: Tensor,
        attention_mask: Tensor,
        advantages: Tensor,
        sampler_token_logps: Tensor,
        sampler_topk_ids: Tensor,
        sampler_topk_logps: Tensor,
        bias: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        operands = checked_operands(_input, lin_weight, bias)
        completions = Completions(_input, selected_token_ids, attention_mask)
        advantages = completions.per_token_or_sequence("advantages", advantages)
        logq = completions.per_token("sampler_token_logps", sampler_token_logps)
        ids = classes_per_token("sampler_topk_ids", sampler_topk_ids, _input)
        counted = (completions.mask != 0).to(completions.mask.dtype)[..., None]
        present = (ids >= 0) & (counted != 0)
        top_logq = as_constant("sampler_topk_logps", sampler_topk_logps, completions.mask, ids.shape)
        top_logq = torch.where(present, top_logq, 0)

        stats, top_logp = self._token_stats(operands, completions.target, entropy=True, score_ids=ids)
        columns: list[Any] = [stats.logp, stats.entropy, advantages, logq]
        logp, entropy, advantages, logq = (t[..., None] for t in columns)
        sample = SampledTokens(logp, entropy, advantages, logq, top_logp, top_logq, present)
        losses, kl, weights = score_centering(sample, self.score_center, self.correction, self.eps)
        metrics = {"entropy": entropy, "kl_head": kl, "frac_masked": weights == 0}
        loss = global_token_mean(losses, counted, completions.count(num_items_in_batch))
        return loss, {name: token_mean(values, counted) for name, values in metrics.items()}
