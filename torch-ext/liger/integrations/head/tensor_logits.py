"""`TensorLogits`: lazy logits as a tensor subclass. Libraries pad and gather only outputs that are tensors.

The tensor has the logits' place in the autograd graph from the start, and gets its values below autograd, in
`__torch_dispatch__`, at its first read. So grad modes, views, checkpoints and `autograd.Function`s treat it
like any other tensor.

`__torch_function__` sorts each function into one of three cases. A cross entropy is fused
(`fused_losses.py`). While a loss may still come, the views, casts and scales that usually precede one are
deferred (`deferred_ops.py`), and return `TensorLogits` again. Anything else materializes the values.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import threading
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ...core import torch_private
from ...core.autograd import first_derivative_only
from ..accelerate_private import CONVERTS_OUTPUTS
from . import deferred_ops, fused_losses
from .deferred_graph import FusibleForm, HeadGradient, HeadNode, LogitsNode, StridedView, dense_view
from .deferred_ops import DeferredTensor
from .lazy_logits import LazyLogits, calling_module, refuse_gradient_of_logits

_NO_MEMORY = "The logits of a fused step have no memory of their own. Pass logits[...] instead."

#: The functions and methods that may be deferred. `clone` is not one: users call it to keep the values.
_DEFERRABLE = frozenset(
    "view view_as reshape reshape_as contiguous flatten unflatten squeeze unsqueeze transpose permute "
    "movedim swapaxes __getitem__ narrow select split chunk unbind stack cat concat float to type_as tanh "
    "log_softmax mul mul_ __mul__ __rmul__ __imul__ div div_ __truediv__ __itruediv__ __idiv__ neg __neg__ "
    "add add_ __add__ __radd__ __iadd__".split()
)
#: These read no values. `__get__` is how properties such as `shape` arrive.
_METADATA_ONLY = frozenset(
    "__get__ __len__ size dim numel stride storage_offset element_size get_device is_contiguous "
    "is_floating_point is_complex is_inference register_hook retain_grad".split()
)
#: These read only the dtype and the device.
_FACTORIES = frozenset("new_empty new_full new_ones new_tensor new_zeros".split())
#: These act on the tensor's own place in the autograd graph, so a view cannot take its place.
_AUTOGRAD_FUNCTIONS = ("grad", "backward", "detach_", "requires_grad_", "__set__")


class _DeferralScope(threading.local):
    defers = False  # whether `__torch_dispatch__` may defer the ATen ops that reach it now


_scope = _DeferralScope()


@contextlib.contextmanager
def _deferral() -> Iterator[None]:
    """Inside, functions skip `__torch_function__`, and `__torch_dispatch__` defers what it can."""
    before, _scope.defers = _scope.defers, True
    try:
        with torch_private.without_torch_function():
            yield
    finally:
        _scope.defers = before


class _LazyStorage:
    """What a tensor shares with its views. A deferred in-place op gives all of them a new node."""

    def __init__(self, node: LogitsNode) -> None:
        self.node = node
        self.writes = 0  # the deferred in-place ops, each of which has bumped the version counter
        for call in node.calls:
            call.tracker.on_lazy_storage(self)


class TensorLogits(Tensor):
    """A wrapper subclass without memory. Its values are a strided view of `shared.node`."""

    shared: _LazyStorage
    #: Applies this tensor's shape, strides and offset to a node, which is always `shared.node`.
    view_into: Callable[[LogitsNode], StridedView]
    #: Whether only deferred ops lie between it and the head in the autograd graph. A `detach` ends that.
    is_deferred_chain: bool

    def __new__(
        cls, x: DeferredTensor, shared: _LazyStorage | None = None, is_deferred_chain: bool = True
    ) -> TensorLogits:
        layout = x.view.layout
        logits = torch_private.tensor_without_memory(cls, *layout, x.dtype, x.device, _NO_MEMORY)
        logits.shared, logits.is_deferred_chain = shared or _LazyStorage(x.view.node), is_deferred_chain
        logits.view_into = lambda node: StridedView(node, *layout)
        return logits

    def deferred(self) -> DeferredTensor:
        with torch_private.without_torch_function():
            return DeferredTensor(self.view_into(self.shared.node), self.dtype, self.device)

    def is_unread(self) -> bool:
        """Whether it is still lazy: not materialized, not written to, and not cut from the autograd graph."""
        node = self.shared.node
        with _deferral():  # after an in-place op, reading a view's `grad_fn` replays the view
            attached = self.grad_fn is not None or not (
                self.requires_grad or any(call.requires_grad for call in node.calls)
            )
            unwritten = torch_private.version_if_known(self) in (None, self.shared.writes)
        return self.is_deferred_chain and attached and unwritten and node.is_unread()

    def fusible_form(self, dim: int = -1) -> FusibleForm | None:
        """How a fused head can produce these logits, with the classes along `dim`; None if it cannot."""
        form = self.deferred().view.fusible_form(dim) if self.is_unread() else None
        return None if form is None or form.scale_and_softcap() is None else form

    def _request_gradient(self, name: str) -> None:
        """Someone wants this tensor's gradient. Forbid fusing from now on, or raise if it is too late."""
        if any(call.fused for call in self.shared.node.calls):
            refuse_gradient_of_logits(name)
        self.shared.node.wants_gradient = True

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        # FSDP and DeepSpeed hook every output, the loss too, only to learn when backward starts.
        if self.requires_grad and not calling_module().startswith(("torch.distributed.", "deepspeed.")):
            self._request_gradient("register_hook")
        return super().register_hook(hook)

    def retain_grad(self) -> None:
        self._request_gradient("retain_grad")
        super().retain_grad()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self[...], memo)

    @classmethod
    @torch_private.never_compiled
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in _METADATA_ONLY:
            with torch_private.without_torch_function():
                return function(*args, **kwargs)
        if name in _FACTORIES and isinstance(args[0], cls):
            return function(torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs)
        if function in (torch.autograd.grad, torch.autograd.backward):
            for x in args[1] if function is torch.autograd.grad else kwargs.get("inputs") or ():
                if isinstance(x, cls):
                    x._request_gradient(f"torch.autograd.{name}")
        if function == Tensor.data.__set__:  # type: ignore[attr-defined]
            raise RuntimeError(_NO_MEMORY)
        no_other_subclass = all(kind in (cls, Tensor) for kind in types)
        if no_other_subclass and (loss := fused_losses.try_fused(function, args, kwargs)) is not None:
            return loss
        if no_other_subclass and _can_defer(name, args, kwargs):
            return _call_deferred(function, args, kwargs)
        # Under saved-tensor hooks the op must save a real tensor: an offloader would read its storage.
        hooked = torch_private.has_saved_tensors_hooks() and name not in _AUTOGRAD_FUNCTIONS
        if function in _BYPASS_DISPATCHER or hooked or not no_other_subclass:
            args, kwargs = torch_private.map_instances(cls, _plain_view, (args, kwargs))
            return function(*args, **kwargs)
        with torch_private.without_torch_function():
            return function(*args, **kwargs)

    @classmethod
    @torch_private.never_compiled
    def __torch_dispatch__(
        cls, function: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in function.tags and isinstance(args[0], cls):
            raise RuntimeError(
                f"{function} cannot reshape the logits of a fused step. Call it on logits[...]."
            )
        if function is torch.ops.aten.detach.default and (_scope.defers or torch_private.in_backward()):
            return TensorLogits(args[0].deferred(), args[0].shared, False)  # autograd saves or unpacks it
        if _scope.defers and (result := _deferred_result(function, args, kwargs)) is not None:
            return result
        args, kwargs = torch_private.map_instances(cls, _values, (args, kwargs))
        return function(*args, **kwargs)


#: These read a tensor's memory without `__torch_dispatch__`, so they get a plain view of the values.
_BYPASS_DISPATCHER = {
    *(
        getattr(Tensor, name)
        for name in "data_ptr untyped_storage storage numpy tolist share_memory_ is_shared apply_ "
        "__array__ __dlpack__ __reduce_ex__ __repr__ __format__".split()
    ),
    Tensor.__cuda_array_interface__.__get__,
}


def _values(logits: TensorLogits) -> Tensor:
    """Materialize the values, below autograd."""
    view = logits.deferred().view
    return view.of(view.node.read())


def _plain_view(logits: TensorLogits) -> Tensor:
    """Materialize the values, as a plain tensor that autograd connects to `logits`."""
    with torch_private.without_torch_function():
        return logits[...]


def _writes_to_other_tensor(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    return kwargs.get("out") is not None or (in_place and not isinstance(args[0], TensorLogits))


def _can_defer(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether to defer this call of a function, which is right only while a loss may still come.

    Otherwise the caller is making a copy to keep, and that has to be computed before the weight changes.
    """
    if name not in _DEFERRABLE and name != "clone":
        return False
    given = [*args[0], *args[1:]] if args and isinstance(args[0], (list, tuple)) else args
    logits = [x for x in (*given, *kwargs.values()) if isinstance(x, TensorLogits)]
    if not logits or not all(x.is_unread() for x in logits) or _writes_to_other_tensor(name, args, kwargs):
        return False
    if name == "clone":
        return calling_module() == "torch.nn.parallel.distributed"  # DDP clones every output
    calls = [call for x in logits for call in x.shared.node.calls]
    if not all(call.in_same_modes() for call in calls) or (name == "__getitem__" and args[1] is ...):
        return False
    if name in ("to", "float") and calling_module() == CONVERTS_OUTPUTS:  # accelerate converts every output
        return True
    to_host = name == "to" and any(
        str(value) == "cpu" for value in (*args[1:], *kwargs.values()) if not torch.is_tensor(value)
    )
    return all(call.tracker.awaits_loss and not (to_host and call.forward_ended) for call in calls)


def _call_deferred(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call `function` under autograd as usual, but with its ATen ops deferred."""
    if function.__name__.strip("_") in (
        "add",
        "radd",
        "iadd",
    ):  # a bias may change before the logits are read
        args, kwargs = torch_private.map_instances(Tensor, _copy_if_vector, (args, kwargs))
    with _deferral(), torch_private.outside_checkpoints():
        return function(*args, **kwargs)


def _copy_if_vector(x: Tensor) -> Tensor:
    is_vector = type(x) in (Tensor, torch.nn.Parameter) and x.dim() > 0 and x.numel() == x.shape[-1]
    return x.clone() if is_vector else x


def _deferred_result(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The lazy result of an ATen op, or None if the op has to run now."""
    # A composite op reaches this point undecomposed only in inference mode.
    if (result := function.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    name, first = function.overloadpacket.__name__, args[0]
    if function.is_view or name == "_unsafe_view":
        x = first.deferred()
        found = function(x.meta(), *args[1:], **kwargs)
        metas = found if isinstance(found, list) else [found]
        if any(meta.dtype != x.dtype for meta in metas):
            return None
        views = [TensorLogits(deferred_ops.viewed(x, meta), first.shared) for meta in metas]
        return views if metas is found else views[0]

    described = torch_private.map_instances(TensorLogits, TensorLogits.deferred, args)
    if not name.endswith("_"):
        result = deferred_ops.result_of(name, described, kwargs)
        return result and TensorLogits(result)
    x = described[0]  # an in-place op, which can be deferred only on a whole node
    if not isinstance(x, DeferredTensor) or x.view != dense_view(x.view.node):
        return None
    result = deferred_ops.result_of(name[:-1], described, kwargs)
    if result is None or result.dtype != x.dtype or result.view.layout != x.view.layout:
        return None
    first.shared.node, first.shared.writes = result.view.node, first.shared.writes + 1
    return first


class _AttachToGraph(torch.autograd.Function):
    """Connects `TensorLogits` to the head's operands in the autograd graph, without computing them."""

    @staticmethod
    def forward(ctx: Any, x: DeferredTensor, gradient: HeadGradient, *operands: Tensor | None) -> Tensor:
        ctx.gradient = gradient
        ctx.set_materialize_grads(False)
        return TensorLogits(x)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        gradient, needs = ctx.gradient, ctx.needs_input_grad[2:]
        if gradient is None:
            raise RuntimeError("Trying to backward through the head a second time: pass retain_graph=True.")
        if not torch_private.retains_graph():  # free the operands: whoever keeps the loss keeps this node
            ctx.gradient = None
            gradient.call.tracker.on_graph_freed()
        if upstream is None:
            return None, None, *gradient.backward_without_gradient(needs)
        first_derivative_only("the head of a fused step")
        return None, None, *gradient.backward(upstream, needs)


def as_tensor(lazy: LazyLogits) -> Tensor:
    """Wrap `LazyLogits` in a `TensorLogits`."""
    root = HeadNode(lazy)
    x = DeferredTensor(dense_view(root), lazy.dtype, lazy.device)
    if not lazy.requires_grad:
        return TensorLogits(x)
    return _AttachToGraph.apply(x, root.gradient, *lazy.call.operands.tensors)


def replace_lazy(output: Any, function: Callable[[Any], Any], kind: type = LazyLogits) -> Any:
    """Apply `function` to each instance of `kind` in a model's output. Containers keep their types.

    Mappings and dataclasses are changed in place.
    """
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
