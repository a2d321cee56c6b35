"""Tracks where each tensor of a recording came from, and writes values as expressions of the script.

Views are lazy. The script makes one only if a PyTorch op takes it or it is returned. A Triton kernel gets the
address of the view's base plus an offset.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, NamedTuple

from torch import SymInt, Tensor

from ..torch_private import untracked_view
from .scratch import Temporary
from .script import Script, Statement


class Unreplayable(Exception):
    """The function did something that a replay could not repeat. The message says what."""


class _Variable:
    """A variable of the script that holds a tensor: an input, an allocation or the result of an op."""

    __slots__ = ("address", "name", "offset", "size", "stride")

    def __init__(self, name: str, tensor: Tensor, address: str) -> None:
        self.name, self.address = name, address  # the variable with its data pointer, once there is one
        self.size, self.stride, self.offset = tensor.shape, tensor.stride(), tensor.storage_offset()


class _Origin(NamedTuple):
    tensor: weakref.ref[Tensor]  # shows whether the tensor's id has been reused since
    variable: _Variable
    is_view: bool  # whether the tensor is a view of the variable, and not the variable itself


class Expressions:
    """Keeps no tensor alive. Each method that takes `uses` appends the variables that its result reads."""

    def __init__(self, script: Script) -> None:
        self._script = script
        self._origins: dict[int, _Origin] = {}  # by the tensor's id
        self._views: dict[tuple[Any, ...], str] = {}  # the variables of the views that the script has made
        #: By variable, the allocations of which only the address has been used so far.
        self.temporaries: dict[str, Temporary] = {}

    def is_known(self, tensor: Tensor) -> bool:
        origin = self._origins.get(id(tensor))
        return origin is not None and origin.tensor() is tensor

    def define(self, tensor: Tensor, name: str, address: str = "") -> str:
        """Declares that the variable `name` holds `tensor`. Returns `name`."""
        self._origins[id(tensor)] = _Origin(weakref.ref(tensor), _Variable(name, tensor, address), False)
        return name

    def define_view(self, view: Tensor, base: Tensor) -> None:
        self._origins[id(view)] = _Origin(weakref.ref(view), self._origin(base).variable, True)

    def allocate(self, tensor: Tensor) -> None:
        """Adds the statement that allocates a tensor like this one."""
        script = self._script
        layout = map(script.constant, (tuple(tensor.shape), tensor.stride(), tensor.dtype))
        name = self.define(tensor, script.new_variable())
        self.temporaries[name] = Temporary(tensor.untyped_storage().nbytes(), f"{name}_address")
        script.statements.append(Statement(f"{name} = allocate({', '.join(layout)})", (), (name,), pure=True))

    def address(self, tensor: Tensor | None, uses: list[str]) -> str:
        """The expression for the tensor's data pointer."""
        if tensor is None or not tensor.numel():
            return "None" if tensor is None else "0"
        base = self._origin(tensor).variable
        if not base.address:
            base.address = f"{base.name}_address"
            self._script.statements.append(Statement(f"{base.address} = {base.name}.data_ptr()", [base.name]))
        uses.append(base.name)
        offset = (tensor.storage_offset() - base.offset) * tensor.itemsize
        return f"{base.address} + {self._script.constant(offset)}" if offset else base.address

    def value(self, value: Any, uses: list[str], tracked: bool = False) -> str:
        """The expression for an argument: a tensor, a list or tuple of them, a TMA descriptor or a constant.

        Set `tracked` for a tensor that is written to or may be returned. If it is a view, the script then
        makes one that autograd tracks, which is slower but shares its base's version counter.
        """
        constant = self._script.constant
        if value is None:
            return "None"
        if isinstance(value, Tensor):
            return self._tensor(value, uses, tracked)
        if isinstance(value, (list, tuple)) and _holds_tensor(value):
            entries = ", ".join([self.value(entry, uses, tracked) for entry in value])
            if hasattr(value, "_fields"):
                return f"{constant(type(value))}({entries})"
            return f"[{entries}]" if isinstance(value, list) else f"({entries},)"
        if _is_descriptor(value):
            fields = {name: field for name, field in vars(value).items() if name != "base"}
            make = constant(functools.partial(_new_descriptor, type(value), fields))
            return f"{make}({self._tensor(value.base, uses, False)})"
        return constant(value)

    def _origin(self, tensor: Tensor) -> _Origin:
        origin = self._origins.get(id(tensor))
        if origin is None or origin.tensor() is not tensor:
            raise Unreplayable("a tensor is neither an input nor made by an op")
        return origin

    def _tensor(self, tensor: Tensor, uses: list[str], tracked: bool) -> str:
        _, base, is_view = self._origin(tensor)
        name = base.name
        self.temporaries.pop(name, None)  # it needs a real tensor, so it cannot live in the scratch buffer
        if is_view:
            size, stride, offset = tuple(tensor.shape), tensor.stride(), tensor.storage_offset() - base.offset
            if tracked or offset or size != base.size or stride != base.stride:
                key = (name, size, stride, offset, tracked and id(tensor))
                if key not in self._views:
                    self._views[key] = self._make_view(name, size, stride, offset, tracked)
                name = self._views[key]
        elif tensor.shape != base.size:
            raise Unreplayable("an op has resized its output")
        uses.append(name)
        return name

    def _make_view(
        self, base: str, size: tuple[int, ...], stride: tuple[int, ...], offset: int | SymInt, tracked: bool
    ) -> str:
        constant, name = self._script.constant, self._script.new_variable()
        layout = f"{constant(size)}, {constant(stride)}"
        if not tracked:
            code = f"{constant(untracked_view)}({base}, {layout}, {constant(offset)})"
        elif offset:
            code = f"{base}.as_strided({layout}, {base}.storage_offset() + {constant(offset)})"
        else:
            code = f"{base}.as_strided({layout})"
        self._script.statements.append(Statement(f"{name} = {code}", (base,), (name,), pure=True))
        return name


def _is_descriptor(value: object) -> bool:
    """Whether this is one of Triton's TMA descriptors. Testing for their class would import Triton."""
    return isinstance(getattr(value, "base", None), Tensor)


def _new_descriptor(kind: type, fields: dict[str, Any], base: Tensor) -> object:
    """Skips the constructor, whose checks are most of its cost and have passed for a tensor like `base`."""
    descriptor: Any = object.__new__(kind)
    vars(descriptor).update(fields, base=base)
    return descriptor


def _holds_tensor(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return any(map(_holds_tensor, value))
    return isinstance(value, Tensor) or _is_descriptor(value)
