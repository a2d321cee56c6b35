"""Finds compiled code in a trainer's loss. With `fullgraph=True`, lazy logits would make that raise."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

from ...core.torch_private import children_of, is_compiled

REASON = "its trainer's loss calls compiled code, which needs real logits"

#: Packages whose code is not searched.
_LIBRARIES = ("torch", "transformers", "trl", "peft", "accelerate", __name__.partition(".")[0])
_DEPTH = 4

_trainers: weakref.WeakSet[Any] = weakref.WeakSet()


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()


def _attribute(owner: Any, name: str) -> Any:
    """Without running a property or a `__getattr__`."""
    if isinstance(owner, nn.Module) and name in children_of(owner):
        return children_of(owner)[name]
    found = inspect.getattr_static(owner, name, None)
    if isinstance(found, FunctionType) and found is inspect.getattr_static(type(owner), name, None):
        return MethodType(found, owner)
    return found.__func__ if isinstance(found, staticmethod) else found


def _named_by(function: Any) -> list[Any]:
    """What a call of it may call: the globals and cells that it names, and their attributes that it names."""
    if isinstance(function, functools.partial):
        return [function.func, *function.args, *function.keywords.values()]
    if isinstance(function, MethodType):
        found, function = [function.__self__], function.__func__
    elif isinstance(function, FunctionType):
        found = []
    else:
        return [_attribute(function, "forward" if isinstance(function, nn.Module) else "__call__")]
    if not isinstance(function, FunctionType):
        return [function]
    scope = function.__globals__
    if str(scope.get("__name__")).partition(".")[0] in _LIBRARIES:
        return [_attribute(function, "__wrapped__")]
    names = set(_names(function.__code__))
    found += [scope[name] for name in names if name in scope]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is empty
            found.append(cell.cell_contents)
    return [*found, *(_attribute(owner, name) for owner in found for name in names)]


def _is_compiled(function: Any) -> bool:
    function = function.__func__ if isinstance(function, MethodType) else function
    if isinstance(function, nn.Module) and is_compiled(function):
        return True
    return inspect.getattr_static(function, "get_compiler_config", None) is not None


def _calls_compiled_code(*functions: Any) -> bool:
    for _ in range(_DEPTH):
        if any(map(_is_compiled, functions)):
            return True
        called = {id(found): found for function in functions for found in _named_by(function)}
        functions = tuple(filter(callable, called.values()))
    return any(map(_is_compiled, functions))


def watch(trainer: Any, on: bool) -> None:
    _trainers.discard(trainer)
    if on and _calls_compiled_code(trainer.compute_loss, getattr(trainer, "compute_loss_func", None)):
        _trainers.add(trainer)


def awaits(model: nn.Module) -> bool:
    """Whether such a loss awaits this model's logits."""
    return any(module is model for trainer in _trainers for module in trainer.model.modules())
