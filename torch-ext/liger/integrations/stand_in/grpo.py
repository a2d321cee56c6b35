"""liger-kernel's GRPO functions that take materialized logits, and not a head's operands.

The logits are (sequences, tokens + 1, vocabulary). Their last position predicts nothing.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...core import checks
from ...functional import cross_entropy
from ...losses.grpo import GrpoSettings, grpo, token_terms
from ...nn.policy import MASKED, Completions


def _checked_completions(logits: Tensor, ids: Tensor, mask: Tensor | None) -> Completions:
    checks.floating("logits", logits)
    if logits.dim() != 3:
        raise ValueError(f"logits has shape {tuple(logits.shape)}, expected (sequences, tokens + 1, classes)")
    return Completions(logits[:, :-1], ids, torch.ones_like(ids) if mask is None else mask)


def _log_probs(logits: Tensor, completions: Completions, temperature: float) -> Tensor:
    """Each target's log-probability.

    The last position is ignored and not sliced off, because a slice's backward would copy the gradient.
    """
    target, scale = (
        pad(completions.target, (0, 1), value=MASKED),
        1 / checks.positive("temperature", temperature),
    )
    return -cross_entropy(logits, target, ignore_index=MASKED, reduction="none", logit_scale=scale)[:, :-1]


@torch.no_grad()
def fused_selective_log_softmax(
    logits: Tensor, input_ids: Tensor, temperature: float = 0.9, mask: Tensor | None = None
) -> Tensor:
    """The log-probabilities of the completion, which is the end of `input_ids`; 0 where it is masked."""
    start = input_ids.shape[1] - (logits.shape[1] - 1)
    completions = _checked_completions(
        logits, input_ids[:, start:], None if mask is None else mask[:, 1 - logits.shape[1] :]
    )
    return _log_probs(logits, completions, temperature)


def triton_grpo_loss(
    logits: Tensor, old_logp: Tensor | None, ref_logp: Tensor | None, completion_ids: Tensor,
    advantages: Tensor, completion_mask: Tensor | None = None, temperature: float = 0.9, beta: float = 0.04,
    eps_low: float = 0.2, eps_high: float = 0.4, inplace: bool = True, loss_type: str = "dapo",
    max_completion_length: int | None = None, importance_sampling_level: str = "token", reduce: bool = False,
    sapo_temperature_pos: float = 1.0, sapo_temperature_neg: float = 1.05,
    vllm_is_ratio: Tensor | None = None, delta: float | None = None, use_bias_correction_kl: bool = False,
    num_items_in_batch: Tensor | int | None = None, vespo_k_pos: float = 2.0, vespo_lambda_pos: float = 3.0,
    vespo_k_neg: float = 3.0, vespo_lambda_neg: float = 2.0,
) -> tuple[Any, ...]:  # fmt: skip
    """Each token's loss, its KL (None if `beta` is 0) and whether it was clipped; all 0 where it is masked.

    With `reduce`, the loss and the metrics of `LigerFusedLinearGRPOLoss`. `inplace` has no effect.
    """
    completions = _checked_completions(logits, completion_ids, completion_mask)
    length = completions.mask.shape[1] if max_completion_length is None else max_completion_length
    options = GrpoSettings(
        loss_type, beta, eps_low, eps_high, delta, length, importance_sampling_level, use_bias_correction_kl,
        1.0, sapo_temperature_pos, sapo_temperature_neg,
        vespo_k_pos, vespo_lambda_pos, vespo_k_neg, vespo_lambda_neg,
    )  # fmt: skip
    options.check()
    old = None if old_logp is None else completions.per_token("old_logp", old_logp)
    ref = None if beta == 0 else completions.per_token("ref_logp", ref_logp)
    logp = _log_probs(logits, completions, temperature)
    batch = completions.grpo_batch(logp, None, old, ref, advantages, vllm_is_ratio, num_items_in_batch)
    if reduce:
        loss, metrics = grpo(batch, options)
        return loss, list(metrics)
    return tuple(None if term is None else term * completions.mask for term in token_terms(batch, options))


def grpo_loss(
    logits: Tensor, old_logp: Tensor | None, ref_logp: Tensor | None, completion_ids: Tensor,
    advantages: Tensor, completion_mask: Tensor | None, temperature: float, beta: float, eps_low: float,
    eps_high: float, inplace: bool, loss_type: str = "grpo", max_completion_length: int | None = None,
    reduce: bool = True, importance_sampling_level: str = "token", sapo_temperature_pos: float = 1.0,
    sapo_temperature_neg: float = 1.05, vllm_is_ratio: Tensor | None = None, delta: float | None = None,
    use_bias_correction_kl: bool = False, num_items_in_batch: Tensor | int | None = None,
    phi_seq: Tensor | None = None,
) -> tuple[Any, ...]:  # fmt: skip
    """`GrpoLossFunction.apply`: the loss, the KL and the clipping, for each token or reduced."""
    given = dict(locals())
    if given.pop("phi_seq") is not None:
        raise ValueError("phi_seq is given, expected None: triton_grpo_loss computes vespo's weights itself")
    result = triton_grpo_loss(**given)
    return (result[0], result[1][0] if beta else None, result[1][-1]) if reduce else result
