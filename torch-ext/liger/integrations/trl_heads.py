"""TRL's two fused heads, computed by our ops. `trl.py` puts these in place of TRL's `autograd.Function`s.

Each function has exactly the parameters of the `forward` that it replaces, and returns the same tuple.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..ops.head.arguments import cast_to
from ..ops.head.linear_divergence.op import linear_jsd
from ..ops.head.token_stats import support
from ..ops.head.token_stats.op import evaluate, token_stats
from .trl_private import weighs_tokens_alike

#: Maps each optional output of TRL's to the statistic of `token_stats` from which it is computed.
_STATS = {"entropy": "entropy", "log_sum_sq_probs": "lse", "mean_logits": "mean_logit", "is_top1": "is_top1"}


class UnsupportedCall(Exception):
    """A call that has to fall back to TRL's own head. The message says what is unsupported."""


def _cast_parameters(hidden: Tensor, *parameters: Tensor | None) -> list[Any]:
    """Cast the head's weight and bias to the dtype of the hidden states."""
    if any(hasattr(p, "ds_id") for p in parameters):
        raise UnsupportedCall("a head that ZeRO-3 has partitioned")
    return cast_to(hidden, *parameters)


def log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None = None,
    logit_scale: float = 1.0,
    outputs: tuple[str, ...] = tuple(_STATS),
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    """The head of SFT, DPO, GRPO and most other trainers.

    Returns for each token its log-probability, the entropy, log Σ p², the mean logit, whether the target is
    the top class, and the scores at `score_ids`. What was not asked for is None.
    """
    for name in outputs:
        if name not in ("log_probs", *_STATS):
            raise UnsupportedCall(f"the output {name!r}")
    weight, bias = _cast_parameters(hidden, weight, bias)
    head = partial(  # TRL has dropped the ignored tokens
        evaluate, hidden, weight, targets,
        bias=bias, logit_scale=logit_scale, softcap=final_logit_softcapping, skip_ignored=False,
    )  # fmt: skip
    wanted = [_STATS[name] for name in outputs if name in _STATS]
    ids = score_ids if support_ids is None else support.ids_to_score(targets, support_ids, score_ids)
    # If every token will get the same gradient, the op can form dW in its forward pass.
    uniform = not torch.compiler.is_compiling() and weighs_tokens_alike(hidden.device)
    stats, scores = head(wanted, differentiable=True, uniform=uniform, score_ids=ids, temperature=temperature)
    logp = stats.logp
    if support_ids is not None and ids is not None:
        logp, scores = support.normalized(scores, ids, support_ids.shape[1])
    log_sum_sq_probs = None
    if stats.lse is not None:
        with torch.no_grad():  # log Σ p² = lse(2z) - 2 lse(z), and 2z is z at half the temperature
            at_half_temperature: Any = head(["lse"], temperature=temperature / 2)[0]
            log_sum_sq_probs = at_half_temperature.lse - 2 * stats.lse
    mean = None if stats.mean_logit is None else stats.mean_logit.detach()
    return logp, stats.entropy, log_sum_sq_probs, mean, stats.is_top1, None if score_ids is None else scores


def divergence(
    student_hidden: Tensor,
    student_weight: Tensor,
    student_bias: Tensor | None,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    beta: float,
    temperature: float = 1.0,
    student_logit_scale: float = 1.0,
    student_final_logit_softcapping: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_final_logit_softcapping: float | None = None,
) -> tuple[Tensor | None, ...]:
    """The head of distillation. Returns each token's generalised JSD, and the student's entropy."""
    weight, bias = _cast_parameters(student_hidden, student_weight, student_bias)
    frozen: list[Any] = [
        t if t is None else t.detach() for t in _cast_parameters(teacher_hidden, teacher_weight, teacher_bias)
    ]
    student: dict[str, Any] = {
        "bias": bias,
        "temperature": temperature,
        "logit_scale": student_logit_scale,
        "softcap": student_final_logit_softcapping,
        "skip_ignored": False,
    }
    with torch.no_grad():
        dummy_target = student_hidden.new_zeros(student_hidden.shape[:-1], dtype=torch.long)
        entropy = token_stats(student_hidden, weight, dummy_target, stats="entropy", **student).entropy
    return linear_jsd(
        student_hidden, weight, teacher_hidden.detach(), frozen[0], beta=beta, reduction="none",
        teacher_bias=frozen[1], teacher_logit_scale=teacher_logit_scale,
        teacher_softcap=teacher_final_logit_softcapping, fp32_logits=True, **student,
    ), entropy  # fmt: skip
