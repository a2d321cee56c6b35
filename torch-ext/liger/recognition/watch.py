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

from ..core.torch_private import children_of, dictionary_version, hooks_of, parameters_of
from .guards import ABSENT, Guard

_MACHINERY = frozenset(vars(nn.Module()))
#: `tensor.data = ...`, as in `model.half()`, writes to no dictionary.
_METADATA = operator.attrgetter("dtype", "shape")


class Watch:
    """`scopes` are further dictionaries that were read, such as a Python module's."""

    def __init__(
        self, modules: Iterable[nn.Module], guards: Iterable[Guard], scopes: Iterable[dict[str, Any]]
    ) -> None:
        tables, attributes, lists, tensors = list(scopes), [], [], []
        for guard in guards:
            tables += guard.tables()
            attributes += guard.attributes()
            lists += guard.sequences()
        for module in modules:
            cls, state = type(module), vars(module)
            fields = [value for name, value in state.items() if name not in _MACHINERY]
            own = [tensor for tensor in parameters_of(module).values() if tensor is not None]
            tables += [state, children_of(module), parameters_of(module), *hooks_of(module)]
            tables += [*(v for v in fields if isinstance(v, dict)), *filter(None, map(vars, own))]
            attributes += [
                (module, "__class__"),
                (cls, "forward"),
                (cls, "__call__"),
                (cls.forward, "__code__"),
            ]
            lists += [value for value in fields if isinstance(value, list)]
            tensors += own
        self._tables = list({id(table): table for table in tables}.values())
        unique = {(id(owner), name): owner for owner, name in attributes}
        self._owners, self._names = list(unique.values()), [name for _, name in unique]
        self._lists, self._tensors = lists, tensors
        self._versions = list(map(dictionary_version, self._tables))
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
            list(map(dictionary_version, self._tables)) == self._versions
            and list(map(len, self._lists)) == self._lengths
            and all(map(operator.is_, self._objects_now(), self._objects))
            and list(map(_METADATA, self._tensors)) == self._metadata
        )
