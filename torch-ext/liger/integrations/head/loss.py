"""Stands in for a model's `loss_function`, while that is transformers' causal loss and nothing else."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ...core import activity
from ...core.torch_private import untraced
from ...nn.causal_loss import LigerForCausalLMLoss
from ...recognition import causal_loss
from .. import swaps
from ..transformers_private import LOSS_ATTRIBUTE, causal_loss_chain, default_loss_function
from .idioms import after, recipe_for_loss
from .lazy_logits import LazyLogits, real
from .operands import Head
from .state import CROSS_ENTROPY, FUSED, ModelState, state_of
from .tensor_logits import TensorLogits

#: The keywords of a model's call that liger-kernel hands to its loss: those that we serve, and the rest.
_SERVED = (
    "shift_labels",
    "ce_weight",
    "label_smoothing",
    "lse_square_scale",
    "use_token_scaling",
    "accum_dtype",
)
_REFUSED = ("bias", "final_logit_softcapping", "return_z_loss")


def loss_keywords(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those of a call's keywords that are options of the loss in liger-kernel."""
    for name in _REFUSED:
        if kwargs.get(name) is not None and kwargs[name] is not False:
            raise ValueError(
                f"liger does not serve {name} in a model's call: use nn.LigerFusedLinearCrossEntropyLoss"
            )
    return {name: kwargs[name] for name in _SERVED if kwargs.get(name) is not None}


def is_called_by(model: nn.Module) -> bool:
    """Whether the model's `forward`, or one that it inherits, goes through `loss_function`."""
    forwards = (inspect.unwrap(vars(cls)["forward"]) for cls in type(model).__mro__ if "forward" in vars(cls))
    return any("loss_function" in getattr(getattr(f, "__code__", None), "co_names", ()) for f in forwards)


def _own_loss(model: nn.Module) -> Callable[..., Any]:
    """What `model.loss_function` would be without us."""
    state = state_of(model)
    return (
        default_loss_function(model) if state is None or state.assigned_loss is None else state.assigned_loss
    )


def _hash_of(function: Any) -> int | str:
    """A hash of the code behind the stock causal loss, or why `function` is not that."""
    chain = causal_loss_chain(function)
    return chain if isinstance(chain, str) else hash(tuple((f.__code__, repr(f.__defaults__)) for f in chain))


def why_changed(model: nn.Module) -> str | None:
    """Why the model's own loss is no longer the one that was recognised."""
    state, found = state_of(model), _hash_of(_own_loss(model))
    if isinstance(found, str):
        return found
    return None if state is not None and found == state.checked_loss else "the code of its loss has changed"


class _AsModule(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any) -> Tensor:
        return self.function(*args)


def swap(model: Any, state: ModelState) -> str | None:
    """Give the model our `loss_function`, or return why not."""
    if not is_called_by(model):
        return "its forward computes the loss itself, not through loss_function"
    found = _hash_of(model.loss_function)
    if isinstance(found, str):
        return found
    if isinstance(causal_loss.recognise(_AsModule(model.loss_function)), str):
        return "its loss_function computes something other than the shifted cross entropy"
    state.assigned_loss, state.checked_loss = vars(model).get(LOSS_ATTRIBUTE), found
    swaps.put(model, LOSS_ATTRIBUTE, loss_function)
    return None


def _fused(logits: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Tensor | None:
    """The loss without the logits, or None if it needs them."""
    recipe = recipe_for_loss(logits, -1) if isinstance(logits, TensorLogits) else None
    if recipe is not None and recipe.log_prob_factor in (None, 1):
        call, finish = recipe.call, recipe.finish()
    elif isinstance(logits, LazyLogits):
        call, finish = logits.call, logits.scale_and_softcap()
    else:
        return None
    if finish is None:
        return None
    options = {**options, "logit_scale": finish.scale, "final_logit_softcapping": finish.softcap}

    def on_operands(head: Head) -> Tensor:
        head = head if recipe is None else recipe.operands(head)
        operands = dict(zip(("hidden_states", "lm_head_weight", "lm_head_bias", "low_rank"), head))
        keywords: dict[str, Any] = {**operands, **options}
        return LigerForCausalLMLoss(None, *arguments, **keywords)

    loss = call.loss(on_operands)
    return loss if recipe is None else after(loss, logits)


def _arguments(
    logits: Any,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """The positional arguments of `ForCausalLMLoss`, however they were given."""
    return logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels


def loss_function(model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    """Stands in for transformers' `ForCausalLMLoss`."""

    def own() -> Tensor:
        return _own_loss(model)(*map(real, args), **{name: real(value) for name, value in kwargs.items()})

    state = state_of(model)
    if state is None:
        return own()
    options = {**state.call_keywords, **loss_keywords(kwargs)} if state.takes_loss_keywords else {}
    if "shift_labels" in options and len(args) < 6:
        kwargs["shift_labels"] = options["shift_labels"]
    options.pop("shift_labels", None)
    if state.metrics is not None:
        options["metrics_out"] = state.metrics
    if (reason := untraced(why_changed, model)) is not None:
        activity.note(model, CROSS_ENTROPY, reason)
        kwargs.update(options)
        return own()

    logits, *arguments = _arguments(*args, **kwargs)
    loss = _fused(logits, tuple(arguments), {**state.head_options, **options})
    if loss is not None:
        activity.note(model, FUSED)
        activity.note(model, CROSS_ENTROPY, "the fused head computed the loss")
        return loss
    if not (state.cross_entropy or options):
        return own()
    activity.note(model, CROSS_ENTROPY)
    return LigerForCausalLMLoss(real(logits), *arguments, **options)
