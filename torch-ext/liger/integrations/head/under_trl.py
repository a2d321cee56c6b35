"""Learns which head runs for a model under TRL, whose trainers call neither its `forward` nor its loss.

They do ask it for its output embeddings, just before they call a head of their own.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import nn

from ...core.torch_private import untraced
from .. import swaps, trl, trl_private
from .state import CROSS_ENTROPY, FUSED, state_of, warn_once

NO_LOSS = "TRL's trainers do not call the model's loss function"


def has_trls_forward(model: nn.Module) -> bool:
    """A trainer gives it to a model as it is built. accelerate may have wrapped it since."""

    def is_trls(function: Any) -> bool:
        function = getattr(function, "__func__", function)
        return trl_private.is_fused_forward(function) or getattr(function, "wraps_trls", False)

    return is_trls(inspect.unwrap(swaps.own_forward(model), stop=is_trls))


def why_not_reached(model: nn.Module, seam: trl_private.Seam = trl_private.LOG_PROBS) -> str | None:
    if trl.is_ours(seam, model):
        return None
    return (
        "TRL's trainers use a head of their own until liger.apply(trainer) or liger.apply_to_trl() is called"
    )


def _note(model: nn.Module, seam: trl_private.Seam) -> None:
    reason, state = why_not_reached(model, seam), state_of(model)
    trl.record(model, FUSED, reason)
    trl.record(model, CROSS_ENTROPY, NO_LOSS)
    if reason is None:
        trl.awaiting_call.add(model)
    elif state is not None and state.head_is_on and torch.is_grad_enabled():
        warn_once(model, f"liger's head is not used for {type(model).__name__}: {reason}")


def _note_if_trls(model: nn.Module) -> None:
    if has_trls_forward(model):
        _note(model, trl_private.LOG_PROBS)


def get_output_embeddings(model: Any) -> Any:
    if torch.compiler.is_compiling():  # there are no frames to look at
        untraced(_note_if_trls, model)
    elif (seam := trl_private.seam_of(inspect.currentframe().f_back)) is not None:  # type: ignore[union-attr, arg-type]
        _note(model, seam)
    return type(model).get_output_embeddings(model)


def watch(model: nn.Module) -> None:
    if "get_output_embeddings" not in vars(model):
        swaps.put(model, "get_output_embeddings", get_output_embeddings)


def warn_if_trainer(model: nn.Module) -> None:
    """Call in a training pass without labels."""
    if (trainer := trl_private.running_trainer()) is not None:
        reason = f"TRL's {trainer} computes its loss from the logits"
        warn_once(model, f"liger's head is not used for {type(model).__name__}: {reason}")
