"""A forward pass with `any_loss`: every head returns `TensorLogits`, which any cross entropy can fuse.

The loss may be inside the model or come after it. This module also decides when fusing would cost more than
it saves: when a gradient passes through the logits anyway, and when the head runs on many small pieces.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...core import activity, torch_private
from ...core.modules import is_defined_in, is_plain_tensor
from . import compiled_loss, interception, trl_reporting
from .adapted_call import AdaptedHeadCall
from .call import CallTracker, HeadCall
from .call_types import call_type_of
from .causal_pass import note_unfused
from .hooked_calls import ShardedHeadCall
from .interception import DeferrableHead, Receiver
from .lazy_logits import LazyLogits
from .lookup import active_head, ancestor_paths
from .state import FUSED, STATE, state_of, warn_once
from .tensor_logits import TensorLogits, as_tensor, replace_lazy

_NO_LOSS = "its logits have not reached a cross entropy"
_TRAINS_ON_LOGITS = "its loss also takes a gradient through the logits, so they are needed anyway"
_STOPS_FUSING = "liger: a gradient passes the logits of a fused step. From now on {} builds them at once: {}"
_IN_PIECES = (
    "its head or its loss runs on many small pieces, and each would hold a tensor of the weight's size"
)

#: Until backward, a fused loss holds the weight's gradient, and under autocast a copy of the weight too. A
#: *small* call or loss has fewer tokens than the hidden size, so that is more memory than its logits. At most
#: this many small calls of a head are deferred at a time, and this many small losses of a call are fused.
_MAX_SMALL_PIECES = 4
#: For each head, the trackers of its small calls that still await their backward pass.
_small_calls: weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet[CallTracker]] = weakref.WeakKeyDictionary()

#: For each model, the storages of its `TensorLogits` that someone still holds.
_live_storages: weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()


def materialize_kept_logits(model: nn.Module) -> None:
    """Materialize the lazy logits that someone still holds. Call it before the optimizer changes the head."""
    for owner, storages in list(_live_storages.items()):
        if not storages or owner not in model.modules():
            continue
        for storage in list(storages):
            storages.discard(storage)
            # Logits from an earlier step are lost already, and raise. Only their reader should see that.
            with activity.paused(), contextlib.suppress(RuntimeError):
                storage.node.values()


def why_logits_are_needed(model: nn.Module) -> str | None:
    """Why this call's logits are sure to be materialized, so that deferring the head would be in vain."""
    if not torch.compiler.is_compiling() and compiled_loss.receives_logits_of(model):
        return compiled_loss.REASON
    state = state_of(model)
    if state is None or not torch.is_grad_enabled():
        return None
    # The answer must not change during backward: a checkpoint has to recompute what its forward pass did.
    if not torch.compiler.is_compiling() and not torch_private.in_backward():
        state.needs_logits = state.needs_logits_after_backward
    return state.needs_logits


def _why_subclass_cannot_run() -> str | None:
    """Why `TensorLogits` would not work in PyTorch's present state."""
    if torch.compiler.is_compiling() or torch_private.dynamo_callback() or torch_private.is_jit_tracing():
        return "in compiled or traced code only transformers' causal loss is fused"
    if torch_private.in_forward_ad() or not torch_private.allows_saved_tensors_hooks():
        return "it runs under torch.func"
    # PyTorch would hand `__torch_function__` the patch as the function to call, so the patch would run twice.
    for name in ("cross_entropy", "nll_loss", "log_softmax"):
        if not is_defined_in(getattr(F, name), F.__name__, name):
            return f"torch.nn.functional.{name} has been replaced"
    return None


class Heads(NamedTuple):
    """The heads of a model, as they are now."""

    deferrable: list[DeferrableHead]
    why_one_is_left: str | None  # the reason for the first head that is not deferrable, if there is one


def classify_heads(model: nn.Module, paths: tuple[str, ...]) -> Heads:
    call_types: dict[nn.Module, type[HeadCall] | str] = {}
    for path in paths:
        try:
            head = active_head(model.get_submodule(path))
        except AttributeError:  # removed since `apply`
            continue
        call_type = call_type_of(model, head, ancestor_paths(path))
        if call_type is ShardedHeadCall and torch_private.is_under_fsdp(head):
            call_type = HeadCall  # only `forward` is deferred, inside FSDP's hooks, on a copy of the weight
        elif call_type not in (HeadCall, AdaptedHeadCall) and not isinstance(call_type, str):
            call_type = "its head has hooks, under which only transformers' causal loss is fused"
        call_types[head] = call_type
    return Heads(
        [DeferrableHead(head, found) for head, found in call_types.items() if not isinstance(found, str)],
        next((found for found in call_types.values() if isinstance(found, str)), None),
    )


def heads_to_defer(model: nn.Module, has_causal_loss: bool) -> Heads | str:
    """The heads for `run_pass`, or why this call gets no such pass. The causal pass may still serve it."""
    if reason := _why_subclass_cannot_run():
        return reason
    heads = classify_heads(model, getattr(model, STATE).head_paths)
    if not heads.deferrable or (has_causal_loss and heads.why_one_is_left):
        return heads.why_one_is_left or "its head has been removed"
    first, *others = heads.deferrable
    if has_causal_loss and not others and torch_private.is_under_fsdp(first.module):
        return "transformers' causal loss needs no copy of the gathered weight"
    return heads


def _is_small(hidden: Tensor) -> bool:
    return hidden.shape[:-1].numel() < hidden.shape[-1]


class _EveryCall(Receiver):
    """Defers every call of a head in one forward pass, and reports to `activity` what became of them."""

    def __init__(self, model: nn.Module, why_left: str | None, options: dict[str, Any]) -> None:
        self.models = [model]  # followed by the patched models inside it that were called
        self.why_left = why_left  # why some call or loss was left unfused
        self.options = options
        self.grad_enabled, self.saving_hooks = (
            torch.is_grad_enabled(),
            torch_private.current_saved_tensors_hooks(),
        )
        self.calls: list[HeadCall] = []
        # By the index of a call, because the calls may be freed before this object is.
        self.fused: set[int] = set()
        self.materialized: set[int] = set()
        self.small_losses: Counter[int] = Counter()
        # A checkpoint's recomputation has to count as its forward pass did, so each counts from zero.
        self.small_calls = _small_calls if self.saving_hooks is None else weakref.WeakKeyDictionary()
        self.ended = False

    def accepts(self, hidden: Any, head: nn.Module) -> bool:
        if (
            torch.compiler.is_compiling()
            or not is_plain_tensor(hidden)
            or not hidden.dim()
            or not hidden.numel()
        ):
            return False
        # A head inside a checkpoint of its own is called again in backward, where this pass has ended.
        if (
            torch.is_grad_enabled() != self.grad_enabled
            or torch_private.current_saved_tensors_hooks() != self.saving_hooks
        ):
            self.why_left = "its head is called under a checkpoint or a grad mode of its own"
            return False
        if self.grad_enabled and _is_small(hidden):
            if len(self.small_calls.get(head, ())) >= _MAX_SMALL_PIECES:
                self.why_left = _IN_PIECES
                return False
        return hidden.is_floating_point()

    def defer(self, call: HeadCall, head: nn.Module) -> Tensor:
        # The model may go on to change its hidden states in place, and FSDP frees the gathered weight.
        call.operands = call.operands.copied(parameters=torch_private.is_under_fsdp(head))
        hidden = call.operands.hidden
        call.tracker = tracker = _AnyLossTracker(self, len(self.calls), head, hidden.shape[-1])
        if call.requires_grad and _is_small(hidden):
            self.small_calls.setdefault(head, weakref.WeakSet()).add(tracker)
        self.calls.append(call)
        return as_tensor(LazyLogits(call))

    def why_unfused(self) -> str | None:
        if self.materialized - self.fused:
            return "its forward or its loss needs the logits"
        return self.why_left or (None if self.fused else _NO_LOSS)

    def _report(self) -> None:
        with torch.set_grad_enabled(self.grad_enabled):
            for model in self.models:
                activity.record(model, FUSED, self.why_unfused())

    def update_report(self) -> None:
        """Call when a loss or a reader has used the logits, which may be after the model has returned."""
        if self.ended:
            self._report()
            if self.grad_enabled and not self.fused:
                trl_reporting.warn_if_loss_uses_logits(self.models[0])

    def end(self, output: Any) -> Any:
        """Return the model's output. Without gradients, logits that no loss has used are materialized."""

        def lazy_or_real(logits: TensorLogits) -> Tensor:
            fused = any(call.fused for call in logits.shared.node.calls)
            return logits if logits.is_unread() and (fused or self.grad_enabled) else logits[...]

        output = replace_lazy(output, lazy_or_real, TensorLogits)
        for call in self.calls:
            call.tracker.awaits_loss = not call.fused
            call.end_forward()
        self.ended = True
        self._report()
        return output


class _AnyLossTracker(CallTracker):
    """Tells a pass what becomes of its call number `index`."""

    awaits_loss = True

    def __init__(self, owner: _EveryCall, index: int, head: nn.Module, hidden_size: int) -> None:
        self.owner, self.index, self.head, self.hidden_size = owner, index, head, hidden_size
        self.saving_hooks = owner.saving_hooks

    def loss_options(self) -> dict[str, Any]:
        return self.owner.options

    def _has_too_many_losses(self) -> bool:
        return self.owner.small_losses[self.index] > _MAX_SMALL_PIECES

    def admit_loss(self, tokens: int) -> bool:
        if tokens >= self.hidden_size:
            return True
        self.owner.small_losses[self.index] += 1
        if self._has_too_many_losses():
            self.owner.why_left = _IN_PIECES
            return False
        return True

    def on_fused(self) -> None:
        self.owner.fused.add(self.index)
        self.owner.update_report()

    def on_materialized(self) -> None:
        self.owner.materialized.add(self.index)
        self.owner.update_report()

    def on_gradient(self) -> None:
        """With a fused loss too, the head took six GEMMs for the stock three. Later steps do not fuse."""
        if self.index not in self.owner.fused:
            return
        reason = _IN_PIECES if self._has_too_many_losses() else _TRAINS_ON_LOGITS
        for model in self.owner.models:
            if (state := state_of(model)) is not None:
                state.needs_logits_after_backward = reason
                warn_once(model, _STOPS_FUSING.format(type(model).__name__, reason))

    def on_lazy_storage(self, storage: Any) -> None:
        _live_storages.setdefault(self.owner.models[0], weakref.WeakSet()).add(storage)

    def on_graph_freed(self) -> None:
        if self.head in self.owner.small_calls:
            self.owner.small_calls[self.head].discard(self)


def run_pass(model: nn.Module, heads: Heads, has_causal_loss: bool, run_stock: Callable[[], Any]) -> Any:
    """Run the model's own `forward`, with the calls of its deferrable heads deferred."""
    for head, _ in heads.deferrable:
        interception.prepare(head)
        if interception.is_intercepted(head):  # by a model around this one, or by another thread
            if isinstance(outer := interception.receiver_of(head), _EveryCall):
                outer.models.append(model)
            return run_stock()
    receiver = _EveryCall(model, heads.why_one_is_left, getattr(model, STATE).head_options)
    try:
        output = receiver.end(interception.run_intercepted(heads.deferrable, receiver, run_stock))
    finally:
        # Break the cycle through the trackers, so that each call is freed with its logits or an exception.
        receiver.calls = []
    if has_causal_loss and (reason := receiver.why_unfused()):
        note_unfused(model, reason, model.training or torch.is_grad_enabled())
    return output
