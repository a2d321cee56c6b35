"""The head's side: while it is armed, its next call returns lazy logits."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ...core.modules import is_plain
from ...core.torch_private import call_with_hooks, intercept_calls
from .. import swaps
from .call import HeadCall
from .lazy_logits import LazyLogits
from .operands import WAY_OUT

_PASS = "_liger_pass"


def _thread() -> int | None:
    return None if torch.compiler.is_compiling() else threading.get_ident()


class Receiver(Protocol):
    def accepts(self, hidden: Any, head: nn.Module) -> bool: ...

    def put_off(self, call: HeadCall, head: nn.Module) -> Tensor: ...


class _Pass:
    """Kept on the head: what has become of it in the forward pass that is under way."""

    def __init__(self) -> None:
        self.under_way = self.armed = False
        self.call: Any = None
        self.thread: int | None = None
        self.receiver: Receiver | None = None  # takes every call, where otherwise only the first is put off

    def is_this_threads(self) -> bool:
        """Another thread may use the model meanwhile, as one that generates samples does."""
        thread = _thread()
        return self.under_way and (thread is None or self.thread is None or thread == self.thread)

    def accepts(self, hidden: Any, head: nn.Module) -> bool:
        return self.armed and (self.receiver is None or self.receiver.accepts(hidden, head))

    def put_off(self, call: HeadCall, head: nn.Module) -> Any:
        if self.receiver is not None:
            return self.receiver.put_off(call, head)
        self.armed = False  # a second call in one pass, for an auxiliary loss, gets real logits
        self.call = call
        return LazyLogits(call)


def forward(head: Any, input: Tensor) -> Any:
    """Stands in for the head's `forward`."""
    state = getattr(head, _PASS, None)
    if state is not None and state.is_this_threads():
        # Only now is it known what the weight is: an engine swaps in the real one during the pass.
        plain, pending = is_plain(head.weight), getattr(state.call, "pending", None)
        if pending is not None and not plain:
            kind = type(head.weight).__name__
            raise RuntimeError(f"The head's hooks brought a {kind} as its weight. {WAY_OUT}")
        if pending is not None:
            return state.call.inside(input, pending)
        if plain and state.accepts(input, head):
            return state.put_off(HeadCall(input, head), head)
    return type(head).forward(head, input)


def _whole_call(head: nn.Module, way: type[HeadCall], *args: Any, **kwargs: Any) -> Any:
    """Stands in for the head's `__call__`, to put off its hooks too."""
    state = getattr(head, _PASS)
    if state.is_this_threads():
        if len(args) == 1 and not kwargs and state.accepts(args[0], head):
            return state.put_off(way(args[0], head), head)
        state.armed = state.receiver is not None
    return call_with_hooks(head, *args, **kwargs)


def prepare(head: nn.Module) -> None:
    """Make `head` able to return lazy logits."""
    if _PASS not in vars(head):
        vars(head)[_PASS] = _Pass()
        if type(head).forward is nn.Linear.forward and not swaps.foreign_forward(head):
            swaps.put(head, "forward", forward)


def release_inner(wrapper: nn.Module) -> None:
    """Undo `prepare` for a head that an adapter has been put around since."""
    for module in list(wrapper.modules())[1:]:
        if _PASS in vars(module) and not is_under_way(module):
            swaps.undo(module)
            del vars(module)[_PASS]


def is_under_way(head: nn.Module) -> bool:
    return getattr(head, _PASS).under_way


def receiver_of(head: nn.Module) -> Any:
    """That of the pass which this thread has under way, or None."""
    state = getattr(head, _PASS)
    return state.receiver if state.is_this_threads() else None


def _arm(head: nn.Module, way: type[HeadCall], receiver: Receiver | None) -> _Pass:
    state = getattr(head, _PASS)
    state.thread, state.under_way, state.armed, state.receiver = _thread(), True, True, receiver
    if way.intercepts:
        intercept_calls(head, functools.partial(_whole_call, head, way))
    return state


def _disarm(head: nn.Module, way: type[HeadCall]) -> None:
    state = getattr(head, _PASS)
    state.under_way, state.armed, state.call, state.receiver = False, False, None, None
    if way.intercepts:
        intercept_calls(head, None)


def run_armed(head: nn.Module, way: type[HeadCall], run: Callable[[], Any]) -> tuple[Any, HeadCall | None]:
    """The result of `run`, and the call of the head that was put off in it."""
    state = _arm(head, way, None)
    try:
        return run(), state.call
    finally:
        _disarm(head, way)


@contextlib.contextmanager
def sending_calls(ways: dict[nn.Module, type[HeadCall]], receiver: Receiver) -> Iterator[None]:
    for head, way in ways.items():
        _arm(head, way, receiver)
    try:
        yield
    finally:
        for head, way in ways.items():
            _disarm(head, way)
