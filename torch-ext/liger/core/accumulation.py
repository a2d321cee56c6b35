"""Lets a GEMM add a weight's gradient straight into its `.grad`, under gradient accumulation.

That spares writing the gradient, and the pass in which autograd adds it. Autograd then gets None for it,
which is right only if nothing else wants to see it. DDP's and FSDP's hooks cannot be detected, so a caller
who knows that there are none has to allow it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .torch_private import has_gradient_hooks, will_accumulate

#: One entry for each backward that allows it. Autograd runs in threads of its own, which share this.
_allowing: list[None] = []


@contextlib.contextmanager
def in_place() -> Iterator[None]:
    """Around a call of `backward` on a model that is not distributed."""
    _allowing.append(None)
    try:
        yield
    finally:
        _allowing.pop()


def is_allowed() -> bool:
    return not torch.compiler.is_compiling() and bool(_allowing)


def total_behind(node: Any) -> Tensor | None:
    """The `.grad` that the running backward would add to through this autograd node, if we may do so."""
    parameter = getattr(node, "variable", None)  # which only the node of a leaf has
    if parameter is None or not parameter.requires_grad:  # it may have been frozen since forward
        return None
    total = parameter.grad
    if type(total) is not Tensor or total.layout != torch.strided or total.requires_grad:
        return None
    if not total.is_contiguous() or not will_accumulate(node) or has_gradient_hooks(node):
        return None
    return total
