"""The policy-gradient losses through the head. Whatever a masked position holds reaches nothing."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from ..core import checks
from ..losses.completions import global_token_mean, token_mean
from ..losses.grpo import Batch, Grpo, grpo
from ..losses.score_centering import ISCorrection, Sample, score_centering
from ..ops.logits.labels import as_count, classes_per_token
from .sequences import SequenceLoss, given, head_operands, token_ids

# Only the mask ignores a token. An id of -100 that it lets through is out of range, like any other.
MASKED = -(2**62)


class Completions:
    """A batch's mask and target, and the tensors that go with them."""

    def __init__(self, x: Tensor, ids: Tensor, mask: Tensor) -> None:
        ids = token_ids("selected_token_ids", ids, x)
        self.mask = given("attention_mask", mask, x, ids.shape)
        self.target = ids.masked_fill(self.mask == 0, MASKED)

    def per_token(self, name: str, value: Any) -> Tensor:
        return given(name, value, self.mask, self.mask.shape).masked_fill(self.mask == 0, 0)

    def per_token_or_sequence(self, name: str, value: Any) -> Tensor:
        sequences, ignored = self.mask.shape[0], self.mask == 0
        value = given(name, value, self.mask, (sequences,), (sequences, 1), self.mask.shape)
        value = value[:, None] if value.dim() == 1 else value
        return value.masked_fill(ignored.all(1, keepdim=True) if value.shape[1] == 1 else ignored, 0)

    def count(self, items: Tensor | int | None) -> Tensor | None:
        return None if items is None else as_count(items, self.mask)


@dataclass(eq=False, repr=False)
class LigerFusedLinearGRPOLoss(SequenceLoss):
    """Group relative policy optimisation, and the loss types that descend from it.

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

    def _check(self) -> Grpo:
        checks.positive("temperature", self.temperature)
        options = Grpo(*(getattr(self, name) for name in Grpo._fields))
        options.check()
        return options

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
        operands = head_operands(_input, lin_weight, bias)
        o, c = self._check(), Completions(_input, selected_token_ids, attention_mask)
        advantages = c.per_token_or_sequence("advantages", advantages)
        ratio = None if vllm_is_ratio is None else c.per_token_or_sequence("vllm_is_ratio", vllm_is_ratio)
        old = None if old_per_token_logps is None else c.per_token("old_per_token_logps", old_per_token_logps)
        ref = None
        if self.use_ref_model and o.beta != 0:
            ref = (
                self._reference(ref_input, ref_weight, ref_bias, c.target, "ref_per_token_logps")
                if ref_per_token_logps is None
                else c.per_token("ref_per_token_logps", ref_per_token_logps)
            )
        stats = self._head(operands, c.target, o.top_entropy_quantile < 1)[0]
        old, ref = (stats.logp.detach() if logp is None else logp for logp in (old, ref))
        tokens = c.count(num_items_in_batch)
        return grpo(Batch(stats.logp, old, ref, stats.entropy, advantages, c.mask, ratio, tokens), o)


@dataclass(eq=False, repr=False)
class LigerFusedLinearScoreCenteringLoss(SequenceLoss):
    """REINFORCE with an importance `correction`, less the score that the sampler's tokens have on average.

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
        operands = head_operands(_input, lin_weight, bias)
        c = Completions(_input, selected_token_ids, attention_mask)
        advantages = c.per_token_or_sequence("advantages", advantages)
        logq = c.per_token("sampler_token_logps", sampler_token_logps)
        ids = classes_per_token("sampler_topk_ids", sampler_topk_ids, _input)
        counted = (c.mask != 0).to(c.mask.dtype)[..., None]
        present = (ids >= 0) & (counted != 0)
        top_logq = torch.where(present, given("sampler_topk_logps", sampler_topk_logps, c.mask, ids.shape), 0)

        stats, top_logp = self._head(operands, c.target, True, ids)
        columns: list[Any] = [stats.logp, stats.entropy, advantages, logq]
        logp, entropy, advantages, logq = (t[..., None] for t in columns)
        sample = Sample(logp, entropy, advantages, logq, top_logp, top_logq, present)
        losses, kl, weights = score_centering(sample, self.score_center, self.correction, self.eps)
        metrics = {"entropy": entropy, "kl_head": kl, "frac_masked": weights == 0}
        loss = global_token_mean(losses, counted, c.count(num_items_in_batch))
        return loss, {name: token_mean(values, counted) for name, values in metrics.items()}
