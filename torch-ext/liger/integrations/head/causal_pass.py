"""A forward pass with labels, which fuses the head with transformers' causal loss. Dynamo traces it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...core import activity
from ...core.torch_private import is_under_fsdp, untraced
from . import interception, loss
from .adapted_call import AdaptedHeadCall
from .call import CallTracker, HeadCall
from .call_types import call_type_of, engine_hooking_outputs
from .hooked_calls import ObservedHeadCall
from .interception import DeferrableHead, Receiver
from .lazy_logits import LazyLogits
from .lookup import head_of
from .state import FUSED, STATE, warn_once
from .tensor_logits import as_tensor, replace_lazy

_TRAINS_ON_LOGITS = (
    "liger: a gradient passes the logits of a fused step, so the head takes six GEMMs for the stock three. "
    "Call the model without labels, or pass fused_linear_cross_entropy=False to liger.apply."
)

#: The call types whose weight is still in place after the forward pass: no engine frees or offloads it.
_WEIGHT_STAYS = (HeadCall, AdaptedHeadCall, ObservedHeadCall)


class _FirstCall(Receiver):
    """Defers only the head's first call. A second one, as for an auxiliary loss, gets real logits."""

    def __init__(self) -> None:
        self.is_first = True
        self.call: HeadCall | None = None

    def accepts(self, hidden: object, head: nn.Module) -> bool:
        return self.is_first

    def defer(self, call: HeadCall, head: nn.Module) -> LazyLogits:
        self.is_first, self.call = False, call
        return LazyLogits(call)

    def before_real_call(self) -> None:
        self.is_first = False


class _GradientWarning(CallTracker):
    """Warns if the logits are trained on besides the fused loss, which makes fusing a waste."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def on_gradient(self) -> None:
        warn_once(self.model, _TRAINS_ON_LOGITS)


def prepare_head(model: nn.Module) -> type[HeadCall] | str:
    """Make the model's head ready for interception. Returns its call type, or why it cannot be deferred.

    This runs for each call: the head or the loss may have been replaced or hooked since `apply`.
    """
    if not loss.is_called_by(model):
        return loss.NOT_CALLED
    head = head_of(model)
    call_type = loss.why_changed(model) or call_type_of(model, head, getattr(model, STATE).head_ancestors)
    if not isinstance(call_type, str):
        interception.prepare(head)
    return call_type


def note_unfused(model: nn.Module, reason: str, training: bool) -> None:
    """Record for `liger.report` why a causal loss was not fused. In training, also warn once."""
    activity.record(model, FUSED, reason)
    if training:
        warn_once(model, f"liger cannot fuse the loss of {type(model).__name__}: {reason}")


def _as_model_output(logits: LazyLogits, training: bool) -> Tensor | LazyLogits:
    """What the model returns for its lazy logits: a `TensorLogits` wherever that is possible."""
    call = logits.call
    if logits.tensor is not None:
        return logits.computed()
    # Dynamo cannot construct the tensor subclass, and a distributed engine would read or hook any tensor.
    if torch.compiler.is_compiling() or call.needs_hooks or (training and call.engine is not None):
        return logits
    return as_tensor(logits)


def run_pass(model: nn.Module, run_stock: Callable[[], Any]) -> Any:
    """Run the model's own `forward`, with its head deferred if that is possible."""
    compiling, training = torch.compiler.is_compiling(), model.training or torch.is_grad_enabled()
    call_type, head = untraced(prepare_head, model), head_of(model)
    if compiling and call_type is ObservedHeadCall:  # torch 2.11's Dynamo cannot defer a module's hooks
        call_type = "its head has a forward hook, which needs the logits in compiled code"
    if compiling and call_type is AdaptedHeadCall:
        call_type = "its head has an adapter or is in 4 bits, which is not fused in compiled code"
    if isinstance(call_type, str):
        untraced(note_unfused, model, call_type, training)
        return run_stock()
    if interception.is_intercepted(head):  # by a model around this one, or by another thread
        return run_stock()
    # Metrics read an evaluation's logits after the pass, which works only if the weight is still there.
    if not training and (compiling or call_type not in _WEIGHT_STAYS or is_under_fsdp(head)):
        activity.note(model, FUSED, "evaluation builds the logits under the compiler, or under an engine")
        return run_stock()

    receiver = _FirstCall()
    output = interception.run_intercepted([DeferrableHead(head, call_type)], receiver, run_stock)
    call = receiver.call
    if call is None or not call.fused:
        untraced(note_unfused, model, "its forward or its loss needs the logits", training)
        output = replace_lazy(output, LazyLogits.computed)
    if call is None:
        return output
    call.end_forward()
    call.engine = engine_hooking_outputs(head, compiling or call.needs_hooks)
    if call.fused and not compiling:
        call.tracker = _GradientWarning(model)
    return replace_lazy(output, functools.partial(_as_model_output, training=training))
