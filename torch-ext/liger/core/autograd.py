"""Helpers for writing an `autograd.Function`: output buffers, input checks, and the state of autocast."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .activity import end_step
from .torch_private import in_batched_backward, in_func_transform, is_make_fx_tracing

#: The end of the error for `torch.func`, after the name of what was called.
NO_FUNC_TRANSFORMS = (
    "cannot run under torch.func (functorch transforms such as grad, vmap and jvp); "
    "use backward or torch.autograd.grad, or undo liger.apply with liger.revert"
)


def dense_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An empty, contiguous tensor of x's shape. `empty_like` has half the CPU overhead of `new_empty`."""
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def gradient_like(x: Tensor | None, needed: bool) -> Tensor | None:
    """A contiguous buffer for the gradient of `x`; or None if `x` is absent or its gradient is not needed."""
    return dense_like(x) if needed and x is not None else None


def function_inputs(*tensors: Tensor | None) -> tuple[Any, ...]:
    """Prepares tensors for `Function.apply`, which Dynamo refuses to trace with the same tensor twice.

    While Dynamo traces, each repeat becomes a view. Under `torch.func` this raises an error that names liger,
    before `apply` raises one that does not.

    A `forward(ctx, ..., *tensors)` must never get exactly two in `tensors`. It then has as many arguments as
    parameters, and where no gradient is needed, Dynamo of torch 2.11 concludes that it takes no `ctx`.
    """
    if is_compiling():
        return tuple(
            t.view_as(t) if t is not None and any(t is earlier for earlier in tensors[:i]) else t
            for i, t in enumerate(tensors)
        )
    if in_func_transform():
        raise RuntimeError(f"liger's ops {NO_FUNC_TRANSFORMS}")
    return tensors


def function_output(x: Tensor) -> Tensor:
    """Prepares a view or an input as an output of a `Function`. Autograd would forbid in-place ops on it.

    A tracer that sees through the `Function` would record the `detach`, and its graph would then lose a
    gradient in silence, where our ops raise an error.
    """
    if torch.compiler.is_dynamo_compiling():  # which keeps the `Function` whole
        return x.detach()
    return x if torch.compiler.is_exporting() or is_make_fx_tracing() else x.detach()


def needs_grad(x: Tensor | None) -> bool:
    """Whether autograd will ask for the gradient of `x`."""
    return x is not None and x.requires_grad and torch.is_grad_enabled()


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype in which autocast would compute `F.linear(x, ...)`, or None if it would not cast."""
    device_type = "cuda" if x.is_cuda else x.device.type
    if device_type == "meta" or x.dtype == torch.float64 or not torch.is_autocast_enabled(device_type):
        return None
    return torch.get_autocast_dtype(device_type)


def first_derivative_only(op: str) -> None:
    """Call this first in every `backward`. It refuses the passes that no op has, and ends the report's step.

    `once_differentiable` would not do: it can drop a second derivative without an error.
    """
    end_step()
    if torch.is_grad_enabled():
        raise RuntimeError(f"{op} has no second derivative: got create_graph=True, expected False")
    if not is_compiling() and in_batched_backward():
        raise RuntimeError(
            f"liger's {op} has no batched backward: got is_grads_batched=True or vectorize=True, "
            "expected one gradient for each call"
        )
