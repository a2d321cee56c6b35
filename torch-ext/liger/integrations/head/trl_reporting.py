"""Tells `liger.report`, and `trl.py`, which model's head a TRL trainer is about to run.

TRL's trainers bypass the model's `forward` and its loss, and pass their own fused head nothing but tensors.
Just before that they call `model.get_output_embeddings()`, so a monkeypatch of that method is the one place
that sees which model the call is for.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import nn

from ...core.torch_private import untraced
from .. import swaps, trl, trl_private
from .state import CROSS_ENTROPY, FUSED, state_of, warn_once

LOSS_NOT_CALLED = "TRL's trainers do not call the model's loss function"


def has_trl_forward(model: nn.Module) -> bool:
    """Whether the model has the `forward` that TRL's trainers install, even under accelerate's wrappers."""

    def is_from_trl(function: object) -> bool:
        function = getattr(function, "__func__", function)
        return trl_private.is_fused_forward(function) or getattr(function, "wraps_trl", False)

    return is_from_trl(inspect.unwrap(swaps.instance_forward(model), stop=is_from_trl))


def why_head_is_not_ours(
    model: nn.Module, patch_point: trl_private.PatchPoint = trl_private.LOG_PROBS
) -> str | None:
    """Why TRL's head will run for this model; None if ours has replaced it."""
    if trl.is_ours(patch_point, model):
        return None
    return (
        "TRL's trainers use a head of their own until liger.apply(trainer) or liger.apply_to_trl() is called"
    )


def _note_head_request(model: nn.Module, patch_point: trl_private.PatchPoint) -> None:
    reason, state = why_head_is_not_ours(model, patch_point), state_of(model)
    trl.record(model, FUSED, reason)
    trl.record(model, CROSS_ENTROPY, LOSS_NOT_CALLED)
    if reason is None:
        trl.awaiting_call.add(model)
    elif state is not None and state.fuse_requested and torch.is_grad_enabled():
        warn_once(model, f"liger's head is not used for {type(model).__name__}: {reason}")


def _note_if_under_trl(model: nn.Module) -> None:
    if has_trl_forward(model):
        _note_head_request(model, trl_private.LOG_PROBS)


def get_output_embeddings(model: Any) -> Any:
    """Replaces the model's method, to notice when TRL is its caller."""
    if torch.compiler.is_compiling():  # Dynamo has no call stack to inspect
        untraced(_note_if_under_trl, model)
    elif (patch_point := trl_private.patch_point_of(inspect.currentframe().f_back)) is not None:  # type: ignore[union-attr, arg-type]
        _note_head_request(model, patch_point)
    return type(model).get_output_embeddings(model)


def watch(model: nn.Module) -> None:
    """Install the patch, unless the instance already has a `get_output_embeddings` of its own."""
    if "get_output_embeddings" not in vars(model):
        swaps.put_method(model, "get_output_embeddings", get_output_embeddings)


def warn_if_loss_uses_logits(model: nn.Module) -> None:
    """Call when a training pass is not fused. Warns once if that is inside a TRL trainer's `compute_loss`."""
    if (trainer := trl_private.running_trainer()) is not None:
        reason = f"TRL's {trainer} computes its loss from the logits"
        warn_once(model, f"liger's head is not used for {type(model).__name__}: {reason}")
