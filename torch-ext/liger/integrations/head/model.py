"""Fuses a model's head with its loss, without rewriting the model's `forward`.

Three swaps work together. The model's `forward` arms the head for a call with labels. The armed
head returns lazy logits. The model's `loss_function` turns those into the fused loss.
"""

from __future__ import annotations

import functools
import inspect
import operator
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...core.modules import has_hooks, is_plain
from ...nn.causal_loss import LigerForCausalLMLoss
from .. import swaps
from .call import WAY_OUT, HeadCall
from .evaluation_logits import as_tensor
from .lazy_logits import LazyLogits, real
from .wrappers import head_of, watching_engine, way_to_call

_OPTIONS, _PASS = "_liger_loss", "_liger_pass"


class _Options(NamedTuple):
    """Kept on the model."""

    fused: bool
    cross_entropy: bool
    head: dict[str, Any]  # the fused loss's keywords
    around: tuple[str, ...]  # the modules between the model and its head


class _Pass:
    """Kept on the head: what has become of it in the forward pass that is under way."""

    def __init__(self) -> None:
        self.under_way = self.armed = False
        self.call: HeadCall | None = None

    def put_off(self, call: HeadCall) -> LazyLogits:
        self.armed = False  # a second call in one pass, for an auxiliary loss, gets real logits
        self.call = call
        return LazyLogits(call)


def _calls_loss_function(model: nn.Module) -> bool:
    forwards = (inspect.unwrap(vars(cls)["forward"]) for cls in type(model).__mro__ if "forward" in vars(cls))
    return any("loss_function" in function.__code__.co_names for function in forwards)


def is_candidate(module: Any) -> bool:
    """Whether this is a transformers model with a language-model head, whose loss no part of it computes."""
    if (
        not hasattr(type(module), "loss_function")
        or "labels" not in inspect.signature(type(module).forward).parameters
        or module.get_output_embeddings() is None
    ):
        return False
    return _calls_loss_function(module) or not any(map(is_candidate, module.children()))


def _around_head(model: Any) -> tuple[str, ...]:
    head = model.get_output_embeddings()
    path = next((name for name, module in model.named_modules() if module is head), "").split(".")
    return tuple(".".join(path[:length]) for length in range(1, len(path)))


def _prepare(model: nn.Module, head: nn.Module, around: tuple[str, ...]) -> type[HeadCall] | str:
    """Make `head` able to return lazy logits. Returns how it does, or why it cannot."""
    for name in around:
        if has_hooks(operator.attrgetter(name)(model)):
            return f"{name}, which holds its head, has a hook"
    way = way_to_call(head)
    if not isinstance(way, str) and not hasattr(head, _PASS):
        vars(head)[_PASS] = _Pass()
        if not swaps.foreign_forward(head):
            swaps.put(head, "forward", forward)
    return way


def forward(head: Any, input: Tensor) -> Any:
    """Stands in for the head's `forward`, under that name because pickle stores methods by name."""
    state = getattr(head, _PASS, None)
    pending = getattr(state and state.call, "pending", None)
    # Only now is it known what the weight is: an engine swaps in the real one during the pass.
    plain = is_plain(head.weight)
    if pending is not None:
        if not plain:
            raise RuntimeError(
                f"The head's hooks brought a {type(head.weight).__name__} as its weight. {WAY_OUT}"
            )
        return HeadCall(input, head).apply(pending)
    if state is not None and state.armed and plain:
        return state.put_off(HeadCall(input, head))
    return nn.functional.linear(input, head.weight, head.bias)


def _whole_call(head: nn.Module, way: type[HeadCall], *args: Any, **kwargs: Any) -> Any:
    """Stands in for the head's `__call__`, to put off its engine's hooks too."""
    state = getattr(head, _PASS)
    armed, state.armed = state.armed, False
    if armed and len(args) == 1 and not kwargs:
        return state.put_off(way(args[0], head))
    return nn.Module._call_impl(head, *args, **kwargs)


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
    options = getattr(model, _OPTIONS)
    arguments = (labels, vocab_size, num_items_in_batch, ignore_index, shift_labels)
    finish = logits.scale_and_softcap() if isinstance(logits, LazyLogits) else None
    if finish is None:
        from transformers.loss.loss_utils import ForCausalLMLoss

        return (LigerForCausalLMLoss if options.cross_entropy else ForCausalLMLoss)(real(logits), *arguments)

    def fused(*head: Any) -> Tensor:
        return LigerForCausalLMLoss(
            None, *arguments, *head,
            logit_scale=finish[0], final_logit_softcapping=finish[1], **options.head,
        )  # fmt: skip

    logits.call.fused = True
    return logits.call.apply(fused)


def _run_armed(head: nn.Module, way: type[HeadCall], run: Callable[[], Any]) -> tuple[Any, bool]:
    """The model's output, and whether its loss was fused."""
    state = getattr(head, _PASS)
    state.under_way = state.armed = True
    if way is not HeadCall:
        vars(head)["_call_impl"] = functools.partial(_whole_call, head, way)
    try:
        output, call = run(), state.call
    finally:
        state.under_way, state.armed, state.call = False, False, None
        if way is not HeadCall:
            del vars(head)["_call_impl"]
    if call is not None:
        call.seal()
        call.engine = watching_engine(head)
    return output, call is not None and call.fused


def _with_tensors(output: Any, training: bool) -> Any:
    """A tuple or a `ModelOutput`, with a `Tensor` for its lazy logits in evaluation, or if they exist.

    An engine hooks its backward to the tensors that it finds there.
    """

    def due(value: Any) -> bool:
        return isinstance(value, LazyLogits) and (not training or value.tensor is not None)

    if isinstance(output, tuple):
        return tuple(as_tensor(value) if due(value) else value for value in output)
    for name, value in list(output.items()):
        if due(value):
            output[name] = as_tensor(value)
    return output


@functools.cache
def _model_forward(stock: Callable[..., Any]) -> Callable[..., Any]:
    position = list(inspect.signature(stock).parameters).index("labels") - 1

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        labels = args[position] if len(args) > position else kwargs.get("labels")
        options = getattr(self, _OPTIONS, None)
        if labels is None or options is None or not options.fused:
            return stock(self, *args, **kwargs)

        # The head is looked up anew: it may have been resized, wrapped or hooked since `apply`.
        head, compiling = head_of(self), torch.compiler.is_compiling()
        way = _prepare(self, head, options.around)
        training = self.training or torch.is_grad_enabled()
        if not isinstance(way, str) and getattr(head, _PASS).under_way:  # in a model around this one
            return stock(self, *args, **kwargs)
        # Metrics read an evaluation's logits after the pass, when only a weight at rest is still there.
        if not training and (way is not HeadCall or compiling or hasattr(head, "_is_fsdp_managed_module")):
            return stock(self, *args, **kwargs)

        if isinstance(way, str):
            output, fused = stock(self, *args, **kwargs), False
        else:
            output, fused = _run_armed(head, way, lambda: stock(self, *args, **kwargs))
        output = _with_tensors(output, training)
        if training and not fused and not compiling:
            reason = way if isinstance(way, str) else "its forward or its loss needs the logits"
            warnings.warn(f"liger cannot fuse the loss of {type(self).__name__}: {reason}", stacklevel=2)
        return output

    # Trainers and `generate` read the signature. No `__wrapped__`: accelerate would unwrap past us.
    vars(forward)["__signature__"] = inspect.signature(stock)
    forward.__doc__ = stock.__doc__
    return forward


def _fuse(model: Any) -> str | None:
    ours = _model_forward(type(model).forward)
    # After an earlier `apply`, a trainer may have wrapped our `forward`. It is still in effect.
    in_effect = inspect.unwrap(swaps.own_forward(model)) is ours
    if not in_effect and swaps.foreign_forward(model):
        return "its forward has been replaced; call liger.apply before a trainer wraps the model"
    way = _prepare(model, head_of(model), _around_head(model))
    if isinstance(way, str):
        return way
    if not in_effect:
        swaps.put(model, "forward", ours)
    return None


def swap(
    model: Any, fused: bool, cross_entropy: bool, keywords: dict[str, Any]
) -> tuple[str | None, str | None]:
    """Swap the model's loss. Returns why the head is not fused, and why the loss is left, if so."""
    from transformers.loss.loss_utils import ForCausalLMLoss

    if not _calls_loss_function(model):
        return ("its forward computes the loss itself, not through loss_function",) * 2
    if model.loss_function is not ForCausalLMLoss:
        return ("its loss_function is not the stock causal one",) * 2
    swaps.put(model, "_loss_function", loss_function)
    reason = _fuse(model) if fused else None
    vars(model)[_OPTIONS] = _Options(fused and reason is None, cross_entropy, keywords, _around_head(model))
    return reason, None
