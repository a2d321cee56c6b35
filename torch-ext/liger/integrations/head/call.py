"""A call of a model's head that was put off, until the loss or a reader of the logits completes it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...core.autograd import autocast_dtype
from ...core.torch_private import call_with_hooks, hooks_of, outside_checkpoints
from .operands import TOO_LATE, Head, Operands

#: A loss over the head's operands.
Loss = Callable[[Head], Any]


def _in_inference_mode() -> bool:
    return not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()


class HeadCall:
    """The head's operands, and the modes that it was called in."""

    #: Whether completing the call means running the head's hooks.
    needs_hooks = False
    #: Whether the whole call of the head is put off, and not just its `forward`.
    intercepts = False

    def __init__(self, hidden: Tensor, head: Any) -> None:
        weight, bias = head.weight, head.bias
        operands = Operands(hidden, None, None) if self.needs_hooks else Operands(hidden, weight, bias)
        vocabulary = getattr(weight, "ds_shape", weight.shape)[0]  # ZeRO-3 leaves the weight empty
        self._begin(operands, vocabulary, (hidden, weight, bias))

    def _begin(self, operands: Operands, vocabulary: int, trainable: Any) -> None:
        hidden: Any = operands.tensors[0]
        self.operands, self.tokens, self.vocabulary = operands, hidden.shape[:-1], vocabulary
        self.device, self.autocast = hidden.device, autocast_dtype(hidden)
        self.dtype = self.autocast or hidden.dtype  # of the logits
        self.gemm_dtype = self.autocast  # which the operands are cast to, if any
        self.grad_enabled, self.inference = torch.is_grad_enabled(), _in_inference_mode()
        self.requires_grad = self.grad_enabled and any(x is not None and x.requires_grad for x in trainable)
        self.fused = False  # whether a loss has been computed without the logits
        self.is_behind_loss = False  # whether autograd leads from a fused loss to its logits
        self.sealed = False  # whether the model's forward pass has ended
        self.engine: str | None = None  # one whose backward starts only from tensors in the model's output
        self.on_gradient: Callable[[], None] | None = None  # called when a gradient passes the logits
        self.awaits_loss = False  # whether any cross entropy of the logits may yet be fused
        self.loss_options: dict[str, Any] = {}  # keywords for that
        self.saving_hooks: Any = None  # those of the checkpoint or the offloader that the call was made under
        self.kept: Any = None  # a weak set, for the storages of the tensors that stand for its logits
        self.admits_loss: Callable[[int], bool] | None = None  # whether fusing one over so many tokens pays
        self.awaiting_backward: Any = None  # a weak set, which it leaves in backward
        self.on_fused: Callable[[], None] | None = None
        self.on_computed: Callable[[], None] | None = None

    def in_same_modes(self) -> bool:
        return torch.is_grad_enabled() == self.grad_enabled and _in_inference_mode() == self.inference

    def can_fuse(self) -> bool:
        return True

    def seal(self) -> None:
        """Call when the forward pass ends: from here on an optimizer may change the head."""
        self.sealed = True
        self.operands.keep_samples()

    def detached(self) -> HeadCall:
        twin = copy.copy(self)
        twin.operands = self.operands.detached()
        return twin

    def loss(self, function: Loss) -> Any:
        """`function` of the operands, in place of the logits. None if a hook brought other logits."""
        with torch.set_grad_enabled(self.grad_enabled and torch.is_grad_enabled()):
            loss = self._complete(function)
        if loss is not None:
            self.fused = True
            self._guard_gradient(loss)
            if self.on_fused is not None:
                self.on_fused()
        return loss

    def compute(self, finish: Callable[[Tensor], Tensor]) -> Tensor:
        """`finish` of the logits, in the modes of the call, whatever those of the reader are."""
        if torch.compiler.is_compiling():
            with torch.set_grad_enabled(self.grad_enabled):
                return finish(self._guard_gradient(self._logits()))
        if self.on_computed is not None:
            self.on_computed()
        with torch.inference_mode(self.inference), torch.set_grad_enabled(self.grad_enabled):
            with outside_checkpoints():
                logits = self._guard_gradient(self._logits())
                if logits.requires_grad:
                    logits.register_hook(self._tell_of_gradient)
                return finish(logits)

    def _logits(self) -> Tensor:
        return self._on_operands(Head.logits)

    def _complete(self, function: Loss) -> Tensor | None:
        return self._on_operands(function)

    def _on_operands(self, function: Loss) -> Tensor:
        """`function` of the operands, cast as they would have been."""
        check = self.operands.checked
        if self.engine is not None and torch.compiler.is_compiling():
            check = torch.compiler.disable(check)  # compiled code would read a freed weight
        dtype, unpack = self.gemm_dtype, self.operands.unpack
        tensors: Any = [x if x is None or dtype is None else x.to(dtype) for x in check()]
        hidden, weight, bias, *low_rank = tensors
        weight = weight if unpack is None else unpack(hidden.dtype)
        head = Head(hidden, weight, bias, (low_rank[0], low_rank[1]) if low_rank else None)
        if autocast_dtype(hidden) is None:
            return function(head)
        with torch.autocast(hidden.device.type, enabled=False):
            return function(head)

    def _guard_gradient(self, result: Tensor) -> Tensor:
        if self.engine is not None and result.requires_grad:
            result.register_hook(self._refuse_gradient)
        return result

    def _tell_of_gradient(self, _: Tensor) -> None:
        if self.on_gradient is not None:
            self.on_gradient()

    def _refuse_gradient(self, _: Tensor) -> None:
        raise RuntimeError(TOO_LATE.format(f"{self.engine} would miss a gradient that passes them"))


class PlacedHeadCall(HeadCall):
    """For a head whose hook brings its weight and its input together, as `device_map`'s does.

    The whole call is put off, hooks included, and the head's `forward` computes the loss inside them.
    """

    needs_hooks = intercepts = True

    def __init__(self, hidden: Tensor, head: Any) -> None:
        super().__init__(hidden, head)
        self.head = head
        self.pending: Loss | None = None  # what `inside` computes, while the hooks run
        self.inner: tuple[HeadCall, Tensor] | None = None  # the call inside the hooks, and its loss

    def can_fuse(self) -> bool:
        return not (self.needs_hooks and self.sealed)

    def inside(self, hidden: Tensor, function: Loss) -> Tensor:
        """The result of the head's `forward`, which its hooks have called with `hidden`."""
        call = HeadCall(hidden, self.head)
        self.inner = call, call._on_operands(function)
        return self.inner[1]

    def _through_hooks(self) -> Tensor:
        hidden = self.operands.checked()[0]
        if self.device.type == "meta":
            return call_with_hooks(self.head, hidden)
        with torch.autocast(self.device.type, self.autocast, self.autocast is not None):
            return call_with_hooks(self.head, hidden)

    def _logits(self) -> Tensor:
        return self._through_hooks() if self.needs_hooks else super()._logits().to(self.device)

    def _complete(self, function: Loss) -> Tensor | None:
        if not self.needs_hooks:
            return super()._complete(function)
        self.pending = function
        try:
            outside = self._through_hooks()
            inner: Any = self.inner
        finally:
            self.pending = self.inner = None
        return self._after_hooks(*inner, outside)  # type: ignore[call-arg]

    def _after_hooks(self, call: HeadCall, loss: Tensor, outside: Tensor) -> Tensor | None:
        if not self.head.weight.is_meta:  # the hook has not offloaded it, so readers need no hook
            self.operands, self.needs_hooks = call.operands, False
            self.dtype, self.autocast, self.device = call.dtype, call.autocast, outside.device
            self.gemm_dtype = call.gemm_dtype
        return outside


class WatchedHeadCall(PlacedHeadCall):
    """For a head with hooks that read neither its input nor its output. They run once, around the loss."""

    result: Tensor | None = None  # the logits, if the hooks have run and there was no fused loss

    def can_fuse(self) -> bool:
        return self.result is None

    def inside(self, hidden: Tensor, function: Loss) -> Tensor:
        loss = super().inside(hidden, function)
        self.inner[0].operands.keep_samples()  # type: ignore[index]  # a hook may change the weight
        return loss

    def _logits(self) -> Tensor:
        if self.needs_hooks and self.result is None:
            self.result = self._through_hooks()
        return super()._logits() if self.result is None else self.result

    def _after_hooks(self, call: HeadCall, loss: Tensor, outside: Tensor) -> Tensor | None:
        if outside is not loss:
            self.result = outside
            return None
        return super()._after_hooks(call, loss, outside)


class GatheredHeadCall(PlacedHeadCall):
    """For a head whose hooks gather its weight from other ranks: an FSDP unit, or ZeRO-3."""

    def seal(self) -> None:
        self.sealed = True

    def _logits(self) -> Tensor:
        if self.sealed:  # a rank that read them alone would wait for the others for ever
            raise RuntimeError(TOO_LATE.format("the head's weight is spread over the ranks"))
        return self._through_hooks()

    def _after_hooks(self, call: HeadCall, loss: Tensor, outside: Tensor) -> Tensor:
        # The gradient has to pass through the hooks' result, which FSDP may have rounded.
        return outside if outside.dtype == loss.dtype else outside + (loss - outside).detach()


class SplitHeadCall(GatheredHeadCall):
    """For a tensor-parallel head. Its weight stays split, and its hook that gathers logits is not run."""

    def __init__(self, hidden: Tensor, head: nn.Module) -> None:
        for hook in hooks_of(head)[1].values():  # it knows how the tokens are spread
            changed = hook(head, (hidden,))
            hidden = changed[0] if isinstance(changed, tuple) else changed
        super().__init__(hidden, head)
        self.operands = Operands(hidden, head.weight, head.bias)  # type: ignore[arg-type]

    def _complete(self, function: Loss) -> Tensor:
        return self._on_operands(function)
