"""Turns the operations of a layer's `forward` into the steps of a plan, as they happen.

Nothing is computed. Each tensor here holds the *indices* of the elements that it stands for, so any chain of
views can simply be run. The result says which columns of which slot it is, and how they are cut into heads.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..blocks import calls
from ..blocks.calls import Call, Constant, Ref, Several, Slot
from ..blocks.plan import Step
from ..blocks.stages import Add, Columns, Features, Rearrange, Scale, Split, Values
from ..core.torch_private import saving_is_hooked
from .recorder import MOVES, Operation, Recorder, TokenCount, Unaccounted, is_idle_dropout, leaves

#: These work on each element by itself, whatever the shape, so a plan can make the same call.
_POINTWISE = frozenset("add sub mul div neg sigmoid tanh silu gelu relu clamp dropout".split())
_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}
_UNKNOWN_SIZE = 1013


class Value(NamedTuple):
    slot: int
    features: Features | None  # None if only the run knows its shape, as for the result of a child's call
    argument: tuple[Any, ...] | None = None  # its entry in the signature, if the layer was given it
    may_alias: int | None = None  # the slot that a child was given, and may have returned
    copied_by: str | None = None  # "contiguous" or "clone", if the code has made a copy that no stage needs


@dataclass(frozen=True)
class _Dense(Slot):
    """A stage takes any strides, but someone else's code may not."""

    def get(self, layer: nn.Module, values: Values) -> Any:
        return values[self.slot].contiguous()


class Opaque:
    """Stands in for an object that the layer may pass on, and nothing else."""

    def __init__(self, ref: Ref, kind: type = object, **methods: Any) -> None:
        vars(self).update(methods, liger_ref=ref, liger_kind=kind)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance`
        return self.liger_kind

    def _refuse(self, *_: Any) -> Any:
        raise Unaccounted(f"it looks into an argument of the type {self.liger_kind.__name__}")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._refuse()

    __bool__ = __eq__ = __ne__ = __len__ = __iter__ = __getitem__ = __setitem__ = __contains__ = _refuse
    __setattr__ = __hash__ = __str__ = __format__ = _refuse


class UsesLayerIndex(BaseException):
    """The layer computes with its index, so its plan is its own."""


class AnyIndex(Opaque):
    """Stands in for the layer's index, so that one plan serves all layers."""

    def _refuse(self, *_: Any) -> Any:
        raise UsesLayerIndex

    __bool__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = __str__ = __format__ = _refuse
    __index__ = __int__ = __float__ = __neg__ = __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = _refuse
    __rmul__ = __mod__ = __floordiv__ = __truediv__ = __rtruediv__ = __and__ = __pow__ = __rpow__ = _refuse


class TakenForTuple(TypeError):
    pass


class _NotATuple(Tensor):
    """A child's result. Code that unpacks or indexes it expects a tuple, and has to fail."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return Tensor.__torch_function__(function, (), args, kwargs)

    def __iter__(self) -> Any:
        raise TakenForTuple("a tensor was taken for a tuple")

    __len__ = __iter__

    def __getitem__(self, index: Any) -> Any:
        return self.__iter__() if type(index) is int else super().__getitem__(index)


def _modes() -> tuple[Any, ...]:
    """What a `with` statement could change for a part of the layer."""
    attention = torch.backends.cuda
    return (
        [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")],
        saving_is_hooked(),
        (attention.flash_sdp_enabled(), attention.mem_efficient_sdp_enabled(), attention.cudnn_sdp_enabled()),
    )


class Dataflow(Recorder):
    """`tokens` are the leading dimensions of the hidden states, which have slot 0."""

    def __init__(self, tokens: tuple[int, ...], device: str) -> None:
        super().__init__({*tokens, math.prod(tokens)}, device)
        self.tokens = tokens
        self.steps: list[Step] = []
        self.members: dict[int, Ref] = {}  # the layer's children, parameters and buffers, by `id`
        self._slots = itertools.count()
        self._overwritten: set[int | None] = set()
        self._made_up_shapes: dict[int, tuple[int, ...]] = {}  # for the slots of unknown shape that it asks
        self._modes = _modes()

    def check_modes(self) -> None:
        super().check_modes()
        if _modes() != self._modes:
            raise Unaccounted("it runs a part under another autocast, attention back end or saving hook")

    def new_slot(self) -> int:
        return next(self._slots)

    def _indices(self, sizes: tuple[int, ...]) -> Tensor:
        shape = (*self.tokens, *sizes)
        return torch.arange(math.prod(shape), dtype=torch.int32, device="cpu").view(shape)

    def tensor(self, value: Value) -> Tensor:
        """A stand-in for all of a slot whose features are known."""
        features: Any = value.features
        indices = self._indices(features.sizes)
        return self.track(indices.transpose(1, 2) if features.heads_first else indices, value)

    def unknown(self, slot: int, like: Tensor, may_alias: int | None = None) -> Tensor:
        stand_in = torch.empty(like.shape, device="cpu").as_subclass(_NotATuple)
        return self.track(stand_in, Value(slot, None, None, may_alias))

    def value(self, tensor: Any) -> Value:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"got a {type(tensor).__name__}, expected a tensor")
        found = self.value_of(tensor)
        if not isinstance(found, Value):
            raise Unaccounted("it computes with a tensor that is neither an argument nor a child's result")
        if found.slot in self._overwritten:
            raise Unaccounted("it reads a tensor that it may have changed in place")
        return found

    def place(self, tensor: Any, any_order: bool = False) -> Value:
        """A slot that holds exactly this tensor; with `any_order`, one with its heads after its tokens."""
        value, leading = self.value(tensor), len(self.tokens)
        if value.features is None:
            return value
        width = math.prod(value.features.sizes)
        for heads_first in (False, True)[: 1 + (leading == 2 and tensor.dim() == 4)]:
            ordered = tensor.transpose(1, 2) if heads_first else tensor
            if ordered.shape[:leading] == self.tokens and ordered.dim() > leading and ordered.numel():
                rows = ordered.reshape(*self.tokens, -1)
                start = int(rows.flatten()[0])
                stop = start + rows.shape[-1]
                if stop <= width and torch.equal(rows, self._indices((width,))[..., start:stop]):
                    wanted = Features(tuple(ordered.shape[leading:]), heads_first and not any_order)
                    return self._cut(value, start, stop, wanted)
        raise Unaccounted("it rearranges a tensor in a way that no stage has")

    def _cut(self, value: Value, start: int, stop: int, wanted: Features) -> Value:
        features: Any = value.features
        if stop - start < (width := math.prod(features.sizes)):
            flat = self._rearranged(value, Features((width,)))
            value = Value(self.new_slot(), Features((stop - start,)))
            self.steps.append(Split(flat.slot, width, (Columns(start, stop, value.slot),)))
        return self._rearranged(value, wanted)

    def _rearranged(self, value: Value, wanted: Features) -> Value:
        if value.features is None or value.features == wanted:
            return value
        self.steps.append(Rearrange(value.slot, slot := self.new_slot(), value.features, wanted))
        return Value(slot, wanted)

    def like(self, slot: int, tensor: Tensor, placed: Value) -> Tensor:
        """A stand-in for a new slot that is laid out as `placed`, arranged as `tensor` was."""
        if placed.features is None:
            return self.unknown(slot, tensor)
        result = self.tensor(Value(slot, placed.features))
        return (
            result if result.shape == tensor.shape else self.track(result.transpose(1, 2), self.value(result))
        )

    def ref(self, value: Any) -> Ref:
        """Where a call finds this argument."""
        if type(value) in (Opaque, AnyIndex):
            return value.liger_ref
        if id(value) in self.members:
            return self.members[id(value)]
        if isinstance(value, Tensor):
            found = self.value_of(value)
            return found if isinstance(found, Ref) else self._handed_out(value)
        if type(value) is tuple:
            return Several(tuple(map(self.ref, value)))
        if value is None or type(value) in (bool, int, float, str, torch.dtype):
            return Constant(value)
        if isinstance(value, TokenCount):
            raise Unaccounted("it depends on the number of tokens")
        raise Unaccounted(f"it passes on a {type(value).__name__}")

    def _handed_out(self, tensor: Tensor) -> Slot:
        """For someone else's code, which gets the copies that the layer has made."""
        value = self.value(tensor)
        if value.copied_by == "clone":  # it may be changed in place
            (slot,) = self.call(Constant(torch.clone), (Opaque(Slot(value.slot)),), {}).tensors
            self.track(tensor, value._replace(slot=slot, copied_by=None))
        dense = value.copied_by is not None and tensor.is_contiguous()
        return (_Dense if dense else Slot)(self.place(tensor).slot)

    def call(self, function: Ref, args: Any, kwargs: dict[str, Any], tensors: int = 1) -> Call:
        refs = tuple(map(self.ref, args)), tuple((name, self.ref(value)) for name, value in kwargs.items())
        made = Call(function, *refs, self.new_slot(), tuple(self.new_slot() for _ in range(tensors)))
        self.steps.append(made)
        return made

    def answer(self, question: Operation) -> Any:
        if question.name in ("device", "is_cuda", "is_cpu"):
            return super().answer(question)
        if id(question.args[0]) in self.members:
            raise Unaccounted(f"it asks for the {question.name} of a parameter")
        value = self.value(question.args[0])
        if value.argument is not None:
            _, rank, dtype, requires_grad = value.argument
            known = {"dim": rank, "ndim": rank, "dtype": dtype, "requires_grad": requires_grad}
            if question.name in known:
                return known[question.name]
        if value.features is not None and question.name in ("shape", "size", "dim", "ndim", "numel"):
            return super().answer(question)
        if question.name == "shape":  # good for nothing but `view`, since no other size is equal to these
            first = _UNKNOWN_SIZE + sum(map(len, self._made_up_shapes.values()))
            sizes = tuple(range(first, first + question.args[0].dim()))
            return torch.Size(map(TokenCount, self._made_up_shapes.setdefault(value.slot, sizes)))
        raise Unaccounted(f"it asks for the {question.name} of a tensor, which only the run knows")

    def step(self, operation: Operation) -> Any:
        name, operands = operation.name, operation.operands()
        if is_idle_dropout(operation):
            return operation.args[0]
        if name == "index":
            raise TypeError("a tuple was multiplied by a tensor")
        if name == "to" or name in _CASTS:
            return self._cast(operation)
        if name in MOVES:
            return self._move(operation)
        if name not in _POINTWISE or "out" in operation.kwargs:
            raise Unaccounted(f"it computes something that no stage has ({name})")
        tensors = [t for t in operands if isinstance(t, Tensor) and id(t) not in self.members]
        if not tensors:
            raise Unaccounted("it computes with its own parameters")
        if operation.in_place:
            return self._in_place(operation)
        numbers = [n for n in operands if type(n) in (int, float)]
        if len(operands) == 2 and name == "add" and len(tensors) == 2:
            a, b = map(self.place, tensors)
            self.steps.append(Add(a.slot, b.slot, slot := self.new_slot()))
            return self.like(slot, tensors[0], a if a.features == b.features else Value(slot, None))
        if len(operands) == 2 and name == "mul" and numbers:
            x = self.place(tensors[0], any_order=True)
            if numbers[0] == 1 and x.argument is None:  # as Granite's default multiplier
                same = self.like(x.slot, tensors[0], x)
                return self.track(same, self.value(same)._replace(copied_by="clone"))
            self.steps.append(Scale(x.slot, slot := self.new_slot(), numbers[0]))
            return self.like(slot, tensors[0], x)
        (slot,) = self.call(Constant(operation.function), operation.args, operation.kwargs).tensors
        return self._result_of_pointwise(slot, tensors, operands)

    def _result_of_pointwise(self, slot: int, tensors: list[Tensor], operands: list[Any]) -> Tensor:
        if sum(isinstance(t, Tensor) for t in operands) > 1:  # it may broadcast
            return self.unknown(slot, tensors[0])
        return self.shaped_as(slot, tensors[0])

    def shaped_as(self, slot: int, tensor: Tensor) -> Tensor:
        """A stand-in for a call's result that has the shape of this argument of the call."""
        if self.value(tensor).features is None:
            return self.unknown(slot, tensor)
        heads_first = tensor.shape[: len(self.tokens)] != self.tokens
        sizes = (tensor.transpose(1, 2) if heads_first else tensor).shape[len(self.tokens) :]
        return self.tensor(Value(slot, Features(tuple(sizes), heads_first)))

    def _in_place(self, operation: Operation) -> Tensor:
        target = operation.args[0]
        value = self.value(target)
        if value.argument is not None or value.may_alias == 0:
            raise Unaccounted("it changes its input in place")
        if (
            sum(isinstance(v, Value) and v.slot == value.slot for v in self.alive()) > 1
            or "inplace" in operation.kwargs
        ):
            raise Unaccounted("it changes a tensor in place that has another view")
        arguments = (operation.name, *operation.args)
        (slot,) = self.call(Constant(calls.as_if_in_place), arguments, operation.kwargs).tensors
        self._overwritten |= {value.slot, value.may_alias}
        return self.track(target, value._replace(slot=slot, may_alias=None, copied_by=None))

    def _cast(self, operation: Operation) -> Tensor:
        x, *rest = operation.operands()
        self.value(x)
        dtypes = (
            [_CASTS[operation.name]]
            if operation.name in _CASTS
            else [d for d in rest if isinstance(d, torch.dtype)]
        )
        if any(not isinstance(other, (torch.dtype, torch.device)) for other in rest):
            raise Unaccounted("it casts a tensor as another one")
        if not dtypes:  # to the device of another tensor: a plan has them all on one
            return x
        (slot,) = self.call(Constant(calls.cast), (x, dtypes[0]), {}).tensors
        result = self.shaped_as(slot, x)
        return self.track(result, self.value(result)._replace(may_alias=self.value(x).slot))

    def _move(self, operation: Operation) -> Any:
        x, name = operation.args[0], operation.name
        value = self.value(x)
        dense = value._replace(copied_by=value.copied_by or "contiguous")
        if value.features is None:
            return self.track(x, dense) if name == "contiguous" else self._reshape(operation, value)
        if _dimensions_cut(operation) - {-1, x.dim() - 1} or any(
            isinstance(t, torch.dtype) for t in operation.args
        ):
            raise Unaccounted("it takes a part of the tokens or of the heads")
        result = operation.run()
        for view in leaves(result):
            copies = name == "contiguous" or (view.is_contiguous() and not x.is_contiguous())
            self.track(view, dense if copies else value)
        return result

    def _reshape(self, operation: Operation, value: Value) -> Tensor:
        """Of a tensor whose shape only the run knows."""
        x, *sizes = operation.operands()
        if operation.name in ("view", "reshape"):
            for slot, shape in self._made_up_shapes.items():
                if tuple(sizes) == shape:
                    made = self.call(Constant(calls.shaped_as), (x, Opaque(Slot(slot))), {})
                    return self.unknown(made.tensors[0], torch.empty((1,) * len(shape)), value.slot)
            if tuple(sizes[:-1]) == self.tokens:  # a -1 among these may stand for another number of tokens
                return self.unknown(self.as_tokens(value.slot), operation.run(), value.slot)
        raise Unaccounted("it rearranges a tensor whose shape only the run knows")

    def as_tokens(self, slot: int) -> int:
        """A slot with the same elements, as one row for each token of the hidden states."""
        made = Call(
            Constant(calls.as_tokens_of), (Slot(slot), Slot(0)), (), self.new_slot(), (self.new_slot(),)
        )
        self.steps.append(made)
        return made.tensors[0]


def _dimensions_cut(operation: Operation) -> set[int]:
    """A slice may take everything from our few tokens, and still not from a real batch."""
    x, *rest = operation.args
    if operation.name == "getitem":
        index = list(rest[0]) if isinstance(rest[0], tuple) else rest
        if not all(part is Ellipsis or isinstance(part, slice) for part in index):
            return {0}
        if Ellipsis in index:
            at = index.index(Ellipsis)
            index[at : at + 1] = [slice(None)] * (x.dim() - len(index) + 1)
        return {dim for dim, part in enumerate(index) if part != slice(None)}
    if operation.name == "narrow" or "split" in operation.name or operation.name == "chunk":
        position = 0 if operation.name == "narrow" else 1
        return {operation.kwargs.get("dim", rest[position] if len(rest) > position else 0)}
    return set()
