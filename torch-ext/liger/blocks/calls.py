"""The steps of a planned layer that are someone else's code, under autograd: a child, attention, a cache."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from .stages import Values


class Ref:
    """Says where an argument comes from in each call of the layer."""

    def get(self, layer: nn.Module, values: Values) -> Any:
        raise NotImplementedError

    def slots(self) -> tuple[int, ...]:
        return ()


@dataclass(frozen=True)
class Constant(Ref):
    value: Any

    def get(self, layer: nn.Module, values: Values) -> Any:
        return self.value


@dataclass(frozen=True)
class Slot(Ref):
    slot: int

    def get(self, layer: nn.Module, values: Values) -> Any:
        return values[self.slot]

    def slots(self) -> tuple[int, ...]:
        return (self.slot,)


@dataclass(frozen=True)
class Item(Slot):
    """A further result of a call, such as attention's weights. It is None if the call returned fewer."""

    index: int

    def get(self, layer: nn.Module, values: Values) -> Any:
        result = values[self.slot]
        return None if isinstance(result, Tensor) or self.index >= len(result) else result[self.index]


@dataclass(frozen=True)
class Method(Slot):
    name: str

    def get(self, layer: nn.Module, values: Values) -> Any:
        return getattr(values[self.slot], self.name)


@dataclass(frozen=True)
class Member(Ref):
    """A child, a parameter or a buffer of the layer."""

    path: tuple[str, ...]

    def get(self, layer: nn.Module, values: Values) -> Any:
        found: Any = layer
        for name in self.path:
            found = getattr(found, name)
        return found


@dataclass(frozen=True)
class Lookup(Ref):
    """A function from a registry, which may hold another one tomorrow."""

    registry: Any
    method: str
    args: tuple[Any, ...]

    def get(self, layer: nn.Module, values: Values) -> Any:
        return getattr(self.registry, self.method)(*self.args)


@dataclass(frozen=True)
class Several(Ref):
    items: tuple[Ref, ...]

    def get(self, layer: nn.Module, values: Values) -> Any:
        return tuple([item.get(layer, values) for item in self.items])

    def slots(self) -> tuple[int, ...]:
        return tuple(slot for item in self.items for slot in item.slots())


@dataclass(frozen=True)
class Named(Several):
    """A new dictionary."""

    names: tuple[str, ...]

    def get(self, layer: nn.Module, values: Values) -> Any:
        return {name: item.get(layer, values) for name, item in zip(self.names, self.items)}


@dataclass(frozen=True)
class Call:
    function: Ref
    args: tuple[Ref, ...]
    kwargs: tuple[tuple[str, Ref], ...]
    result: int
    tensors: tuple[int, ...]  # the slots of the result itself if it is a tensor, or of its first items

    @property
    def inputs(self) -> tuple[int, ...]:
        return Several((self.function, *self.args, *(ref for _, ref in self.kwargs))).slots()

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
    """Of the function of transformers' chosen back end. The step after it makes rows of its result."""

    head_size: int | None = None  # if the queries, the keys and the values have the same


def as_tokens_of(x: Tensor, hidden: Tensor) -> Tensor:
    return x.reshape(*hidden.shape[:-1], -1)


def shaped_as(x: Tensor, other: Tensor) -> Tensor:
    return x.reshape(other.shape)


def cast(x: Tensor, dtype: Any) -> Tensor:
    return x.to(dtype)


def as_if_in_place(method: str, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """What `x.method_(...)` would leave in x, which a stage may have saved."""
    return getattr(x, method)(*args, **kwargs).to(x.dtype)
