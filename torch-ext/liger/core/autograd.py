"""What every `autograd.Function` here needs: buffers, and the state of autograd and autocast."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .activity import end_step


def dense_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`empty_like` has half the CPU overhead of `new_empty`."""
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def gradient_like(x: Tensor | None, needed: bool) -> Tensor | None:
    """A dense buffer for the gradient of `x`, or None if nobody needs it."""
    return dense_like(x) if needed and x is not None else None


def distinct(*tensors: Any) -> tuple[Any, ...]:
    """The tensors, with a view for any that repeats: the compiler refuses a `Function` one tensor twice.

    A `forward(ctx, ..., *tensors)` must never get exactly two in `tensors`. Its arguments are then as many as
    its parameters, and where no gradient is needed, Dynamo of torch 2.11 concludes that it takes no `ctx`.
    """
    if not torch.compiler.is_compiling():
        return tensors
    return tuple(
        t.view_as(t) if t is not None and any(t is earlier for earlier in tensors[:i]) else t
        for i, t in enumerate(tensors)
    )


def needs_grad(x: Tensor | None) -> bool:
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
    end_step()
    if torch.is_grad_enabled():
        raise RuntimeError(f"{op} has no second derivative: got create_graph=True, expected False")
