"""The head's operands, and whether they still hold what they held when it was called."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from ...core.torch_private import assert_on_device, has_no_values, version_if_known

WAY_OUT = "To get real logits, pass fused_linear_cross_entropy=False to liger.apply."
TOO_LATE = "These logits were not computed in the forward pass, and {}. " + WAY_OUT

_CHANGED = (
    "the head's input has changed since, so read them before you change the last hidden state",
    "the head's weight has changed since, so read them before the optimizer's step",
    "the head's weight has changed since, so read them before the optimizer's step",
)


def _sample(x: Tensor) -> list[Tensor]:
    """A whole row and a few whole columns: a change to any column or any row crosses one of them."""
    if x.dim() == 1:
        return [x]
    rows, columns = x.shape[-2:]
    return [x[..., rows // 2 : rows // 2 + 1, :], x[..., :: columns // 4 + 1]]


class Operands:
    """The hidden states, the weight and the bias. A weight that only hooks can bring is None."""

    def __init__(self, hidden: Tensor, weight: Tensor | None, bias: Tensor | None) -> None:
        self.tensors: Sequence[Tensor | None] = (hidden, weight, bias)
        self.trained = [x is not None and x.requires_grad for x in self.tensors]
        self.versions = [None if x is None else version_if_known(x) for x in self.tensors]
        self.samples: list[list[Tensor]] | None = None
        # Inductor may compute the hidden states' sample in a kernel of its own, with other roundings.
        self.tolerances = (1e-5 if torch.compiler.is_compiling() else 0.0, 0.0, 0.0)

    def keep_samples(self) -> None:
        """Writes through `.data` and many optimizers bypass the version counter, so values are kept too."""
        if self.samples is None:
            self.samples = [
                [] if x is None or has_no_values(x) else [part.clone() for part in _sample(x.detach())]
                for x in self.tensors
            ]

    def detached(self) -> Operands:
        """New leaves on the same memory, which `model.to(...)` leaves where they are."""
        twin = copy.copy(self)
        twin.tensors = [
            x if x is None else x.detach().requires_grad_(trained)
            for x, trained in zip(self.tensors, self.trained)
        ]
        return twin

    def checked(self) -> list[Tensor | None]:
        """The tensors, if they are unchanged. Only with samples does this synchronise with the host."""
        for i, x in enumerate(self.tensors):
            if x is None:
                continue
            if self.samples is not None and self.samples[i]:
                _compare(x, self.samples[i], self.tolerances[i], TOO_LATE.format(_CHANGED[i]))
            then, now = self.versions[i], version_if_known(x)
            if now is not None and then is not None and now != then:
                raise RuntimeError(TOO_LATE.format(_CHANGED[i]))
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
        if compiling:
            assert_on_device(same, message)
        elif not same:
            raise RuntimeError(message)
