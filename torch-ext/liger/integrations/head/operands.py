"""The head's operands, and whether they still hold what they held when it was called."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.torch_private import assert_on_device, has_no_values, version_if_known

WAY_OUT = "To get real logits, pass fused_linear_cross_entropy=False to liger.apply."
TOO_LATE = "These logits were not computed in the forward pass, and {}. " + WAY_OUT

_INPUT_CHANGED = "the head's input has changed since, so read them before you change the last hidden state"
_WEIGHT_CHANGED = "the head's weight has changed since, so read them before the optimizer's step"


class Head(NamedTuple):
    """The operands as a loss takes them."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    low_rank: tuple[Tensor, Tensor] | None = None  # S and B, which add S Bᵀ to the logits

    def logits(self) -> Tensor:
        logits = F.linear(self.hidden, self.weight, self.bias)
        return logits if self.low_rank is None else logits + F.linear(*self.low_rank)


def _sample(x: Tensor) -> list[Tensor]:
    """A whole row and a few whole columns: a change to any column or any row crosses one of them."""
    if x.dim() == 1:
        return [x]
    rows, columns = x.shape[-2:]
    return [x[..., rows // 2 : rows // 2 + 1, :], x[..., :: columns // 4 + 1]]


class Operands:
    """The hidden states, the weight, the bias, and an adapter's S and B.

    The weight is None if only hooks can bring it, or if `unpack` writes it out in a dtype for each use.
    """

    def __init__(
        self, *tensors: Tensor | None, unpack: Callable[[torch.dtype], Tensor] | None = None
    ) -> None:
        self.tensors: Sequence[Tensor | None] = tensors
        self.unpack = unpack
        self.trained = [x is not None and x.requires_grad for x in self.tensors]
        self.versions = [None if x is None else version_if_known(x) for x in self.tensors]
        self.samples: list[list[Tensor]] = []  # one list for this and its `detached` twins
        # Inductor may compute the hidden states' sample in a kernel of its own, with other roundings.
        self.tolerance_of_input = 1e-5 if torch.compiler.is_compiling() else 0.0

    def keep_samples(self) -> None:
        """Writes through `.data` and many optimizers bypass the version counter, so values are kept too."""
        for x in () if self.samples else self.tensors:
            parts = [] if x is None or has_no_values(x) else _sample(x.detach())
            self.samples.append([part.clone() for part in parts])

    def copied(self, parameters: bool) -> Operands:
        """With a copy of the hidden states, and if asked of the rest too. Gradients pass the copies."""
        tensors = [
            x if x is None or (i and not parameters) else x.clone() for i, x in enumerate(self.tensors)
        ]
        return Operands(*tensors, unpack=self.unpack)

    def detached(self) -> Operands:
        """New leaves on the same memory, which `model.to(...)` leaves where they are."""
        twin = copy.copy(self)
        twin.tensors = [
            x if x is None else x.detach().requires_grad_(trained)
            for x, trained in zip(self.tensors, self.trained)
        ]
        return twin

    def are_frozen_since(self) -> bool:
        """A loss on them would then miss a gradient, which the logits' place in the graph still leads to."""
        return any(
            trained and not x.requires_grad for x, trained in zip(self.tensors, self.trained) if x is not None
        )

    def checked(self) -> list[Tensor | None]:
        """The tensors, if they are unchanged. Only with samples does this synchronise with the host."""
        for i, x in enumerate(self.tensors):
            if x is None:
                continue
            message = TOO_LATE.format(_WEIGHT_CHANGED if i else _INPUT_CHANGED)
            if self.samples and self.samples[i]:
                _compare(x, self.samples[i], 0.0 if i else self.tolerance_of_input, message)
            then, now = self.versions[i], version_if_known(x)
            if now is not None and then is not None and now != then:
                raise RuntimeError(message)
        return [
            x.detach() if x is not None and x.requires_grad and not trained else x
            for x, trained in zip(self.tensors, self.trained)
        ]


def _compare(x: Tensor, kept: list[Tensor], tolerance: float, message: str) -> None:
    compiling = torch.compiler.is_compiling()
    if not compiling and x.numel() and x.untyped_storage().size() == 0:
        raise RuntimeError(TOO_LATE.format("FSDP has freed the head's weight since"))
    for now, then in zip(_sample(x.detach()), kept):
        if now.shape != then.shape or now.dtype != then.dtype or now.device != then.device:
            raise RuntimeError(TOO_LATE.format("the head has been moved, cast or resized since"))
        same = torch.isclose(now, then, rtol=tolerance, atol=tolerance, equal_nan=True).all()
        if compiling or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            assert_on_device(same, message)
        elif not same:
            raise RuntimeError(message)
