"""`liger_kernel.transformers.model.loss_utils`: the fused loss, for a framework's own `forward`."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable
from typing import Any, Optional

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...nn import CrossEntropyOutput
from ...nn.functional import liger_fused_linear_cross_entropy
from ...ops.logits.labels import as_count
from .absent import PACKAGE

#: The loss, the z-loss, the accuracy and the predicted tokens. It is a plain tuple in liger-kernel too.
Unpacked = tuple[Tensor, Optional[Tensor], Optional[Tensor], Optional[Tensor]]

_OPTIONS = frozenset(inspect.signature(liger_fused_linear_cross_entropy).parameters)


def fused_loss() -> Callable[..., Any]:
    """Whatever `liger_fused_linear_cross_entropy` is in the stand-in now. A framework may have patched it."""
    return importlib.import_module(f"{PACKAGE}.transformers.functional").liger_fused_linear_cross_entropy


def unpack_cross_entropy_result(result: Any) -> Unpacked:
    """Turn a loss, a tuple or a `CrossEntropyOutput` into four values, with None for those it lacks."""
    if isinstance(result, CrossEntropyOutput):
        return result.loss, result.z_loss, result.token_accuracy, result.predicted_tokens
    return (*(result if isinstance(result, tuple) else (result,)), None, None, None)[:4]  # type: ignore[return-value]


def fixed_fused_linear_cross_entropy(
    hidden_states: Tensor, lm_head_weight: Tensor, target: Tensor,
    num_items_in_batch: Tensor | int | None = None, ignore_index: int = -100,
    final_logit_softcapping: float | None = None, accum_dtype: torch.dtype | None = None,
    return_token_accuracy: bool = False, return_predicted_tokens: bool = False, **kwargs: Any,
) -> Tensor | CrossEntropyOutput:  # fmt: skip
    """The mean loss, or if `num_items_in_batch` is given the summed loss divided by it."""
    result = fused_loss()(
        hidden_states, lm_head_weight, target, ignore_index=ignore_index, softcap=final_logit_softcapping,
        reduction="mean" if num_items_in_batch is None else "sum", accum_dtype=accum_dtype,
        return_token_accuracy=return_token_accuracy, return_predicted_tokens=return_predicted_tokens,
        **kwargs,
    )  # fmt: skip
    loss, _, *metrics = unpack_cross_entropy_result(result)
    if num_items_in_batch is not None:
        loss = loss / as_count(num_items_in_batch, loss)
    return (
        CrossEntropyOutput(loss, None, *metrics) if return_token_accuracy or return_predicted_tokens else loss
    )


def LigerForCausalLMLoss(
    hidden_states: Tensor, lm_head_weight: Tensor, labels: Any, hidden_size: int,
    num_items_in_batch: Tensor | int | None = None, ignore_index: int = -100,
    shift_labels: Tensor | None = None, final_logit_softcapping: float | None = None,
    return_token_accuracy: bool = False, return_predicted_tokens: bool = False, **kwargs: Any,
) -> Tensor | CrossEntropyOutput:  # fmt: skip
    """The shifted loss with liger-kernel's signature. `liger.LigerForCausalLMLoss` has transformers'.

    `kwargs` holds whatever the model was called with. Only the options of the loss are read from it.
    """
    if shift_labels is None:
        shift_labels = pad(labels[..., 1:], (0, 1), value=ignore_index)
    return fixed_fused_linear_cross_entropy(
        hidden_states.reshape(-1, hidden_size), lm_head_weight,
        shift_labels.reshape(-1).to(hidden_states.device), num_items_in_batch, ignore_index,
        final_logit_softcapping, return_token_accuracy=return_token_accuracy,
        return_predicted_tokens=return_predicted_tokens,
        **{name: value for name, value in kwargs.items() if name in _OPTIONS},
    )  # fmt: skip
