"""Registers ops with PyTorch, and picks the code that runs them: a kernel or its reference."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix

_INTERPRET = os.environ.get("TRITON_INTERPRET") == "1"
_PLAIN = frozenset((Tensor, torch.nn.Parameter, type(None), bool, int, float, str, list, tuple, torch.dtype))


@functools.cache
def _has_triton() -> bool:
    found = importlib.util.find_spec("triton") is not None
    if not found:
        warnings.warn("liger: Triton is not installed, so the ops run in plain PyTorch", stacklevel=2)
    return found


def uses_triton(device: torch.device) -> bool:
    kind = device.type
    return (kind in ("cuda", "xpu") or (kind == "cpu" and _INTERPRET)) and _has_triton()


@functools.cache
def _module(layer: str, name: str) -> Any:
    return importlib.import_module(f"..{layer}.{name}", __package__)


def runs_kernels(x: Tensor) -> bool:
    """Whether Triton serves an op that works on tensors such as `x`."""
    return (
        (_has_triton() if x.is_cuda else uses_triton(x.device)) and x.dtype != torch.float64 and x.numel() > 0
    )


def backend(name: str, x: Tensor) -> Any:
    """The module `name` of `kernels` or of `reference`, whichever serves `x`."""
    return _module("kernels" if runs_kernels(x) else "reference", name)


def _is_watched(args: tuple[Any, ...]) -> bool:
    """Whether a compiler, a tracer, a mode or a tensor subclass has to see the call."""
    if torch.compiler.is_compiling() or args[0].is_meta:
        return True
    if torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack() or torch._C._is_tracing():
        return True
    return not _PLAIN.issuperset(map(type, args))


def define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register `run` as an op that the compiler does not look into. Returns a function to call it.

    A call that nothing watches skips PyTorch's dispatcher: short batches are bound by such costs.
    """

    def on_device(*args: Any) -> Any:
        # Triton launches on the current device, wherever its arguments are.
        index = args[0].get_device()
        if index < 0 or index == torch._C._accelerator_getDeviceIndex():
            return run(*args)
        with torch.accelerator.device_index(index):
            return run(*args)

    def no_backward(*_: Any) -> None:
        raise RuntimeError(
            f"liger's {name} was traced or exported without its backward; train with torch.compile"
        )

    qualified = add_op_namespace_prefix(name)
    torch.library.define(qualified, schema, tags=(torch.Tag.needs_exact_strides,))
    torch.library.impl(qualified, "default", on_device)
    torch.library.register_fake(qualified, fake)
    op = getattr(getattr(torch.ops, qualified.split("::")[0]), name).default
    if not op._schema.is_mutable:
        torch.library.register_autograd(qualified, no_backward)

    def call(*args: Any) -> Any:
        return op(*args) if _is_watched(args) else on_device(*args)

    return call


def kernel_op(module: str, function: str, schema: str) -> Callable[[Callable[..., Any]], Any]:
    """Turn a function that allocates an op's outputs into the op.

    The back end's `function` gets the op's arguments followed by those outputs, and fills them.
    The compiler sees the same allocation, so it cannot be told another shape, dtype or stride.
    """

    def register(allocate: Callable[..., Any]) -> Any:
        def run(*args: Any) -> Any:
            outputs = allocate(*args)
            filled = outputs if isinstance(outputs, tuple) else (outputs,)
            getattr(backend(module, args[0]), function)(*args, *filled)
            return outputs

        return define(f"{module}_{function}", schema, run, allocate)

    return register


def dense_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """It takes the host half the time of `new_empty`."""
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def gradient_like(x: Tensor | None, needed: bool) -> Tensor | None:
    """A dense buffer for the gradient of `x`, or None if nobody needs it."""
    return dense_like(x) if needed and x is not None else None


def distinct(*tensors: Any) -> tuple[Any, ...]:
    """The tensors, with a view for any that repeats: the compiler refuses a `Function` one tensor twice."""
    if not torch.compiler.is_compiling():
        return tensors
    return tuple(
        t.view_as(t) if t is not None and any(t is earlier for earlier in tensors[:i]) else t
        for i, t in enumerate(tensors)
    )


def tracks(x: Tensor | None) -> bool:
    """Whether autograd will ask for the gradient of `x`."""
    return x is not None and x.requires_grad and torch.is_grad_enabled()


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast would give to a `linear` of `x`, or None if it would not cast."""
    kind = "cuda" if x.is_cuda else x.device.type
    if kind == "meta" or x.dtype == torch.float64 or not torch.is_autocast_enabled(kind):
        return None
    return torch.get_autocast_dtype(kind)


def first_derivative_only(op: str) -> None:
    """Call first in `backward`. `once_differentiable` can drop a second derivative in silence."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"{op} has no second derivative: got create_graph=True, expected False")
