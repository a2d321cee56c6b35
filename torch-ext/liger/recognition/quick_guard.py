"""One cheap check that nothing has changed in a planned layer: its guards, its children and their tensors.

A layer with adapters has some sixty modules, and reading them all in each call would cost as much CPU time as
launching its kernels. A quick guard compares the version tags of their dictionaries instead. It is
conservative: any write makes it fail, even an irrelevant one, and the caller then reads the layer again.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from itertools import repeat
from typing import Any

from torch import nn

from ..core.dictionaries import DictSnapshot
from ..core.torch_private import children_of, hooks_of, parameters_of
from .guards import ABSENT, Guard

#: The attributes that every `nn.Module` has, such as its dictionaries of hooks.
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
#: `tensor.data = ...`, as in `model.half()`, writes to no dictionary, so these are compared too.
_METADATA = operator.attrgetter("dtype", "shape")


class QuickGuard:
    """Covers `modules` and `guards`. `scopes` are further dictionaries, such as a Python module's globals."""

    def __init__(
        self, modules: Iterable[nn.Module], guards: Iterable[Guard], scopes: Iterable[dict[str, Any]]
    ) -> None:
        dictionaries: list[dict[Any, Any]] = list(scopes)
        attributes, lists, tensors = [], [], []
        for guard in guards:
            dictionaries += guard.dictionaries()
            attributes += guard.attributes()
            lists += guard.sequences()
        for module in modules:
            if type(module) in (nn.ModuleDict, nn.ParameterDict):  # containers, as PEFT's: never called
                dictionaries += [children_of(module)] if children_of(module) else []
                continue
            cls, state = type(module), vars(module)
            fields = [value for name, value in state.items() if name not in _MODULE_INTERNALS]
            parameters = [tensor for tensor in parameters_of(module).values() if tensor is not None]
            states = (
                state,
                children_of(module),
                parameters_of(module),
                *(vars(tensor) for tensor in parameters),
            )
            dictionaries += filter(None, states)
            dictionaries += [value for value in fields if isinstance(value, dict) and value]
            attributes += [
                (module, "__class__"),
                (cls, "forward"),
                (cls, "__call__"),
                (cls.forward, "__code__"),
            ]
            lists += [value for value in fields if isinstance(value, list)]
            tensors += parameters
            dictionaries += hooks_of(module)
        unique = {(id(owner), name): owner for owner, name in attributes}
        self._owners, self._names = list(unique.values()), [name for _, name in unique]
        self._lists, self._tensors = lists, tensors
        self._versions = DictSnapshot(dictionaries)
        self._metadata = list(map(_METADATA, tensors))
        self._lengths = list(map(len, lists))
        self._objects = self._objects_now()

    def _objects_now(self) -> list[object]:
        objects = list(map(getattr, self._owners, self._names, repeat(ABSENT)))
        for items in self._lists:
            objects += items
        return objects

    def holds(self) -> bool:
        return (
            self._versions.is_unchanged()
            and list(map(len, self._lists)) == self._lengths
            and all(map(operator.is_, self._objects_now(), self._objects))
            and list(map(_METADATA, self._tensors)) == self._metadata
        )
