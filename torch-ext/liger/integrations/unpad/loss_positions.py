"""Finds the positions whose hidden states the loss will read, by searching the call stack for the labels.

The decoder is not given the labels. PEFT, accelerate and TRL each wrap or bypass the model's `forward` in
their own way, so the stack is the one place where the labels are always to be found.
"""

from __future__ import annotations

import inspect
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import trl_private
from ..head import loss

_MAX_FRAMES = 32
NO_LABELS = "it was called without labels, so the loss may read any position"


class LossReads(NamedTuple):
    """What the caller of the decoder is going to read."""

    #: A (batch, length) bool tensor of the positions that the loss reads; or why they are not known.
    positions: Tensor | str
    #: The mask that the whole model was given. A multimodal model hands its decoder only expanded masks.
    attention_mask: Any
    model: nn.Module | None = None  # the model that owns the head


def _predicting_positions(targets: Tensor) -> Tensor:
    """The positions that predict these targets: each token is predicted from the position before it."""
    return F.pad(targets[..., 1:], (0, 1))


def _labelled_positions(labels: object, shift_labels: object, ignore_index: int = -100) -> Tensor | str:
    if isinstance(shift_labels, Tensor):
        return shift_labels != ignore_index
    return _predicting_positions(labels != ignore_index) if isinstance(labels, Tensor) else NO_LABELS


def _pooled_positions(model: Any, input_ids: Tensor | None) -> Tensor | str:
    """transformers' classifiers read the last token that is not the config's pad token, whatever the mask."""
    pad = model.config.get_text_config().pad_token_id
    if pad is None or input_ids is None:
        return "its classifier reads the last position, be it padding or not"
    columns = torch.arange(input_ids.shape[-1], device=input_ids.device)
    return columns == (columns * (input_ids != pad)).argmax(-1, keepdim=True)


def _has_z_loss(model: Any) -> bool:
    """Whether the config enables a z-loss, which may read the logits at every position."""
    settings = {**vars(model.config), **vars(model.config.get_text_config())}
    return any(value and "z_loss" in name for name, value in settings.items())


def _reads_of_model(frame: FrameType, model: nn.Module, local_values: dict[str, Any]) -> LossReads:
    """What the loss reads that `model` computes in this stack frame."""
    keywords = local_values.get("kwargs") or {}
    mask = local_values.get("attention_mask", keywords.get("attention_mask"))
    positions: Tensor | str
    if trl_private.patch_point_of(frame) is trl_private.LOG_PROBS and local_values["fused_lm_head"]:
        positions = _labelled_positions(local_values["labels"], local_values["shift_labels"])
    elif frame.f_globals.get("__name__") == "transformers.modeling_layers" and "pooled_logits" in (
        frame.f_code.co_varnames
    ):
        positions = _pooled_positions(model, local_values["input_ids"])
    elif local_values["labels"] is None:
        positions = NO_LABELS
    elif "loss_function" not in frame.f_code.co_names or loss.why_changed(model) or _has_z_loss(model):
        positions = "its loss is not the stock causal one, and may read any position"
    elif isinstance(local_values.get("logits_to_keep"), Tensor):
        positions = "logits_to_keep picks the positions that its labels belong to"
    else:
        shift_labels = local_values.get("shift_labels", keywords.get("shift_labels"))
        positions = _labelled_positions(
            local_values["labels"], shift_labels, keywords.get("ignore_index", -100)
        )
    return LossReads(positions, mask, model)


def find_loss_reads() -> LossReads:
    """Search the stack for the nearest frame that computes a loss from labels, or TRL's distillation loss."""
    frame = inspect.currentframe()
    for _ in range(_MAX_FRAMES):
        if frame is None:
            break
        code = frame.f_code
        if trl_private.is_distilling(frame):
            mask, count = frame.f_locals["attention_mask"], frame.f_locals["logits_to_keep"]
            return LossReads(
                _predicting_positions(F.pad(mask[:, -count:] != 0, (mask.shape[1] - count, 0))), mask
            )
        takes_labels = "labels" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        if takes_labels and ("loss" in code.co_varnames or "loss_function" in code.co_names):
            local_values = frame.f_locals
            if isinstance(model := local_values.get("self"), nn.Module):
                return _reads_of_model(frame, model, local_values)
        frame = frame.f_back
    return LossReads(NO_LABELS, None)
