"""What the head's swaps keep on a model."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

#: The two switches, which are also the names under which `activity` notes what ran.
FUSED, CROSS_ENTROPY = "fused_linear_cross_entropy", "cross_entropy"

STATE = "_liger_loss"


@dataclass
class ModelState:
    head_is_on: bool  # the switch `fused_linear_cross_entropy`
    cross_entropy: bool  # and that switch
    head_options: dict[str, Any]  # keywords of the fused loss, from `apply`
    around: tuple[str, ...] = ()  # the modules between the model and its head
    fused: bool = False  # whether calls with labels arm the head
    heads: tuple[str, ...] = ()  # with `any_loss`, the paths of all its heads
    needs_logits: str | None = None  # why fusing has turned out not to pay, in a step with gradients
    needs_logits_next: str | None = None  # the same, until the backward pass that found it has ended
    assigned_loss: Callable[..., Any] | None = None  # the `loss_function` that the instance had been given
    checked_loss: int | None = None  # a hash of the loss's code, as it was when it was recognised
    takes_loss_keywords: bool = False  # as in liger-kernel; the stock model ignores them
    call_keywords: dict[str, Any] = field(default_factory=dict)  # those of the call that is under way
    skips_logits: bool = False  # whether a training call with labels returns none, as in liger-kernel
    metrics: dict[str, Any] | None = None  # receives those of the call that is under way, if it asks for any
    warned: set[str] = field(default_factory=set)


def state_of(model: nn.Module) -> ModelState | None:
    return getattr(model, STATE, None)


def warn_once(model: nn.Module, message: str) -> None:
    state = state_of(model)
    if state is not None and message not in state.warned:
        state.warned.add(message)
        warnings.warn(message, stacklevel=2)
