"""Gradient accumulation fusion: the GEMM for dW adds straight into the weight's `.grad`.

That avoids writing dW to memory, and the pass in which autograd adds it to `.grad`. Autograd then gets None
for that gradient, which is correct only if no hook expects to see it. The hooks of DDP and FSDP cannot be
detected, so the fusion is off unless a caller who knows that there are none enters `in_place`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .torch_private import has_gradient_hooks, will_accumulate

#: One entry for each `in_place` that is open. It is not thread-local: backward runs in autograd's threads.
_open_contexts: list[None] = []


@contextlib.contextmanager
def in_place() -> Iterator[None]:
    """Allows the fusion. Put it around a call of `backward` on a model that is not distributed."""
    _open_contexts.append(None)
    try:
        yield
    finally:
        _open_contexts.pop()


def is_allowed() -> bool:
    return not torch.compiler.is_compiling() and bool(_open_contexts)


def grad_buffer_of(node: Any) -> Tensor | None:
    """The `.grad` that this autograd node would add to in the running backward, if a GEMM may do so instead.

    `node` is an entry of `ctx.next_functions`, and may be None.
    """
    parameter = getattr(node, "variable", None)  # only an `AccumulateGrad` node has one
    if parameter is None or not parameter.requires_grad:  # it may have been frozen since forward
        return None
    grad = parameter.grad
    if type(grad) is not Tensor or grad.layout != torch.strided or grad.requires_grad:
        return None
    if not grad.is_contiguous() or not will_accumulate(node) or has_gradient_hooks(node):
        return None
    return grad
