"""Collects what a `forward` depends on, so that a later call can tell quickly that nothing has changed.

Starting from the function, the walk follows each name in its code: to globals, closures, methods, children
and settings. That finds more than one call reads, which costs only a needless second look after a change.
"""

from __future__ import annotations

import collections
import contextvars
import enum
import functools
import operator
import random
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from itertools import repeat
from numbers import Number
from types import BuiltinFunctionType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..core.torch_private import buffers_of, children_of, parameters_of

ABSENT = object()
_PLAIN_VALUES = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, CodeType)
#: These change in the normal course of training. Recognition covers each of their values.
_MODES = frozenset(("training", "gradient_checkpointing", "_gradient_checkpointing_func"))
#: Code that computes nothing of the model's own. It is checked by identity, and not looked into.
_LIBRARIES = frozenset(
    (*sys.stdlib_module_names, "torch", "triton", "numpy", "kernels", "transformers", __name__.split(".")[0])
)
#: The parts of those libraries that models are made of, such as `nn.GELU`, whose forward reads a setting.
_MODEL_CODE = re.compile(
    r"torch\.nn\.modules\.(?!module$)"
    r"|transformers\.(models\.|activations|modeling_layers|configuration_utils|pytorch_utils|loss\.|integrations\.moe)"
)
_MOST_ITEMS = 64
#: Methods of an object that code runs without naming them.
_UNNAMED = "__call__ __getitem__ __contains__ __bool__ __float__ __int__ __mul__ __rmul__".split()
_DRAWS = "it can draw Python's or NumPy's random numbers"
#: The one setting in which the layers of a model differ. Most only pass it on, to the cache.
LAYER_INDEX = "layer_idx"


@functools.cache
def _is_library(python_module: str | None) -> bool:
    return str(python_module).split(".")[0] in _LIBRARIES and not _MODEL_CODE.match(str(python_module))


@functools.lru_cache(4096)
def names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that the code names, also as strings, as for `getattr`."""
    strings = (c for c in code.co_consts if isinstance(c, str) and c.isidentifier())
    inner = (names_in(c) for c in code.co_consts if isinstance(c, CodeType))
    return frozenset(code.co_names).union(strings, *inner)


def shape_of(parameter: Tensor) -> tuple[int, ...]:
    """ZeRO-3 leaves a parameter empty, and keeps its shape beside it."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


class Identity:
    """An object as a part of a key, which does not keep it alive if it can help it."""

    def __init__(self, value: Any) -> None:
        self._id = id(value)
        self._get: Callable[[], Any] = weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self._id == other._id and self._get() is other._get()


class _Lookups:
    """Values that were found in one way, as parallel lists over which `map` runs without the interpreter."""

    def __init__(self, find: Callable[..., Any], *default: Any) -> None:
        self.find, self.default = find, [repeat(value) for value in default]
        self.owners: list[Any] = []
        self.keys: list[Any] = []
        self.values: list[Any] = []

    def add(self, owner: Any, key: Any) -> Any:
        self.owners.append(owner)
        self.keys.append(key)
        self.values.append(self.find(owner, key, *map(next, self.default)))
        return self.values[-1]

    def now(self) -> Iterable[Any]:
        return map(self.find, self.owners, self.keys, *self.default)


class Guard:
    """What `methods` of `root`, or `root` itself if it is a function, can reach.

    `follows` says by its path whether a child's `forward` belongs to that; any other child is only called.
    Without `settings`, the attributes of `root` are left out.
    """

    def __init__(
        self,
        root: Any,
        methods: Iterable[str] = ("forward",),
        follows: Callable[[str], bool] = lambda path: True,
        settings: bool = True,
    ) -> None:
        self.names = set(methods)
        self.followed: list[nn.Module] = []  # the children whose `forward` was followed
        self.unseen: str | None = None  # what the code can reach that no check or probe would see
        self._attributes = _Lookups(getattr, ABSENT)
        self._entries = _Lookups(dict.get, ABSENT)
        self._items = _Lookups(operator.getitem)
        self._members = _Lookups(operator.contains)
        self._containers: list[Any] = []
        self._lengths: list[int] = []
        self._key: list[Any] = []
        self._strings: set[str] = set()  # the names that stand in the code as strings
        self._seen: dict[int, Any] = {}
        self._scans: list[tuple[Callable[[str], None], set[str]]] = []

        if not isinstance(root, nn.Module):
            self._value(root)
        elif settings:
            self._module(root, "", follows)
        else:
            for name in methods:
                self._value(self._attributes.add(self._attributes.add(root, "__class__"), name))
        # Each function that is found brings names, under which the objects so far may hold more.
        while any(self.names - done for _, done in self._scans):
            for scan, done in self._scans:
                for name in sorted(self.names - done):
                    done.add(name)
                    if name not in _MODES and not name.startswith("__"):
                        scan(name)
        #: Equal for code and settings that are alike. It holds no module and no tensor.
        self.key = tuple(self._key)
        #: The same, but for the layer's index.
        self.key_of_any_layer = tuple(
            part
            for before, part in zip((None, *self.key), self.key)
            if not (before == LAYER_INDEX and type(part) is tuple and part[0] is int)
        )
        del self._strings, self._seen, self._scans, self._key

    def holds(self) -> bool:
        attributes, entries, items = self._attributes, self._entries, self._items
        return (
            all(map(operator.is_, attributes.now(), attributes.values))
            and all(map(operator.is_, entries.now(), entries.values))
            and list(map(len, self._containers)) == self._lengths
            and all(map(operator.is_, items.now(), items.values))
            and all(self._members.now())
        )

    def tables(self) -> list[dict[Any, Any]]:
        """With the next two, all that it checks, for a `Watch`."""
        return [*self._entries.owners, *(c for c in self._containers if isinstance(c, dict))]

    def attributes(self) -> list[tuple[Any, str]]:
        return list(zip(self._attributes.owners, self._attributes.keys))

    def sequences(self) -> list[Any]:
        return [container for container in self._containers if not isinstance(container, dict)]

    def restore(self) -> None:
        """Take back what a probe has written, such as a value that it appended to a list of the user's."""
        for container, length in zip(self._containers, self._lengths):
            while len(container) > length and not isinstance(container, set):
                container.popitem() if isinstance(container, dict) else container.pop()
        for lookups, put, remove in (
            (self._attributes, setattr, delattr),
            (self._entries, operator.setitem, operator.delitem),
        ):
            for owner, key, before, now in zip(
                lookups.owners, lookups.keys, lookups.values, list(lookups.now())
            ):
                if now is not before:
                    remove(owner, key) if before is ABSENT else put(owner, key, before)
        for owner, index, before in zip(self._items.owners, self._items.keys, self._items.values):
            if index < len(owner):
                owner[index] = before

    def _value(self, value: Any, names: Iterable[str] = ()) -> None:
        """`names` are those that may be looked up in it, if it is a Python module."""
        if value is ABSENT or type(value) in _PLAIN_VALUES or isinstance(value, (Number, str, range)):
            self._key.append((type(value), value))
        elif isinstance(value, ModuleType):
            self._python_module(value, names)
        elif isinstance(value, (Tensor, BuiltinFunctionType)):
            if isinstance(getattr(value, "__self__", None), random.Random):
                self.unseen = _DRAWS
            self._key.append(getattr(value, "__qualname__", Tensor))
        elif id(value) in self._seen:
            self._key.append(self._seen[id(value)][0])
        else:
            self._seen[id(value)] = len(self._seen), value
            self._key.append(value if isinstance(value, type) else type(value))
            self._look_into(value)

    def _look_into(self, value: Any) -> None:
        home = type(value).__module__
        if isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, (MethodType, functools.partial, property)):
            for name in ("__func__", "__self__", "func", "args", "keywords", "fget"):
                self._value(getattr(value, name, None))
        elif isinstance(value, nn.Module):
            self._module(value, None, lambda path: True)
        elif isinstance(value, (tuple, frozenset)):
            for item in value:
                self._value(item)
        elif isinstance(value, (list, dict, set, collections.deque)):
            self._container(value)
        elif isinstance(value, type):
            self._class(value)
        elif isinstance(value, random.Random) or home.startswith("numpy.random"):
            self.unseen = _DRAWS
        elif isinstance(value, (threading.local, contextvars.ContextVar)):
            self.unseen = "it can read a thread-local or a context variable"
        elif isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ())):
            self.unseen = "it can read a NumPy array"
        elif home in ("types", "argparse", "enum") or not _is_library(home):
            self._object(value)
        else:
            self._key.append(Identity(value))

    def _object(self, value: Any) -> None:
        cls, state = self._attributes.add(value, "__class__"), getattr(value, "__dict__", None)
        self._value(cls)
        if (
            isinstance(value, enum.Enum)
            or hasattr(cls, "__getattr__")
            or not (state or hasattr(cls, "__slots__"))
        ):
            self._key.append(Identity(value))  # no name leads to what it holds
        for name in _UNNAMED:
            if isinstance(getattr(cls, name, None), FunctionType):
                self._value(self._attributes.add(cls, name))

        def scan(name: str) -> None:
            if isinstance(getattr(cls, name, None), MemberDescriptorType):
                self._named(name, self._attributes.add(value, name))
            elif isinstance(state, dict) and (name in state or self._may_come(cls, name)):
                self._named(name, self._entries.add(state, name))

        self._scan(scan)

    def _may_come(self, cls: type, name: str) -> bool:
        """Whether it counts that an instance lacks it: `getattr` finds it later, or it hides the class's."""
        return name in self._strings or hasattr(cls, name)

    def _scan(self, scan: Callable[[str], None]) -> None:
        self._scans.append((scan, set()))

    def _named(self, name: str, value: Any) -> None:
        self._key.append(name)
        self._value(value)

    def _sized(self, container: Any) -> None:
        self._containers.append(container)
        self._lengths.append(len(container))
        self._key.append(len(container))

    def _container(self, container: Any) -> None:
        self._sized(container)
        if isinstance(container, dict):
            for key in list(container)[:_MOST_ITEMS]:
                self._named(repr(key), self._entries.add(container, key))
        elif isinstance(container, set):
            for member in list(container)[:_MOST_ITEMS]:
                self._members.add(container, member)
                self._value(member)
        else:
            for index in range(min(len(container), _MOST_ITEMS)):
                self._value(self._items.add(container, index))

    def _python_module(self, module: ModuleType, names: Iterable[str]) -> None:
        if module.__name__ in ("random", "numpy.random"):
            self.unseen = _DRAWS
        self._key.append(module.__name__)
        names = frozenset(names)
        for name in sorted(names & vars(module).keys()):
            self._key.append(name)
            self._value(self._entries.add(vars(module), name), names - {name})

    def _function(self, function: FunctionType) -> None:
        code = self._attributes.add(function, "__code__")
        self._key.append(code)
        if _is_library(function.__globals__.get("__name__")):  # but it may wrap the model's code
            for cell in function.__closure__ or ():
                if isinstance(inner := getattr(cell, "cell_contents", None), FunctionType):
                    self._value(inner)
            return
        names = names_in(code)
        self.names |= names
        self._strings |= names.difference(code.co_names)
        self._value(self._attributes.add(function, "__defaults__"))
        self._value(function.__kwdefaults__)
        for cell in function.__closure__ or ():
            self._value(self._attributes.add(cell, "cell_contents"), names)
        for name in sorted(names & function.__globals__.keys()):
            self._value(self._entries.add(function.__globals__, name), names)

    def _class(self, cls: type, left_out: str = "") -> None:
        """Every class that it inherits from, since `super()` reaches those."""
        bases = [base for base in cls.__mro__ if not _is_library(base.__module__)]

        def scan(name: str) -> None:
            owners = [base for base in bases if name in vars(base)]
            for owner in dict.fromkeys([cls, *owners]) if owners and name != left_out else ():
                found = getattr(owner, name, None)
                if found is getattr(owner, name, None):  # a class method is bound anew each time
                    self._attributes.add(owner, name)
                self._named(name, found)

        self._scan(scan)

    def _module(self, module: nn.Module, path: str | None, follows: Callable[[str], bool]) -> None:
        """The root has the empty path. A module that is no child of it, such as a global one, has none."""
        cls, state, children = self._attributes.add(module, "__class__"), vars(module), children_of(module)
        followed = not path or follows(path)
        self._seen[id(module)] = len(self._seen), module
        self._key += [cls, self._attributes.add(cls, "__call__") is nn.Module.__call__]
        self._class(cls, "" if followed else "forward")
        if followed and path != "":
            self.followed.append(module)
            self._value(self._attributes.add(cls, "forward"))
            self._entries.add(state, "forward")
            self._key.append(
                getattr(getattr(state.get("forward"), "__func__", None), "__code__", "forward" in state)
            )

        def child(name: str) -> None:
            self._key.append(name)
            if self._entries.add(children, name) is not None:
                inner = None if path is None else f"{path}.{name}".lstrip(".")
                self._module(children[name], inner, follows if followed else lambda path: False)

        if followed:
            for table in (children, parameters_of(module), buffers_of(module)):
                self._sized(table)
            for table in (parameters_of(module), buffers_of(module)):
                for (
                    name,
                    tensor,
                ) in table.items():  # engines exchange the tensors, which are read at each call
                    self._key.append(
                        (name, self._entries.add(table, name) if tensor is None else shape_of(tensor))
                    )
            for name in children:
                child(name)

        def scan(name: str) -> None:
            if name in children:
                if not followed:
                    child(name)
            elif name != "forward" and not isinstance(state.get(name), Tensor):
                if name in state or (
                    followed and name not in parameters_of(module) and self._may_come(cls, name)
                ):
                    self._named(name, self._entries.add(state, name))

        self._scan(scan)
