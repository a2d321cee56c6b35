"""Finds out which positions' hidden states the loss will read, from the call that the decoder is part of.

The decoder is not given the labels. PEFT, accelerate and TRL each wrap or bypass the model's `forward` in
their own way, so the one place where they are always to be found is the stack.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...core.torch_private import children_of, hooks_of
from .. import trl_private
from ..head import loss

_MOST_FRAMES = 32
NO_LABELS = "it was called without labels, so the loss may read any position"
#: Code that hands a model's outputs on, or reads only what the labels name. The last is ours.
_LIBRARIES = frozenset((
    *sys.stdlib_module_names, "torch", "transformers", "transformers_modules", "trl", "peft", "accelerate",
    "deepspeed", __name__.split(".")[0],
))  # fmt: skip


class Reader(NamedTuple):
    #: (batch, length) bools; or why they are not known.
    positions: Tensor | str
    #: The mask that the whole model was given. A multimodal one hands its decoder finished masks.
    attention_mask: Any
    model: nn.Module | None = None  # the one with the head


def _before(targets: Tensor) -> Tensor:
    """A token is predicted from the position before it."""
    return F.pad(targets[..., 1:], (0, 1))


def _labelled(labels: Any, shift_labels: Any, ignore_index: int = -100) -> Tensor | str:
    if isinstance(shift_labels, Tensor):
        return shift_labels != ignore_index
    return _before(labels != ignore_index) if isinstance(labels, Tensor) else NO_LABELS


def _pooled(model: Any, input_ids: Tensor | None) -> Tensor | str:
    """transformers' classifiers read the last token that is not the config's pad token, whatever the mask."""
    pad = model.config.get_text_config().pad_token_id
    if pad is None or input_ids is None:
        return "its classifier reads the last position, be it padding or not"
    columns = torch.arange(input_ids.shape[-1], device=input_ids.device)
    return columns == (columns * (input_ids != pad)).argmax(-1, keepdim=True)


def _has_z_loss(model: Any) -> bool:
    settings = {**vars(model.config), **vars(model.config.get_text_config())}
    return any(value and "z_loss" in name for name, value in settings.items())


def _of_model(frame: FrameType, model: nn.Module, given: dict[str, Any]) -> Reader:
    keywords = given.get("kwargs") or {}
    mask = given.get("attention_mask", keywords.get("attention_mask"))
    positions: Tensor | str
    if trl_private.seam_of(frame) is trl_private.LOG_PROBS and given["fused_lm_head"]:
        positions = _labelled(given["labels"], given["shift_labels"])
    elif frame.f_globals.get("__name__") == "transformers.modeling_layers" and "pooled_logits" in (
        frame.f_code.co_varnames
    ):
        positions = _pooled(model, given["input_ids"])
    elif given["labels"] is None:
        positions = NO_LABELS
    elif "loss_function" not in frame.f_code.co_names or loss.why_changed(model) or _has_z_loss(model):
        positions = "its loss is not the stock causal one, and may read any position"
    else:
        shift_labels = given.get("shift_labels", keywords.get("shift_labels"))
        positions = _labelled(given["labels"], shift_labels, keywords.get("ignore_index", -100))
    return Reader(positions, mask, model)


def reader_of_call() -> Reader:
    frame = inspect.currentframe()
    for _ in range(_MOST_FRAMES):
        if frame is None:
            break
        code = frame.f_code
        if trl_private.is_distilling(frame):
            mask, count = frame.f_locals["attention_mask"], frame.f_locals["logits_to_keep"]
            return Reader(_before(F.pad(mask[:, -count:] != 0, (mask.shape[1] - count, 0))), mask)
        takes_labels = "labels" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        if takes_labels and ("loss" in code.co_varnames or "loss_function" in code.co_names):
            given = frame.f_locals
            if isinstance(model := given.get("self"), nn.Module):
                return _of_model(frame, model, given)
        frame = frame.f_back
    return Reader(NO_LABELS, None)


def why_outputs_leave_trainer() -> str | None:
    """Whether the outputs of the call under way reach code other than a stock trainer's loss.

    That may be a model around the library's, a callback, or the user after training.
    """
    frame, in_trainer = inspect.currentframe(), False
    while frame is not None:
        home, name = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        package = home.partition(".")[0]
        if package in ("transformers", "trl") and "trainer" in home:
            in_trainer = True
            if name == "prediction_step" and not frame.f_locals.get("prediction_loss_only"):
                return "the trainer hands out its logits, to compute_metrics or from predict"
        elif not in_trainer and package not in _LIBRARIES:
            return f"its outputs go to {home}.{name}, which may read any position"
        frame = frame.f_back
    return None


def why_hooks_read_padding(models: Iterable[nn.Module | None], layers: Iterable[nn.Module]) -> str | None:
    """Whether a hook of the user's sees hidden states or logits, on these or on a child of the `models`."""
    around = [m for model in models if model is not None for m in (model, *children_of(model).values())]
    for module in (*around, *layers):
        if module is not None and not isinstance(module, nn.Embedding):  # its result is the stock one
            for hook in (hook for hooks in hooks_of(module)[:2] for hook in hooks.values()):
                home = str(getattr(getattr(hook, "func", hook), "__module__", None))
                if home.partition(".")[0] not in _LIBRARIES:
                    return f"a hook from {home} on its {type(module).__name__} may read any position"
    return None


def why_trainer_reads_padding(trainer: Any, training: bool) -> str | None:
    """Whether the user's own code gets the logits. The libraries' losses and metrics skip the padding."""
    if trainer is None:  # the model has outlived it
        return why_outputs_leave_trainer()
    for name in ("compute_loss_func", *(() if training else ("compute_metrics",))):
        if getattr(trainer, name, None) is not None:
            return f"the trainer's {name} may read any position"
    own = [
        cls for cls in type(trainer).__mro__ if cls.__module__.split(".")[0] not in ("transformers", "trl")
    ]
    for owner in (trainer, *own):
        for name, value in vars(owner).items():
            if hasattr(type(trainer), name) and callable(value) and any(word in name for word in _LOSS_WORDS):
                return f"the trainer has a {name} of its own, which may read any position"
    return why_outputs_leave_trainer()


_LOSS_WORDS = ("loss", "training_step", "prediction_step", "logps", "forward", "hidden_state")
