"""The ATen operations that can wait until their result is read, each as a node of `deferred.py`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

from ...core.tensors import wide_dtype
from .deferred import Concatenation, Copy, Recipe, View, dense_view
from .lazy_logits import Step, is_scale

Amendment = Callable[[Recipe], Optional[Recipe]]


class Deferred(NamedTuple):
    """All that describes a tensor of logits."""

    view: View
    dtype: torch.dtype
    device: torch.device

    def meta(self) -> Tensor:
        """A tensor without values, on which PyTorch works out layouts and refuses bad arguments."""
        return self.view.of(torch.empty(self.view.node.shape, dtype=self.dtype, device="meta"))


def viewed(x: Deferred, like: Tensor) -> Deferred:
    return x._replace(view=View(x.view.node, tuple(like.shape), like.stride(), int(like.storage_offset())))


def _unchanged(recipe: Recipe) -> Recipe:
    return recipe


def _scaled(step: Step) -> Amendment:
    def amend(recipe: Recipe) -> Recipe | None:
        if recipe.log_prob_factor is None:
            return recipe._replace(steps=(*recipe.steps, step))
        return recipe._replace(log_prob_factor=recipe.log_prob_factor * step.factor())

    return amend


def _squashed(recipe: Recipe) -> Recipe | None:
    return recipe._replace(steps=(*recipe.steps, Step("tanh"))) if recipe.log_prob_factor is None else None


def _normalised(recipe: Recipe) -> Recipe | None:
    return recipe._replace(log_prob_factor=1.0) if recipe.log_prob_factor is None else None


def _biased(bias: Tensor) -> Amendment:
    def amend(recipe: Recipe) -> Recipe | None:
        finish = recipe.finish()
        if finish is None or finish.softcap is not None or recipe.log_prob_factor is not None:
            return None
        added = bias.reshape(-1).to(wide_dtype(bias.dtype)) / finish.scale
        return recipe._replace(added=added if recipe.added is None else recipe.added + added)

    return amend


def _is_bias_for(x: Deferred, other: Any) -> bool:
    shape = x.view.shape
    return (
        type(other) is Tensor
        and (other.is_floating_point(), other.device) == (True, x.device)
        and 1 <= other.dim() <= len(shape)
        and other.numel() == other.shape[-1] == shape[-1]
    )


class _Effect(NamedTuple):
    amend: Amendment
    dtype: torch.dtype
    class_dim: int | None = None  # the dimension that it takes for the classes, if it cares


def _effect(name: str, x: Deferred, arguments: Sequence[Any], options: dict[str, Any]) -> _Effect | None:
    """Of an operation that keeps the shape."""
    if name in ("clone", "_to_copy"):
        return _Effect(_unchanged, options.get("dtype") or x.dtype)
    if options:
        return None
    if name in ("mul", "div") and is_scale(arguments[0]):
        return _Effect(_scaled(Step(name, (arguments[0],))), x.dtype)
    if name == "neg":
        return _Effect(_scaled(Step("mul", (-1,))), x.dtype)
    if name == "tanh":
        return _Effect(_squashed, x.dtype)
    if name == "add" and _is_bias_for(x, arguments[0]):
        return _Effect(_biased(arguments[0]), torch.promote_types(x.dtype, arguments[0].dtype), -1)
    if name == "_log_softmax":
        return _Effect(_normalised, torch.float32 if arguments[1] else x.dtype, arguments[0])
    return None


def _pointwise(name: str, x: Deferred, arguments: Sequence[Any], options: dict[str, Any]) -> Deferred | None:
    effect, shape = _effect(name, x, arguments, options), x.view.shape
    # A fused loss would not round to a narrower dtype, nor compute in float64.
    if (
        effect is None
        or effect.dtype not in (x.dtype, torch.float32)
        or effect.dtype.itemsize < x.dtype.itemsize
    ):
        return None
    layout = torch.contiguous_format if name == "_log_softmax" else options.get("memory_format")
    result = torch.empty_like(x.meta(), memory_format=layout or torch.preserve_format)
    order = sorted(range(len(shape)), key=lambda i: (shape[i] > 1, -result.stride()[i]))
    if not order or (
        effect.class_dim is not None and effect.class_dim not in (order[-1], order[-1] - len(shape))
    ):
        return None
    back = [order.index(i) for i in range(len(shape))]

    def operation(values: Tensor) -> Tensor:
        return getattr(torch.ops.aten, name)(values.permute(back), *arguments, **options).permute(order)

    source = x.view.permuted(order)
    node = Copy(source.shape, source, operation, effect.amend)
    device = torch.empty(0, device=options.get("device") or x.device).device
    return viewed(Deferred(dense_view(node), effect.dtype, device), result)


def _indexed(x: Deferred, indices: Sequence[Tensor | None]) -> Deferred | None:
    """Tokens that are picked by a mask or by their numbers."""
    *tokens, width = x.view.shape
    spans = [i.dim() if i is not None and i.dtype in (torch.bool, torch.uint8) else 1 for i in indices]
    if sum(spans) > len(tokens) or x.view.strides[-1] != 1:  # PyTorch's result keeps the order in memory
        return None
    numbers = torch.arange(torch.Size(tokens).numel(), device=x.device).view(tokens)
    rows = torch.ops.aten.index(numbers, indices)

    def amend(recipe: Recipe) -> Recipe:
        return recipe._replace(
            pick=lambda all_rows: recipe.pick(all_rows)[rows.flatten().to(all_rows.device)]
        )

    node = Copy((*rows.shape, width), x.view, lambda values: values.reshape(-1, width)[rows], amend)
    return x._replace(view=dense_view(node))


def _joined(parts: Sequence[Any], dim: int, stacks: bool) -> Deferred | None:
    first = parts[0]
    if not all(isinstance(x, Deferred) and x[1:] == first[1:] and x.view.strides[-1:] == (1,) for x in parts):
        return None
    if stacks:
        parts = [viewed(x, x.meta().unsqueeze(dim)) for x in parts]
    rank = len(parts[0].view.shape)
    if not -rank <= dim < rank or (dim := dim % rank) == rank - 1:
        return None
    others = {(len(shape), shape[:dim], shape[dim + 1 :]) for shape in (x.view.shape for x in parts)}
    if len(others) > 1 or (stacks and len({x.view.shape for x in parts}) > 1):
        return None
    copies = [Copy(x.view.shape, x.view, Tensor.clone, _unchanged) for x in parts]
    return first._replace(view=dense_view(Concatenation(copies, dim)))


def result_of(name: str, args: Sequence[Any], options: dict[str, Any]) -> Deferred | None:
    """Of an operation that is no view, on arguments with `Deferred` logits. None if it cannot wait."""
    if name in ("cat", "stack"):
        return _joined(args[0], args[1] if len(args) > 1 else 0, name == "stack")
    x, *rest = args[::-1] if name == "add" and len(args) == 2 and not isinstance(args[0], Deferred) else args
    if not isinstance(x, Deferred) or any(isinstance(other, Deferred) for other in rest):
        return None
    return _indexed(x, rest[0]) if name == "index" else _pointwise(name, x, rest, options)
