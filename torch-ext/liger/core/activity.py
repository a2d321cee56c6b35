"""The log behind `liger.report`: for each patched module, whether our code ran in the last step, or why not.

A *step* here is all the calls up to a backward pass. `op` is the name of one of `liger.apply`'s switches, and
`reason` says why the module fell back to its own code. It is None if our code ran.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import nn

from .torch_private import in_backward, untraced


class ChildOutcome(NamedTuple):
    """The outcome for a child of a planned layer. The layer records it, because the child is not called."""

    path: str  # of the child, in the layer
    op: str
    reason: str | None


class Outcome(NamedTuple):
    """The latest call of one module under one switch."""

    step: int
    reason: str | None
    training: bool
    parts: tuple[ChildOutcome, ...]


class _Steps:
    """The state of the step counter, which is global."""

    count = 0
    ended = False  # a backward pass has run, so the next record starts a new step
    paused = False
    on_start: Callable[[nn.Module], None] | None = None


_outcomes: weakref.WeakKeyDictionary[nn.Module, dict[str, Outcome]] = weakref.WeakKeyDictionary()


def record(module: nn.Module, op: str, reason: str | None, parts: tuple[ChildOutcome, ...] = ()) -> None:
    """Logs the outcome of this call of `module`. Code that Dynamo may trace has to use `note` instead."""
    if _Steps.paused or in_backward():  # a checkpoint's recomputation only repeats what forward has logged
        return
    if _Steps.ended:
        _Steps.count, _Steps.ended = _Steps.count + 1, False
        if _Steps.on_start is not None:
            _Steps.on_start(module)
    outcomes, training = _outcomes.setdefault(module, {}), module.training or torch.is_grad_enabled()
    # An evaluation does not overwrite the outcome of the last training step.
    if training or op not in outcomes or not outcomes[op].training:
        outcomes[op] = Outcome(_Steps.count, reason, training, parts)


def note(module: nn.Module, op: str, reason: str | None = None) -> None:
    """`record`, for code that Dynamo may trace. Compiled code logs from a guard, before each run."""
    untraced(record, module, op, reason)


def end_step() -> None:
    """Called from the backward of each of our ops."""
    if not torch.compiler.is_compiling() and not _Steps.paused:
        _Steps.ended = True


def at_each_step(callback: Callable[[nn.Module], None]) -> None:
    """Calls `callback` with the next module that is logged, and from then on with the first of each step."""
    _Steps.on_start = callback
    end_step()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Pauses the log for a probe: its calls belong to no step, and its backward pass ends none."""
    before, _Steps.paused = _Steps.paused, True
    try:
        yield
    finally:
        _Steps.paused = before


def outcomes_of(module: nn.Module) -> dict[str, Outcome]:
    """The module's outcomes, by switch."""
    return _outcomes.get(module, {})


def forget(module: nn.Module) -> None:
    _outcomes.pop(module, None)
