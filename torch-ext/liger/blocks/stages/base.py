"""The interface of a stage.

A stage is a frozen dataclass that holds no tensor. It names its tensors by *slot*: an integer that is the key
of the tensor in `values`, and of its gradient in `grads`. Both its passes run with grad mode off, and its
backward accepts gradients in any dtype. `segment/` runs a list of stages as one `autograd.Function`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

#: Tensors by slot. A slot may also hold None, an FP8 operand, or any argument or result of a call.
Values = dict[int, Any]
#: The part of a backward that reads the stage's input, and so may have to wait until that is recomputed.
Deferred = Optional[Callable[[], None]]


class PassInfo(NamedTuple):
    """What a stage is told about the forward or backward pass that it runs in."""

    autocast: torch.dtype | None
    requires_grad: Collection[int]  # the slots that need a gradient
    needed: Collection[int]  # in forward, the outputs that something reads; in backward, those to recompute
    grad_buffers: Mapping[int, Tensor] = {}  # in backward, by a weight's slot, the `.grad` to add its dW to


class Stage:
    @property
    def inputs(self) -> tuple[int, ...]:
        """The slots that its forward reads, parameters included."""
        raise NotImplementedError

    @property
    def outputs(self) -> tuple[int, ...]:
        """The slots that its forward writes."""
        raise NotImplementedError

    def saved_slots(self) -> tuple[int, ...]:
        """The slots that its backward reads. The segment saves or recomputes them."""
        return ()

    def forward(self, values: Values, info: PassInfo) -> list[Tensor]:
        """Writes its outputs to `values`. Returns its *extras*: tensors for backward that have no slot."""
        raise NotImplementedError

    def backward(self, values: Values, grads: Values, extras: Sequence[Tensor], info: PassInfo) -> Deferred:
        """Pops its outputs' gradients from `grads`, and adds its inputs' gradients there.

        It is called only if at least one output has a gradient.
        """
        raise NotImplementedError


class RecomputableStage(Stage):
    """A stage whose output `y` is not saved for the weight gradient of the projection that reads it.

    Its backward kernel reads the same inputs as forward did, so it writes `y` again at little cost. It does
    that if `y` is in `PassInfo.needed`.
    """

    y: int

    def recompute(self, values: Values) -> Tensor:
        """Computes `y` from the saved slots. The segment calls this if the stage's backward does not run."""
        raise NotImplementedError


@dataclass(frozen=True)
class UnaryStage(Stage):
    x: int
    y: int

    @property
    def inputs(self) -> tuple[int, ...]:
        return (self.x,)

    @property
    def outputs(self) -> tuple[int, ...]:
        return (self.y,)


def add_gradient(grads: Values, slot: int | None, gradient: Tensor | None, info: PassInfo) -> None:
    """grads[slot] += gradient, out of place. Does nothing if either is None or the slot needs no gradient."""
    if gradient is not None and slot is not None and slot in info.requires_grad:
        grads[slot] = grads[slot] + gradient if slot in grads else gradient


def flatten_tokens(x: Tensor) -> Tensor:
    """(..., features) as (tokens, features)."""
    return x[None] if x.dim() == 1 else x.flatten(0, -2)
