"""Lazy logits as a `Tensor`, which is how they leave the model: libraries pad and gather only what is one.

The tensor has the logits' place in the autograd graph from the start, and gets its values below autograd,
at its first read. So grad modes, views, checkpoints and `autograd.Function`s treat it as any other.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import Tensor

from ...core import torch_private
from ...core.autograd import first_derivative_only
from .lazy_logits import LazyLogits, caller, refuse_gradient_of_logits

_NO_MEMORY = "The logits of a fused step have no memory of their own. Pass logits[...] instead."


class TensorLogits(Tensor):
    #: The same logits twice: on the head's real operands, for a fused loss; and on detached ones, for reads.
    lazy: LazyLogits
    detached: LazyLogits

    def __new__(cls, lazy: LazyLogits, detached: LazyLogits) -> TensorLogits:
        logits = torch_private.tensor_without_memory(cls, lazy.shape, lazy.dtype, lazy.device, _NO_MEMORY)
        logits.lazy, logits.detached = lazy, detached
        return logits

    def unread(self) -> LazyLogits | None:
        """Its lazy form, unless a reader may have changed it."""
        untouched = self.detached.tensor is None and self.requires_grad == self.lazy.requires_grad
        return self.lazy if untouched else None

    @torch_private.never_compiled
    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        lazy = self.unread()
        converted = None if lazy is None else lazy.converted(*args, **kwargs)
        if converted is None:
            return super().to(*args, **kwargs)
        return self if converted is lazy else as_tensor(converted)

    def float(self, **kwargs: Any) -> Tensor:
        return self.to(torch.float32, **kwargs)

    @torch_private.never_compiled
    def clone(self, **kwargs: Any) -> Tensor:
        if caller() == "torch.nn.parallel.distributed":  # it passes on a copy of every output instead
            return TensorLogits(self.lazy, self.detached)
        return super().clone(**kwargs)

    def register_hook(self, hook: Any) -> Any:
        # An engine hooks every output, the loss too, to learn when backward starts.
        if self.requires_grad and not caller().startswith(("torch.distributed.", "deepspeed.")):
            refuse_gradient_of_logits("register_hook")
        return super().register_hook(hook)

    def retain_grad(self) -> None:
        refuse_gradient_of_logits("retain_grad")

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self[...], memo)

    @classmethod
    @torch_private.never_compiled
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.autograd.grad and any(isinstance(x, cls) for x in args[1]):
            refuse_gradient_of_logits("torch.autograd.grad")
        if function == Tensor.data.__set__:  # type: ignore[attr-defined]
            raise RuntimeError(_NO_MEMORY)
        if function in _NEED_MEMORY or any(kind not in (cls, Tensor) for kind in types):
            args, kwargs = torch_private.map_instances(cls, lambda logits: logits[...], (args, kwargs))
            return function(*args, **kwargs)
        with torch_private.without_torch_function():
            return function(*args, **kwargs)

    @classmethod
    @torch_private.never_compiled
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.inplace_view in function.tags and isinstance(args[0], cls):
            raise RuntimeError(
                f"{function} cannot reshape the logits of a fused step. Call it on logits[...]."
            )
        args, kwargs = torch_private.map_instances(cls, _values, (args, kwargs or {}))
        return function(*args, **kwargs)


#: What bypasses the dispatcher, and is therefore done to a view of the values.
_NEED_MEMORY = {
    *(
        getattr(Tensor, name)
        for name in "data_ptr untyped_storage storage numpy tolist share_memory_ is_shared apply_ "
        "__array__ __dlpack__ __reduce_ex__ __repr__ __format__".split()
    ),
    Tensor.__cuda_array_interface__.__get__,
}


def _values(logits: TensorLogits) -> Tensor:
    return logits.detached.computed().detach()


class _Attach(torch.autograd.Function):
    """Puts the logits into the graph, after the head's operands, without computing them."""

    @staticmethod
    def forward(ctx: Any, lazy: LazyLogits, detached: LazyLogits, *operands: Tensor | None) -> Tensor:
        ctx.detached = detached
        ctx.set_materialize_grads(False)
        return TensorLogits(lazy, detached)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> Any:
        needs = ctx.needs_input_grad
        if upstream is None:
            return (None,) * len(needs)
        first_derivative_only("the head of a fused step")
        leaves = [x for x, need in zip(ctx.detached.call.operands.tensors, needs[2:]) if need]
        retain = torch_private.retains_graph()
        grads = iter(torch.autograd.grad(ctx.detached.computed(), leaves, upstream, retain_graph=retain))
        return tuple(next(grads) if need else None for need in needs)


def as_tensor(lazy: LazyLogits) -> Tensor:
    detached = LazyLogits(lazy.call.detached(), lazy.steps)
    if not lazy.requires_grad:
        return TensorLogits(lazy, detached)
    return _Attach.apply(lazy, detached, *lazy.call.operands.tensors)


def replace_lazy(output: Any, function: Callable[[LazyLogits], Any]) -> Any:
    """A model's output, with `function` of each of its lazy logits. Its containers keep their types."""
    if isinstance(output, LazyLogits):
        return function(output)
    if isinstance(output, (tuple, list)):
        values = [replace_lazy(value, function) for value in output]
        if any(new is not old for new, old in zip(values, output)):
            return type(output)(*values) if hasattr(output, "_fields") else type(output)(values)
    elif isinstance(output, (dict, MutableMapping)):
        for name, old in list(output.items()):
            if (new := replace_lazy(old, function)) is not old:
                output[name] = new
    elif not isinstance(output, (Tensor, type)) and hasattr(output, "__dataclass_fields__"):
        for field in dataclasses.fields(output):
            old = getattr(output, field.name, None)
            if (new := replace_lazy(old, function)) is not old:
                object.__setattr__(output, field.name, new)  # the dataclass may be frozen
    return output
