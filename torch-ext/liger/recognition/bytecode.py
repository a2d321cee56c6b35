"""Reads a function's bytecode, to tell which names it uses and what it writes without running it.

`with_globals` builds on that: it copies a function, so as to replace some of its globals for one caller.
"""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Callable, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

from torch import nn

from .op_monitor import NotRecognised, flat_items


@functools.lru_cache(4096)
def names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that the code names, and the strings that it could pass to `getattr`."""
    strings = (c for c in code.co_consts if isinstance(c, str) and c.isidentifier())
    inner = (names_in(c) for c in code.co_consts if isinstance(c, CodeType))
    return frozenset(code.co_names).union(strings, *inner)


def with_globals(function: Any, replacements: Mapping[str, object]) -> Any:
    """A copy of `function`, with copies of its decorators, in which `replacements` override globals.

    The other globals are copied as they are now, so the copy is valid only while the function's guard holds.
    """
    closure, inner = getattr(function, "__closure__", None) or (), getattr(function, "__wrapped__", None)
    if not isinstance(function, FunctionType):
        raise NotRecognised("a decorator hides its forward")
    scope = function.__globals__
    if inner is None:
        # Leave `__name__` out: Dynamo would use it to look the globals up in the real Python module.
        names = (names_in(function.__code__) | {"__builtins__", "__package__"}) - {"__name__"}
        scope = {**{name: scope[name] for name in names & scope.keys()}, **replacements}
    else:  # a decorator: copy the function that it wraps, and put that copy into its closure
        wraps_inner = [getattr(cell, "cell_contents", None) is inner for cell in closure]
        if not any(wraps_inner):
            raise NotRecognised("a decorator hides its forward")
        inner = with_globals(inner, replacements)
        closure = tuple(CellType(inner) if is_inner else cell for cell, is_inner in zip(closure, wraps_inner))
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy if inner is None else functools.update_wrapper(copy, inner)


def globals_of(forward: Callable[..., Any]) -> dict[str, Any]:
    """The globals that a function names, by name. Decorators are looked through."""
    inner = inspect.unwrap(forward)
    if not isinstance(inner, FunctionType):
        return {}
    return {
        name: inner.__globals__[name] for name in sorted(names_in(inner.__code__) & inner.__globals__.keys())
    }


@functools.lru_cache(256)
def _instructions(code: CodeType) -> tuple[dis.Instruction, ...]:
    return tuple(dis.get_instructions(code))


def writes_globals(function: FunctionType) -> bool:
    """Whether it assigns to a global. In a copy from `with_globals`, that write would be lost."""
    return any(
        instruction.opname in ("STORE_GLOBAL", "DELETE_GLOBAL")
        for instruction in _instructions(function.__code__)
    )


def attributes_written(cls: type) -> set[str]:
    """The instance attributes that the class's `forward` assigns to, directly or in its other methods."""
    written: set[str] = set()
    names, pending = {"forward"}, ["forward"]
    while pending:
        name = pending.pop()
        for method in (vars(base).get(name) for base in cls.__mro__ if base not in nn.Module.__mro__):
            if isinstance(method, FunctionType) and isinstance(inner := inspect.unwrap(method), FunctionType):
                written |= _written_on_self(inner.__code__)
                pending += names_in(inner.__code__) - names
                names |= names_in(inner.__code__)
    return written


@functools.lru_cache(4096)
def _written_on_self(code: CodeType) -> frozenset[str]:
    """The attributes in statements like `self.name = ...` and `self.name += ...`.

    Python 3.13 loads two locals in one instruction, so `self` may be the last of a pair. `+=` loads `self`
    much earlier, and swaps it to the top of the stack just before the store.
    """
    instructions, self_name = _instructions(code), code.co_varnames[:1]
    return frozenset(
        instruction.argval
        for previous, instruction in zip(instructions, instructions[1:])
        if instruction.opname == "STORE_ATTR"
        and (previous.opname in ("SWAP", "ROT_TWO") or flat_items(previous.argval)[-1:] == list(self_name))
    )


def _is_augmented_assignment(previous: dis.Instruction, instruction: dis.Instruction) -> bool:
    """Whether this is `+=` or the like, unless its operand is a tuple, a list or a constant integer."""
    augments = instruction.opname.startswith("INPLACE_") or (  # the opcodes up to Python 3.10
        instruction.opname == "BINARY_OP" and instruction.argrepr.endswith("=")
    )
    counts = ("CONST" in previous.opname or "INT" in previous.opname) and type(previous.argval) is int
    return augments and not counts and previous.opname not in ("BUILD_TUPLE", "BUILD_LIST")


def updates_in_place(forward: Callable[..., Any]) -> bool:
    """Whether `forward` may update a tensor in place, as in `residual += branch` or `x.mul_(y)`."""
    inner = inspect.unwrap(forward)
    instructions = _instructions(inner.__code__) if isinstance(inner, FunctionType) else ()
    return any(
        instruction.argval in ("add_", "sub_", "mul_", "div_", "addcmul_")
        or _is_augmented_assignment(previous, instruction)
        for previous, instruction in zip(instructions, instructions[1:])
    )
