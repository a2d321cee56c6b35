"""A forward pass in which every head returns lazy tensors, for whichever cross entropy meets them."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...core import activity, torch_private
from ...core.modules import is_defined_in, is_plain
from . import compiled_loss, under_trl
from .adapted import AdaptedHeadCall
from .call import GatheredHeadCall, HeadCall
from .lazy_logits import LazyLogits
from .state import FUSED, state_of, warn_once
from .tensor_logits import TensorLogits, as_tensor, replace_lazy
from .wrappers import active_head, holders_of, way_to_call

_NO_LOSS = "its logits have not reached a cross entropy"
_TRAINS_ON_LOGITS = "its loss also takes a gradient through the logits, so they are needed anyway"
_BUILDS_THEM = "liger: a gradient passes the logits of a fused step. From now on {} builds them at once: {}"
_IN_PIECES = (
    "its head or its loss runs on many small pieces, and each would hold a tensor of the weight's size"
)

#: Until backward, a fused loss holds a gradient of the weight, and under autocast a copy of it too. With
#: fewer tokens than the hidden size, that is more than its logits. This many such calls of a head are put
#: off at a time, and this many such losses of a call are fused.
_MOST_PIECES = 4
#: For each head, those calls.
_small_calls: weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet[HeadCall]] = weakref.WeakKeyDictionary()

#: For each model, the storages of its lazy tensors that someone still holds.
_kept: weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()


def compute_kept_logits(model: nn.Module) -> None:
    """Call before the optimizer's step, after which their values would be lost."""
    for owner, storages in list(_kept.items()):
        if not storages or owner not in model.modules():
            continue
        for storage in list(storages):
            storages.discard(storage)
            with activity.unnoted(), contextlib.suppress(RuntimeError):  # those of an earlier step are lost
                storage.node.values()


def why_not_now(model: nn.Module) -> str | None:
    """Why no head can return lazy tensors in this call."""
    if torch.compiler.is_compiling() or torch_private.dynamo_callback() or torch_private.is_jit_tracing():
        return "in compiled or traced code only transformers' causal loss is fused"
    if torch_private.in_forward_mode() or not torch_private.saving_can_be_hooked():
        return "it runs under torch.func"
    # PyTorch would hand a tensor subclass the patch as the function to call, so that it ran twice.
    for name in ("cross_entropy", "nll_loss", "log_softmax"):
        if not is_defined_in(getattr(F, name), F.__name__, name):
            return f"torch.nn.functional.{name} has been replaced"
    return None


def why_in_vain(model: nn.Module) -> str | None:
    """Why its logits will be needed anyway. A checkpoint's replay does what its forward pass did."""
    if not torch.compiler.is_compiling() and compiled_loss.awaits(model):
        return compiled_loss.REASON
    state = state_of(model)
    if state is None or not torch.is_grad_enabled():
        return None
    if not torch.compiler.is_compiling() and not torch_private.in_backward():
        state.needs_logits = state.needs_logits_next
    return state.needs_logits


def ways_of(model: nn.Module, paths: tuple[str, ...]) -> dict[nn.Module, type[HeadCall] | str]:
    """For each head, how its call is put off, or why it is not."""
    ways: dict[nn.Module, type[HeadCall] | str] = {}
    for path in paths:
        try:
            head = active_head(model.get_submodule(path))
        except AttributeError:  # removed since `apply`
            continue
        way = way_to_call(model, head, holders_of(path))
        if way is GatheredHeadCall and torch_private.is_under_fsdp(head):
            way = HeadCall  # inside its hooks, on a copy of the weight
        elif way not in (HeadCall, AdaptedHeadCall) and not isinstance(way, str):
            way = "its head has hooks, under which only transformers' causal loss is fused"
        ways[head] = way
    return ways


def _is_small(hidden: Tensor) -> bool:
    return hidden.shape[:-1].numel() < hidden.shape[-1]


class Pass:
    """Gets each call of a head that is put off, and notes what becomes of it."""

    def __init__(self, model: nn.Module, left: str | None, options: dict[str, Any]) -> None:
        self.models = [model]  # and those inside it that were called
        self.left, self.options = left, options
        self.grad_enabled, self.saving_hooks = torch.is_grad_enabled(), torch_private.saving_hooks()
        self.calls: list[HeadCall] = []
        self.fused: set[int] = set()
        self.computed: set[int] = set()
        self.small_losses: Counter[int] = Counter()
        # A checkpoint's replay has to count as its forward pass did.
        self.small_calls = _small_calls if self.saving_hooks is None else weakref.WeakKeyDictionary()
        self.ended = False

    def accepts(self, hidden: Any, head: nn.Module) -> bool:
        """A head inside a checkpoint of its own is called again in backward, outside this pass."""
        if torch.compiler.is_compiling() or not is_plain(hidden) or not hidden.dim() or not hidden.numel():
            return False
        same = (torch.is_grad_enabled(), torch_private.saving_hooks()) == (
            self.grad_enabled,
            self.saving_hooks,
        )
        if not same:
            self.left = "its head is called under a checkpoint or a grad mode of its own"
        elif self.grad_enabled and _is_small(hidden) and len(self.small_calls.get(head, ())) >= _MOST_PIECES:
            self.left = _IN_PIECES
            return False
        return same and hidden.is_floating_point()

    def put_off(self, call: HeadCall, head: nn.Module) -> Tensor:
        # The model may go on to change its hidden states in place, and FSDP frees the weight.
        call.operands = call.operands.copied(parameters=torch_private.is_under_fsdp(head))
        call.awaits_loss, call.loss_options, call.saving_hooks = True, self.options, self.saving_hooks
        call.kept = _kept.setdefault(self.models[0], weakref.WeakSet())
        number = len(self.calls)
        call.on_fused = functools.partial(self._note, self.fused, number)
        call.on_computed = functools.partial(self._note, self.computed, number)
        call.on_gradient = functools.partial(self._on_gradient, number)
        hidden: Any = call.operands.tensors[0]
        call.admits_loss = functools.partial(self._admits_loss, number, hidden.shape[-1])
        if call.requires_grad and _is_small(hidden):
            call.awaiting_backward = self.small_calls.setdefault(head, weakref.WeakSet())
            call.awaiting_backward.add(call)
        self.calls.append(call)
        return as_tensor(LazyLogits(call))

    def _admits_loss(self, number: int, width: int, tokens: int) -> bool:
        if tokens >= width:
            return True
        self.small_losses[number] += 1
        if self.small_losses[number] > _MOST_PIECES:
            self.left = _IN_PIECES
        return self.small_losses[number] <= _MOST_PIECES

    def reason(self) -> str | None:
        if self.computed - self.fused:
            return "its forward or its loss needs the logits"
        return self.left or (None if self.fused else _NO_LOSS)

    def _note(self, numbers: set[int], number: int) -> None:
        numbers.add(number)
        if self.ended:
            self._record()
            if self.grad_enabled and not self.fused:
                under_trl.warn_if_trainer(self.models[0])

    def _record(self) -> None:
        with torch.set_grad_enabled(self.grad_enabled):
            for model in self.models:
                activity.record(model, FUSED, self.reason())

    def _on_gradient(self, number: int) -> None:
        """The head has taken six GEMMs for the stock three. Later steps take three again."""
        reason = _IN_PIECES if self.small_losses[number] > _MOST_PIECES else _TRAINS_ON_LOGITS
        for model in self.models if number in self.fused else ():
            if (state := state_of(model)) is not None:
                state.needs_logits_next = reason
                warn_once(model, _BUILDS_THEM.format(type(model).__name__, reason))

    def end(self, output: Any) -> Any:
        """What leaves the model. Without gradients, logits that no loss has used are real."""

        def leaving(logits: TensorLogits) -> Tensor:
            fused = any(call.fused for call in logits.shared.node.calls)
            return logits if logits.is_unread() and (fused or self.grad_enabled) else logits[...]

        output = replace_lazy(output, leaving, TensorLogits)
        for call in self.calls:
            call.awaits_loss = not call.fused
            call.seal()
        self.ended = True
        self._record()
        return output

    def forget_calls(self) -> None:
        """They refer to this pass, and must be freed with their logits, or with an exception."""
        self.calls = []
