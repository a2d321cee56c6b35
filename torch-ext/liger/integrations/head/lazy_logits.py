"""Logits that have not been computed, and need not be if only the loss looks at them."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.torch_private import in_autograd_function, map_instances
from ..accelerate_private import CONVERTS_OUTPUTS
from .call import HeadCall
from .operands import WAY_OUT


def caller() -> str:
    """The Python module whose code is using the logits, past our frames and PyTorch's decorators."""
    frame: Any = inspect.currentframe()
    while frame.f_globals.get("__package__") in (__package__, "torch", "torch._dynamo"):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "")


def refuse_gradient_of_logits(name: str) -> None:
    raise RuntimeError(f"{name} would miss the loss's gradient, which passes no logits. {WAY_OUT}")


def is_scale(value: Any) -> bool:
    return isinstance(value, (int, float)) and value != 0


class Step(NamedTuple):
    name: str  # "mul", "div", "tanh", "float", or "to" a device
    arguments: tuple[Any, ...] = ()

    def factor(self) -> float:
        return (
            self.arguments[0] if self.name == "mul" else 1 / self.arguments[0] if self.name == "div" else 1.0
        )


class Finish(NamedTuple):
    """What a model does to its head's output, as the fused head's options."""

    scale: float
    softcap: float | None


class LazyLogits:
    """Stands in for the head's output. In the forward pass it records scalar `*` and `/`, `tanh`,
    `float()` and `to`, if they come in the grad mode of the head's call.

    Anything else computes the real logits, once, in that grad mode, and is then done to those.
    """

    def __init__(self, call: HeadCall, steps: tuple[Step, ...] = ()) -> None:
        self.call = call
        self.steps = steps
        self.tensor: Tensor | None = None

    def scale_and_softcap(self) -> Finish | None:
        """None if the fused head cannot stand for these logits."""
        before, after, squashed = 1.0, 1.0, 0
        for step in self.steps:
            squashed += step.name == "tanh"
            before, after = (before, after * step.factor()) if squashed else (before * step.factor(), after)
        if self.tensor is not None or squashed > 1 or after == 0 or not self.call.can_fuse():
            return None
        # after * tanh(before * z) = |after| * tanh(after * before * z / |after|): tanh is odd.
        return Finish(before * after, abs(after) if squashed else None)

    def _replay(self, logits: Tensor) -> Tensor:
        for name, arguments in self.steps:
            logits = getattr(logits, name)(*arguments)
        return logits

    def computed(self) -> Tensor:
        if self.tensor is not None and self.requires_grad and not torch.compiler.is_compiling():
            if self.tensor.is_inference():  # compiled code read them first, and cannot leave inference mode
                self.tensor = None
        if self.tensor is None:
            self.tensor = self.call.compute(self._replay)
        return self.tensor

    def compute(self) -> Tensor:
        """The real logits, for a reader who holds this stand-in."""
        if self.requires_grad and in_autograd_function():
            raise RuntimeError(
                "Lazy logits went into an autograd.Function, which tracks tensors only and would "
                "drop their gradient. Pass it logits[...] instead."
            )
        return self.computed()

    def _records(self, conversion: bool = False) -> bool:
        """After the pass, a step is a reader's copy, which is taken at once.

        But accelerate converts every output of a model, whether anyone will read it or not.
        """
        if self.tensor is not None or not self.call.in_same_modes():
            return False
        if not self.call.sealed:
            return True
        return conversion and (torch.compiler.is_compiling() or caller() == CONVERTS_OUTPUTS)

    def _with(self, name: str, *arguments: Any) -> LazyLogits:
        return LazyLogits(self.call, (*self.steps, Step(name, arguments)))

    def converted(self, *args: Any, **kwargs: Any) -> LazyLogits | None:
        """`to(*args, **kwargs)` without computing anything, or None if that has to be done now."""
        target = args[0] if len(args) == 1 and kwargs.keys() <= {"non_blocking"} else None
        moves = isinstance(target, (torch.device, str, int))
        device = torch.empty(0, device=target).device if moves else None
        # Until its hooks have run, the head's device is not known.
        if target is self.dtype or (moves and device == self.device and not self.call.needs_hooks):
            return self
        if (moves or target is torch.float32) and self._records(conversion=True):
            return self._with("to", device) if moves else self._with("float")
        return None

    def to(self, *args: Any, **kwargs: Any) -> Any:
        lazy = self.converted(*args, **kwargs) if self.tensor is None else None
        return self.compute().to(*map(real, args), **kwargs) if lazy is None else lazy

    def _scaled(self, name: str, other: Any) -> Any:
        if is_scale(other) and self._records():
            return self._with(name, other)
        return getattr(self.compute(), name)(real(other))

    def __mul__(self, other: Any) -> Any:
        return self._scaled("mul", other)

    def __rmul__(self, other: Any) -> Any:
        return self._scaled("mul", other)

    def __truediv__(self, other: Any) -> Any:
        return self._scaled("div", other)

    def _scaled_in_place(self, name: str, other: Any) -> LazyLogits:
        if is_scale(other) and self._records():
            self.steps = (*self.steps, Step(name, (other,)))
        else:
            getattr(self.compute(), f"{name}_")(real(other))
        return self

    def __imul__(self, other: Any) -> LazyLogits:
        return self._scaled_in_place("mul", other)

    def __itruediv__(self, other: Any) -> LazyLogits:
        return self._scaled_in_place("div", other)

    def tanh(self) -> Any:
        return self._with("tanh") if self._records() else self.compute().tanh()

    def contiguous(self) -> LazyLogits:
        return self

    @property
    def shape(self) -> torch.Size:
        return (
            torch.Size((*self.call.tokens, self.call.vocabulary))
            if self.tensor is None
            else self.tensor.shape
        )

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if any(step.name == "float" for step in self.steps) else self.call.dtype

    @property
    def device(self) -> torch.device:
        moves = [step.arguments[0] for step in self.steps if step.name == "to"]
        return moves[-1] if moves else self.call.device

    @property
    def requires_grad(self) -> bool:
        return self.call.requires_grad

    @property
    def data(self) -> Tensor:
        """A property, so that an assignment raises instead of being lost."""
        return self.compute().data

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __getattr__(self, name: str) -> Any:
        # Libraries ask any output for attributes of their own; that must not cost a GEMM.
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if name in ("register_hook", "retain_grad") and self.call.fused:
            refuse_gradient_of_logits(name)
        return getattr(self.compute(), name)

    def __repr__(self) -> str:
        return f"LazyLogits(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.compute(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.compute().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tanh and len(args) == 1 and not kwargs:
            return args[0].tanh()
        args, kwargs = map_instances(LazyLogits, real, (args, kwargs or {}))
        return function(*args, **kwargs)

    def float(self) -> Any:  # last, because it shadows the builtin in this class's annotations
        return self.to(torch.float32)


def real(value: Any) -> Any:
    return value.compute() if isinstance(value, LazyLogits) else value


def _forwarded(name: str) -> Callable[..., Any]:
    def method(self: LazyLogits, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.compute(), name)(*map(real, args), **kwargs)

    return method


# Python looks operators up on the class, where `__getattr__` is not asked.
for _name in (
    "add radd iadd sub rsub isub rtruediv floordiv mod pow rpow matmul rmatmul neg pos abs "
    "lt le gt ge eq ne getitem setitem len iter bool array dlpack dlpack_device"
).split():
    setattr(LazyLogits, f"__{_name}__", _forwarded(f"__{_name}__"))
