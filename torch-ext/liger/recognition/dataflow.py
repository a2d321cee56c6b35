"""Turns the tensor operations of a layer's `forward` into the steps of a plan, as they happen.

A plan numbers its values, and calls each number a *slot*. During the trace nothing is computed. The layer's
code gets stand-in tensors, each of which holds the *indices* of the elements that it stands for. So any chain
of views, reshapes and slices can simply be run: the indices in its result say which columns of which slot it
is, and how they are cut into heads.

`tracing.py` handles the calls of children, of attention and of the cache.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, cast

import torch
from torch import Tensor, nn

from ..blocks import calls
from ..blocks.calls import Call, Constant, Ref, Slot, TupleRef
from ..blocks.plan import Step
from ..blocks.stages import Add, FeatureLayout, Rearrange, Scale, Split, SplitPart, Values
from ..core.torch_private import has_saved_tensors_hooks
from .op_monitor import VIEW_OPS, NotRecognised, Operation, OpMonitor, TokenCount, flat_items, is_noop_dropout
from .signature import TensorArgument

#: Elementwise operations work on any shape, so a plan can replay them as calls.
_POINTWISE = frozenset("add sub mul div neg sigmoid tanh silu gelu relu clamp dropout".split())
_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}
#: Made-up sizes count up from here, to stand for those of a tensor whose shape is known only at run time.
_FIRST_MADE_UP_SIZE = 1013


class TracedValue(NamedTuple):
    """What a stand-in tensor stands for."""

    slot: int
    features: (
        FeatureLayout | None
    )  # None if the shape is known only at run time, as for a called child's result
    argument: TensorArgument | None = None  # its description, if it is an argument of the layer
    may_alias: int | None = None  # a slot that may be the same tensor, since a call may return its input
    copied_by: str | None = None  # "contiguous" or "clone", if the code has call a copy that no stage needs


@dataclass(frozen=True)
class _ContiguousSlot(Slot):
    """A slot that is made contiguous for a callee. Our stages take any strides, but other code may not."""

    def get(self, layer: nn.Module, values: Values) -> Tensor:
        return values[self.slot].contiguous()


class OpaqueArgument:
    """Stands in for an object that the layer may pass on to a call. Any other use of it ends the trace."""

    def __init__(self, ref: Ref, kind: type = object, **methods: Any) -> None:
        vars(self).update(methods, liger_ref=ref, liger_kind=kind)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance`
        return self.liger_kind

    def _refuse(self, *_: object) -> NoReturn:
        raise NotRecognised(f"it looks into an argument of the type {self.liger_kind.__name__}")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._refuse()

    __bool__ = __eq__ = __ne__ = __len__ = __iter__ = __getitem__ = __setitem__ = __contains__ = _refuse
    __setattr__ = __hash__ = __str__ = __format__ = _refuse


class UsesLayerIndex(BaseException):
    """Raised if the layer computes with its `layer_idx`. Its plan cannot be shared with other layers then."""


class AnyLayerIndex(OpaqueArgument):
    """Stands in for `layer_idx`, so that one plan serves all layers that only pass their index on."""

    def _refuse(self, *_: object) -> NoReturn:
        raise UsesLayerIndex

    __bool__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = __str__ = __format__ = _refuse
    __index__ = __int__ = __float__ = __neg__ = __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = _refuse
    __rmul__ = __mod__ = __floordiv__ = __truediv__ = __rtruediv__ = __and__ = __pow__ = __rpow__ = _refuse


class TakenForTuple(TypeError):
    """The layer's code has unpacked a child's result, so that child does not return a bare tensor."""


class _NotATuple(Tensor):
    """A stand-in that cannot be unpacked or indexed by an integer.

    A real tensor can, which would hide from the trace that the code expects a tuple from this child.
    """

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return Tensor.__torch_function__(function, (), args, kwargs)

    def __iter__(self) -> NoReturn:
        raise TakenForTuple("a tensor was taken for a tuple")

    __len__ = __iter__

    def __getitem__(self, index: Any) -> Any:
        return self.__iter__() if type(index) is int else super().__getitem__(index)


def _ambient_modes() -> tuple[object, ...]:
    """The state that a `with` block could change for a part of the layer, which a plan would not repeat."""
    attention = torch.backends.cuda
    return (
        [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")],
        has_saved_tensors_hooks(),
        (attention.flash_sdp_enabled(), attention.mem_efficient_sdp_enabled(), attention.cudnn_sdp_enabled()),
    )


class DataflowMonitor(OpMonitor):
    """Collects a plan's `steps`. `tokens` are the leading dimensions of the hidden states, in slot 0."""

    def __init__(self, tokens: tuple[int, ...], device: str) -> None:
        super().__init__({*tokens, math.prod(tokens)}, device)
        self.tokens = tokens
        self.steps: list[Step] = []
        self.members: dict[int, Ref] = {}  # the layer's children, parameters and buffers, by `id`
        self._slots = itertools.count()
        self._overwritten: set[int | None] = set()  # slots that an in-place operation may have changed
        self._made_up_shapes: dict[int, tuple[int, ...]] = {}  # by slot: see `_FIRST_MADE_UP_SIZE`
        self._ambient_modes = _ambient_modes()

    def check_modes(self) -> None:
        super().check_modes()
        if _ambient_modes() != self._ambient_modes:
            raise NotRecognised("it runs a part under another autocast, attention back end or saving hook")

    def new_slot(self) -> int:
        return next(self._slots)

    def _indices(self, sizes: tuple[int, ...]) -> Tensor:
        shape = (*self.tokens, *sizes)
        return torch.arange(math.prod(shape), dtype=torch.int32, device="cpu").view(shape)

    def stand_in(self, value: TracedValue) -> Tensor:
        """A stand-in for a whole slot whose features are known."""
        features = cast(FeatureLayout, value.features)
        indices = self._indices(features.sizes)
        return self.track(indices.transpose(1, 2) if features.heads_first else indices, value)

    def unshaped_stand_in(self, slot: int, like: Tensor, may_alias: int | None = None) -> Tensor:
        """A stand-in for a slot whose shape is known only at run time."""
        stand_in = torch.empty(like.shape, device="cpu").as_subclass(_NotATuple)
        return self.track(stand_in, TracedValue(slot, None, None, may_alias))

    def traced_value(self, tensor: Tensor) -> TracedValue:
        """What this stand-in stands for. Raises if it is no stand-in, or a stale one."""
        if not isinstance(tensor, Tensor):
            raise TypeError(f"got a {type(tensor).__name__}, expected a tensor")
        found = self.value_of(tensor)
        if not isinstance(found, TracedValue):
            raise NotRecognised("it computes with a tensor that is neither an argument nor a child's result")
        if found.slot in self._overwritten:
            raise NotRecognised("it reads a tensor that it may have changed in place")
        return found

    def materialise(self, tensor: Tensor, any_order: bool = False) -> TracedValue:
        """A slot that holds exactly this view, with any `Split` and `Rearrange` stages that it takes.

        With `any_order`, the slot has its heads after its tokens even if the view has them first. That suits
        a stage that works on each head by itself.
        """
        value, leading = self.traced_value(tensor), len(self.tokens)
        if value.features is None:
            return value
        width = math.prod(value.features.sizes)
        for heads_first in (False, True)[: 1 + (leading == 2 and tensor.dim() == 4)]:
            ordered = tensor.transpose(1, 2) if heads_first else tensor
            if ordered.shape[:leading] == self.tokens and ordered.dim() > leading and ordered.numel():
                rows = ordered.reshape(*self.tokens, -1)
                # The indices must be the same run of columns in every row of the slot.
                start = int(rows.flatten()[0])
                stop = start + rows.shape[-1]
                if stop <= width and torch.equal(rows, self._indices((width,))[..., start:stop]):
                    wanted = FeatureLayout(tuple(ordered.shape[leading:]), heads_first and not any_order)
                    return self._select_columns(value, start, stop, wanted)
        raise NotRecognised("it rearranges a tensor in a way that no stage has")

    def _select_columns(
        self, value: TracedValue, start: int, stop: int, wanted: FeatureLayout
    ) -> TracedValue:
        features = cast(FeatureLayout, value.features)
        if stop - start < (width := math.prod(features.sizes)):
            flat = self._rearranged(value, FeatureLayout((width,)))
            value = TracedValue(self.new_slot(), FeatureLayout((stop - start,)))
            self.steps.append(Split(flat.slot, width, (SplitPart(start, stop, value.slot),)))
        return self._rearranged(value, wanted)

    def _rearranged(self, value: TracedValue, wanted: FeatureLayout) -> TracedValue:
        if value.features is None or value.features == wanted:
            return value
        self.steps.append(Rearrange(value.slot, slot := self.new_slot(), value.features, wanted))
        return TracedValue(slot, wanted)

    def stand_in_like(self, slot: int, tensor: Tensor, placed: TracedValue) -> Tensor:
        """A stand-in for a new slot with the features of `placed`, and its heads where `tensor` has them."""
        if placed.features is None:
            return self.unshaped_stand_in(slot, tensor)
        result = self.stand_in(TracedValue(slot, placed.features))
        return (
            result
            if result.shape == tensor.shape
            else self.track(result.transpose(1, 2), self.traced_value(result))
        )

    def ref(self, value: Any) -> Ref:
        """The reference through which a call gets this argument at run time."""
        if type(value) in (OpaqueArgument, AnyLayerIndex):
            return value.liger_ref
        if id(value) in self.members:
            return self.members[id(value)]
        if isinstance(value, Tensor):
            found = self.value_of(value)
            return found if isinstance(found, Ref) else self._slot_for_callee(value)
        if type(value) is tuple:
            return TupleRef(tuple(map(self.ref, value)))
        if value is None or type(value) in (bool, int, float, str, torch.dtype):
            return Constant(value)
        if isinstance(value, TokenCount):
            raise NotRecognised("it depends on the number of tokens")
        raise NotRecognised(f"it passes on a {type(value).__name__}")

    def _slot_for_callee(self, tensor: Tensor) -> Slot:
        """The slot to pass to a call. A `clone` or `contiguous` that our stages skip is made for it."""
        value = self.traced_value(tensor)
        if value.copied_by == "clone":  # the callee may write into it, so the plan needs the copy too
            (slot,) = self.call(Constant(torch.clone), (OpaqueArgument(Slot(value.slot)),), {}).tensors
            self.track(tensor, value._replace(slot=slot, copied_by=None))
        dense = value.copied_by is not None and tensor.is_contiguous()
        return (_ContiguousSlot if dense else Slot)(self.materialise(tensor).slot)

    def call(self, function: Ref, args: Sequence[object], kwargs: dict[str, Any], tensors: int = 1) -> Call:
        """Append a call to the plan, with new slots for its result and for `tensors` tensors in that."""
        refs = tuple(map(self.ref, args)), tuple((name, self.ref(value)) for name, value in kwargs.items())
        call = Call(function, *refs, self.new_slot(), tuple(self.new_slot() for _ in range(tensors)))
        self.steps.append(call)
        return call

    def answer_query(self, query: Operation) -> Any:
        """Answer only what the signature or the plan fixes, so that the code cannot branch on the rest."""
        if query.name in ("device", "is_cuda", "is_cpu"):
            return super().answer_query(query)
        if id(query.args[0]) in self.members:
            raise NotRecognised(f"it asks for the {query.name} of a parameter")
        value = self.traced_value(query.args[0])
        if (argument := value.argument) is not None:
            rank, dtype, requires_grad = argument.rank, argument.dtype, argument.requires_grad
            known = {"dim": rank, "ndim": rank, "dtype": dtype, "requires_grad": requires_grad}
            if query.name in known:
                return known[query.name]
        if value.features is not None and query.name in ("shape", "size", "dim", "ndim", "numel"):
            return super().answer_query(query)
        if query.name == "shape":  # usable only in `view` or `reshape`, where `_reshape` recognises them
            first = _FIRST_MADE_UP_SIZE + sum(map(len, self._made_up_shapes.values()))
            sizes = tuple(range(first, first + query.args[0].dim()))
            return torch.Size(map(TokenCount, self._made_up_shapes.setdefault(value.slot, sizes)))
        raise NotRecognised(f"it asks for the {query.name} of a tensor, which only the run knows")

    def handle(self, operation: Operation) -> Any:
        """A residual add and a constant factor become stages. Other elementwise operations become calls."""
        name, operands = operation.name, operation.operands()
        if is_noop_dropout(operation):
            return operation.args[0]
        if name == "index":  # `__index__`: the code expected a tensor from a child, which returned a tuple
            raise TypeError("a tuple was multiplied by a tensor")
        if name == "to" or name in _CASTS:
            return self._cast(operation)
        if name in VIEW_OPS:
            return self._view(operation)
        if name not in _POINTWISE or "out" in operation.kwargs:
            raise NotRecognised(f"it computes something that no stage has ({name})")
        tensors = [t for t in operands if isinstance(t, Tensor) and id(t) not in self.members]
        if not tensors:
            raise NotRecognised("it computes with its own parameters")
        if operation.in_place:
            return self._in_place(operation)
        numbers = [n for n in operands if type(n) in (int, float)]
        if len(operands) == 2 and name == "add" and len(tensors) == 2:
            a, b = map(self.materialise, tensors)
            self.steps.append(Add(a.slot, b.slot, slot := self.new_slot()))
            return self.stand_in_like(
                slot, tensors[0], a if a.features == b.features else TracedValue(slot, None)
            )
        if len(operands) == 2 and name == "mul" and numbers:
            x = self.materialise(tensors[0], any_order=True)
            if numbers[0] == 1 and x.argument is None:  # such as Granite's default multiplier: needs no stage
                same = self.stand_in_like(x.slot, tensors[0], x)
                return self.track(same, self.traced_value(same)._replace(copied_by="clone"))
            self.steps.append(Scale(x.slot, slot := self.new_slot(), numbers[0]))
            return self.stand_in_like(slot, tensors[0], x)
        (slot,) = self.call(Constant(operation.function), operation.args, operation.kwargs).tensors
        return self._result_of_pointwise(slot, tensors, operands)

    def _result_of_pointwise(self, slot: int, tensors: list[Tensor], operands: list[Any]) -> Tensor:
        if sum(isinstance(t, Tensor) for t in operands) > 1:  # it may broadcast
            return self.unshaped_stand_in(slot, tensors[0])
        return self.result_like(slot, tensors[0])

    def result_like(self, slot: int, tensor: Tensor) -> Tensor:
        """A stand-in for the result of a call, which has the shape of its argument `tensor`."""
        if self.traced_value(tensor).features is None:
            return self.unshaped_stand_in(slot, tensor)
        heads_first = tensor.shape[: len(self.tokens)] != self.tokens
        sizes = (tensor.transpose(1, 2) if heads_first else tensor).shape[len(self.tokens) :]
        return self.stand_in(TracedValue(slot, FeatureLayout(tuple(sizes), heads_first)))

    def _in_place(self, operation: Operation) -> Tensor:
        """Plan an in-place operation out of place, which is right if nothing else sees the old tensor."""
        target = operation.args[0]
        value = self.traced_value(target)
        if value.argument is not None or value.may_alias == 0:
            raise NotRecognised("it changes its input in place")
        if (
            sum(isinstance(v, TracedValue) and v.slot == value.slot for v in self.alive()) > 1
            or "inplace" in operation.kwargs
        ):
            raise NotRecognised("it changes a tensor in place that has another view")
        arguments = (operation.name, *operation.args)
        (slot,) = self.call(Constant(calls.as_if_in_place), arguments, operation.kwargs).tensors
        self._overwritten |= {value.slot, value.may_alias}
        return self.track(target, value._replace(slot=slot, may_alias=None, copied_by=None))

    def _cast(self, operation: Operation) -> Tensor:
        x, *rest = operation.operands()
        self.traced_value(x)
        dtypes = (
            [_CASTS[operation.name]]
            if operation.name in _CASTS
            else [d for d in rest if isinstance(d, torch.dtype)]
        )
        if any(not isinstance(other, (torch.dtype, torch.device)) for other in rest):
            raise NotRecognised("it casts a tensor as another one")
        if not dtypes:  # only a move between devices, and all of a plan's tensors are on one
            return x
        (slot,) = self.call(Constant(calls.cast), (x, dtypes[0]), {}).tensors
        result = self.result_like(slot, x)
        return self.track(result, self.traced_value(result)._replace(may_alias=self.traced_value(x).slot))

    def _view(self, operation: Operation) -> Tensor:
        """Run a view on the indices. It adds no step until `materialise` needs its result."""
        x, name = operation.args[0], operation.name
        value = self.traced_value(x)
        dense = value._replace(copied_by=value.copied_by or "contiguous")
        if value.features is None:
            return self.track(x, dense) if name == "contiguous" else self._reshape(operation, value)
        if _dimensions_cut(operation) - {-1, x.dim() - 1} or any(
            isinstance(t, torch.dtype) for t in operation.args
        ):
            raise NotRecognised("it takes a part of the tokens or of the heads")
        result = operation.run()
        for view in flat_items(result):
            copies = name == "contiguous" or (view.is_contiguous() and not x.is_contiguous())
            self.track(view, dense if copies else value)
        return result

    def _reshape(self, operation: Operation, value: TracedValue) -> Tensor:
        """Reshape a tensor whose shape is known only at run time: to another tensor's shape, or by tokens."""
        x, *sizes = operation.operands()
        if operation.name in ("view", "reshape"):
            for slot, shape in self._made_up_shapes.items():
                if tuple(sizes) == shape:
                    call = self.call(Constant(calls.shaped_as), (x, OpaqueArgument(Slot(slot))), {})
                    return self.unshaped_stand_in(call.tensors[0], torch.empty((1,) * len(shape)), value.slot)
            if tuple(sizes[:-1]) == self.tokens:  # a -1 among these may stand for another number of tokens
                return self.unshaped_stand_in(self.as_tokens(value.slot), operation.run(), value.slot)
        raise NotRecognised("it rearranges a tensor whose shape only the run knows")

    def as_tokens(self, slot: int) -> int:
        """A slot with the same elements, as one row for each token of the hidden states."""
        call = Call(
            Constant(calls.as_tokens_of), (Slot(slot), Slot(0)), (), self.new_slot(), (self.new_slot(),)
        )
        self.steps.append(call)
        return call.tensors[0]


def _dimensions_cut(operation: Operation) -> set[int]:
    """The dimensions along which the operation slices or splits.

    This reads the arguments, not the result: a slice may keep all of the trace's few tokens, and still cut a
    real batch.
    """
    x, *rest = operation.args
    if operation.name == "getitem":
        index = list(rest[0]) if isinstance(rest[0], tuple) else rest
        if not all(part is Ellipsis or isinstance(part, slice) for part in index):
            return {0}  # an integer or a tensor as an index: treat it as a cut of the tokens
        if Ellipsis in index:
            at = index.index(Ellipsis)
            index[at : at + 1] = [slice(None)] * (x.dim() - len(index) + 1)
        return {dim for dim, part in enumerate(index) if part != slice(None)}
    if operation.name == "narrow" or "split" in operation.name or operation.name == "chunk":
        position = 0 if operation.name == "narrow" else 1
        return {operation.kwargs.get("dim", rest[position] if len(rest) > position else 0)}
    return set()
