"""`ModelState`: the switches and the per-call state that the head's monkeypatches keep on a model."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

#: The two switches of `apply` for the loss. `activity` records what ran under the same names.
FUSED, CROSS_ENTROPY = "fused_linear_cross_entropy", "cross_entropy"

#: The attribute of a model that holds its `ModelState`.
STATE = "_liger_loss"


@dataclass
class ModelState:
    # Set by `apply`.
    fuse_requested: bool  # the switch `fused_linear_cross_entropy`
    cross_entropy: bool  # the switch `cross_entropy`
    head_options: dict[str, Any]  # keywords for the fused loss: `scratch_bytes` and `skip_ignored`
    head_ancestors: tuple[str, ...] = ()  # the paths of the modules between the model and its head
    fuses_causal_loss: bool = False  # whether a call with labels defers the head
    head_paths: tuple[str, ...] = ()  # all the model's heads; empty without `any_loss`
    assigned_loss: Callable[..., Any] | None = None  # the instance's own `loss_function`, which ours replaced
    loss_code_hash: int | None = None  # of the loss's code, when it was recognised as the causal loss

    # Learnt while training with `any_loss`.
    needs_logits: str | None = None  # why fusing does not pay, so that training steps no longer try it
    needs_logits_after_backward: str | None = None  # becomes `needs_logits` at the next forward pass

    # liger-kernel's extensions to a model's call.
    takes_loss_keywords: bool = False  # whether a call may carry options such as `label_smoothing`
    skips_logits: bool = False  # whether a training call with labels returns no logits by default
    call_keywords: dict[str, Any] = field(default_factory=dict)  # the loss options of the running call
    metrics: dict[str, Any] | None = None  # the loss fills it, if the running call asks for metrics

    warned: set[str] = field(default_factory=set)  # the messages that `warn_once` has shown


def state_of(model: nn.Module) -> ModelState | None:
    """None after `revert`, when a patch that someone still holds has to run the model's own code."""
    return getattr(model, STATE, None)


def warn_once(model: nn.Module, message: str) -> None:
    state = state_of(model)
    if state is not None and message not in state.warned:
        state.warned.add(message)
        warnings.warn(message, stacklevel=2)
