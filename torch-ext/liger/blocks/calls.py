"""The calls: those steps of a planned layer that run other code under ordinary autograd.

A call may be of a child module, of the attention function or of the KV cache. A plan holds no module and no
tensor, so a call gives its function and its arguments as `Ref`s, which are resolved each time the layer runs.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .stages import Values


class Ref:
    """A reference to a value: it says where to find that value in each run of the layer."""

    def get(self, layer: nn.Module, values: Values) -> Any:
        raise NotImplementedError

    def slots(self) -> tuple[int, ...]:
        """The slots that `get` reads."""
        return ()


@dataclass(frozen=True)
class Constant(Ref):
    """A value that was fixed when the layer was traced."""

    value: Any

    def get(self, layer: nn.Module, values: Values) -> Any:
        return self.value


@dataclass(frozen=True)
class Slot(Ref):
    """An argument of the layer, or the result of an earlier step."""

    slot: int

    def get(self, layer: nn.Module, values: Values) -> Any:
        return values[self.slot]

    def slots(self) -> tuple[int, ...]:
        return (self.slot,)


@dataclass(frozen=True)
class ResultItem(Slot):
    """An entry of the tuple that a call returned, such as attention's weights. None if that is too short."""

    index: int

    def get(self, layer: nn.Module, values: Values) -> Any:
        result = values[self.slot]
        return None if isinstance(result, Tensor) or self.index >= len(result) else result[self.index]


@dataclass(frozen=True)
class Method(Slot):
    """A method of the object in a slot, such as the KV cache's `update`."""

    name: str

    def get(self, layer: nn.Module, values: Values) -> Any:
        return getattr(values[self.slot], self.name)


@dataclass(frozen=True)
class LayerAttribute(Ref):
    """A child module, a parameter or a buffer, by its attribute path from the layer."""

    path: tuple[str, ...]

    def get(self, layer: nn.Module, values: Values) -> Any:
        value: Any = layer
        for name in self.path:
            value = getattr(value, name)
        return value


@dataclass(frozen=True)
class RegistryLookup(Ref):
    """`registry.method(*args)`, looked up in each run because the registered function may be replaced."""

    registry: Any
    method: str
    args: tuple[Any, ...]

    def get(self, layer: nn.Module, values: Values) -> Any:
        return getattr(self.registry, self.method)(*self.args)


@dataclass(frozen=True)
class TupleRef(Ref):
    """A tuple of values."""

    items: tuple[Ref, ...]

    def get(self, layer: nn.Module, values: Values) -> Any:
        return tuple([item.get(layer, values) for item in self.items])

    def slots(self) -> tuple[int, ...]:
        return tuple(slot for item in self.items for slot in item.slots())


@dataclass(frozen=True)
class DictRef(TupleRef):
    """A new dictionary, from `names` to `items`."""

    names: tuple[str, ...]

    def get(self, layer: nn.Module, values: Values) -> Any:
        return {name: item.get(layer, values) for name, item in zip(self.names, self.items)}


@dataclass(frozen=True)
class Call:
    """`function(*args, **kwargs)`."""

    function: Ref
    args: tuple[Ref, ...]
    kwargs: tuple[tuple[str, Ref], ...]
    result: int  # the slot for whatever the function returns
    tensors: tuple[int, ...]  # the slots for the result if it is a tensor, or else for its first entries

    @property
    def inputs(self) -> tuple[int, ...]:
        return TupleRef((self.function, *self.args, *(ref for _, ref in self.kwargs))).slots()

    @property
    def outputs(self) -> tuple[int, ...]:
        return (self.result, *self.tensors)

    def run(self, layer: nn.Module, values: Values) -> None:
        args = [ref.get(layer, values) for ref in self.args]
        kwargs = {name: ref.get(layer, values) for name, ref in self.kwargs}
        function = self.function.get(layer, values)
        result = values[self.result] = function(*args, **kwargs)
        if self.tensors and not isinstance(result, (Tensor, tuple, list)) and not hasattr(result, "to_tuple"):
            raise TypeError(
                f"liger's plan of {type(layer).__name__} got a {type(result).__name__} from its "
                f"{type(function).__name__}, expected tensors; apply with fusions=False to run without plans"
            )
        for index, slot in enumerate(self.tensors):
            values[slot] = result if isinstance(result, Tensor) else result[index]


@dataclass(frozen=True)
class AttentionCall(Call):
    """A call of transformers' attention function. The next step flattens the heads of its result."""

    head_size: int | None = None  # None unless q, k and v have the same


# Small functions that the tracer records as calls.


def as_tokens_of(x: Tensor, hidden: Tensor) -> Tensor:
    """Reshapes x to the batch and token dimensions of `hidden`, with all its features in the last."""
    return x.reshape(*hidden.shape[:-1], -1)


def shaped_as(x: Tensor, other: Tensor) -> Tensor:
    return x.reshape(other.shape)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


def as_if_in_place(method: str, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The result of the in-place `x.method_(...)`, computed out of place because a stage may have saved x."""
    return getattr(x, method)(*args, **kwargs).to(x.dtype)
