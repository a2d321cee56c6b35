"""Lazy logits as a `Tensor`, which is how they leave the model: libraries pad and gather only what is one.

The tensor has the logits' place in the autograd graph from the start, and gets its values below autograd,
at its first read. So grad modes, views, checkpoints and `autograd.Function`s treat it as any other.
While a loss may still come, the usual steps before one give tensors of the same kind.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import threading
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor

from ...core import torch_private
from ...core.autograd import first_derivative_only
from ..accelerate_private import CONVERTS_OUTPUTS
from . import idioms, operations
from .deferred import Gradient, Node, Recipe, Root, View, dense_view
from .lazy_logits import LazyLogits, caller, refuse_gradient_of_logits
from .operations import Deferred

_NO_MEMORY = "The logits of a fused step have no memory of their own. Pass logits[...] instead."

#: The functions and methods that need not compute anything. `clone` is not one: it asks for the values.
_CAN_WAIT = frozenset(
    "view view_as reshape reshape_as contiguous flatten unflatten squeeze unsqueeze transpose permute "
    "movedim swapaxes __getitem__ narrow select split chunk unbind stack cat concat float to type_as tanh "
    "log_softmax mul mul_ __mul__ __rmul__ __imul__ div div_ __truediv__ __itruediv__ __idiv__ neg __neg__ "
    "add add_ __add__ __radd__ __iadd__".split()
)
_READ_NO_VALUES = frozenset(
    "__get__ __len__ size dim numel stride storage_offset element_size get_device is_contiguous "
    "is_floating_point is_complex is_inference register_hook retain_grad".split()
)
#: These take only the dtype and the device.
_FACTORIES = frozenset("new_empty new_full new_ones new_tensor new_zeros".split())
_AUTOGRADS_OWN = ("grad", "backward", "detach_", "requires_grad_", "__set__")


class _Scope(threading.local):
    defers = False  # whether the operations that reach the dispatcher now may wait


_scope = _Scope()


@contextlib.contextmanager
def _deferral() -> Iterator[None]:
    before, _scope.defers = _scope.defers, True
    try:
        with torch_private.without_torch_function():
            yield
    finally:
        _scope.defers = before


class _Storage:
    """What a tensor shares with its views. A deferred write in place gives all of them a new node."""

    def __init__(self, node: Node) -> None:
        self.node, self.writes = node, 0
        for call in node.calls:
            if call.kept is not None:
                call.kept.add(self)


class TensorLogits(Tensor):
    shared: _Storage
    #: The layout. Its node is that of `shared`.
    layout_of: Callable[[Node], View]
    #: Whether autograd leads from it to the head by deferred steps alone, so that a loss may bypass them.
    follows_head: bool

    def __new__(cls, x: Deferred, shared: _Storage | None = None, follows_head: bool = True) -> TensorLogits:
        layout = x.view[1:]
        logits = torch_private.tensor_without_memory(cls, *layout, x.dtype, x.device, _NO_MEMORY)
        logits.shared, logits.follows_head = shared or _Storage(x.view.node), follows_head
        logits.layout_of = lambda node: View(node, *layout)
        return logits

    def deferred(self) -> Deferred:
        with torch_private.without_torch_function():
            return Deferred(self.layout_of(self.shared.node), self.dtype, self.device)

    def is_unread(self) -> bool:
        """And neither written to nor cut from the graph."""
        node = self.shared.node
        with _deferral():  # after a write in place, asking a view for its `grad_fn` takes the view anew
            attached = self.grad_fn is not None or not (
                self.requires_grad or any(call.requires_grad for call in node.calls)
            )
            unwritten = torch_private.version_if_known(self) in (None, self.shared.writes)
        return self.follows_head and attached and unwritten and node.is_unread()

    def recipe(self, dim: int = -1) -> Recipe | None:
        """How a fused head gives these logits, with the classes along `dim`; None if none does."""
        recipe = self.deferred().view.recipe(dim) if self.is_unread() else None
        return None if recipe is None or recipe.finish() is None else recipe

    def _want_gradient(self, name: str) -> None:
        if any(call.fused for call in self.shared.node.calls):
            refuse_gradient_of_logits(name)
        self.shared.node.wants_gradient = True

    def register_hook(self, hook: Any) -> Any:
        # An engine hooks every output, the loss too, to learn when backward starts.
        if self.requires_grad and not caller().startswith(("torch.distributed.", "deepspeed.")):
            self._want_gradient("register_hook")
        return super().register_hook(hook)

    def retain_grad(self) -> None:
        self._want_gradient("retain_grad")
        super().retain_grad()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self[...], memo)

    @classmethod
    @torch_private.never_compiled
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in _READ_NO_VALUES:
            with torch_private.without_torch_function():
                return function(*args, **kwargs)
        if name in _FACTORIES and isinstance(args[0], cls):
            return function(torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs)
        if function in (torch.autograd.grad, torch.autograd.backward):
            for x in args[1] if function is torch.autograd.grad else kwargs.get("inputs") or ():
                if isinstance(x, cls):
                    x._want_gradient(f"torch.autograd.{name}")
        if function == Tensor.data.__set__:  # type: ignore[attr-defined]
            raise RuntimeError(_NO_MEMORY)
        plain = all(kind in (cls, Tensor) for kind in types)
        if plain and (loss := idioms.fused(function, args, kwargs)) is not None:
            return loss
        if plain and _can_wait(name, args, kwargs):
            return _deferring(function, args, kwargs)
        # An offloader would ask what the operation saves for its memory.
        hooked = torch_private.saving_is_hooked() and name not in _AUTOGRADS_OWN
        if function in _NEED_MEMORY or hooked or not plain:
            args, kwargs = torch_private.map_instances(cls, _plain_view, (args, kwargs))
            return function(*args, **kwargs)
        with torch_private.without_torch_function():
            return function(*args, **kwargs)

    @classmethod
    @torch_private.never_compiled
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in function.tags and isinstance(args[0], cls):
            raise RuntimeError(
                f"{function} cannot reshape the logits of a fused step. Call it on logits[...]."
            )
        if function is torch.ops.aten.detach.default and (_scope.defers or torch_private.in_backward()):
            return TensorLogits(args[0].deferred(), args[0].shared, False)  # autograd saves or restores it
        if _scope.defers and (result := _deferred_result(function, args, kwargs)) is not None:
            return result
        args, kwargs = torch_private.map_instances(cls, _values, (args, kwargs))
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
    view = logits.deferred().view
    return view.of(view.node.read())


def _plain_view(logits: TensorLogits) -> Tensor:
    with torch_private.without_torch_function():
        return logits[...]


def _writes_elsewhere(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    return kwargs.get("out") is not None or (in_place and not isinstance(args[0], TensorLogits))


def _can_wait(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """A step can if a loss may still come. Otherwise it is a reader's copy, which is taken at once."""
    if name not in _CAN_WAIT and name != "clone":
        return False
    given = [*args[0], *args[1:]] if args and isinstance(args[0], (list, tuple)) else args
    logits = [x for x in (*given, *kwargs.values()) if isinstance(x, TensorLogits)]
    if not logits or not all(x.is_unread() for x in logits) or _writes_elsewhere(name, args, kwargs):
        return False
    if name == "clone":
        return caller() == "torch.nn.parallel.distributed"  # it passes on a copy of every output
    calls = [call for x in logits for call in x.shared.node.calls]
    if not all(call.in_same_modes() for call in calls) or (name == "__getitem__" and args[1] is ...):
        return False
    if name in ("to", "float") and caller() == CONVERTS_OUTPUTS:  # whether anyone will read them or not
        return True
    to_host = name == "to" and any(
        str(value) == "cpu" for value in (*args[1:], *kwargs.values()) if not torch.is_tensor(value)
    )
    return all(call.awaits_loss and not (to_host and call.sealed) for call in calls)


def _deferring(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if function.__name__.strip("_") in ("add", "radd", "iadd"):  # the bias may change before they are read
        args, kwargs = torch_private.map_instances(Tensor, _copy_if_vector, (args, kwargs))
    with _deferral(), torch_private.outside_checkpoints():
        return function(*args, **kwargs)


def _copy_if_vector(x: Tensor) -> Tensor:
    is_vector = type(x) in (Tensor, torch.nn.Parameter) and x.dim() > 0 and x.numel() == x.shape[-1]
    return x.clone() if is_vector else x


def _deferred_result(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Of an ATen operation. None if it has to be computed now."""
    if (result := function.decompose(*args, **kwargs)) is not NotImplemented:  # only in inference mode
        return result
    name, first = function.overloadpacket.__name__, args[0]
    if function.is_view or name == "_unsafe_view":
        x = first.deferred()
        found = function(x.meta(), *args[1:], **kwargs)
        metas = found if isinstance(found, list) else [found]
        if any(meta.dtype != x.dtype for meta in metas):
            return None
        views = [TensorLogits(operations.viewed(x, meta), first.shared) for meta in metas]
        return views if metas is found else views[0]

    described = torch_private.map_instances(TensorLogits, TensorLogits.deferred, args)
    if not name.endswith("_"):
        result = operations.result_of(name, described, kwargs)
        return result and TensorLogits(result)
    x = described[0]
    if not isinstance(x, Deferred) or x.view != dense_view(x.view.node):
        return None
    result = operations.result_of(name[:-1], described, kwargs)
    if result is None or result.dtype != x.dtype or result.view[1:] != x.view[1:]:
        return None
    first.shared.node, first.shared.writes = result.view.node, first.shared.writes + 1
    return first


class _Attach(torch.autograd.Function):
    """Puts the logits into the graph, after the head's operands, without computing them."""

    @staticmethod
    def forward(ctx: Any, x: Deferred, gradient: Gradient, *operands: Tensor | None) -> Tensor:
        ctx.gradient = gradient
        ctx.set_materialize_grads(False)
        return TensorLogits(x)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> Any:
        gradient, needs = ctx.gradient, ctx.needs_input_grad[2:]
        if gradient is None:
            raise RuntimeError("Trying to backward through the head a second time: pass retain_graph=True.")
        if not torch_private.retains_graph():  # whoever keeps the loss keeps this node
            ctx.gradient = None
            if gradient.original.awaiting_backward is not None:
                gradient.original.awaiting_backward.discard(gradient.original)
        if upstream is None:
            return None, None, *gradient.without_upstream(needs)
        first_derivative_only("the head of a fused step")
        return None, None, *gradient.of_operands(upstream, needs)


def as_tensor(lazy: LazyLogits) -> Tensor:
    root = Root(lazy)
    x = Deferred(dense_view(root), lazy.dtype, lazy.device)
    if not lazy.requires_grad:
        return TensorLogits(x)
    return _Attach.apply(x, root.gradient, *lazy.call.operands.tensors)


def replace_lazy(output: Any, function: Callable[[Any], Any], kind: type = LazyLogits) -> Any:
    """A model's output, with `function` of each of its lazy logits. Its containers keep their types."""
    if isinstance(output, kind):
        return function(output)
    if isinstance(output, (tuple, list)):
        values = [replace_lazy(value, function, kind) for value in output]
        if any(new is not old for new, old in zip(values, output)):
            return type(output)(*values) if hasattr(output, "_fields") else type(output)(values)
    elif isinstance(output, (dict, MutableMapping)):
        for name, old in list(output.items()):
            if (new := replace_lazy(old, function, kind)) is not old:
                output[name] = new
    elif not isinstance(output, (Tensor, type)) and hasattr(output, "__dataclass_fields__"):
        for field in dataclasses.fields(output):
            old = getattr(output, field.name, None)
            if (new := replace_lazy(old, function, kind)) is not old:
                object.__setattr__(output, field.name, new)  # the dataclass may be frozen
    return output
