"""Fuses a model's head with its loss, without rewriting the model's `forward`.

Three swaps work together. The model's `forward` arms the head for a training call with labels.
The armed head returns lazy logits. The model's `loss_function` turns those into the fused loss.
"""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.causal_loss import LigerForCausalLMLoss
from ..recognition.probe import has_hooks
from . import swaps
from .lazy_logits import LazyLogits, Projection, real

_STATE = "_liger_head"


class _State:
    """Shared by a model and its head."""

    def __init__(self, cross_entropy: bool, scratch_bytes: int | None) -> None:
        self.fused = False
        self.cross_entropy = cross_entropy
        self.scratch_bytes = scratch_bytes
        self.armed = False
        self.projection: Projection | None = None


def is_candidate(module: nn.Module) -> bool:
    """Whether this is a transformers model that itself holds a language-model head."""
    if (
        not hasattr(type(module), "loss_function")
        or "labels" not in inspect.signature(type(module).forward).parameters
    ):
        return False
    return module.get_output_embeddings() is not None  # type: ignore[operator]


def _obstacle(head: nn.Module) -> str | None:
    """Why the head must really be called, if it must."""
    if type(head).forward is not nn.Linear.forward:
        return f"its head is a {type(head).__module__}.{type(head).__name__}, not a plain Linear"
    if has_hooks(head) or hasattr(head, "_hf_hook"):
        return "its head has a hook, which needs the logits"
    if getattr(head, "_is_replica", False):
        return "nn.DataParallel gathers the logits; DistributedDataParallel does not"
    return None


def _prepare(head: nn.Module, state: _State) -> str | None:
    """Make `head` able to return lazy logits, or say why not."""
    reason = _obstacle(head)
    if reason is None and getattr(head, _STATE, None) is not state:
        if swaps.foreign_forward(head):
            return "its head's forward has been replaced"
        vars(head)[_STATE] = state
        swaps.put(head, "forward", forward)
    return reason


def forward(head: Any, input: Tensor) -> Any:
    """Stands in for the head's `forward`, under that name because pickle stores methods by name."""
    state = getattr(head, _STATE)
    # Only now is it known what the weight is: FSDP swaps in the gathered one during the pass.
    plain = torch.compiler.is_compiling() or type(head.weight) in (nn.Parameter, Tensor)
    if not (state.armed and plain):
        return nn.functional.linear(input, head.weight, head.bias)
    state.armed = False  # a second call in one pass, for an auxiliary loss, gets real logits
    state.projection = Projection(input, head.weight, head.bias)
    return LazyLogits(state.projection)


def loss_function(
    model: nn.Module,
    logits: Any,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """Stands in for transformers' `ForCausalLMLoss`."""
    state = getattr(model, _STATE)
    arguments = (labels, vocab_size, num_items_in_batch, ignore_index, shift_labels)
    options = logits.scale_and_softcap() if isinstance(logits, LazyLogits) else None
    if options is None:
        from transformers.loss.loss_utils import ForCausalLMLoss

        return (LigerForCausalLMLoss if state.cross_entropy else ForCausalLMLoss)(real(logits), *arguments)
    logits.projection.fused = True
    with torch.autocast(logits.device.type, enabled=False):
        return LigerForCausalLMLoss(
            None,
            *arguments,
            *logits.projection.operands(),
            logit_scale=options[0],
            final_logit_softcapping=options[1],
            scratch_bytes=state.scratch_bytes,
        )


@functools.cache
def _model_forward(stock: Callable[..., Any]) -> Callable[..., Any]:
    position = list(inspect.signature(stock).parameters).index("labels") - 1

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        labels = args[position] if len(args) > position else kwargs.get("labels")
        state = getattr(self, _STATE, None)
        training = self.training or torch.is_grad_enabled()
        if labels is None or state is None or not state.fused or not training:
            return stock(self, *args, **kwargs)

        # The head is looked up anew: it may have been resized, wrapped or hooked since `apply`.
        reason = _prepare(self.get_output_embeddings(), state)
        state.armed = reason is None
        try:
            output = stock(self, *args, **kwargs)
            projection = state.projection
        finally:
            state.armed, state.projection = False, None
        if projection is not None:
            projection.seal()
        if (projection is None or not projection.fused) and not torch.compiler.is_compiling():
            reason = reason or "its forward or its loss needs the logits"
            warnings.warn(f"liger cannot fuse the loss of {type(self).__name__}: {reason}", stacklevel=2)
        return output

    # Trainers and `generate` read the signature. No `__wrapped__`: accelerate would unwrap past us.
    vars(forward)["__signature__"] = inspect.signature(stock)
    forward.__doc__ = stock.__doc__
    return forward


def _fuse(model: Any, state: _State) -> str | None:
    ours = _model_forward(type(model).forward)
    # After an earlier `apply`, a trainer may have wrapped our `forward`. It is still in effect.
    in_effect = inspect.unwrap(swaps.own_forward(model)) is ours
    if not in_effect and swaps.foreign_forward(model):
        return "its forward has been replaced; call liger.apply before a trainer wraps the model"
    reason = _prepare(model.get_output_embeddings(), state)
    state.fused = reason is None
    if state.fused and not in_effect:
        swaps.put(model, "forward", ours)
    return reason


def _calls_loss_function(model: nn.Module) -> bool:
    forwards = (inspect.unwrap(vars(cls)["forward"]) for cls in type(model).__mro__ if "forward" in vars(cls))
    return any("loss_function" in function.__code__.co_names for function in forwards)


def swap(
    model: Any, fused: bool, cross_entropy: bool, scratch_bytes: int | None
) -> tuple[str | None, str | None]:
    """Swap the model's loss. Returns why the head is not fused, and why the loss is left, if so."""
    from transformers.loss.loss_utils import ForCausalLMLoss

    if not _calls_loss_function(model):
        return ("its forward computes the loss itself, not through loss_function",) * 2
    if model.loss_function is not ForCausalLMLoss:
        return ("its loss_function is not the stock causal one",) * 2
    state = vars(model)[_STATE] = _State(cross_entropy, scratch_bytes)
    swaps.put(model, "_loss_function", loss_function)
    return _fuse(model, state) if fused else None, None


def forget(module: nn.Module) -> None:
    vars(module).pop(_STATE, None)
