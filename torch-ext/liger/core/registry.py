"""Registers functions as PyTorch ops, which the compiler does not look into.

An op's schema is read from its annotations. A named tuple travels whole among our functions, and field by
field through PyTorch's dispatcher. The first argument is a tensor, and names the device.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any, Optional, get_args, get_type_hints

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .._ops import add_op_namespace_prefix
from . import recorder
from .dispatch import backend
from .torch_private import (
    count_dispatch_modes,
    count_function_modes,
    current_device_index,
    in_forward_mode,
    is_jit_tracing,
)

_NAMES = {
    Tensor: "Tensor",
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
    torch.dtype: "ScalarType",
}
_NAMES |= {Optional[kind]: f"{name}?" for kind, name in _NAMES.items()}  # type: ignore[misc]
_PLAIN = frozenset((Tensor, torch.nn.Parameter, type(None), bool, int, float, str, list, tuple, torch.dtype))

Function = Callable[..., Any]


def _type_name(kind: Any) -> str:
    return _NAMES.get(kind) or f"{_NAMES[get_args(kind)[0]]}[]"


def _schema(parameters: dict[str, Any], returned: Any) -> str:
    fields = [
        f"{_type_name(inner)} {name}{field and '_'}{field}"
        for name, kind in parameters.items()
        for field, inner in (get_type_hints(kind) if hasattr(kind, "_fields") else {"": kind}).items()
    ]
    if returned is type(None):  # such an op works in place: on its first argument, and on those named out_*
        fields = [re.sub(r"^Tensor(?=\?? out_)", f"Tensor(b{i}!)", field) for i, field in enumerate(fields)]
        return f"({', '.join(fields).replace('Tensor', 'Tensor(a!)', 1)}) -> ()"
    kinds = get_type_hints(returned).values() if hasattr(returned, "_fields") else get_args(returned)
    return f"({', '.join(fields)}) -> ({', '.join(map(_type_name, kinds or [returned]))})"


def _is_watched(args: tuple[Any, ...], plain: frozenset[Any]) -> bool:
    """Whether a compiler, a tracer, a mode or a tensor subclass has to see the call."""
    if torch.compiler.is_compiling() or args[0].is_meta:
        return True
    if count_dispatch_modes() and recorder.current() is None:  # a recorder has to see inside
        return True
    if count_function_modes() or is_jit_tracing():
        return True
    return not plain.issuperset(map(type, args))


def _refuse_tangents(name: str, args: Sequence[Any]) -> None:
    """An op that needs no backward is called without its `autograd.Function`, which would refuse them."""
    for arg in args:
        if isinstance(arg, (list, tuple)):
            _refuse_tangents(name, arg)
        elif isinstance(arg, Tensor) and unpack_dual(arg).tangent is not None:
            raise RuntimeError(f"liger's {name} has no forward-mode derivative, but an input has a tangent")


def _register(name: str, run: Function, fake: Function) -> Function:
    parameters = get_type_hints(run)
    returned = parameters.pop("return")
    tuples = tuple(kind if hasattr(kind, "_fields") else None for kind in parameters.values())
    plain, named = _PLAIN.union(filter(None, tuples)), hasattr(returned, "_fields")

    def on_device(*args: Any) -> Any:
        # Triton launches on the current device, wherever its arguments are.
        index = args[0].get_device()
        if index < 0 or index == current_device_index():
            return run(*args)
        with torch.accelerator.device_index(index):
            return run(*args)

    def from_fields(function: Function, *values: Any) -> Any:
        rest = iter(values)
        result = function(*(t(*itertools.islice(rest, len(t._fields))) if t else next(rest) for t in tuples))
        return tuple(result) if named else result

    def no_backward(*_: Any) -> None:
        raise RuntimeError(
            f"liger's {name} was traced or exported without its backward; train with torch.compile"
        )

    qualified = add_op_namespace_prefix(name)
    torch.library.define(qualified, _schema(parameters, returned), tags=(torch.Tag.needs_exact_strides,))
    torch.library.impl(qualified, "default", functools.partial(from_fields, on_device))
    torch.library.register_fake(qualified, functools.partial(from_fields, fake))
    registered = getattr(getattr(torch.ops, qualified.split("::")[0]), name).default
    if returned is not type(None):  # PyTorch takes no backward for an op that works in place
        torch.library.register_autograd(qualified, no_backward)

    def call(*args: Any) -> Any:
        if in_forward_mode():
            _refuse_tangents(name, args)
        if not _is_watched(args, plain):  # short batches are bound by CPU overhead such as the dispatcher's
            return on_device(*args)
        result = registered(*[v for arg, t in zip(args, tuples) for v in ((arg,) if t is None else arg)])
        return returned(*result) if named else result

    return call


def op(name: str, fake: Function) -> Callable[[Function], Function]:
    """Make a function an op. `fake` takes the same arguments, and returns empty results for the compiler."""
    return lambda run: _register(name, run, fake)


def kernel_op(module: str, function: str) -> Callable[[Function], Function]:
    """Turn a function that allocates an op's outputs into the op.

    The back end's `function` gets the op's arguments followed by those outputs, and fills them.
    The compiler sees the same allocation, so it cannot be told another shape, dtype or stride.
    """

    def register(allocate: Function) -> Function:
        @functools.wraps(allocate)
        def run(*args: Any) -> Any:
            outputs = allocate(*args)
            filled = outputs if isinstance(outputs, tuple) else (outputs,)
            getattr(backend(module, args[0]), function)(*args, *filled)
            return outputs

        return _register(f"{module}_{function}", run, allocate)

    return register
