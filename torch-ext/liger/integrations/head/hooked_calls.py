"""Deferred calls of a head whose hooks have to run: for `device_map`, FSDP, ZeRO-3 or tensor parallelism.

Such hooks provide the weight only while the head's `forward` runs. So the whole `__call__` is deferred. The
fused loss then calls the head with its hooks, and the patched `forward` returns the loss in place of logits.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...core.torch_private import call_with_hooks, hooks_of
from .call import HeadCall, HeadFunction
from .saved_operands import READ_TOO_LATE, SavedOperands


class _InnerCall(NamedTuple):
    """What the head's `forward` did inside the hooks."""

    call: HeadCall  # with the input and the weight as the hooks provided them
    loss: Tensor


class HookedHeadCall(HeadCall):
    """For accelerate's `device_map` hook, which moves the input and an offloaded weight to one device."""

    needs_hooks = intercepts_call = True

    def __init__(self, hidden: Tensor, head: nn.Module) -> None:
        super().__init__(hidden, head)
        self.head = head
        # Both are set only while `_fused_loss` runs the hooks.
        self.pending_loss: HeadFunction | None = None
        self.inner: _InnerCall | None = None

    def can_fuse(self) -> bool:
        """After the forward pass the head is no longer intercepted, so no loss can run inside its hooks."""
        return not (self.needs_hooks and self.forward_ended)

    def forward_inside_hooks(self, hidden: Tensor, function: HeadFunction) -> Tensor:
        """Compute the pending loss, as the result of the `forward` that the hooks have called."""
        call = HeadCall(hidden, self.head)
        self.inner = _InnerCall(call, call._on_operands(function))
        return self.inner.loss

    def _call_head(self) -> Tensor:
        """Call the head with its hooks, under the autocast of the deferred call."""
        hidden = self.operands.checked()[0]
        if self.device.type == "meta":
            return call_with_hooks(self.head, hidden)
        with torch.autocast(self.device.type, self.autocast, self.autocast is not None):
            return call_with_hooks(self.head, hidden)

    def _logits(self) -> Tensor:
        return self._call_head() if self.needs_hooks else super()._logits().to(self.device)

    def _fused_loss(self, function: HeadFunction) -> Tensor | None:
        if not self.needs_hooks:
            return super()._fused_loss(function)
        self.pending_loss = function
        try:
            output = self._call_head()
            inner: Any = self.inner
        finally:
            self.pending_loss = self.inner = None
        return self._loss_after_hooks(inner, output)

    def _loss_after_hooks(self, inner: _InnerCall, output: Tensor) -> Tensor | None:
        """`output` is what the forward hooks have made of `inner.loss`."""
        if not self.head.weight.is_meta:  # the weight was not offloaded again, so a later read needs no hooks
            call = inner.call
            self.operands, self.needs_hooks = call.operands, False
            self.dtype, self.autocast, self.device = call.dtype, call.autocast, output.device
            self.gemm_dtype = call.gemm_dtype
        return output


class ObservedHeadCall(HookedHeadCall):
    """For hooks that read neither the head's input nor its output, such as a timer's. They run only once."""

    hooked_logits: Tensor | None = None  # the head's output, if the hooks have run without a fused loss

    def can_fuse(self) -> bool:
        return self.hooked_logits is None

    def forward_inside_hooks(self, hidden: Tensor, function: HeadFunction) -> Tensor:
        loss = super().forward_inside_hooks(hidden, function)
        self.inner.call.operands.snapshot_values()  # type: ignore[union-attr]  # a hook may change the weight
        return loss

    def _logits(self) -> Tensor:
        if self.needs_hooks and self.hooked_logits is None:
            self.hooked_logits = self._call_head()
        return super()._logits() if self.hooked_logits is None else self.hooked_logits

    def _loss_after_hooks(self, inner: _InnerCall, output: Tensor) -> Tensor | None:
        if output is not inner.loss:  # a hook has returned logits of its own
            self.hooked_logits = output
            return None
        return super()._loss_after_hooks(inner, output)


class ShardedHeadCall(HookedHeadCall):
    """For a head whose hooks all-gather its weight: an FSDP unit of its own, or ZeRO-3."""

    def end_forward(self) -> None:
        """Takes no snapshot, because every later read is refused."""
        self.forward_ended = True

    def _logits(self) -> Tensor:
        if self.forward_ended:  # a rank that read them alone would hang in the all-gather
            raise RuntimeError(READ_TOO_LATE.format("the head's weight is spread over the ranks"))
        return self._call_head()

    def _loss_after_hooks(self, inner: _InnerCall, output: Tensor) -> Tensor:
        # The gradient has to flow through `output`, which has FSDP's backward hook. If FSDP has cast it to
        # its output dtype, add back what that rounded off.
        loss = inner.loss
        return output if output.dtype == loss.dtype else output + (loss - output).detach()


class TensorParallelHeadCall(ShardedHeadCall):
    """For a vocabulary-parallel head. Its weight stays sharded, and its logits are never gathered."""

    def __init__(self, hidden: Tensor, head: nn.Module) -> None:
        for pre_hook in hooks_of(head)[1].values():  # it knows how the input is laid out over the ranks
            changed = pre_hook(head, (hidden,))
            hidden = changed[0] if isinstance(changed, tuple) else changed
        super().__init__(hidden, head)
        self.operands = SavedOperands(hidden, head.weight, head.bias)  # type: ignore[arg-type]

    def _fused_loss(self, function: HeadFunction) -> Tensor:
        return self._on_operands(function)
