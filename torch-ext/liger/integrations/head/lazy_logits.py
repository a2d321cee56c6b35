"""Logits that have not been computed, and need not be if only the loss looks at them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .call import WAY_OUT, HeadCall


def _inside_autograd_function() -> bool:
    """`Function.apply` alone switches off both modes of differentiation, outside inference mode."""
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
        return False
    return not torch.is_grad_enabled() and not torch._C._is_fwd_grad_enabled()


class Step(NamedTuple):
    name: str  # "mul", "div", "tanh", "float", or "to" a device
    arguments: tuple[Any, ...] = ()


class LazyLogits:
    """Stands in for the head's output. It records scalar `*` and `/`, `tanh`, `float()` and `to`.

    Anything else that is done to it computes the real logits, once, by the recorded steps.
    """

    def __init__(self, call: HeadCall, steps: tuple[Step, ...] = ()) -> None:
        self.call = call
        self.steps = steps
        self.tensor: Tensor | None = None

    def scale_and_softcap(self) -> tuple[float, float | None] | None:
        """The steps as the fused head's two options, or None if it cannot stand for these logits."""
        before, after, squashed = 1.0, 1.0, 0
        for name, arguments in self.steps:
            factor = arguments[0] if name == "mul" else 1 / arguments[0] if name == "div" else 1.0
            squashed += name == "tanh"
            before, after = (before, after * factor) if squashed else (before * factor, after)
        if self.tensor is not None or squashed > 1 or after == 0:
            return None
        # after * tanh(before * z) = |after| * tanh(after * before * z / |after|): tanh is odd.
        return before * after, abs(after) if squashed else None

    def compute(self) -> Tensor:
        if self.call.grad_enabled and _inside_autograd_function():
            raise RuntimeError(
                "Lazy logits went into an autograd.Function, which tracks tensors only and would "
                "drop their gradient. Pass it logits[...] instead."
            )
        if self.tensor is None:
            with torch.set_grad_enabled(self.call.grad_enabled):
                logits = self.call.compute()
                for name, arguments in self.steps:
                    logits = getattr(logits, name)(*arguments)
            self.tensor = logits
        return self.tensor

    def _then(self, name: str, *arguments: Any) -> Any:
        if self.tensor is None and all(isinstance(a, (int, float)) and a != 0 for a in arguments):
            return LazyLogits(self.call, (*self.steps, Step(name, arguments)))
        return getattr(self.compute(), name)(*map(real, arguments))

    def __mul__(self, other: Any) -> Any:
        return self._then("mul", other)

    def __rmul__(self, other: Any) -> Any:
        return self._then("mul", other)

    def __truediv__(self, other: Any) -> Any:
        return self._then("div", other)

    def _in_place(self, name: str, other: Any) -> LazyLogits:
        if self.tensor is None and isinstance(other, (int, float)) and other != 0:
            self.steps = (*self.steps, Step(name, (other,)))
        else:
            getattr(self.compute(), f"{name}_")(real(other))
        return self

    def __imul__(self, other: Any) -> LazyLogits:
        return self._in_place("mul", other)

    def __itruediv__(self, other: Any) -> LazyLogits:
        return self._in_place("div", other)

    def contiguous(self) -> LazyLogits:
        return self

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """accelerate moves every output of a model that is spread over devices."""
        target = args[0] if len(args) == 1 and kwargs.keys() <= {"non_blocking"} else None
        if self.tensor is None and (target is self.dtype or target is torch.float32):
            return self if target == self.dtype else self.float()
        if self.tensor is None and isinstance(target, (torch.device, str, int)):
            return LazyLogits(self.call, (*self.steps, Step("to", (torch.device(target),))))
        return self.compute().to(*map(real, args), **kwargs)

    def tanh(self) -> Any:
        return self._then("tanh")

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.call.hidden.shape[:-1], self.call.vocabulary))

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if any(step.name == "float" for step in self.steps) else self.call.dtype

    @property
    def device(self) -> torch.device:
        moves = [step.arguments[0] for step in self.steps if step.name == "to"]
        return moves[-1] if moves else self.call.hidden.device

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __getattr__(self, name: str) -> Any:
        # Libraries ask any output for attributes of their own; that must not cost a GEMM.
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if name in ("register_hook", "retain_grad") and self.call.fused:
            raise RuntimeError(f"{name} would miss the loss's gradient, which passes no logits. {WAY_OUT}")
        return getattr(self.compute(), name)

    def __repr__(self) -> str:
        return f"LazyLogits(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tanh and len(args) == 1 and not kwargs:
            return args[0].tanh()
        args, kwargs = tree_map_only(LazyLogits, real, (args, kwargs or {}))
        return function(*args, **kwargs)

    def float(self) -> Any:  # last, because it shadows the builtin in this class's annotations
        return self if self.dtype == torch.float32 else self._then("float")


def real(value: Any) -> Any:
    return value.compute() if isinstance(value, LazyLogits) else value


def _forwarded(name: str) -> Callable[..., Any]:
    def method(self: LazyLogits, *arguments: Any) -> Any:
        return getattr(self.compute(), name)(*map(real, arguments))

    return method


# Python looks operators up on the class, where `__getattr__` is not asked.
for _name in (
    "add radd iadd sub rsub isub rtruediv floordiv mod pow rpow matmul rmatmul neg pos abs "
    "lt le gt ge eq ne getitem setitem len iter bool array"
).split():
    setattr(LazyLogits, f"__{_name}__", _forwarded(f"__{_name}__"))
