"""The monkeypatch of a model's `loss_function`, for models whose loss is transformers' `ForCausalLMLoss`.

Lazy logits get the fused head, and real ones our cross entropy. Each call checks that the stock loss has not
been patched since `apply`, and falls back to it if it has.
"""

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
from .fused_losses import form_for_loss, link_to_logits
from .lazy_logits import LazyLogits, materialized
from .saved_operands import HeadTensors
from .state import CROSS_ENTROPY, FUSED, ModelState, state_of
from .tensor_logits import TensorLogits

NOT_CALLED = "its forward computes the loss itself, not through loss_function"

#: The keywords of a model's call that liger-kernel passes on to its loss: those that we do too, and the rest.
_SUPPORTED_KEYWORDS = (
    "shift_labels",
    "ce_weight",
    "label_smoothing",
    "lse_square_scale",
    "use_token_scaling",
    "accum_dtype",
)
_REFUSED_KEYWORDS = ("bias", "final_logit_softcapping", "return_z_loss")


def loss_keywords(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Pick out of a call's keywords those that liger-kernel treats as options of the loss."""
    for name in _REFUSED_KEYWORDS:
        if kwargs.get(name) is not None and kwargs[name] is not False:
            raise ValueError(
                f"liger does not serve {name} in a model's call: use nn.LigerFusedLinearCrossEntropyLoss"
            )
    return {name: kwargs[name] for name in _SUPPORTED_KEYWORDS if kwargs.get(name) is not None}


def is_called_by(model: nn.Module) -> bool:
    """Whether the model's `forward`, or one that it inherits, goes through `loss_function`."""
    forwards = (inspect.unwrap(vars(cls)["forward"]) for cls in type(model).__mro__ if "forward" in vars(cls))
    return any("loss_function" in getattr(getattr(f, "__code__", None), "co_names", ()) for f in forwards)


def _stock_loss(model: nn.Module) -> Callable[..., Any]:
    """What `model.loss_function` would be without our patch."""
    state = state_of(model)
    return (
        default_loss_function(model) if state is None or state.assigned_loss is None else state.assigned_loss
    )


def _code_hash(function: Callable[..., Any]) -> int | str:
    """A hash of the code and defaults that the stock causal loss runs, or why `function` is not that loss."""
    chain = causal_loss_chain(function)
    return chain if isinstance(chain, str) else hash(tuple((f.__code__, repr(f.__defaults__)) for f in chain))


def why_changed(model: nn.Module) -> str | None:
    """Why the model's stock loss is no longer the one that `swap` recognised; None if it still is."""
    state, found = state_of(model), _code_hash(_stock_loss(model))
    if isinstance(found, str):
        return found
    return None if state is not None and found == state.loss_code_hash else "the code of its loss has changed"


class _AsModule(nn.Module):
    """Wraps a loss function for `recognition`, which probes modules."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any) -> Tensor:
        return self.function(*args)


def swap(model: Any, state: ModelState) -> str | None:
    """Give the model our `loss_function`, or return why not."""
    if not is_called_by(model):
        return NOT_CALLED
    found = _code_hash(model.loss_function)
    if isinstance(found, str):
        return found
    if isinstance(causal_loss.recognise(_AsModule(model.loss_function)), str):
        return "its loss_function computes something other than the shifted cross entropy"
    state.assigned_loss, state.loss_code_hash = vars(model).get(LOSS_ATTRIBUTE), found
    swaps.put_method(model, LOSS_ATTRIBUTE, loss_function)
    return None


def _fused_loss(
    logits: Tensor | LazyLogits, arguments: tuple[Any, ...], options: dict[str, Any]
) -> Tensor | None:
    """The causal loss straight from the head's operands, or None if `logits` do not allow that."""
    form = form_for_loss(logits, -1) if isinstance(logits, TensorLogits) else None
    if form is not None and form.log_prob_factor in (None, 1):
        call, transform = form.call, form.scale_and_softcap()
    elif isinstance(logits, LazyLogits):
        call, transform = logits.call, logits.scale_and_softcap()
    else:
        return None
    if transform is None:
        return None
    options = {**options, "logit_scale": transform.scale, "final_logit_softcapping": transform.softcap}

    def on_operands(head: HeadTensors) -> Tensor:
        head = head if form is None else form.operands(head)
        operands = dict(zip(("hidden_states", "lm_head_weight", "lm_head_bias", "low_rank"), head))
        keywords: dict[str, Any] = {**operands, **options}
        return LigerForCausalLMLoss(None, *arguments, **keywords)

    loss = call.loss(on_operands)
    return loss if form is None else link_to_logits(loss, logits)


def _positional_arguments(
    logits: Any,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """The arguments of transformers' `ForCausalLMLoss` in their order, however they were passed."""
    return logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels


def loss_function(model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    """Replaces transformers' `ForCausalLMLoss`, and takes its arguments."""

    def run_stock() -> Tensor:
        return _stock_loss(model)(
            *map(materialized, args), **{name: materialized(value) for name, value in kwargs.items()}
        )

    state = state_of(model)
    if state is None:
        return run_stock()
    options = {**state.call_keywords, **loss_keywords(kwargs)} if state.takes_loss_keywords else {}
    if "shift_labels" in options and len(args) < 6:  # it was not passed by position
        kwargs["shift_labels"] = options["shift_labels"]
    options.pop("shift_labels", None)
    if state.metrics is not None:
        options["metrics_out"] = state.metrics
    if (reason := untraced(why_changed, model)) is not None:
        activity.note(model, CROSS_ENTROPY, reason)
        kwargs.update(options)
        return run_stock()

    logits, *arguments = _positional_arguments(*args, **kwargs)
    loss = _fused_loss(logits, tuple(arguments), {**state.head_options, **options})
    if loss is not None:
        activity.note(model, FUSED)
        activity.note(model, CROSS_ENTROPY, "the fused head computed the loss")
        return loss
    if not (state.cross_entropy or options):
        return run_stock()
    activity.note(model, CROSS_ENTROPY)
    return LigerForCausalLMLoss(materialized(logits), *arguments, **options)
