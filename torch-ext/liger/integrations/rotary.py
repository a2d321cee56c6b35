"""Swaps the rotary function, which an attention module calls as a global of its Python module.

Replacing that global would change every model of the family. Instead one attention module gets a
copy of its class's `forward` in which the global's name is another, which points at our op.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from ..recognition import rope as known_rope
from .rewriting import as_global, rewrapped


def called_functions(cls: type[nn.Module]) -> list[str]:
    """The names of the global rotary functions that the class's `forward` calls."""
    forward = inspect.unwrap(cls.forward)
    names = forward.__code__.co_names if isinstance(forward, FunctionType) else ()
    return [
        name
        for name in names
        if "apply_" in name and "rot" in name and callable(forward.__globals__.get(name))
    ]


@functools.cache
def stand_in(name: str, stock: Callable[..., Any]) -> Any:
    """Our function for `stock`, with its `recipe`; or the reason that there is none."""
    recipe = known_rope.recognise(stock)
    if isinstance(recipe, str):
        return f"{name}: {recipe}"

    def rotary(*args: Any, **kwargs: Any) -> Any:
        return recipe.run(*args, **kwargs) if recipe.serves(*args, **kwargs) else stock(*args, **kwargs)

    vars(rotary)["recipe"] = recipe
    return rotary


@functools.cache
def _swapped(forward: Callable[..., Any], code: CodeType, stand_ins: tuple[tuple[str, Any], ...]) -> Any:
    new = {name: as_global(inspect.unwrap(forward), rotary) for name, rotary in stand_ins}
    return rewrapped(forward, code.replace(co_names=tuple(new.get(name, name) for name in code.co_names)))


def swapped_forward(cls: type[nn.Module], code: CodeType | None = None) -> Callable[..., Any] | str:
    """The class's `forward`, or `code` in its place, with our op for its rotary functions; or why not."""
    inner = inspect.unwrap(cls.forward)
    found = tuple((name, stand_in(name, inner.__globals__[name])) for name in called_functions(cls))
    reason = next((why for _, why in found if isinstance(why, str)), None)
    return reason or _swapped(cls.forward, code or inner.__code__, found)
