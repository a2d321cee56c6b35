"""Puts our RoPE op into an attention module, which calls its RoPE function as a global.

Monkeypatching that global would change every model of the family in the process. Instead, this one module
runs a copy of its class's `forward`, whose globals hold our function.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..core import activity
from ..core.torch_private import untraced
from . import rope
from .bytecode import globals_of, with_globals, writes_globals
from .guards import Guard
from .op_monitor import NotRecognised
from .verdict import shared_verdict, unshared_verdict


class _RotationCounter:
    """Counts the calls that ran on our op, so that `forward` can report whether its module made one."""

    count = 0


@dataclass(frozen=True)
class RotaryStandIn:
    """Replaces a RoPE function. It falls back to `stock` for a kind of call that was not probed."""

    recipe: rope.RopeRecipe
    stock: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.recipe.serves(*args, **kwargs):
            return self.stock(*args, **kwargs)
        if not torch.compiler.is_compiling():
            _RotationCounter.count += 1
        return self.recipe.run(*args, **kwargs)


@dataclass(frozen=True)
class _PatchedForward:
    """The copy of `forward` with our RoPE.

    It compares equal across a model's layers, so layers that are compiled one by one share a graph.
    """

    stock: Callable[..., Any]
    key: Hashable = field(repr=False)  # the guard's
    forward: Callable[..., Any] = field(compare=False)


def rotary_functions(module: nn.Module) -> dict[str, Callable[..., Any]]:
    """The global RoPE functions that the module's `forward` names, by name."""
    found = globals_of(type(module).forward).items()
    return {name: value for name, value in found if "apply_" in name and "rot" in name and callable(value)}


def rotary_stand_ins(module: nn.Module) -> dict[str, RotaryStandIn] | str:
    """Our replacement for each of those functions, or why one of them is not recognised."""
    found = {}
    for name, function in rotary_functions(module).items():
        recipe = shared_verdict(function, Guard(function), rope.recognise)
        if isinstance(recipe, str):
            return f"{name}: {recipe}"
        found[name] = RotaryStandIn(recipe, function)
    return found


def _recognise(module: nn.Module, guard: Guard) -> _PatchedForward | str:
    stock, found = type(module).forward, rotary_stand_ins(module)
    if isinstance(found, str):
        return found
    if not found:
        return "its forward does not name a rotary function"
    if writes_globals(inspect.unwrap(stock)):
        return "its forward writes a global"
    try:
        return _PatchedForward(stock, guard.key, with_globals(stock, found))
    except NotRecognised as reason:
        return str(reason)


def recipe_of(module: nn.Module) -> _PatchedForward | str:
    return unshared_verdict(module, _recognise, lambda module: Guard(module, settings=False))


def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Replaces an attention module's `forward`."""
    found = untraced(recipe_of, module)
    if isinstance(found, str):
        activity.note(module, "rope", found)
        return type(module).forward(module, *args, **kwargs)
    if torch.compiler.is_compiling():
        activity.note(module, "rope")
        return found.forward(module, *args, **kwargs)
    before, result = _RotationCounter.count, found.forward(module, *args, **kwargs)
    activity.record(
        module, "rope", None if _RotationCounter.count != before else "it made no rotation that our op serves"
    )
    return result
