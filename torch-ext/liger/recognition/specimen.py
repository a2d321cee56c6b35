"""Copies of a model's modules and functions, which can be run and changed without disturbing the model."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from types import CellType, CodeType, FunctionType
from typing import Any, TypeVar

import torch
from torch import nn

from ..core.torch_private import buffers_of, call_instead, children_of, parameters_of
from .guards import names_in
from .recorder import Unaccounted, leaves

T = TypeVar("T")

COULD_NOT_RUN = "it could not be run on a small input"


def isolated(probe: Callable[[], T]) -> T | str:
    """The result of `probe`, or the reason that it has none.

    A probe can be due in the middle of a forward pass. A new thread is free of that pass's grad
    mode, autocast, default device, dispatch modes and checkpointing hooks.
    """

    def run() -> T | str:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                return probe()
            except Unaccounted as reason:
                return str(reason)
            except Exception as error:  # the model's code may raise anything on our inputs
                return f"{COULD_NOT_RUN} ({type(error).__name__}: {error})"

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


@contextlib.contextmanager
def autocast(dtype: torch.dtype | None) -> Iterator[None]:
    """For a probe's own thread. Code that asks without naming a device is told of CUDA's autocast."""
    torch.set_autocast_enabled("cuda", dtype is not None)
    torch.set_autocast_dtype("cuda", dtype or torch.float16)
    try:
        with torch.autocast("cpu", dtype, dtype is not None, cache_enabled=False):
            yield
    finally:
        torch.set_autocast_enabled("cuda", False)


def specimen(
    module: nn.Module, child: Callable[[str, nn.Module], nn.Module | None] | None = None
) -> nn.Module:
    """A copy with its class's `forward`, no hooks and the same tensors. `child` makes each child's copy."""
    twin = object.__new__(type(module))
    nn.Module.__init__(twin)
    vars(twin).update({**vars(module), **vars(twin), "training": module.training})
    vars(twin).pop("forward", None)
    parameters_of(twin).update(parameters_of(module))
    buffers_of(twin).update(buffers_of(module))
    for name, inner in children_of(module).items():
        children_of(twin)[name] = None if inner is None else child(name, inner) if child else specimen(inner)
    call_instead(twin, twin.forward)  # past the hooks that are registered for all modules
    return twin


class Snapshot:
    """The attributes of a specimen and its children, to tell whether a call has written any."""

    def __init__(self, twin: nn.Module) -> None:
        tables = [
            t for m in twin.modules() for t in (vars(m), parameters_of(m), buffers_of(m), children_of(m))
        ]
        self.tables = [(table, dict(table)) for table in tables]

    def check(self) -> None:
        for now, before in self.tables:
            for name in now.keys() | before.keys():
                if name not in now or name not in before or now[name] is not before[name]:
                    raise Unaccounted(f"it writes its attribute {name}")


def with_globals(function: Any, replacements: Mapping[str, Any]) -> Any:
    """A copy of `function`, inside copies of its decorators, that finds `replacements` under those names.

    Its other globals are those of this moment, so the copy is valid while the function's guard holds.
    """
    closure, inner = getattr(function, "__closure__", None) or (), getattr(function, "__wrapped__", None)
    if not isinstance(function, FunctionType):
        raise Unaccounted("a decorator hides its forward")
    scope = function.__globals__
    if inner is None:
        # Without `__name__`, under which the compiler would look the globals up in the real Python module.
        names = (names_in(function.__code__) | {"__builtins__", "__package__"}) - {"__name__"}
        scope = {**{name: scope[name] for name in names & scope.keys()}, **replacements}
    else:
        holds = [getattr(cell, "cell_contents", None) is inner for cell in closure]
        if not any(holds):
            raise Unaccounted("a decorator hides its forward")
        inner = with_globals(inner, replacements)
        closure = tuple(CellType(inner) if held else cell for cell, held in zip(closure, holds))
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy if inner is None else functools.update_wrapper(copy, inner)


def globals_of(forward: Any) -> dict[str, Any]:
    """The globals that a method names, beneath its decorators."""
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
    """Such a function cannot be given globals of its own."""
    return any(step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for step in _instructions(function.__code__))


def attributes_written(cls: type) -> set[str]:
    """Those that its `forward`, or a method that this names, assigns to on the instance."""
    written: set[str] = set()
    names, waiting = {"forward"}, ["forward"]
    while waiting:
        name = waiting.pop()
        for method in (vars(base).get(name) for base in cls.__mro__ if base not in nn.Module.__mro__):
            if isinstance(method, FunctionType) and isinstance(inner := inspect.unwrap(method), FunctionType):
                written |= _written_on_self(inner.__code__)
                waiting += names_in(inner.__code__) - names
                names |= names_in(inner.__code__)
    return written


@functools.lru_cache(4096)
def _written_on_self(code: CodeType) -> frozenset[str]:
    """Python 3.13 loads two locals in one instruction, and `self.total += x` loads `self` long before."""
    steps, own = _instructions(code), code.co_varnames[:1]
    return frozenset(
        step.argval
        for before, step in zip(steps, steps[1:])
        if step.opname == "STORE_ATTR"
        and (before.opname in ("SWAP", "ROT_TWO") or leaves(before.argval)[-1:] == list(own))
    )


def updates_in_place(forward: Any) -> bool:
    """Whether it may have a statement such as `residual += branch`. Extending a tuple or counting is none."""
    inner = inspect.unwrap(forward)
    steps = _instructions(inner.__code__) if isinstance(inner, FunctionType) else ()
    return any(
        step.argval in ("add_", "sub_", "mul_", "div_", "addcmul_")
        or (
            (
                step.opname.startswith("INPLACE_")
                or (step.opname == "BINARY_OP" and step.argrepr.endswith("="))
            )
            and before.opname not in ("BUILD_TUPLE", "BUILD_LIST")
            and type(before.argval if "CONST" in before.opname or "INT" in before.opname else None) is not int
        )
        for before, step in zip(steps, steps[1:])
    )
