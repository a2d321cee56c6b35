"""`HeadCall`: a deferred call of a model's head, which a fused loss or a reader of the logits completes."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...core.autograd import autocast_dtype
from ...core.torch_private import outside_checkpoints
from .saved_operands import READ_TOO_LATE, HeadTensors, SavedOperands

#: What completes a call: a fused loss, or `HeadTensors.logits`.
HeadFunction = Callable[[HeadTensors], Any]


def _in_inference_mode() -> bool:
    return not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()


class CallTracker:
    """Is told what becomes of a deferred call, and says which further losses may fuse with it.

    This base class ignores every event, and lets only the model's `loss_function` fuse. The forward pass that
    defers a call may give it a subclass, as `any_loss.py` does.
    """

    #: Whether any cross entropy of the logits may still be fused. If so, views and casts are deferred too.
    awaits_loss = False
    #: The saved-tensor hooks, of a checkpoint or an offloader, under which a loss on `TensorLogits` may fuse.
    saving_hooks: Any = None

    def loss_options(self) -> dict[str, Any]:
        """Keywords for the fused op of an awaited loss."""
        return {}

    def admit_loss(self, tokens: int) -> bool:
        """Count an awaited training loss over this many tokens, and return whether to fuse it."""
        return True

    def on_fused(self) -> None:
        """A loss was computed without the logits."""

    def on_materialized(self) -> None:
        """The logits are being computed."""

    def on_gradient(self) -> None:
        """A gradient is passing through the materialized logits."""

    def on_lazy_storage(self, storage: Any) -> None:
        """A `TensorLogits` that depends on the call was made, with this `_LazyStorage`."""

    def on_graph_freed(self) -> None:
        """A backward pass without `retain_graph` has reached the logits' node in the autograd graph."""


class HeadCall:
    """The operands of a head's call, and the grad, inference and autocast modes that it was made in.

    This class serves a plain `nn.Linear` without forward hooks. `call_types.py` picks a subclass for others.
    """

    #: Whether completing the call has to run the head's hooks, which provide its weight.
    needs_hooks = False
    #: Whether the head's whole `__call__` is deferred, and not just its `forward`.
    intercepts_call = False

    def __init__(self, hidden: Tensor, head: Any) -> None:
        weight, bias = head.weight, head.bias
        operands = (
            SavedOperands(hidden, None, None) if self.needs_hooks else SavedOperands(hidden, weight, bias)
        )
        vocab_size = getattr(weight, "ds_shape", weight.shape)[0]  # ZeRO-3 leaves the weight empty
        self._record(operands, vocab_size, (hidden, weight, bias))

    def _record(self, operands: SavedOperands, vocab_size: int, inputs: Sequence[Tensor | None]) -> None:
        """The logits require a gradient if one of `inputs` does."""
        hidden = operands.hidden
        self.operands, self.token_shape, self.vocab_size = operands, hidden.shape[:-1], vocab_size
        self.device, self.autocast = hidden.device, autocast_dtype(hidden)
        self.dtype = self.autocast or hidden.dtype  # of the logits
        self.gemm_dtype = self.autocast  # the operands are cast to it, unless it is None
        self.grad_enabled, self.inference = torch.is_grad_enabled(), _in_inference_mode()
        self.requires_grad = self.grad_enabled and any(x is not None and x.requires_grad for x in inputs)
        self.fused = False  # whether a loss has been computed without the logits
        self.precedes_fused_loss = False  # whether backward from a fused loss reaches these logits' node
        self.forward_ended = False  # whether the model's forward pass has returned
        # The name of a distributed engine that would miss a gradient through logits made after that pass.
        self.engine: str | None = None
        self.tracker = CallTracker()

    def in_same_modes(self) -> bool:
        """Whether grad mode and inference mode are now what they were in the head's call."""
        return torch.is_grad_enabled() == self.grad_enabled and _in_inference_mode() == self.inference

    def can_fuse(self) -> bool:
        return True

    def end_forward(self) -> None:
        """Call when the model's forward pass returns: from here on an optimizer may change the head."""
        self.forward_ended = True
        self.operands.snapshot_values()

    def detached(self) -> HeadCall:
        """A copy whose operands are autograd leaves on the same memory. It shares the tracker."""
        twin = copy.copy(self)
        twin.operands = self.operands.detached()
        return twin

    def loss(self, function: HeadFunction) -> Any:
        """Complete the call with a fused loss. Returns None if a hook replaced the head's output."""
        with torch.set_grad_enabled(self.grad_enabled and torch.is_grad_enabled()):
            loss = self._fused_loss(function)
        if loss is not None:
            self.fused = True
            self._guard_gradient(loss)
            self.tracker.on_fused()
        return loss

    def compute(self, transform: Callable[[Tensor], Tensor]) -> Tensor:
        """Materialize `transform(logits)`, in the modes of the head's call and not those of the reader."""
        if torch.compiler.is_compiling():
            with torch.set_grad_enabled(self.grad_enabled):
                return transform(self._guard_gradient(self._logits()))
        self.tracker.on_materialized()
        with torch.inference_mode(self.inference), torch.set_grad_enabled(self.grad_enabled):
            with outside_checkpoints():
                logits = self._guard_gradient(self._logits())
                if logits.requires_grad:
                    logits.register_hook(self._report_gradient)
                return transform(logits)

    def _logits(self) -> Tensor:
        return self._on_operands(HeadTensors.logits)

    def _fused_loss(self, function: HeadFunction) -> Tensor | None:
        return self._on_operands(function)

    def _on_operands(self, function: HeadFunction) -> Tensor:
        """Call `function`, with autocast off, on the operands as the head's own GEMM would have cast them."""
        check = self.operands.checked
        if self.engine is not None and torch.compiler.is_compiling():
            check = torch.compiler.disable(check)  # compiled code would read a weight that FSDP has freed
        dtype, dequantize = self.gemm_dtype, self.operands.dequantize
        tensors: Any = [x if x is None or dtype is None else x.to(dtype) for x in check()]
        hidden, weight, bias, *low_rank = tensors
        weight = weight if dequantize is None else dequantize(hidden.dtype)
        head = HeadTensors(hidden, weight, bias, (low_rank[0], low_rank[1]) if low_rank else None)
        if autocast_dtype(hidden) is None:
            return function(head)
        with torch.autocast(hidden.device.type, enabled=False):
            return function(head)

    def _guard_gradient(self, result: Tensor) -> Tensor:
        """Make a backward through `result` raise if the engine would not notice it."""
        if self.engine is not None and result.requires_grad:
            result.register_hook(self._refuse_gradient)
        return result

    def _report_gradient(self, _: Tensor) -> None:
        self.tracker.on_gradient()

    def _refuse_gradient(self, _: Tensor) -> None:
        raise RuntimeError(READ_TOO_LATE.format(f"{self.engine} would miss a gradient that passes them"))
