"""Watches each operation of a `forward`, and stops at the first that a formula or a layer cannot account for.

A numeric comparison at one shape misses a clamp that it does not reach, a value that is kept for an auxiliary
loss, or a branch on the number of tokens. Here those show as an operation, a tensor that outlives the call,
or a comparison.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SIZES = frozenset(("shape", "size", "numel", "len"))
_DEVICE = frozenset(("device", "is_cuda", "is_cpu"))
_RANK = frozenset(("dim", "ndim"))
#: What code may ask of a tensor without computing anything.
QUESTIONS = (
    _SIZES | _DEVICE | _RANK | {"dtype", "requires_grad", "is_floating_point", "is_complex", "itemsize"}
)
CASTS = frozenset("to type type_as float double half bfloat16".split())
#: Operations that only rearrange elements.
MOVES = frozenset(
    "view view_as reshape reshape_as flatten unflatten transpose permute contiguous "
    "getitem narrow chunk split split_with_sizes tensor_split".split()
)
_SYNONYMS = {"truediv": "div", "true_divide": "div", "multiply": "mul", "clip": "clamp", "concat": "cat"}


class Unaccounted(BaseException):
    """The reason to leave a module alone. The model's own `except Exception` must not swallow it."""


class Operation(NamedTuple):
    function: Callable[..., Any]
    name: str  # the same for `torch.add`, `+`, `+=` and `add_`
    in_place: bool
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def operands(self) -> list[Any]:
        return leaves((self.args, tuple(self.kwargs.values())))

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)


def leaves(value: Any) -> list[Any]:
    if isinstance(value, (tuple, list)):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


def _operation(function: Any, args: Any, kwargs: dict[str, Any]) -> Operation:
    name = getattr(function, "__name__", repr(function))
    if name == "__get__":
        name = function.__self__.__name__
    in_place, bare = name.endswith("_") and not name.endswith("__"), name.strip("_")
    if name.endswith("__") and bare[0] in "ir" and bare[1:] in ("add", "sub", "mul", "div", "truediv", "pow"):
        in_place, bare = bare[0] == "i", bare[1:]
    in_place |= bool(kwargs.get("inplace")) or kwargs.get("out") is not None
    return Operation(function, _SYNONYMS.get(bare, bare), in_place, tuple(args), kwargs)


class TokenCount(int):
    """A size that differs from call to call. Code may shape tensors by it, but not branch on it."""

    __hash__ = int.__hash__

    def _branch(self, *_: Any) -> NoReturn:
        raise Unaccounted("it depends on the number of tokens")

    __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __float__ = __truediv__ = __rtruediv__ = _branch
    __pow__ = __rpow__ = _branch

    def __eq__(self, other: object) -> bool:
        """A check that two tensors agree in shape is no branch."""
        return True if isinstance(other, TokenCount) and int.__eq__(self, other) else self._branch()

    def __ne__(self, other: object) -> bool:
        return not self == other


def _arithmetic(name: str) -> Callable[[TokenCount, Any], TokenCount]:
    def method(self: TokenCount, other: Any) -> TokenCount:
        return TokenCount(getattr(int, name)(self, other)) if isinstance(other, int) else self._branch()

    return method


for _name in ("add", "sub", "mul", "floordiv", "mod"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(TokenCount, _method, _arithmetic(_method))


def is_idle_dropout(operation: Operation) -> bool:
    """`F.dropout` hands its rate and its mode to a mode by name."""
    rate, training = operation.kwargs.get("p"), operation.kwargs.get("training")
    return operation.name == "dropout" and (rate == 0 or training is False)


class Recorder(TorchFunctionMode):
    """Passes each operation to `step`. Its tensors are on the CPU, but claim to be on `device`."""

    #: The operations that may be given a number of tokens.
    shaping = MOVES | {"expand"}

    def __init__(self, token_counts: Collection[int], device: str) -> None:
        super().__init__()
        self.token_counts, self.device = token_counts, torch.device(device)
        self.asked_device = self.asked_rank = False
        self._paused = False
        self._grad_enabled = torch.is_grad_enabled()
        self._made: dict[int, tuple[weakref.ref[Tensor], Any]] = {}

    def step(self, operation: Operation) -> Any:
        """The operation's result, with each new tensor in it passed to `track`."""
        raise NotImplementedError

    def track(self, tensor: Tensor, value: Any) -> Tensor:
        """Remember `value` for a tensor that has to be gone when the call ends."""
        self._made[id(tensor)] = weakref.ref(tensor), value
        return tensor

    def value_of(self, tensor: Tensor) -> Any:
        reference, value = self._made.get(id(tensor), (None, None))
        return value if reference is not None and reference() is tensor else None

    def alive(self) -> list[Any]:
        """The values of the tracked tensors that something still refers to."""
        return [value for reference, value in self._made.values() if reference() is not None]

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For our own code, in a stand-in that the `forward` calls."""
        self.check_modes()
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def check_modes(self) -> None:
        if torch.is_grad_enabled() != self._grad_enabled:
            raise Unaccounted("it switches autograd on or off, or has an autograd function of its own")

    def answer(self, question: Operation) -> Any:
        if question.name in _DEVICE:
            self.asked_device = True
            return self.device if question.name == "device" else question.name == f"is_{self.device.type}"
        self.asked_rank |= question.name in _RANK
        answer = question.run()
        if question.name == "len":  # Python would turn our answer into a plain int
            raise Unaccounted("it depends on the number of tokens")
        if isinstance(answer, torch.Size):
            return torch.Size([self._size(size) for size in answer])
        if question.name == "numel":
            return TokenCount(answer)
        return self._size(answer) if question.name == "size" else answer

    def _size(self, size: int) -> int:
        return TokenCount(size) if size in self.token_counts else size

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._paused:
            return function(*args, **(kwargs or {}))
        operation = _operation(function, args, kwargs or {})
        if operation.name in QUESTIONS:
            return self.answer(operation)
        if operation.name == "set_grad_enabled":
            return operation.run()
        self.check_modes()
        shaping = operation.name in self.shaping
        if not shaping and any(isinstance(operand, TokenCount) for operand in operation.operands()):
            raise Unaccounted("it depends on the number of tokens")
        kwargs = {name: self._real(value) for name, value in operation.kwargs.items()}
        return self.step(operation._replace(args=self._real(operation.args), kwargs=kwargs))

    def _real(self, value: Any) -> Any:
        if isinstance(value, (torch.device, str)) and str(value).split(":")[0] in ("cpu", "cuda"):
            if value is not self.device:
                raise Unaccounted("it names a device")
            return torch.device("cpu")
        if type(value) in (tuple, list, torch.Size):
            return type(value)(map(self._real, value))
        return int(value) if isinstance(value, TokenCount) else value
