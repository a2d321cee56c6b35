"""Swaps the rotary function, which an attention module calls as a global of its Python module.

Replacing that global would change every model of the family. Instead one attention module gets a
copy of its class's `forward` in which the global's name is another, which points at our op.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from torch import nn

from .._ops import add_op_namespace_prefix
from ..recognition import rope as known_rope


def called_functions(cls: type[nn.Module]) -> list[str]:
    """The names of the global rotary functions that the class's `forward` calls."""
    forward = inspect.unwrap(cls.forward)
    names = forward.__code__.co_names if isinstance(forward, FunctionType) else ()
    return [
        name
        for name in names
        if "apply_" in name and "rot" in name and callable(forward.__globals__.get(name))
    ]


def _renamed(function: Any, old: str, new: str) -> Any:
    """A copy of `function`, inside copies of its decorators, that reads the global `new` for `old`."""
    code, closure = function.__code__, function.__closure__
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        code = code.replace(co_names=tuple(new if name == old else name for name in code.co_names))
    else:
        if not any(cell.cell_contents is inner for cell in closure or ()):
            raise LookupError
        renamed = _renamed(inner, old, new)
        closure = tuple(CellType(renamed) if cell.cell_contents is inner else cell for cell in closure)
    copy = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    if inner is not None:
        functools.update_wrapper(copy, renamed)
    return copy


@functools.cache
def _stand_in(name: str, stock: Callable[..., Any]) -> Callable[..., Any] | str:
    recipe = known_rope.recognise(stock)
    if isinstance(recipe, str):
        return f"{name}: {recipe}"

    def rotary(*args: Any, **kwargs: Any) -> Any:
        return recipe.run(*args, **kwargs) if recipe.serves(*args, **kwargs) else stock(*args, **kwargs)

    return rotary


@functools.cache
def _swapped(forward: Callable[..., Any], stand_ins: tuple[tuple[str, Any], ...]) -> Callable[..., Any] | str:
    for name, rotary in stand_ins:
        # The compiler finds globals through the Python module, so the new name has to be in there.
        new = add_op_namespace_prefix(f"{name}_{id(rotary)}").replace("::", "_")
        inspect.unwrap(forward).__globals__.setdefault(new, rotary)
        try:
            forward = _renamed(forward, name, new)
        except (LookupError, AttributeError):
            return "a decorator hides its forward"
    return forward


def swapped_forward(cls: type[nn.Module]) -> Callable[..., Any] | str:
    """The class's `forward` with our op for its rotary functions, or the reason that there is none."""
    scope = inspect.unwrap(cls.forward).__globals__
    found = tuple((name, _stand_in(name, scope[name])) for name in called_functions(cls))
    return next((why for _, why in found if isinstance(why, str)), None) or _swapped(cls.forward, found)
