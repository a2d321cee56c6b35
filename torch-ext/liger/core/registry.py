"""Registers functions as PyTorch custom ops, which are opaque to `torch.compile`.

An op's schema is inferred from its annotations. A named tuple stays whole among our functions, and is
flattened into its fields for PyTorch's dispatcher. The first argument must be a tensor on the op's device.
A function that returns None works in place: on its first argument, and on the tensors that are named `out_*`.

A registered op has no backward. Wrap it in an `autograd.Function` for that.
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
from .autograd import NO_FUNC_TRANSFORMS
from .dispatch import backend
from .torch_private import (
    count_dispatch_modes,
    count_function_modes,
    current_device_index,
    in_forward_ad,
    in_func_transform,
    is_jit_tracing,
)

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
    torch.dtype: "ScalarType",
}
_SCHEMA_TYPES |= {Optional[kind]: f"{name}?" for kind, name in _SCHEMA_TYPES.items()}  # type: ignore[misc]
#: The types of argument with which a call may skip the dispatcher.
_PLAIN_TYPES = frozenset(
    (Tensor, torch.nn.Parameter, type(None), bool, int, float, str, list, tuple, torch.dtype)
)

Function = Callable[..., Any]


def _is_named_tuple(annotation: object) -> bool:
    return hasattr(annotation, "_fields")


def _schema_type(annotation: Any) -> str:
    """An entry of `_SCHEMA_TYPES`, or a list of one."""
    return _SCHEMA_TYPES.get(annotation) or f"{_SCHEMA_TYPES[get_args(annotation)[0]]}[]"


def _schema(parameters: dict[str, Any], returns: Any) -> str:
    """The schema for these annotations. The field `eps` of a named tuple `s` becomes the argument `s_eps`."""
    arguments = []
    for name, annotation in parameters.items():
        if _is_named_tuple(annotation):
            fields = get_type_hints(annotation)
            arguments += [f"{_schema_type(kind)} {name}_{field}" for field, kind in fields.items()]
        else:
            arguments.append(f"{_schema_type(annotation)} {name}")
    if returns is type(None):  # `Tensor(a!)` declares that an argument is mutated
        arguments = [re.sub(r"^Tensor(?=\?? out_)", f"Tensor(b{i}!)", a) for i, a in enumerate(arguments)]
        return f"({', '.join(arguments).replace('Tensor', 'Tensor(a!)', 1)}) -> ()"
    results = get_type_hints(returns).values() if _is_named_tuple(returns) else get_args(returns)
    return f"({', '.join(arguments)}) -> ({', '.join(map(_schema_type, results or [returns]))})"


def _needs_dispatcher(args: tuple[Any, ...], plain_types: frozenset[Any]) -> bool:
    """Whether a call must go through the dispatcher, for a compiler, a tracer, a mode or a subclass."""
    if torch.compiler.is_compiling() or args[0].is_meta:
        return True
    # The recorder of bound launches is the exception among modes: it records the launches inside the op.
    if count_dispatch_modes() and recorder.current() is None:
        return True
    if count_function_modes() or is_jit_tracing():
        return True
    return not plain_types.issuperset(map(type, args))


def _with_signs_resolved(args: Sequence[object]) -> list[object]:
    """A view such as `z.conj().imag` has its sign in a flag, which a kernel would ignore. This copies it."""
    return [
        arg.resolve_neg() if type(arg) is Tensor and arg.is_neg()
        else _with_signs_resolved(arg) if type(arg) is list
        else arg
        for arg in args
    ]  # fmt: skip


def _refuse_tangents(name: str, args: Sequence[object]) -> None:
    """Raises on a forward-mode tangent, which the op would drop silently.

    The op's `autograd.Function` refuses tangents too, but a call that needs no backward skips that.
    """
    for arg in args:
        if isinstance(arg, (list, tuple)):
            _refuse_tangents(name, arg)
        elif isinstance(arg, Tensor) and unpack_dual(arg).tangent is not None:
            raise RuntimeError(f"liger's {name} has no forward-mode derivative, but an input has a tangent")


def _register(name: str, run: Function, fake: Function) -> Function:
    """Registers `run` as the op `name`, and returns the function by which our code calls it."""
    parameters = get_type_hints(run)
    returns = parameters.pop("return")
    # For each parameter, its class if it is a named tuple, and otherwise None.
    tuple_types = tuple(kind if _is_named_tuple(kind) else None for kind in parameters.values())
    plain_types, returns_named_tuple = _PLAIN_TYPES.union(filter(None, tuple_types)), _is_named_tuple(returns)

    def run_on_device(*args: Any) -> Any:
        try:
            # Triton launches on the current device, wherever its arguments are.
            index = args[0].get_device()
            if index < 0 or index == current_device_index():
                return run(*_with_signs_resolved(args))
            with torch.accelerator.device_index(index):
                return run(*_with_signs_resolved(args))
        except Exception as error:
            if in_func_transform():  # its tensors have no memory, and PyTorch's error would not name liger
                raise RuntimeError(f"liger's {name} {NO_FUNC_TRANSFORMS}") from error
            raise

    def call_unflattened(function: Function, *flat_args: Any) -> Any:
        """Calls `function` with the dispatcher's arguments, regrouped into their named tuples."""
        rest = iter(flat_args)
        args = (t(*itertools.islice(rest, len(t._fields))) if t else next(rest) for t in tuple_types)
        result = function(*args)
        return tuple(result) if returns_named_tuple else result

    def no_backward(*_: object) -> None:
        raise RuntimeError(
            f"liger's {name} was traced or exported without its backward; train with torch.compile"
        )

    qualified = add_op_namespace_prefix(name)
    torch.library.define(qualified, _schema(parameters, returns), tags=(torch.Tag.needs_exact_strides,))
    torch.library.impl(qualified, "default", functools.partial(call_unflattened, run_on_device))
    torch.library.register_fake(qualified, functools.partial(call_unflattened, fake))
    registered = getattr(getattr(torch.ops, qualified.split("::")[0]), name).default
    if returns is not type(None):  # PyTorch accepts no backward for an op that works in place
        torch.library.register_autograd(qualified, no_backward)

    def call(*args: Any) -> Any:
        if in_forward_ad():
            _refuse_tangents(name, args)
        # Short batches are bound by CPU overhead, so skip the dispatcher whenever nothing depends on it.
        if not _needs_dispatcher(args, plain_types):
            return run_on_device(*args)
        result = registered(*[v for arg, t in zip(args, tuple_types) for v in ((arg,) if t is None else arg)])
        return returns(*result) if returns_named_tuple else result

    return call


def op(name: str, fake: Function) -> Callable[[Function], Function]:
    """A decorator that registers a function as the op `name`.

    `fake` is its fake implementation for the compiler: it takes the same arguments and returns empty results.
    """
    return lambda run: _register(name, run, fake)


def kernel_op(folder: str, function: str) -> Callable[[Function], Function]:
    """A decorator that makes the op `{folder}_{function}` of a function that only allocates its outputs.

    The op calls the decorated function. It then calls `function` in `ops/{folder}/kernel.py` or
    `reference.py` with the op's arguments followed by the outputs, which that fills. The decorated function
    is also the fake implementation, so the compiler cannot be told a wrong shape, dtype or stride.
    """

    def register(allocate: Function) -> Function:
        @functools.wraps(allocate)
        def run(*args: Any) -> Any:
            outputs = allocate(*args)
            buffers = outputs if isinstance(outputs, tuple) else (outputs,)
            getattr(backend(folder, args[0]), function)(*args, *buffers)
            return outputs

        return _register(f"{folder}_{function}", run, allocate)

    return register
