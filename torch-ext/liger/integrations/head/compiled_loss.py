"""Detects, without running it, whether a trainer's loss calls code that `torch.compile` has wrapped.

Dynamo cannot trace `TensorLogits`, and under `fullgraph=True` it would raise. So the model of such a trainer
returns real logits.
"""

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
_MAX_CALL_DEPTH = 4

#: The trainers whose loss calls compiled code.
_trainers: weakref.WeakSet[Any] = weakref.WeakSet()


def _names_in(code: CodeType) -> Iterator[str]:
    """The global and attribute names that the code uses, nested functions included."""
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names_in(inner) if isinstance(inner, CodeType) else ()


def _static_attribute(owner: object, name: str) -> object:
    """`getattr(owner, name, None)`, without running a property or a `__getattr__`."""
    if isinstance(owner, nn.Module) and name in children_of(owner):
        return children_of(owner)[name]
    found = inspect.getattr_static(owner, name, None)
    if isinstance(found, FunctionType) and found is inspect.getattr_static(type(owner), name, None):
        return MethodType(found, owner)
    return found.__func__ if isinstance(found, staticmethod) else found


def _possible_callees(function: object) -> list[object]:
    """What `function` may call: the globals and cells that it uses, and the attributes that it names."""
    if isinstance(function, functools.partial):
        return [function.func, *function.args, *function.keywords.values()]
    if isinstance(function, MethodType):
        found, function = [function.__self__], function.__func__
    elif isinstance(function, FunctionType):
        found = []
    else:
        return [_static_attribute(function, "forward" if isinstance(function, nn.Module) else "__call__")]
    if not isinstance(function, FunctionType):
        return [function]
    scope = function.__globals__
    if str(scope.get("__name__")).partition(".")[0] in _LIBRARIES:
        return [_static_attribute(function, "__wrapped__")]
    names = set(_names_in(function.__code__))
    found += [scope[name] for name in names if name in scope]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the cell is empty
            found.append(cell.cell_contents)
    return [*found, *(_static_attribute(owner, name) for owner in found for name in names)]


def _is_compiled(function: object) -> bool:
    function = function.__func__ if isinstance(function, MethodType) else function
    if isinstance(function, nn.Module) and is_compiled(function):
        return True
    return inspect.getattr_static(function, "get_compiler_config", None) is not None


def _calls_compiled_code(*functions: object) -> bool:
    """A breadth-first search of the static call graph, down to `_MAX_CALL_DEPTH`."""
    for _ in range(_MAX_CALL_DEPTH):
        if any(map(_is_compiled, functions)):
            return True
        called = {id(found): found for function in functions for found in _possible_callees(function)}
        functions = tuple(filter(callable, called.values()))
    return any(map(_is_compiled, functions))


def register(trainer: Any, on: bool) -> None:
    """With `on`, search the trainer's loss and remember the result. Otherwise forget the trainer."""
    _trainers.discard(trainer)
    if on and _calls_compiled_code(trainer.compute_loss, getattr(trainer, "compute_loss_func", None)):
        _trainers.add(trainer)


def receives_logits_of(model: nn.Module) -> bool:
    """Whether the model belongs to a trainer whose loss calls compiled code."""
    return any(module is model for trainer in _trainers for module in trainer.model.modules())
