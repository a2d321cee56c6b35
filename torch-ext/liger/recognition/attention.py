"""Swaps the rotary function, which an attention module calls as a global of its Python module.

Replacing that global would change every model of the family. Instead the module runs a copy of its class's
`forward` that has globals of its own.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..core import activity
from ..core.torch_private import untraced
from . import rope
from .guards import Guard
from .recorder import Unaccounted
from .specimen import globals_of, with_globals, writes_globals
from .verdict import own_verdict, shared


class _Served:
    """Counts the rotations on our op, from which an attention module learns whether it had one."""

    count = 0


@dataclass(frozen=True)
class Rotary:
    """Stands in for a rotary function."""

    recipe: rope.Recipe
    stock: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.recipe.serves(*args, **kwargs):
            return self.stock(*args, **kwargs)
        if not torch.compiler.is_compiling():
            _Served.count += 1
        return self.recipe.run(*args, **kwargs)


@dataclass(frozen=True)
class _Copy:
    """Equal for the layers of a model, so that those which are compiled one by one share their graph."""

    stock: Callable[..., Any]
    key: Any = field(repr=False)
    forward: Callable[..., Any] = field(compare=False)


def rotary_functions(module: nn.Module) -> dict[str, Callable[..., Any]]:
    """The global rotary functions that its `forward` names."""
    found = globals_of(type(module).forward).items()
    return {name: value for name, value in found if "apply_" in name and "rot" in name and callable(value)}


def rotaries(module: nn.Module) -> dict[str, Rotary] | str:
    found = {}
    for name, function in rotary_functions(module).items():
        recipe = shared(function, Guard(function), rope.recognise)
        if isinstance(recipe, str):
            return f"{name}: {recipe}"
        found[name] = Rotary(recipe, function)
    return found


def _recognise(module: nn.Module, guard: Guard) -> _Copy | str:
    stock, found = type(module).forward, rotaries(module)
    if isinstance(found, str) or not found:
        return found or "its forward does not name a rotary function"  # type: ignore[return-value]
    if writes_globals(inspect.unwrap(stock)):
        return "its forward writes a global"
    try:
        return _Copy(stock, guard.key, with_globals(stock, found))
    except Unaccounted as reason:
        return str(reason)


def recipe_of(module: nn.Module) -> _Copy | str:
    return own_verdict(module, _recognise, lambda module: Guard(module, settings=False))


def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Stands in for an attention module's own `forward`."""
    found = untraced(recipe_of, module)
    if isinstance(found, str):
        activity.note(module, "rope", found)
        return type(module).forward(module, *args, **kwargs)
    if torch.compiler.is_compiling():
        activity.note(module, "rope")
        return found.forward(module, *args, **kwargs)
    before, result = _Served.count, found.forward(module, *args, **kwargs)
    activity.record(
        module, "rope", None if _Served.count != before else "it made no rotation that our op serves"
    )
    return result
