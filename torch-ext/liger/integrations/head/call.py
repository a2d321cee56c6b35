"""A call of a model's head that was put off, until the loss or a reader of the logits completes it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Optional

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...core.autograd import autocast_dtype
from ...recognition import probe

WAY_OUT = "To get real logits, pass fused_linear_cross_entropy=False to liger.apply."
_TOO_LATE = "These logits were not computed in the forward pass, and {}. " + WAY_OUT

#: A loss over the head's operands: the hidden states, the weight and the bias.
Loss = Callable[[Tensor, Tensor, Optional[Tensor]], Tensor]


class HeadCall:
    """The head's operands, and the modes that it was called in."""

    def __init__(self, hidden: Tensor, head: Any) -> None:
        self.hidden, self.weight, self.bias = hidden, head.weight, head.bias
        self.vocabulary = probe.shape(head.weight)[0]
        self.autocast = autocast_dtype(hidden)
        self.dtype = self.autocast or hidden.dtype
        self.grad_enabled = torch.is_grad_enabled()
        self.fused = False
        self.engine: str | None = None  # one whose backward starts only from tensors in the model's output
        self.sample: Tensor | None = None

    def apply(self, function: Loss) -> Tensor:
        """`function` of the operands, cast as they would have been."""
        bias = None if self.bias is None else self.bias.to(self.dtype)
        with torch.autocast(self.hidden.device.type, enabled=False):
            return function(self.hidden.to(self.dtype), self.weight.to(self.dtype), bias)

    def _witness(self) -> Tensor:
        column = self.weight.detach()[:, 0]
        return column.clone() if self.bias is None else torch.cat((column, self.bias.detach()))

    def seal(self) -> None:
        """Call when the forward pass ends: from here on an optimizer may change the head.

        Many optimizers bypass the version counter, so the bias and a column of the weight are kept.
        """
        self.sample = self._witness()

    def _check_unchanged(self) -> None:
        if self.sample is None or self.sample.is_meta:  # an offloaded head is not trained
            return
        compiling = torch.compiler.is_compiling()
        if not compiling and self.weight.untyped_storage().size() == 0:
            raise RuntimeError(_TOO_LATE.format("FSDP has freed the head's weight since"))
        same = torch.isclose(self._witness(), self.sample, rtol=0, atol=0, equal_nan=True).all()
        message = _TOO_LATE.format(
            "the head's weight has changed since, so read them before the optimizer's step"
        )
        if compiling:
            torch._assert_async(same, message)
        elif not same:
            raise RuntimeError(message)

    def compute(self) -> Tensor:
        self._check_unchanged()
        logits = self._logits()
        if self.engine is not None and logits.requires_grad:
            logits.register_hook(self._refuse_gradient)
        return logits

    def _logits(self) -> Tensor:
        return self.apply(F.linear)

    def _refuse_gradient(self, _: Tensor) -> None:
        raise RuntimeError(_TOO_LATE.format(f"{self.engine} would miss a gradient that passes them"))


class PlacedHeadCall(HeadCall):
    """For a head whose hook brings its weight and its input together, as `device_map`'s does.

    The whole call is put off, hooks included, and the head's `forward` computes the loss inside them.
    """

    def __init__(self, hidden: Tensor, head: nn.Module) -> None:
        super().__init__(hidden, head)
        self.head = head
        self.pending: Loss | None = None

    def _logits(self) -> Tensor:
        with torch.autocast(self.hidden.device.type, self.autocast, self.autocast is not None):
            return nn.Module._call_impl(self.head, self.hidden)

    def apply(self, function: Loss) -> Tensor:
        inside = []

        def pending(*operands: Any) -> Tensor:
            inside.append(function(*operands))
            return inside[0]

        self.pending = pending
        try:
            outside = self._logits()
        finally:
            self.pending = None
        # The gradient has to pass through the hooks' result, which FSDP may have rounded.
        exact = inside[0]
        return outside if outside.dtype == exact.dtype else outside + (exact - outside).detach()


class GatheredHeadCall(PlacedHeadCall):
    """For a head whose hooks gather its weight from other ranks: an FSDP unit, or ZeRO-3."""

    sealed = False

    def seal(self) -> None:
        self.sealed = True

    def _check_unchanged(self) -> None:
        if self.sealed:  # a rank that read them alone would wait for the others for ever
            raise RuntimeError(_TOO_LATE.format("the head's weight is spread over the ranks"))


class SplitHeadCall(GatheredHeadCall):
    """For a tensor-parallel head. Its weight stays split, and its hook that gathers logits is not run."""

    def __init__(self, hidden: Tensor, head: nn.Module) -> None:
        super().__init__(hidden, head)
        for hook in head._forward_pre_hooks.values():  # it knows how the tokens are spread
            (self.hidden,) = torch.utils._pytree.tree_leaves(hook(head, (self.hidden,)))

    def apply(self, function: Loss) -> Tensor:
        return HeadCall.apply(self, function)
