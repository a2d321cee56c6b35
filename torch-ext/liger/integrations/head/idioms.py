"""PyTorch's ways to spell a cross entropy, computed from the recipe of logits that nobody has read.

Each function has the arguments of the one that it stands for. It returns None for a call that is not its
case, and PyTorch's own function then runs on real logits, or raises what it raises.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core import torch_private
from ...core.autograd import autocast_dtype
from ...core.modules import is_plain
from ...ops.head.linear_cross_entropy.op import linear_cross_entropy
from ...ops.head.token_stats.op import TokenStats, token_stats
from .deferred import Recipe
from .operands import Head

#: For `gather`, which ignores no index.
_NO_CLASS = -(2**31)


class _After(torch.autograd.Function):
    """Makes backward visit the logits' place in the graph, without a gradient.

    DDP and FSDP start their backward from the model's outputs, which a fused loss would bypass.
    """

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> Any:
        return upstream, None


def after(loss: Tensor, logits: Any) -> Tensor:
    for call in logits.shared.node.calls:
        call.is_behind_loss = True
    loss = loss.to(logits.device)
    return _After.apply(loss, logits) if loss.requires_grad else loss


def recipe_for_loss(logits: Any, dim: int) -> Recipe | None:
    recipe = logits.recipe(dim) if hasattr(type(logits), "recipe") else None
    if recipe is None or recipe.call.operands.are_frozen_since():
        return None
    # Another checkpoint's replay would have to fuse the loss too, whoever has read the logits by then.
    return recipe if recipe.call.saving_hooks == torch_private.saving_hooks() else None


def _recipe(logits: Any, dim: int) -> Recipe | None:
    recipe = recipe_for_loss(logits, dim)
    return recipe if recipe and recipe.call.awaits_loss else None


def _pays(recipe: Recipe, target: Tensor) -> bool:
    """Call once for each loss, when nothing else stands in its way."""
    call = recipe.call
    trains = call.requires_grad and torch.is_grad_enabled()
    return not trains or call.admits_loss is None or call.admits_loss(target.numel())


def _on_head(recipe: Recipe, op: Callable[..., Any], target: Tensor, **options: Any) -> Any:
    finish: Any = recipe.finish()

    def run(whole: Head) -> Any:
        head = recipe.operands(whole)
        return op(
            head.hidden, head.weight, target.flatten(), bias=head.bias, low_rank=head.low_rank,
            logit_scale=finish.scale, softcap=finish.softcap, **recipe.call.loss_options, **options,
        )  # fmt: skip

    return recipe.call.loss(run)


def _are_classes(target: Any, shape: tuple[int, ...], logits: Tensor) -> bool:
    return is_plain(target) and (target.dtype, target.shape, target.device) == (
        torch.long,
        shape,
        logits.device,
    )


def _loss(
    logits: Any, recipe: Recipe, target: Any, weight: Any, ignore_index: Any, reduction: str, **options: Any
) -> Tensor | None:
    tokens = (*logits.shape[:1], *logits.shape[2:])
    if not _are_classes(target, tokens, logits) or reduction not in ("mean", "sum", "none"):
        return None
    if not isinstance(ignore_index, Integral):  # PyTorch also takes a tensor
        return None
    options["ignore_index"] = int(ignore_index)
    dtype = (
        logits.dtype if autocast_dtype(logits) is None else torch.promote_types(logits.dtype, torch.float32)
    )
    if weight is not None:
        if not is_plain(weight) or weight.requires_grad or weight.shape != (len(recipe.classes),):
            return None
        weight = weight.to(recipe.call.device)
    if not _pays(recipe, target):
        return None
    loss = _on_head(recipe, linear_cross_entropy, target, class_weight=weight, reduction=reduction, **options)
    return after(loss.reshape(tokens if reduction == "none" else ()).to(dtype), logits)


def _cross_entropy(
    input: Any, target: Any, weight: Any = None, size_average: Any = None, ignore_index: int = -100,
    reduce: Any = None, reduction: str = "mean", label_smoothing: Any = 0.0,
) -> Tensor | None:  # fmt: skip
    if size_average is not None or reduce is not None or input.dim() < 2:
        return None
    if not isinstance(label_smoothing, Real) or not 0 <= float(label_smoothing) <= 1:
        return None
    recipe = _recipe(input, 1)
    if recipe is None or recipe.log_prob_factor not in (None, 1):
        return None
    return _loss(input, recipe, target, weight, ignore_index, reduction, label_smoothing=label_smoothing)


def _nll_loss(
    input: Any, target: Any, weight: Any = None, size_average: Any = None, ignore_index: int = -100,
    reduce: Any = None, reduction: str = "mean",
) -> Tensor | None:  # fmt: skip
    if size_average is not None or reduce is not None or input.dim() < 2:
        return None
    recipe = _recipe(input, 1)
    if recipe is None or recipe.log_prob_factor != 1:
        return None
    return _loss(input, recipe, target, weight, ignore_index, reduction)


def _gather(input: Any, dim: Any, index: Any) -> Tensor | None:
    """One log-probability of each token."""
    recipe = _recipe(input, -1) if dim in (-1, input.dim() - 1) else None
    if (
        recipe is None
        or recipe.log_prob_factor is None
        or not _are_classes(index, (*input.shape[:-1], 1), input)
        or not _pays(recipe, index)
    ):
        return None
    stats = _on_head(recipe, token_stats, index, stats=("lse", "mean_logit"), ignore_index=_NO_CLASS)
    if torch.is_grad_enabled() == recipe.call.grad_enabled:
        vars(input)[_STATS] = stats
    return after((recipe.log_prob_factor * stats.logp).view(index.shape).to(input.dtype), input)


#: Where log-probabilities keep what their `gather` has found.
_STATS = "_liger_stats"


def _sum(input: Any, dim: Any, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor | None:
    """Of each token's log-probabilities, which label smoothing takes after its `gather`."""
    stats: TokenStats | None = vars(input).get(_STATS)
    recipe: Any = _recipe(input, -1) if dim in (-1, input.dim() - 1) else None
    if recipe is None or stats is None:
        return None
    total = recipe.log_prob_factor * input.shape[-1] * (stats.mean_logit - stats.lse)  # type: ignore[operator]
    return after(total.view(*input.shape[:-1], *[1] * keepdim).to(dtype or input.dtype), input)


_IDIOMS: dict[Any, Callable[..., Tensor | None]] = {
    F.cross_entropy: _cross_entropy,
    F.nll_loss: _nll_loss,
    torch.gather: _gather,
    Tensor.gather: _gather,
    torch.sum: _sum,
    Tensor.sum: _sum,
}
_SIGNATURES = {idiom: inspect.signature(idiom) for idiom in _IDIOMS.values()}


def fused(function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """`function(*args, **kwargs)` without the logits, or None if it needs them."""
    idiom = _IDIOMS.get(function)
    if idiom is None:
        return None
    try:
        _SIGNATURES[idiom].bind(*args, **kwargs)
    except TypeError:  # another overload
        return None
    return idiom(*args, **kwargs)
