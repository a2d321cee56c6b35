"""`LazyLogits`: what a deferred head returns in a call with labels.

It is a plain Python object and not a tensor subclass, so Dynamo can trace it. It records only what models do
between their head and their loss: scale, softcap, upcast and move. `tensor_logits.py` wraps it in a tensor.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, SupportsIndex

import torch
from torch import Tensor

from ...core.torch_private import in_autograd_function, map_instances
from ..accelerate_private import CONVERTS_OUTPUTS
from .call import HeadCall
from .saved_operands import WORKAROUND


def calling_module() -> str:
    """The name of the Python module that is using the logits, skipping our frames and PyTorch's wrappers."""
    frame: Any = inspect.currentframe()
    while frame.f_globals.get("__package__") in (__package__, "torch", "torch._dynamo"):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "")


def refuse_gradient_of_logits(name: str) -> None:
    """Raise for a request, such as `retain_grad`, to see the gradient of logits that a loss bypassed."""
    raise RuntimeError(f"{name} would miss the loss's gradient, which passes no logits. {WORKAROUND}")


def is_scale(value: object) -> bool:
    """Whether multiplying or dividing by `value` can become the fused head's `logit_scale`."""
    return isinstance(value, (int, float)) and value != 0


class LogitOp(NamedTuple):
    """A recorded call of a `Tensor` method on the logits."""

    name: str  # "mul", "div", "tanh", "float", or "to" a device
    arguments: tuple[Any, ...] = ()

    def factor(self) -> float:
        """What the op multiplies the logits by; 1 if it is not a scaling."""
        return (
            self.arguments[0] if self.name == "mul" else 1 / self.arguments[0] if self.name == "div" else 1.0
        )


class ScaleAndSoftcap(NamedTuple):
    """A chain of `LogitOp`s as options of the fused head: softcap · tanh(scale · z / softcap)."""

    scale: float
    softcap: float | None


class LazyLogits:
    """The output of a deferred `HeadCall`, followed by `ops`.

    During the forward pass it records scalar `*` and `/`, `tanh`, `float()` and `to`, if they come in the
    grad mode of the head's call. Anything else materializes the logits, once and in that grad mode, and is
    applied to the result.
    """

    def __init__(self, call: HeadCall, ops: tuple[LogitOp, ...] = ()) -> None:
        self.call = call
        self.ops = ops
        self.tensor: Tensor | None = None  # the values, once they are materialized

    def scale_and_softcap(self) -> ScaleAndSoftcap | None:
        """The recorded ops as options of the fused head; None if it cannot produce these logits."""
        before, after, tanh_count = 1.0, 1.0, 0  # the factors before and after the tanh
        for op in self.ops:
            tanh_count += op.name == "tanh"
            before, after = (before, after * op.factor()) if tanh_count else (before * op.factor(), after)
        if self.tensor is not None or tanh_count > 1 or after == 0 or not self.call.can_fuse():
            return None
        # after * tanh(before * z) = |after| * tanh(after * before * z / |after|): tanh is odd.
        return ScaleAndSoftcap(before * after, abs(after) if tanh_count else None)

    def _replay(self, logits: Tensor) -> Tensor:
        for name, arguments in self.ops:
            logits = getattr(logits, name)(*arguments)
        return logits

    def computed(self) -> Tensor:
        """The real logits, computed at the first call. For our own use: users' reads go to `materialize`."""
        if self.tensor is not None and self.requires_grad and not torch.compiler.is_compiling():
            if self.tensor.is_inference():  # compiled code made them, and could not leave that mode
                self.tensor = None
        if self.tensor is None:
            self.tensor = self.call.compute(self._replay)
        return self.tensor

    def materialize(self) -> Tensor:
        """`computed`, but it raises where the reader would silently lose the gradient."""
        if self.requires_grad and in_autograd_function():
            raise RuntimeError(
                "Lazy logits went into an autograd.Function, which tracks tensors only and would "
                "drop their gradient. Pass it logits[...] instead."
            )
        return self.computed()

    def _can_record(self, conversion: bool = False) -> bool:
        """Whether an op may be recorded now, instead of being applied to the real logits.

        After the forward pass the weight may change, so a reader's op has to run at once. The exception is a
        `conversion` by accelerate, which upcasts or moves every output whether or not anyone will read it.
        """
        if self.tensor is not None or not self.call.in_same_modes():
            return False
        if not self.call.forward_ended:
            return True
        return conversion and (torch.compiler.is_compiling() or calling_module() == CONVERTS_OUTPUTS)

    def _followed_by(self, name: str, *arguments: Any) -> LazyLogits:
        return LazyLogits(self.call, (*self.ops, LogitOp(name, arguments)))

    def converted(self, *args: Any, **kwargs: Any) -> LazyLogits | None:
        """The lazy result of `to(*args, **kwargs)`, or None if the conversion needs the real logits."""
        target = args[0] if len(args) == 1 and kwargs.keys() <= {"non_blocking"} else None
        moves = isinstance(target, (torch.device, str, int))
        device = torch.empty(0, device=target).device if moves else None
        # Until its hooks have run, the head's device is not known.
        if target is self.dtype or (moves and device == self.device and not self.call.needs_hooks):
            return self
        if (moves or target is torch.float32) and self._can_record(conversion=True):
            return self._followed_by("to", device) if moves else self._followed_by("float")
        return None

    def to(self, *args: Any, **kwargs: Any) -> Tensor | LazyLogits:
        lazy = self.converted(*args, **kwargs) if self.tensor is None else None
        return self.materialize().to(*map(materialized, args), **kwargs) if lazy is None else lazy

    def _scaled(self, name: str, other: object) -> Tensor | LazyLogits:
        if is_scale(other) and self._can_record():
            return self._followed_by(name, other)
        return getattr(self.materialize(), name)(materialized(other))

    def __mul__(self, other: object) -> Tensor | LazyLogits:
        return self._scaled("mul", other)

    def __rmul__(self, other: object) -> Tensor | LazyLogits:
        return self._scaled("mul", other)

    def __truediv__(self, other: object) -> Tensor | LazyLogits:
        return self._scaled("div", other)

    def _scaled_in_place(self, name: str, other: object) -> LazyLogits:
        if is_scale(other) and self._can_record():
            self.ops = (*self.ops, LogitOp(name, (other,)))
        else:
            getattr(self.materialize(), f"{name}_")(materialized(other))
        return self

    def __imul__(self, other: object) -> LazyLogits:
        return self._scaled_in_place("mul", other)

    def __itruediv__(self, other: object) -> LazyLogits:
        return self._scaled_in_place("div", other)

    def tanh(self) -> Tensor | LazyLogits:
        return self._followed_by("tanh") if self._can_record() else self.materialize().tanh()

    def contiguous(self) -> LazyLogits:
        return self

    @property
    def shape(self) -> torch.Size:
        return (
            torch.Size((*self.call.token_shape, self.call.vocab_size))
            if self.tensor is None
            else self.tensor.shape
        )

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if any(op.name == "float" for op in self.ops) else self.call.dtype

    @property
    def device(self) -> torch.device:
        moves = [op.arguments[0] for op in self.ops if op.name == "to"]
        return moves[-1] if moves else self.call.device

    @property
    def requires_grad(self) -> bool:
        return self.call.requires_grad

    @property
    def data(self) -> Tensor:
        """A read-only property, so that `logits.data = ...` raises instead of being lost."""
        return self.materialize().data

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def __getattr__(self, name: str) -> Any:
        # Libraries probe every output for attributes of their own. That must not cost a GEMM.
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if name in ("register_hook", "retain_grad") and self.call.fused:
            refuse_gradient_of_logits(name)
        return getattr(self.materialize(), name)

    def __repr__(self) -> str:
        return f"LazyLogits(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.materialize(), memo)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self.materialize().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if function is torch.tanh and len(args) == 1 and not kwargs:
            return args[0].tanh()
        args, kwargs = map_instances(LazyLogits, materialized, (args, kwargs or {}))
        return function(*args, **kwargs)

    def float(self) -> Any:  # last, because it shadows the builtin in this class's annotations
        return self.to(torch.float32)


def materialized(value: Any) -> Any:
    """The real logits if `value` is `LazyLogits`, and otherwise `value` itself."""
    return value.materialize() if isinstance(value, LazyLogits) else value


def _materializing(name: str) -> Callable[..., Any]:
    """A method that calls the `Tensor` method `name` on the real logits."""

    def method(self: LazyLogits, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.materialize(), name)(*map(materialized, args), **kwargs)

    return method


# Python looks operators up on the class, bypassing `__getattr__`, so each needs a method of its own.
for _name in (
    "add radd iadd sub rsub isub rtruediv floordiv mod pow rpow matmul rmatmul neg pos abs "
    "lt le gt ge eq ne getitem setitem len iter bool array dlpack dlpack_device"
).split():
    setattr(LazyLogits, f"__{_name}__", _materializing(f"__{_name}__"))
