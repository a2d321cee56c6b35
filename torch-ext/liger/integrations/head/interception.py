"""Intercepts the calls of a head during one forward pass of its model, and offers each to a `Receiver`.

`prepare` patches the head's `forward` once. The patch does nothing outside `run_intercepted`, and nothing in
other threads. Dynamo traces all of this for transformers' causal loss.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...core.modules import is_plain_tensor
from ...core.torch_private import call_with_hooks, intercept_calls
from .. import swaps
from .call import HeadCall
from .saved_operands import WORKAROUND

#: The attribute of a prepared head that holds its `_Interception`.
_INTERCEPTION = "_liger_interception"


class Receiver:
    """Decides which calls of a head are deferred, and what they return in place of the logits."""

    def accepts(self, hidden: object, head: nn.Module) -> bool:
        """Whether to defer the call `head(hidden)`."""
        raise NotImplementedError

    def defer(self, call: HeadCall, head: nn.Module) -> Any:
        """Take an accepted call, and return its lazy logits."""
        raise NotImplementedError

    def before_real_call(self) -> None:
        """An intercepted `__call__` was not deferred, so the head's hooks and `forward` run now."""


class DeferrableHead(NamedTuple):
    module: nn.Module
    call_type: type[HeadCall]


def _current_thread() -> int | None:
    """None under Dynamo, which cannot trace `get_ident`."""
    return None if torch.compiler.is_compiling() else threading.get_ident()


class _Interception:
    """A head's state during a forward pass. Between passes it has no receiver."""

    def __init__(self) -> None:
        self.receiver: Receiver | None = None
        self.thread: int | None = None  # the one that runs the pass
        self.last_call: Any = None  # the `HeadCall` that was deferred last

    def receiver_in_this_thread(self) -> Receiver | None:
        """Another thread may use the model meanwhile, for example to generate samples. It gets None."""
        thread = _current_thread()
        return self.receiver if thread is None or self.thread is None or thread == self.thread else None


def _defer(head: nn.Module, receiver: Receiver, call: HeadCall) -> Any:
    getattr(head, _INTERCEPTION).last_call = call
    return receiver.defer(call, head)


def forward(head: nn.Module, input: Tensor) -> Any:
    """Replaces the `forward` of a plain `nn.Linear` head. Its pre-hooks have run by now."""
    state = getattr(head, _INTERCEPTION, None)
    receiver = None if state is None else state.receiver_in_this_thread()
    if state is not None and receiver is not None:
        # The weight's type is known only here: FSDP, ZeRO-3 and offloading put the real one in during a pass.
        plain, pending_loss = is_plain_tensor(head.weight), getattr(state.last_call, "pending_loss", None)
        if pending_loss is not None and not plain:
            kind = type(head.weight).__name__
            raise RuntimeError(f"The head's hooks brought a {kind} as its weight. {WORKAROUND}")
        if pending_loss is not None:  # a `HookedHeadCall` is running the hooks around its loss
            return state.last_call.forward_inside_hooks(input, pending_loss)
        if plain and receiver.accepts(input, head):
            return _defer(head, receiver, HeadCall(input, head))
    return type(head).forward(head, input)


def _intercepted_call(head: nn.Module, call_type: type[HeadCall], *args: Any, **kwargs: Any) -> Any:
    """Replaces the head's `__call__`, for the call types that defer its hooks along with its `forward`."""
    receiver = receiver_of(head)
    if receiver is not None:
        if len(args) == 1 and not kwargs and receiver.accepts(args[0], head):
            return _defer(head, receiver, call_type(args[0], head))
        receiver.before_real_call()
    return call_with_hooks(head, *args, **kwargs)


def prepare(head: nn.Module) -> None:
    """Make `head` ready for `run_intercepted`. A second call does nothing."""
    if _INTERCEPTION not in vars(head):
        vars(head)[_INTERCEPTION] = _Interception()
        if type(head).forward is nn.Linear.forward and not swaps.has_foreign_forward(head):
            swaps.put_method(head, "forward", forward)


def release_wrapped_head(wrapper: nn.Module) -> None:
    """Undo `prepare` for a head that PEFT has wrapped since. The wrapper is the head from now on."""
    for module in list(wrapper.modules())[1:]:
        if _INTERCEPTION in vars(module) and not is_intercepted(module):
            swaps.undo(module)
            del vars(module)[_INTERCEPTION]


def is_intercepted(head: nn.Module) -> bool:
    """Whether `run_intercepted` is running for this prepared head, in any thread."""
    return getattr(head, _INTERCEPTION).receiver is not None


def receiver_of(head: nn.Module) -> Receiver | None:
    """The receiver that gets this thread's calls of a prepared head, if there is one."""
    return getattr(head, _INTERCEPTION).receiver_in_this_thread()


def run_intercepted(heads: Sequence[DeferrableHead], receiver: Receiver, run: Callable[[], Any]) -> Any:
    """Return `run()`. While it runs, this thread's calls of the prepared `heads` go to `receiver`."""
    for head, call_type in heads:
        state = getattr(head, _INTERCEPTION)
        state.thread, state.receiver = _current_thread(), receiver
        if call_type.intercepts_call:
            intercept_calls(head, functools.partial(_intercepted_call, head, call_type))
    try:
        return run()
    finally:
        for head, call_type in heads:
            state = getattr(head, _INTERCEPTION)
            state.receiver, state.last_call = None, None
            if call_type.intercepts_call:
                intercept_calls(head, None)
