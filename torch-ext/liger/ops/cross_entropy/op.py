"""Cross entropy on given logits: the registered ops, the autograd function and the public function."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...core import checks, sharding
from ...core.autograd import dense_like, first_derivative_only, function_inputs
from ...core.registry import op
from ..logits.reference import LogitTransform
from . import terms
from .terms import CrossEntropyResult, CrossEntropySettings


def _fake_forward(
    logits: Tensor, target: Tensor, class_weight: Tensor | None, s: CrossEntropySettings
) -> tuple[Tensor | None, ...]:
    collected = terms.collected_like(target, logits.dtype, s)
    return *collected, target.new_empty(target.shape), collected[0].new_empty((target.shape[0], 4))


@op("cross_entropy_forward", _fake_forward)
def _forward(
    logits: Tensor, target: Tensor, class_weight: Tensor | None, s: CrossEntropySettings
) -> tuple[Tensor, Tensor, Tensor | None, Tensor, Tensor]:
    """The outputs of `terms.collect`, and then the labels and the coefs that backward needs."""
    tokens = terms.prepare_tokens(target, class_weight, logits.shape[-1], logits.dtype, s)
    with torch.autocast(logits.device.type, enabled=False):
        labels = terms.statistics(
            logits, LogitTransform.of(None, s.logit_scale, s.softcap), tokens, class_weight, s
        )
    return *terms.collect(tokens), labels, tokens.coefs


@op("cross_entropy_backward", lambda logits, *_: dense_like(logits))
def _backward(
    logits: Tensor,
    labels: Tensor,
    coefs: Tensor,
    upstream: Tensor,
    class_weight: Tensor | None,
    s: CrossEntropySettings,
) -> Tensor:
    """The gradient is linear in the coefs after the shift, so those are scaled by the upstream gradient."""
    out, scaled = dense_like(logits), torch.cat((coefs[:, :1], coefs[:, 1:] * upstream[:, None]), 1)
    terms.gradient(
        logits, LogitTransform.of(None, s.logit_scale, s.softcap), labels, scaled, class_weight, s, out
    )
    return out


class _CrossEntropyFunction(torch.autograd.Function):
    """Computes the gradient in backward: it needs a second pass over the logits wherever it is computed."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, class_weight: Tensor | None, s: CrossEntropySettings
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        losses, z_losses, predicted, labels, coefs = _forward(logits, target, class_weight, s)
        ctx.save_for_backward(logits, labels, coefs, class_weight)
        ctx.settings = s
        ctx.mark_non_differentiable(z_losses)
        return losses, z_losses, predicted

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Tensor | None) -> tuple[Tensor, None, None, None]:
        first_derivative_only("cross_entropy")
        logits, labels, coefs, class_weight = ctx.saved_tensors
        return _backward(logits, labels, coefs, upstream, class_weight, ctx.settings), None, None, None


def evaluate(
    logits: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    token_weight: Tensor | None,
    s: CrossEntropySettings,
) -> CrossEntropyResult:
    """`cross_entropy`, together with each token's z-loss and argmax."""
    s = s.checked()
    if sharding.is_dtensor(logits):
        vocabulary = logits.shape[-1]
        logits, group = sharding.local_vocabulary_shard("logits", logits, logits.dim() - 1)
        s = s._replace(group=group, split_vocabulary=vocabulary)
    checks.logits(logits)
    target, class_weight, token_weight = terms.token_arguments(
        "logits", logits, logits.shape[-1], target, class_weight, token_weight, s
    )
    losses, z_losses, predicted = _CrossEntropyFunction.apply(
        *function_inputs(logits, target, class_weight), s
    )
    if token_weight is not None:
        losses = losses * token_weight
    return CrossEntropyResult(losses if s.reduction == "none" else losses.sum(), z_losses, predicted).shaped(
        logits.shape[:-1]
    )


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    class_weight: Tensor | None = None,
    token_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """Cross entropy of `logits`, (..., vocabulary), against the classes `target`, (...), in fp32.

    The logits are multiplied by `logit_scale`, then capped to `softcap * tanh(logits / softcap)`.
    `z_loss` adds that multiple of logsumexp². `token_weight` multiplies each token's loss and
    leaves the mean's divisor alone. The other options are those of `F.cross_entropy`.
    """
    s = CrossEntropySettings(ignore_index, reduction, label_smoothing, z_loss, logit_scale, softcap)
    return evaluate(logits, target, class_weight, token_weight, s).loss
