"""The model's side: its `forward` arms the head for a call with labels, or with `any_loss` for every call."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ...core import activity
from ...core.modules import is_defined_in
from ...core.torch_private import is_under_fsdp, untraced
from .. import swaps, trl_private
from . import any_loss, armed, finding, loss, results, under_trl
from .adapted import AdaptedHeadCall
from .call import HeadCall, WatchedHeadCall
from .lazy_logits import LazyLogits
from .state import FUSED, STATE, ModelState, state_of, warn_once
from .tensor_logits import as_tensor, replace_lazy
from .wrappers import head_of, holders_of, output_embeddings, path_of_head, watching_engine, way_to_call

_TRAINS_ON_LOGITS = (
    "liger: a gradient passes the logits of a fused step, so the head takes six GEMMs for the stock three. "
    "Call the model without labels, or pass fused_linear_cross_entropy=False to liger.apply."
)

_AT_REST = (HeadCall, AdaptedHeadCall, WatchedHeadCall)


def _labels_position(model: nn.Module) -> int | None:
    """Among the arguments of its `forward`, or else of one that it inherits."""
    for cls in type(model).__mro__:
        names = list(inspect.signature(cls.forward).parameters) if "forward" in vars(cls) else []  # type: ignore[attr-defined]
        if "labels" in names:
            return names.index("labels") - 1
    return None


def _has_patched_forward(model: nn.Module) -> bool:
    """Whether the `forward` of its class was not written in a class."""
    return not getattr(type(model).forward, "__qualname__", "").endswith(".forward")


def is_candidate(module: Any) -> bool:
    """Whether this is a transformers model with a language-model head, whose loss no part of it computes."""
    if (
        not hasattr(type(module), "loss_function")
        or (_labels_position(module) is None and not _has_patched_forward(module))
        or output_embeddings(module) is None
    ):
        return False
    return loss.is_called_by(module) or not any(map(is_candidate, module.children()))


def _prepare(model: Any) -> type[HeadCall] | str:
    """Make the head able to return lazy logits. Returns how it does, or why it cannot.

    Everything is looked up anew for each call: any of it may have been replaced or hooked since `apply`.
    """
    if not loss.is_called_by(model):
        return "its forward computes the loss itself, not through loss_function"
    head = head_of(model)
    way = loss.why_changed(model) or way_to_call(model, head, getattr(model, STATE).around)
    if not isinstance(way, str):
        armed.prepare(head)
    return way


def _is_exporting(_: nn.Module) -> bool:
    """For `untraced`: in code that it traces, torch 2.11's Dynamo always answers True."""
    return torch.compiler.is_exporting()


def _note_no_labels(model: nn.Module) -> None:
    activity.record(model, FUSED, "it was called without labels")
    under_trl.warn_if_trainer(model)


def _note_unfused(model: nn.Module, reason: str, training: bool) -> None:
    activity.record(model, FUSED, reason)
    if training:
        warn_once(model, f"liger cannot fuse the loss of {type(model).__name__}: {reason}")


def _leaving(logits: LazyLogits, training: bool) -> Any:
    """What lazy logits become as they leave the model."""
    call = logits.call
    if logits.tensor is not None:
        return logits.computed()
    # The compiler cannot make a subclass of `Tensor`, and an engine would read or hook one.
    if torch.compiler.is_compiling() or call.needs_hooks or (training and call.engine is not None):
        return logits
    return as_tensor(logits)


def _with_labels(model: nn.Module, run: Callable[[], Any]) -> Any:
    compiling, training = torch.compiler.is_compiling(), model.training or torch.is_grad_enabled()
    way, head = untraced(_prepare, model), head_of(model)
    if compiling and way is WatchedHeadCall:  # torch 2.11's Dynamo cannot put off a module's hooks
        way = "its head has a forward hook, which needs the logits in compiled code"
    if compiling and way is AdaptedHeadCall:
        way = "its head has an adapter or is in 4 bits, which is not fused in compiled code"
    if isinstance(way, str):
        untraced(_note_unfused, model, way, training)
        return run()
    if armed.is_under_way(head):  # in a model around this one, or in another thread
        return run()
    # Metrics read an evaluation's logits after the pass, when only a weight at rest is still there.
    if not training and (compiling or way not in _AT_REST or is_under_fsdp(head)):
        activity.note(model, FUSED, "evaluation builds the logits under the compiler, or under an engine")
        return run()

    output, call = armed.run_armed(head, way, run)
    if call is None or not call.fused:
        untraced(_note_unfused, model, "its forward or its loss needs the logits", training)
        output = replace_lazy(output, LazyLogits.computed)
    if call is None:
        return output
    call.seal()
    call.engine = watching_engine(head, compiling or call.needs_hooks)
    if call.fused and not compiling:
        call.on_gradient = functools.partial(warn_once, model, _TRAINS_ON_LOGITS)
    return replace_lazy(output, functools.partial(_leaving, training=training))


def _may_have_loss(model: nn.Module, has_labels: bool, args: Any, kwargs: dict[str, Any]) -> bool:
    """Without gradients only a loss inside the model is fused, which needs targets besides the input."""
    if has_labels or torch.is_grad_enabled():
        return True
    return _labels_position(model) is None and len(args) + len(kwargs) > 1


def _heads_for_any_loss(model: Any, stock_loss: bool) -> dict[nn.Module, type[HeadCall] | str] | str:
    """How each head is put off, or why none is."""
    if reason := any_loss.why_not_now(model):
        return reason
    ways = any_loss.ways_of(model, getattr(model, STATE).heads)
    reasons = [way for way in ways.values() if isinstance(way, str)]
    if len(reasons) == len(ways) or (stock_loss and reasons):
        return reasons[0] if reasons else "its head has been removed"
    if stock_loss and len(ways) == 1 and is_under_fsdp(next(iter(ways))):
        return "transformers' causal loss needs no copy of the gathered weight"
    return ways


def _with_any_loss(model: Any, found: dict[nn.Module, Any], stock_loss: bool, run: Callable[[], Any]) -> Any:
    ways = {head: way for head, way in found.items() if not isinstance(way, str)}
    for head in ways:
        armed.prepare(head)
        if armed.is_under_way(head):  # in a model around this one, or in another thread
            if (outer := armed.receiver_of(head)) is not None:
                outer.models.append(model)
            return run()
    left = next((way for way in found.values() if isinstance(way, str)), None)
    this_pass = any_loss.Pass(model, left, getattr(model, STATE).head_options)
    try:
        with armed.sending_calls(ways, this_pass):
            output = run()
        output = this_pass.end(output)
    finally:
        this_pass.forget_calls()
    if stock_loss and (reason := this_pass.reason()):
        _note_unfused(model, reason, model.training or torch.is_grad_enabled())
    return output


def _forward_like(stock: Callable[..., Any], wraps_own: bool) -> Callable[..., Any]:
    def with_head(self: Any, *args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            return (stock if wraps_own else type(self).forward)(self, *args, **kwargs)

        state = state_of(self)
        if state is None or kwargs.get(trl_private.CALLS_OWN_HEAD):
            return run()
        position = untraced(_labels_position, self) if args else None
        positional = position is not None and position < len(args)
        labels = args[position] if positional else kwargs.get("labels")  # type: ignore[index]
        if state.takes_loss_keywords:
            state.call_keywords = loss.loss_keywords(kwargs)
            if labels is None and not positional and "shift_labels" in state.call_keywords:
                labels = kwargs["labels"] = kwargs["shift_labels"]  # only so that the model calls its loss
        try:
            if not (state.fused or state.heads) or untraced(_is_exporting, self):  # that returns tensors
                return run()
            if state.heads and (reason := any_loss.why_in_vain(self)):
                activity.note(self, FUSED, reason)
                return run()
            stock_loss, found = state.fused and labels is not None, None
            if state.heads and (
                torch.compiler.is_compiling() or _may_have_loss(self, labels is not None, args, kwargs)
            ):
                found = _heads_for_any_loss(self, stock_loss)
            if isinstance(found, dict):
                return _with_any_loss(self, found, stock_loss, run)
            if stock_loss:
                return _with_labels(self, run)
            if found is not None:
                activity.note(self, FUSED, found)
            elif torch.is_grad_enabled():
                untraced(_note_no_labels, self)
            return run()
        finally:
            if state.takes_loss_keywords:
                state.call_keywords = {}

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        state = state_of(self)
        if state is None or not state.takes_loss_keywords:
            return with_head(self, *args, **kwargs)
        return results.as_asked(lambda **rest: with_head(self, *args, **rest), state, self.training, kwargs)

    # Trainers and `generate` read the signature. No `__wrapped__`: accelerate would unwrap past us.
    vars(forward).update(__signature__=inspect.signature(stock), wraps_trls=wraps_own)
    forward.__doc__ = stock.__doc__
    return forward


def _swap_forward(model: nn.Module) -> str | None:
    # After an earlier `apply`, someone may have wrapped our `forward`. It is still in effect.
    inner = inspect.unwrap(swaps.own_forward(model))
    if is_defined_in(getattr(inner, "__func__", inner), __name__, "forward"):
        return None
    # TRL's hands the model's own `forward` each call that is to return logits, as with label smoothing.
    wraps_own = trl_private.is_fused_forward(swaps.own_forward(model)) and bool(getattr(model, STATE).heads)
    if swaps.foreign_forward(model) and not wraps_own:
        return "its forward has been replaced; call liger.apply before a trainer wraps the model"
    stock = swaps.own_forward(model) if wraps_own else type(model).forward
    swaps.put(model, "forward", _forward_like(stock, wraps_own))
    return None


def swap(
    model: Any, fused: bool, cross_entropy: bool, keywords: dict[str, Any]
) -> tuple[str | None, str | None]:
    """Swap the model's loss. Returns why the head is not fused, and why the loss is left, if so."""
    state = vars(model)[STATE] = ModelState(fused, cross_entropy, keywords, holders_of(path_of_head(model)))
    under_trl.watch(model)
    unfused = left = loss.swap(model, state)
    if fused and left is None:
        way = _prepare(model)
        unfused = way if isinstance(way, str) else _swap_forward(model)
        state.fused = not isinstance(way, str)
    if under_trl.has_trls_forward(model):
        return under_trl.why_not_reached(model), under_trl.NO_LOSS
    return unfused, left


def serve_any_loss(model: nn.Module, keywords: dict[str, Any]) -> dict[nn.Module, str | None]:
    """After `swap`: let other losses be fused too. Returns each module that has heads, and why it is left."""
    owners = [module for module in model.modules() if STATE in vars(module)]
    reasons: dict[nn.Module, str | None] = {}
    for owner in dict.fromkeys(
        filter(lambda module: module is not None, [finding.outermost(model), *owners])
    ):
        paths = tuple(finding.heads_in(owner, path_of_head(owner) if owner in owners else None))
        if not paths:
            continue
        state = vars(owner).setdefault(STATE, ModelState(True, False, keywords))
        state.heads = paths
        ways = any_loss.ways_of(owner, paths).values()
        left = [way for way in ways if isinstance(way, str)]
        reason = _swap_forward(owner) or (left[0] if len(left) == len(ways) else None)
        if not (under_trl.has_trls_forward(owner) or (state.fused and reason)):  # `swap` has told of those
            reasons[owner] = reason
    return reasons


def serve_loss_keywords(model: nn.Module) -> None:
    """After `apply`: let calls of the model carry options for its loss, as they may in liger-kernel."""
    for module in model.modules():
        state = vars(module).get(STATE)
        if state is not None and state.checked_loss is not None:
            state.takes_loss_keywords, state.skips_logits = True, False
            results.prepare_outputs(module)
            _swap_forward(module)
