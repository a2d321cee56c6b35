"""Notes what each swap did in the last step, for `liger.report`."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import nn

from .torch_private import in_backward, untraced


class Part(NamedTuple):
    """What a planned layer did for one of its children, which it did not call."""

    path: str
    op: str
    reason: str | None


class Outcome(NamedTuple):
    step: int
    reason: str | None  # why the model's own code ran; None if ours did
    training: bool
    parts: tuple[Part, ...]


class _Steps:
    """A step is all the calls up to a backward pass."""

    count = 0
    ended = False
    probing = False
    check: Callable[[nn.Module], None] | None = None


_outcomes: weakref.WeakKeyDictionary[nn.Module, dict[str, Outcome]] = weakref.WeakKeyDictionary()


def record(module: nn.Module, op: str, reason: str | None, parts: tuple[Part, ...] = ()) -> None:
    """`note`, for code that the compiler does not trace."""
    if _Steps.probing or in_backward():  # a checkpoint repeats what was noted in forward
        return
    if _Steps.ended:
        _Steps.count, _Steps.ended = _Steps.count + 1, False
        if _Steps.check is not None:
            _Steps.check(module)
    outcomes, training = _outcomes.setdefault(module, {}), module.training or torch.is_grad_enabled()
    if training or op not in outcomes or not outcomes[op].training:  # evaluation does not hide the last step
        outcomes[op] = Outcome(_Steps.count, reason, training, parts)


def note(module: nn.Module, op: str, reason: str | None = None) -> None:
    """In this call, the switch `op` ran our code for `module`; or the model's own, for that reason."""
    untraced(record, module, op, reason)


def end_step() -> None:
    if not torch.compiler.is_compiling() and not _Steps.probing:
        _Steps.ended = True


def at_each_step(check: Callable[[nn.Module], None]) -> None:
    """Call `check` with the module of the next note, and then with the first of each step."""
    _Steps.check = check
    end_step()


@contextlib.contextmanager
def unnoted() -> Iterator[None]:
    """For a probe, whose calls are part of no step, and whose backward pass ends none."""
    before, _Steps.probing = _Steps.probing, True
    try:
        yield
    finally:
        _Steps.probing = before


def outcomes_of(module: nn.Module) -> dict[str, Outcome]:
    return _outcomes.get(module, {})


def forget(module: nn.Module) -> None:
    _outcomes.pop(module, None)
