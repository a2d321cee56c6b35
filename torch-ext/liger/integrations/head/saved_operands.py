"""The tensors that a deferred call of the head saves, and the check that nobody has changed them since.

Logits that are materialized after an optimizer step would silently come from the new weight. The check turns
that into an error.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.torch_private import assert_on_device, is_meta_or_fake, unpatched_linear, version_if_known

#: Ends each error that lazy logits cause.
WORKAROUND = "To get real logits, pass fused_linear_cross_entropy=False to liger.apply."
#: For logits that can no longer be materialized. The gap takes the cause.
READ_TOO_LATE = "These logits were not computed in the forward pass, and {}. " + WORKAROUND

_INPUT_CHANGED = "the head's input has changed since, so read them before you change the last hidden state"
_WEIGHT_CHANGED = "the head's weight has changed since, so read them before the optimizer's step"


class HeadTensors(NamedTuple):
    """The operands, cast and dequantized, as a fused loss takes them."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    low_rank: tuple[Tensor, Tensor] | None = None  # S (tokens, rank) and B (vocabulary, rank): adds S Bᵀ

    def logits(self) -> Tensor:
        """This can run long after the head's call, when `F.linear` may have been monkeypatched."""
        logits = unpatched_linear(self.hidden, self.weight, self.bias)
        return logits if self.low_rank is None else logits + unpatched_linear(*self.low_rank)


def _sample(x: Tensor) -> list[Tensor]:
    """One whole row and a few whole columns, so that a change to any whole column or row touches it."""
    if x.dim() == 1:
        return [x]
    rows, columns = x.shape[-2:]
    return [x[..., rows // 2 : rows // 2 + 1, :], x[..., :: columns // 4 + 1]]


class SavedOperands:
    """The hidden states, the weight and the bias, and for an adapter its S and B, in that order.

    The weight is None if only the head's hooks can provide it, or if it is quantized. In that case
    `dequantize(dtype)` produces it for each use.
    """

    def __init__(
        self, *tensors: Tensor | None, dequantize: Callable[[torch.dtype], Tensor] | None = None
    ) -> None:
        self.tensors: Sequence[Tensor | None] = tensors
        self.dequantize = dequantize
        self.needs_grad = [x is not None and x.requires_grad for x in self.tensors]
        self.versions = [None if x is None else version_if_known(x) for x in self.tensors]
        self.samples: list[list[Tensor]] = []  # for each tensor; `detached` copies share this list
        # Inductor may compute the hidden states' sample in a kernel of its own, which rounds differently.
        self.hidden_tolerance = 1e-5 if torch.compiler.is_compiling() else 0.0

    @property
    def hidden(self) -> Tensor:
        return self.tensors[0]  # type: ignore[return-value]  # only the others can be None

    def snapshot_values(self) -> None:
        """Copy a sample of each tensor: `.data` and many optimizers bypass the version counter."""
        for x in () if self.samples else self.tensors:
            parts = [] if x is None or is_meta_or_fake(x) else _sample(x.detach())
            self.samples.append([part.clone() for part in parts])

    def copied(self, parameters: bool) -> SavedOperands:
        """With a clone of the hidden states, and with `parameters` of the rest. Gradients flow through."""
        tensors = [
            x if x is None or (i and not parameters) else x.clone() for i, x in enumerate(self.tensors)
        ]
        return SavedOperands(*tensors, dequantize=self.dequantize)

    def detached(self) -> SavedOperands:
        """With new autograd leaves on the same memory. A later `model.to(...)` does not move those."""
        twin = copy.copy(self)
        twin.tensors = [
            x if x is None else x.detach().requires_grad_(needs_grad)
            for x, needs_grad in zip(self.tensors, self.needs_grad)
        ]
        return twin

    def were_frozen_since(self) -> bool:
        """Whether an operand has lost `requires_grad`. A fused loss would then miss its gradient."""
        return any(
            needs_grad and not x.requires_grad
            for x, needs_grad in zip(self.tensors, self.needs_grad)
            if x is not None
        )

    def checked(self) -> list[Tensor | None]:
        """Return the tensors, or raise if one has changed. After a snapshot this costs a host sync.

        A tensor that has gained `requires_grad` since the call is returned detached.
        """
        for i, x in enumerate(self.tensors):
            if x is None:
                continue
            message = READ_TOO_LATE.format(_WEIGHT_CHANGED if i else _INPUT_CHANGED)
            if self.samples and self.samples[i]:
                _check_sample(x, self.samples[i], 0.0 if i else self.hidden_tolerance, message)
            saved, current = self.versions[i], version_if_known(x)
            if current is not None and saved is not None and current != saved:
                raise RuntimeError(message)
        return [
            x.detach() if x is not None and x.requires_grad and not needs_grad else x
            for x, needs_grad in zip(self.tensors, self.needs_grad)
        ]


def _check_sample(x: Tensor, snapshot: list[Tensor], tolerance: float, message: str) -> None:
    """Raise unless `x` still matches its snapshot. Compiled code and CUDA graphs assert on the device."""
    compiling = torch.compiler.is_compiling()
    if not compiling and x.numel() and x.untyped_storage().size() == 0:
        raise RuntimeError(READ_TOO_LATE.format("FSDP has freed the head's weight since"))
    for current, saved in zip(_sample(x.detach()), snapshot):
        if current.shape != saved.shape or current.dtype != saved.dtype or current.device != saved.device:
            raise RuntimeError(READ_TOO_LATE.format("the head has been moved, cast or resized since"))
        same = torch.isclose(current, saved, rtol=tolerance, atol=tolerance, equal_nan=True).all()
        if compiling or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            assert_on_device(same, message)
        elif not same:
            raise RuntimeError(message)
