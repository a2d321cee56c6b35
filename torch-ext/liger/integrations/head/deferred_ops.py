"""The ATen ops on logits that can be deferred. Each adds a node to the graph of `deferred_graph.py`.

An op is described twice: how to compute its values for a reader, and what it does to the `FusibleForm`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

from ...core.tensors import wide_dtype
from .deferred_graph import ConcatNode, FusibleForm, RowwiseNode, StridedView, dense_view
from .lazy_logits import LogitOp, is_scale

#: What an op does to the fusible form of its input. It returns None if no fused head gives the result.
FormUpdate = Callable[[FusibleForm], Optional[FusibleForm]]


class DeferredTensor(NamedTuple):
    """The metadata of a `TensorLogits`, without the tensor subclass around it."""

    view: StridedView
    dtype: torch.dtype
    device: torch.device

    def meta(self) -> Tensor:
        """A meta tensor with this layout, on which PyTorch infers results' layouts and checks arguments."""
        return self.view.of(torch.empty(self.view.node.shape, dtype=self.dtype, device="meta"))


def viewed(x: DeferredTensor, like: Tensor) -> DeferredTensor:
    """The view of `x`'s node that has the shape, strides and offset of `like`."""
    return x._replace(
        view=StridedView(x.view.node, tuple(like.shape), like.stride(), int(like.storage_offset()))
    )


def _unchanged(form: FusibleForm) -> FusibleForm:
    return form


def _after_scale(op: LogitOp) -> FormUpdate:
    def update_form(form: FusibleForm) -> FusibleForm | None:
        if form.log_prob_factor is None:
            return form._replace(ops=(*form.ops, op))
        return form._replace(log_prob_factor=form.log_prob_factor * op.factor())

    return update_form


def _after_tanh(form: FusibleForm) -> FusibleForm | None:
    return form._replace(ops=(*form.ops, LogitOp("tanh"))) if form.log_prob_factor is None else None


def _after_log_softmax(form: FusibleForm) -> FusibleForm | None:
    return form._replace(log_prob_factor=1.0) if form.log_prob_factor is None else None


def _after_bias(bias: Tensor) -> FormUpdate:
    def update_form(form: FusibleForm) -> FusibleForm | None:
        transform = form.scale_and_softcap()
        if transform is None or transform.softcap is not None or form.log_prob_factor is not None:
            return None
        extra_bias = bias.reshape(-1).to(wide_dtype(bias.dtype)) / transform.scale
        return form._replace(
            extra_bias=extra_bias if form.extra_bias is None else form.extra_bias + extra_bias
        )

    return update_form


def _is_bias_for(x: DeferredTensor, other: object) -> bool:
    """Whether `other` is a plain vector over `x`'s last dimension, possibly with leading sizes of 1."""
    shape = x.view.shape
    return (
        type(other) is Tensor
        and (other.is_floating_point(), other.device) == (True, x.device)
        and 1 <= other.dim() <= len(shape)
        and other.numel() == other.shape[-1] == shape[-1]
    )


class _Effect(NamedTuple):
    """What a shape-preserving op does, apart from computing values."""

    update_form: FormUpdate
    dtype: torch.dtype
    class_dim: int | None = None  # the dimension that has to be the classes, if the op depends on that


def _effect(
    name: str, x: DeferredTensor, arguments: Sequence[Any], options: dict[str, Any]
) -> _Effect | None:
    """None for an op that cannot be deferred with these arguments."""
    if name in ("clone", "_to_copy"):
        return _Effect(_unchanged, options.get("dtype") or x.dtype)
    if options:
        return None
    if name in ("mul", "div") and is_scale(arguments[0]):
        return _Effect(_after_scale(LogitOp(name, (arguments[0],))), x.dtype)
    if name == "neg":
        return _Effect(_after_scale(LogitOp("mul", (-1,))), x.dtype)
    if name == "tanh":
        return _Effect(_after_tanh, x.dtype)
    if name == "add" and _is_bias_for(x, arguments[0]):
        return _Effect(_after_bias(arguments[0]), torch.promote_types(x.dtype, arguments[0].dtype), -1)
    if name == "_log_softmax":
        return _Effect(_after_log_softmax, torch.float32 if arguments[1] else x.dtype, arguments[0])
    return None


def _pointwise(
    name: str, x: DeferredTensor, arguments: Sequence[Any], options: dict[str, Any]
) -> DeferredTensor | None:
    """Defer a cast, a copy, a scale, `tanh`, the addition of a bias, or a log-softmax over the classes."""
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
    # A node is contiguous, so its dimensions are the result's, in their order in memory.
    order = sorted(range(len(shape)), key=lambda i: (shape[i] > 1, -result.stride()[i]))
    if not order or (
        effect.class_dim is not None and effect.class_dim not in (order[-1], order[-1] - len(shape))
    ):
        return None
    inverse_order = [order.index(i) for i in range(len(shape))]

    def operation(values: Tensor) -> Tensor:
        return getattr(torch.ops.aten, name)(values.permute(inverse_order), *arguments, **options).permute(
            order
        )

    source = x.view.permuted(order)
    node = RowwiseNode(source.shape, source, operation, effect.update_form)
    device = torch.empty(0, device=options.get("device") or x.device).device
    return viewed(DeferredTensor(dense_view(node), effect.dtype, device), result)


def _indexed(x: DeferredTensor, indices: Sequence[Tensor | None]) -> DeferredTensor | None:
    """Defer `x[indices]`, where boolean masks or index tensors select tokens and leave the classes whole."""
    *tokens, width = x.view.shape
    spans = [i.dim() if i is not None and i.dtype in (torch.bool, torch.uint8) else 1 for i in indices]
    if sum(spans) > len(tokens) or x.view.strides[-1] != 1:  # PyTorch would keep a permuted layout
        return None
    numbers = torch.arange(torch.Size(tokens).numel(), device=x.device).view(tokens)
    rows = torch.ops.aten.index(numbers, indices)

    def update_form(form: FusibleForm) -> FusibleForm:
        return form._replace(
            select_rows=lambda all_rows: form.select_rows(all_rows)[rows.flatten().to(all_rows.device)]
        )

    node = RowwiseNode(
        (*rows.shape, width), x.view, lambda values: values.reshape(-1, width)[rows], update_form
    )
    return x._replace(view=dense_view(node))


def _concatenated(parts: Sequence[Any], dim: int, stacks: bool) -> DeferredTensor | None:
    """Defer `cat`, or with `stacks` `stack`, along a token dimension."""
    first = parts[0]
    if not all(
        isinstance(x, DeferredTensor)
        and (x.dtype, x.device) == (first.dtype, first.device)
        and x.view.strides[-1:] == (1,)
        for x in parts
    ):
        return None
    if stacks:
        parts = [viewed(x, x.meta().unsqueeze(dim)) for x in parts]
    rank = len(parts[0].view.shape)
    if not -rank <= dim < rank or (dim := dim % rank) == rank - 1:
        return None
    others = {(len(shape), shape[:dim], shape[dim + 1 :]) for shape in (x.view.shape for x in parts)}
    if len(others) > 1 or (stacks and len({x.view.shape for x in parts}) > 1):
        return None
    copies = [RowwiseNode(x.view.shape, x.view, Tensor.clone, _unchanged) for x in parts]
    return first._replace(view=dense_view(ConcatNode(copies, dim)))


def result_of(name: str, args: Sequence[Any], options: dict[str, Any]) -> DeferredTensor | None:
    """Defer the ATen op `name`, which is neither a view nor in place. None if it has to run now."""
    if name in ("cat", "stack"):
        return _concatenated(args[0], args[1] if len(args) > 1 else 0, name == "stack")
    x, *rest = (
        args[::-1] if name == "add" and len(args) == 2 and not isinstance(args[0], DeferredTensor) else args
    )
    if not isinstance(x, DeferredTensor) or any(isinstance(other, DeferredTensor) for other in rest):
        return None
    return _indexed(x, rest[0]) if name == "index" else _pointwise(name, x, rest, options)
