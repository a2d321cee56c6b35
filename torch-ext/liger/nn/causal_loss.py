"""transformers' causal language-model loss, on logits or fused with the head."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..ops.cross_entropy import op as cross_entropy
from ..ops.cross_entropy.terms import CrossEntropyResult
from ..ops.head.linear_cross_entropy import op as linear_cross_entropy
from ..ops.logits.labels import as_count
from .cross_entropy import ExtraOutputs, cross_entropy_output


def LigerForCausalLMLoss(
    logits: Tensor | None,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    hidden_states: Tensor | None = None,
    lm_head_weight: Tensor | None = None,
    lm_head_bias: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """transformers' `ForCausalLMLoss`, fused with the head if that is given in place of `logits`.

    `kwargs` holds whatever the model was called with. Of those it reads `ce_weight`,
    `label_smoothing`, `lse_square_scale` and `use_token_scaling`, and for the fused head alone
    `logit_scale`, `final_logit_softcapping`, `scratch_bytes`, `accum_dtype`, `skip_ignored` and `low_rank`.
    A dictionary in `metrics_out` receives `token_accuracy` and `predicted_tokens`.
    """
    if kwargs.get("return_z_loss"):
        raise ValueError("return_z_loss is True, but a model takes one loss: use nn.LigerCrossEntropyLoss")
    if shift_labels is None:
        shift_labels = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    metrics = kwargs.get("metrics_out")
    settings = cross_entropy.CrossEntropySettings(
        ignore_index,
        "mean" if num_items_in_batch is None else "sum",
        kwargs.get("label_smoothing", 0.0),
        kwargs.get("lse_square_scale", 0.0),
        by_probability=kwargs.get("use_token_scaling", False),
        predict=metrics is not None,
    )
    class_weight = kwargs.get("ce_weight")

    def finish(result: CrossEntropyResult, target: Tensor) -> Tensor:
        """Fills `metrics_out`, and returns the loss."""
        if metrics is not None:
            extras = ExtraOutputs(z_loss=False, token_accuracy=True, predicted_tokens=True)
            output: Any = cross_entropy_output(result, target, settings.reduction, extras)
            metrics.update(
                token_accuracy=output.token_accuracy, predicted_tokens=output.predicted_tokens.flatten()
            )
        return result.loss

    if logits is not None:
        if logits.shape[-1] != vocab_size:
            raise ValueError(f"logits has {logits.shape[-1]} columns but vocab_size is {vocab_size}")
        target = shift_labels.reshape(logits.shape[:-1])
        loss = finish(cross_entropy.evaluate(logits, target, class_weight, None, settings), target)
        return loss if num_items_in_batch is None else loss / as_count(num_items_in_batch, loss)

    if hidden_states is None or lm_head_weight is None:
        raise ValueError("logits is None, expected either logits, or hidden_states and lm_head_weight")
    x = hidden_states
    # The fused head computes its gradients in forward. Dividing through a token weight puts the divisor into
    # them, whereas dividing the loss would make backward rescale them in another pass.
    token_weight = None
    if num_items_in_batch is not None:
        token_weight = (1 / as_count(num_items_in_batch, x)).expand(x.shape[:-1])
    settings = settings._replace(
        logit_scale=kwargs.get("logit_scale", 1.0), softcap=kwargs.get("final_logit_softcapping")
    )
    memory = (kwargs.get("scratch_bytes"), kwargs.get("accum_dtype"), kwargs.get("skip_ignored"))
    target = shift_labels.reshape(x.shape[:-1])
    result = linear_cross_entropy.evaluate(
        x, lm_head_weight, target, lm_head_bias, class_weight, token_weight, settings, *memory,
        kwargs.get("low_rank"),
    )  # fmt: skip
    return finish(result, target)
