"""Guards: records of all that a `forward` depends on, which tell quickly whether any of it has changed.

Users monkeypatch classes and functions and edit configs, before and after `apply`. A recipe is right only
while the code and the settings that it was probed with are the same. So, starting from the function, a guard
follows each name in the bytecode to globals, closures, methods, children and attributes, and remembers the
objects that it finds. `Guard.holds` repeats those lookups, and compares by identity.

The walk is static, so it finds more than one call reads. That costs only a needless probe after a change.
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
from collections.abc import Callable, Hashable, Iterable
from itertools import repeat
from numbers import Number
from types import BuiltinFunctionType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..core.torch_private import buffers_of, children_of, parameters_of
from .bytecode import names_in

#: What a lookup yields for a missing attribute or key. A guard also checks that a name stays missing.
ABSENT = object()
_PLAIN_VALUES = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, CodeType)
#: Attributes that change in the normal course of training. Recognition covers each value, so none is guarded.
_UNGUARDED_ATTRIBUTES = frozenset(("training", "gradient_checkpointing", "_gradient_checkpointing_func"))
#: Packages that hold no model code. Their functions are checked by identity, and the walk stops at them.
_LIBRARIES = frozenset(
    (*sys.stdlib_module_names, "torch", "triton", "numpy", "kernels", "transformers", __name__.split(".")[0])
)
#: The exceptions: library modules that models are built from, such as that of `nn.GELU`.
_MODEL_CODE = re.compile(
    r"torch\.nn\.modules\.(?!module$)"
    r"|transformers\.(models\.|activations|modeling_layers|configuration_utils|pytorch_utils|loss\.|integrations\.moe)"
)
#: Of a longer container, only the length and this many items are guarded.
_MAX_ITEMS = 64
#: Special methods, which code invokes without naming them.
_IMPLICIT_METHODS = "__call__ __getitem__ __contains__ __bool__ __float__ __int__ __mul__ __rmul__".split()
_USES_RANDOMNESS = "it can draw Python's or NumPy's random numbers"
#: The one attribute in which a model's layers differ. Most layers only pass it on to the KV cache.
LAYER_INDEX = "layer_idx"


@functools.cache
def _is_library(python_module: str | None) -> bool:
    return str(python_module).split(".")[0] in _LIBRARIES and not _MODEL_CODE.match(str(python_module))


def shape_of(parameter: Tensor) -> tuple[int, ...]:
    """The parameter's full shape. ZeRO-3 leaves a parameter empty, and stores its shape in `ds_shape`."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


class Identity:
    """An object as a part of a cache key: compared by identity, and if possible held by a weak reference."""

    def __init__(self, value: object) -> None:
        self._id = id(value)
        self._get: Callable[[], Any] = weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self._id == other._id and self._get() is other._get()


class _Lookups:
    """Lookups of one kind, such as `getattr`, with their results.

    They are stored as parallel lists, so that `map` can repeat them in C, without the interpreter's overhead.
    """

    def __init__(self, find: Callable[..., Any], *default: object) -> None:
        self.find, self.default = find, [repeat(value) for value in default]
        self.owners: list[Any] = []
        self.keys: list[Any] = []
        self.values: list[Any] = []

    def add(self, owner: object, key: object) -> Any:
        """Look `key` up in `owner`, remember the result, and return it."""
        self.owners.append(owner)
        self.keys.append(key)
        self.values.append(self.find(owner, key, *map(next, self.default)))
        return self.values[-1]

    def current(self) -> Iterable[object]:
        return map(self.find, self.owners, self.keys, *self.default)


class Guard:
    """Guards all that `methods` of the module `root` can reach; or `root` itself, if that is a function.

    `follows(path)` says whether the `forward` of the child at that path is guarded too. Follow the children
    that our op replaces, and not those that it still calls. With `settings=False` only the code is guarded,
    and not the attributes of `root`.
    """

    def __init__(
        self,
        root: object,
        methods: Iterable[str] = ("forward",),
        follows: Callable[[str], bool] = lambda path: True,
        settings: bool = True,
    ) -> None:
        self.names = set(methods)  # every name in the code that the walk has reached
        self.followed: list[nn.Module] = []  # the children whose `forward` was followed
        self.why_unguardable: str | None = None  # why no guard can cover the code, if it reaches hidden state
        self._attributes = _Lookups(getattr, ABSENT)
        self._entries = _Lookups(dict.get, ABSENT)
        self._items = _Lookups(operator.getitem)
        self._members = _Lookups(operator.contains)
        self._containers: list[Any] = []
        self._lengths: list[int] = []
        self._key: list[Hashable] = []
        self._strings: set[str] = set()  # names that occur as string constants, as for `getattr`
        self._seen: dict[int, tuple[int, object]] = {}  # id -> its number in the key, and the object itself
        # For each object, a function that looks one name up in it, and the names that it has been given.
        self._scans: list[tuple[Callable[[str], None], set[str]]] = []

        if not isinstance(root, nn.Module):
            self._visit(root)
        elif settings:
            self._visit_module(root, "", follows)
        else:
            for name in methods:
                self._visit(self._attributes.add(self._attributes.add(root, "__class__"), name))
        # Iterate to a fixed point: each function that is found adds names to look up in every object so far.
        while any(self.names - done for _, done in self._scans):
            for scan, done in self._scans:
                for name in sorted(self.names - done):
                    done.add(name)
                    if name not in _UNGUARDED_ATTRIBUTES and not name.startswith("__"):
                        scan(name)
        #: A cache key that is equal for equal code and settings. It refers to no module and no tensor.
        self.key = tuple(self._key)
        #: The same key without the value of `layer_idx`, so that all layers of a model share it.
        self.key_of_any_layer = tuple(
            part
            for before, part in zip((None, *self.key), self.key)
            if not (before == LAYER_INDEX and type(part) is tuple and part[0] is int)
        )
        del self._strings, self._seen, self._scans, self._key

    def holds(self) -> bool:
        """Whether every lookup still finds the same object."""
        attributes, entries, items = self._attributes, self._entries, self._items
        return (
            all(map(operator.is_, attributes.current(), attributes.values))
            and all(map(operator.is_, entries.current(), entries.values))
            and list(map(len, self._containers)) == self._lengths
            and all(map(operator.is_, items.current(), items.values))
            and all(self._members.current())
        )

    def dictionaries(self) -> list[dict[Any, Any]]:
        """The guarded dictionaries. `QuickGuard` checks these, `attributes` and `sequences` instead of us."""
        return [*self._entries.owners, *(c for c in self._containers if isinstance(c, dict))]

    def attributes(self) -> list[tuple[object, str]]:
        return list(zip(self._attributes.owners, self._attributes.keys))

    def sequences(self) -> list[Any]:
        return [container for container in self._containers if not isinstance(container, dict)]

    def restore(self) -> None:
        """Undo what a probe has written to guarded objects, such as a value appended to a user's list."""
        for container, length in zip(self._containers, self._lengths):
            while len(container) > length and not isinstance(container, set):
                container.popitem() if isinstance(container, dict) else container.pop()
        for lookups, assign, remove in (
            (self._attributes, setattr, delattr),
            (self._entries, operator.setitem, operator.delitem),
        ):
            for owner, key, before, current in zip(
                lookups.owners, lookups.keys, lookups.values, list(lookups.current())
            ):
                if current is not before:
                    remove(owner, key) if before is ABSENT else assign(owner, key, before)
        for owner, index, before in zip(self._items.owners, self._items.keys, self._items.values):
            if index < len(owner):
                owner[index] = before

    def _visit(self, value: object, names: Iterable[str] = ()) -> None:
        """Add a value to the key, and guard what it holds. In a Python module only `names` are looked up."""
        if value is ABSENT or type(value) in _PLAIN_VALUES or isinstance(value, (Number, str, range)):
            self._key.append((type(value), value))
        elif isinstance(value, ModuleType):
            self._visit_python_module(value, names)
        elif isinstance(value, (Tensor, BuiltinFunctionType)):
            if isinstance(getattr(value, "__self__", None), random.Random):
                self.why_unguardable = _USES_RANDOMNESS
            self._key.append(getattr(value, "__qualname__", Tensor))
        elif id(value) in self._seen:
            self._key.append(self._seen[id(value)][0])
        else:
            self._seen[id(value)] = len(self._seen), value
            self._key.append(value if isinstance(value, type) else type(value))
            self._visit_contents(value)

    def _visit_contents(self, value: object) -> None:
        home = type(value).__module__
        if isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, (MethodType, functools.partial, property)):
            for name in ("__func__", "__self__", "func", "args", "keywords", "fget"):
                self._visit(getattr(value, name, None))
        elif isinstance(value, nn.Module):
            self._visit_module(value, None, lambda path: True)
        elif isinstance(value, (tuple, frozenset)):
            for item in value:
                self._visit(item)
        elif isinstance(value, (list, dict, set, collections.deque)):
            self._visit_container(value)
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, random.Random) or home.startswith("numpy.random"):
            self.why_unguardable = _USES_RANDOMNESS
        elif isinstance(value, (threading.local, contextvars.ContextVar)):
            self.why_unguardable = "it can read a thread-local or a context variable"
        elif isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ())):
            self.why_unguardable = "it can read a NumPy array"
        elif home in ("types", "argparse", "enum") or not _is_library(home):
            self._visit_object(value)
        else:
            self._key.append(Identity(value))

    def _visit_object(self, value: object) -> None:
        cls, state = self._attributes.add(value, "__class__"), getattr(value, "__dict__", None)
        self._visit(cls)
        if (
            isinstance(value, enum.Enum)
            or hasattr(cls, "__getattr__")
            or not (state or hasattr(cls, "__slots__"))
        ):
            self._key.append(Identity(value))  # the walk cannot reach its state by name
        for name in _IMPLICIT_METHODS:
            if isinstance(getattr(cls, name, None), FunctionType):
                self._visit(self._attributes.add(cls, name))

        def scan(name: str) -> None:
            if isinstance(getattr(cls, name, None), MemberDescriptorType):
                self._visit_named(name, self._attributes.add(value, name))
            elif isinstance(state, dict) and (name in state or self._guards_absence(cls, name)):
                self._visit_named(name, self._entries.add(state, name))

        self._add_scan(scan)

    def _guards_absence(self, cls: type, name: str) -> bool:
        """Whether it matters that an instance lacks this attribute.

        It does if the code may ask for it with `getattr`, or if it would shadow an attribute of the class.
        """
        return name in self._strings or hasattr(cls, name)

    def _add_scan(self, scan: Callable[[str], None]) -> None:
        self._scans.append((scan, set()))

    def _visit_named(self, name: str, value: object) -> None:
        self._key.append(name)
        self._visit(value)

    def _guard_length(self, container: Any) -> None:
        self._containers.append(container)
        self._lengths.append(len(container))
        self._key.append(len(container))

    def _visit_container(self, container: Any) -> None:
        self._guard_length(container)
        if isinstance(container, dict):
            for key in list(container)[:_MAX_ITEMS]:
                self._visit_named(repr(key), self._entries.add(container, key))
        elif isinstance(container, set):
            for member in list(container)[:_MAX_ITEMS]:
                self._members.add(container, member)
                self._visit(member)
        else:
            for index in range(min(len(container), _MAX_ITEMS)):
                self._visit(self._items.add(container, index))

    def _visit_python_module(self, module: ModuleType, names: Iterable[str]) -> None:
        if module.__name__ in ("random", "numpy.random"):
            self.why_unguardable = _USES_RANDOMNESS
        self._key.append(module.__name__)
        names = frozenset(names)
        for name in sorted(names & vars(module).keys()):
            self._key.append(name)
            self._visit(self._entries.add(vars(module), name), names - {name})

    def _visit_function(self, function: FunctionType) -> None:
        code = self._attributes.add(function, "__code__")
        self._key.append(code)
        if _is_library(function.__globals__.get("__name__")):  # a decorator may wrap model code
            for cell in function.__closure__ or ():
                if isinstance(inner := getattr(cell, "cell_contents", None), FunctionType):
                    self._visit(inner)
            return
        names = names_in(code)
        self.names |= names
        self._strings |= names.difference(code.co_names)
        self._visit(self._attributes.add(function, "__defaults__"))
        self._visit(function.__kwdefaults__)
        for cell in function.__closure__ or ():
            self._visit(self._attributes.add(cell, "cell_contents"), names)
        for name in sorted(names & function.__globals__.keys()):
            self._visit(self._entries.add(function.__globals__, name), names)

    def _visit_class(self, cls: type, skipped_name: str = "") -> None:
        """Guard the named attributes of the class and of all its bases, since `super()` reaches those."""
        bases = [base for base in cls.__mro__ if not _is_library(base.__module__)]

        def scan(name: str) -> None:
            owners = [base for base in bases if name in vars(base)]
            for owner in dict.fromkeys([cls, *owners]) if owners and name != skipped_name else ():
                found = getattr(owner, name, None)
                if found is getattr(owner, name, None):  # a class method is bound anew each time
                    self._attributes.add(owner, name)
                self._visit_named(name, found)

        self._add_scan(scan)

    def _visit_module(self, module: nn.Module, path: str | None, follows: Callable[[str], bool]) -> None:
        """`path` is empty for the root, and None for a module outside its tree, such as a global one."""
        cls, state, children = self._attributes.add(module, "__class__"), vars(module), children_of(module)
        followed = not path or follows(path)
        self._seen[id(module)] = len(self._seen), module
        self._key += [cls, self._attributes.add(cls, "__call__") is nn.Module.__call__]
        self._visit_class(cls, "" if followed else "forward")
        if followed and path != "":
            self.followed.append(module)
            self._visit(self._attributes.add(cls, "forward"))
            self._entries.add(state, "forward")
            self._key.append(
                getattr(getattr(state.get("forward"), "__func__", None), "__code__", "forward" in state)
            )

        def child(name: str) -> None:
            self._key.append(name)
            attribute = self._entries.add(state, name)  # its code would find this, and our op the child
            if attribute is not ABSENT and attribute is not children[name]:
                self.why_unguardable = f"an attribute hides its child {name}"
                self._key.append(self.why_unguardable)
            if self._entries.add(children, name) is not None:
                inner = None if path is None else f"{path}.{name}".lstrip(".")
                self._visit_module(children[name], inner, follows if followed else lambda path: False)

        if followed:
            for table in (children, parameters_of(module), buffers_of(module)):
                self._guard_length(table)
            for table in (parameters_of(module), buffers_of(module)):
                # FSDP and DeepSpeed replace the tensors, and each call fetches them anew. So only their
                # shapes go into the key, and only a None is guarded.
                for name, tensor in table.items():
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
                    followed and name not in parameters_of(module) and self._guards_absence(cls, name)
                ):
                    self._visit_named(name, self._entries.add(state, name))

        self._add_scan(scan)
