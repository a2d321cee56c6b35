"""Makes changed copies of a class's `forward`. The class and its source file stay as they are."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from .._ops import add_op_namespace_prefix


def rewrapped(function: Any, code: CodeType) -> Any:
    """A copy of `function`, inside copies of its decorators, that runs `code`; or why there is none."""
    closure, inner = getattr(function, "__closure__", None), getattr(function, "__wrapped__", None)
    if inner is not None:
        changed = rewrapped(inner, code)
        holds = [cell != CellType() and cell.cell_contents is inner for cell in closure or ()]
        if isinstance(changed, str) or not any(holds):
            return "a decorator hides its forward"
        code = function.__code__
        closure = tuple(CellType(changed) if held else cell for cell, held in zip(closure or (), holds))
    copy = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy if inner is None else functools.update_wrapper(copy, changed)


def as_global(function: Any, value: Any) -> str:
    """A name under which code in the place of `function` finds `value`.

    The compiler looks globals up in their Python module, so the name has to be in there.
    """
    name = "_" + add_op_namespace_prefix(f"{value.__name__}_{id(value)}").replace("::", "_").lstrip("_")
    function.__globals__.setdefault(name, value)
    return name


def _codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes(constant)


@functools.lru_cache(8)
def _compiled(source: str, filename: str) -> list[CodeType]:
    return list(_codes(compile(source, filename, "exec", dont_inherit=True)))


def definition(function: Any) -> ast.FunctionDef | str:
    """The syntax of a method without its decorators, if that compiles to the very code that it runs."""
    code = function.__code__
    if code.co_freevars:
        return "its forward has a closure"
    try:
        lines, start = inspect.findsource(code)
        if code in _compiled("".join(lines), code.co_filename):
            # The method is indented, and keeps its line numbers for tracebacks.
            block = "\n" * (start - 1) + "class _:\n" + "".join(inspect.getblock(lines[start:]))
            found: Any = ast.parse(block).body[0]
            found = found.body[0]
            found.decorator_list = []
            if code_of(found, function).co_names == code.co_names:  # private names are not mangled here
                return found
    except (OSError, SyntaxError):
        pass
    return "the source of its forward is missing or has changed"


def code_of(method: ast.FunctionDef, original: Any) -> CodeType:
    module = compile(ast.Module([method], []), original.__code__.co_filename, "exec", dont_inherit=True)
    return next(code for code in _codes(module) if code.co_name == method.name)


def parsed(source: str, place: ast.AST) -> Any:
    """One statement, which tracebacks show at `place`."""
    statement = ast.parse(source).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, place)
    return statement


def mentions(node: ast.AST, name: str) -> bool:
    return any(isinstance(inner, ast.Name) and inner.id == name for inner in ast.walk(node))
