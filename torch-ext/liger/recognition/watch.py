"""One quick check for all that was read of a layer: its guards, and its children's state and tensors.

A layer with adapters has some sixty modules, and reading them all costs as much CPU time as its launches. A
watch compares the versions of their dictionaries instead. Any write trips it, even one that changes nothing
for us; the layer is then read again.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from itertools import repeat
from typing import Any

from torch import nn

from ..core.dictionaries import Versions
from ..core.torch_private import children_of, hooks_of, parameters_of
from .guards import ABSENT, Guard

_MACHINERY = frozenset(vars(nn.Module()))
#: `tensor.data = ...`, as in `model.half()`, writes to no dictionary.
_METADATA = operator.attrgetter("dtype", "shape")


class Watch:
    """`scopes` are further dictionaries that were read, such as a Python module's."""

    def __init__(
        self, modules: Iterable[nn.Module], guards: Iterable[Guard], scopes: Iterable[dict[str, Any]]
    ) -> None:
        tables: list[dict[Any, Any]] = list(scopes)
        attributes, lists, tensors = [], [], []
        for guard in guards:
            tables += guard.tables()
            attributes += guard.attributes()
            lists += guard.sequences()
        for module in modules:
            if type(module) in (nn.ModuleDict, nn.ParameterDict):  # never called, and empty unless in use
                tables += [children_of(module)] if children_of(module) else []
                continue
            cls, state = type(module), vars(module)
            fields = [value for name, value in state.items() if name not in _MACHINERY]
            own = [tensor for tensor in parameters_of(module).values() if tensor is not None]
            states = state, children_of(module), parameters_of(module), *(vars(tensor) for tensor in own)
            tables += filter(None, states)
            tables += [value for value in fields if isinstance(value, dict) and value]
            attributes += [
                (module, "__class__"),
                (cls, "forward"),
                (cls, "__call__"),
                (cls.forward, "__code__"),
            ]
            lists += [value for value in fields if isinstance(value, list)]
            tensors += own
            tables += hooks_of(module)
        unique = {(id(owner), name): owner for owner, name in attributes}
        self._owners, self._names = list(unique.values()), [name for _, name in unique]
        self._lists, self._tensors = lists, tensors
        self._versions = Versions(tables)
        self._metadata = list(map(_METADATA, tensors))
        self._lengths = list(map(len, lists))
        self._objects = self._objects_now()

    def _objects_now(self) -> list[Any]:
        objects = list(map(getattr, self._owners, self._names, repeat(ABSENT)))
        for items in self._lists:
            objects += items
        return objects

    def holds(self) -> bool:
        return (
            self._versions.hold()
            and list(map(len, self._lists)) == self._lengths
            and all(map(operator.is_, self._objects_now(), self._objects))
            and list(map(_METADATA, self._tensors)) == self._metadata
        )
