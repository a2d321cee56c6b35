"""The head's side: while it is armed, its next call returns lazy logits."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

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


class _Pass:
    """Kept on the head: what has become of it in the forward pass that is under way."""

    def __init__(self) -> None:
        self.under_way = self.armed = False
        self.call: Any = None
        self.thread: int | None = None

    def is_this_threads(self) -> bool:
        """Another thread may use the model meanwhile, as one that generates samples does."""
        thread = _thread()
        return self.under_way and (thread is None or self.thread is None or thread == self.thread)

    def put_off(self, call: HeadCall) -> LazyLogits:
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
        if state.armed and plain:
            return state.put_off(HeadCall(input, head))
    return type(head).forward(head, input)


def _whole_call(head: nn.Module, way: type[HeadCall], *args: Any, **kwargs: Any) -> Any:
    """Stands in for the head's `__call__`, to put off its hooks too."""
    state = getattr(head, _PASS)
    if state.is_this_threads():
        armed, state.armed = state.armed, False
        if armed and len(args) == 1 and not kwargs:
            return state.put_off(way(args[0], head))
    return call_with_hooks(head, *args, **kwargs)


def prepare(head: nn.Module) -> None:
    """Make `head` able to return lazy logits."""
    if not hasattr(head, _PASS):
        vars(head)[_PASS] = _Pass()
        if not swaps.foreign_forward(head):
            swaps.put(head, "forward", forward)


def is_under_way(head: nn.Module) -> bool:
    return getattr(head, _PASS).under_way


def run_armed(head: nn.Module, way: type[HeadCall], run: Callable[[], Any]) -> tuple[Any, HeadCall | None]:
    """The result of `run`, and the call of the head that was put off in it."""
    state = getattr(head, _PASS)
    state.thread, state.under_way, state.armed = _thread(), True, True
    if way.needs_hooks:
        intercept_calls(head, functools.partial(_whole_call, head, way))
    try:
        return run(), state.call
    finally:
        state.under_way, state.armed, state.call = False, False, None
        if way.needs_hooks:
            intercept_calls(head, None)
