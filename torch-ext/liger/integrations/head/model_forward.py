"""The monkeypatch of a model's `forward`, which decides in each call how the head is treated.

It runs the model's own `forward` in one of three ways: with every head deferred (`any_loss.py`), with the
head deferred for transformers' causal loss (`causal_pass.py`), or unchanged.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ...core import activity
from ...core.modules import is_defined_in
from ...core.torch_private import untraced
from .. import swaps, trl_private
from . import any_loss, causal_pass, loss, output_options, trl_reporting
from .state import FUSED, STATE, ModelState, state_of


def labels_position(model: nn.Module) -> int | None:
    """The index of `labels` among the arguments of the model's `forward`, or else of an inherited one."""
    for cls in type(model).__mro__:
        names = list(inspect.signature(cls.forward).parameters) if "forward" in vars(cls) else []  # type: ignore[attr-defined]
        if "labels" in names:
            return names.index("labels") - 1
    return None


def _is_exporting(_: nn.Module) -> bool:
    """Call it through `untraced`: in code that it traces, torch 2.11's Dynamo always answers True."""
    return torch.compiler.is_exporting()


def _note_no_labels(model: nn.Module) -> None:
    activity.record(model, FUSED, "it was called without labels")
    trl_reporting.warn_if_loss_uses_logits(model)


def _may_have_loss(model: nn.Module, has_labels: bool, argument_count: int) -> bool:
    """Without gradients only a loss inside the model is fused, and that needs targets besides the input."""
    if has_labels or torch.is_grad_enabled():
        return True
    return labels_position(model) is None and argument_count > 1


def _choose_pass(
    model: nn.Module, state: ModelState, has_labels: bool, argument_count: int, run_stock: Callable[[], Any]
) -> Any:
    """Call `run_stock` in the first kind of pass that fits this call, and note why if none does."""
    if not (state.fuses_causal_loss or state.head_paths):
        return run_stock()
    if untraced(_is_exporting, model):  # an exported program can return only real tensors
        return run_stock()
    if state.head_paths and (reason := any_loss.why_logits_are_needed(model)):
        activity.note(model, FUSED, reason)
        return run_stock()

    has_causal_loss, why_not_any_loss = state.fuses_causal_loss and has_labels, None
    if state.head_paths and (
        torch.compiler.is_compiling() or _may_have_loss(model, has_labels, argument_count)
    ):
        heads = any_loss.heads_to_defer(model, has_causal_loss)
        if not isinstance(heads, str):
            return any_loss.run_pass(model, heads, has_causal_loss, run_stock)
        why_not_any_loss = heads
    if has_causal_loss:
        return causal_pass.run_pass(model, run_stock)

    if why_not_any_loss is not None:
        activity.note(model, FUSED, why_not_any_loss)
    elif torch.is_grad_enabled():
        untraced(_note_no_labels, model)
    return run_stock()


def _call_model(
    model: nn.Module, trl_forward: Callable[..., Any] | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Find the labels and liger-kernel's loss options among a call's arguments, and run it."""

    def run_stock() -> Any:
        return (type(model).forward if trl_forward is None else trl_forward)(model, *args, **kwargs)

    state = state_of(model)
    if state is None or kwargs.get(trl_private.CALLS_OWN_HEAD):
        return run_stock()
    position = untraced(labels_position, model) if args else None
    positional = position is not None and position < len(args)
    labels = args[position] if positional else kwargs.get("labels")  # type: ignore[index]
    if not state.takes_loss_keywords:
        return _choose_pass(model, state, labels is not None, len(args) + len(kwargs), run_stock)

    state.call_keywords = loss.loss_keywords(kwargs)
    if labels is None and not positional and "shift_labels" in state.call_keywords:
        labels = kwargs["labels"] = kwargs["shift_labels"]  # only so that the model calls its loss
    try:
        return _choose_pass(model, state, labels is not None, len(args) + len(kwargs), run_stock)
    finally:
        state.call_keywords = {}


def _make_forward(stock: Callable[..., Any], wraps_trl: bool) -> Callable[..., Any]:
    """Our `forward`, with the signature of `stock`: the class's `forward`, or with `wraps_trl` TRL's."""
    trl_forward = stock if wraps_trl else None  # the class's is looked up in each call, to heed later patches

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        state = state_of(self)
        if state is None or not state.takes_loss_keywords:
            return _call_model(self, trl_forward, args, kwargs)
        return output_options.call_with_options(
            lambda **rest: _call_model(self, trl_forward, args, rest), state, self.training, kwargs
        )

    # Trainers and `generate` read the signature. No `__wrapped__`: accelerate would unwrap past us.
    vars(forward).update(__signature__=inspect.signature(stock), wraps_trl=wraps_trl)
    forward.__doc__ = stock.__doc__
    return forward


def swap(model: nn.Module) -> str | None:
    """Give a model that has a `ModelState` our `forward`, or return why that is not possible."""
    # After an earlier `apply`, someone may have wrapped our `forward`. It is still in effect.
    inner = inspect.unwrap(swaps.instance_forward(model))
    if is_defined_in(getattr(inner, "__func__", inner), __name__, "forward"):
        return None
    # TRL's `forward` passes the calls that have to return logits, as with label smoothing, on to the model's.
    # `any_loss` can fuse those, so we wrap it.
    wraps_trl = trl_private.is_fused_forward(swaps.instance_forward(model)) and bool(
        getattr(model, STATE).head_paths
    )
    if swaps.has_foreign_forward(model) and not wraps_trl:
        return "its forward has been replaced; call liger.apply before a trainer wraps the model"
    stock = swaps.instance_forward(model) if wraps_trl else type(model).forward
    swaps.put_method(model, "forward", _make_forward(stock, wraps_trl))
    return None
