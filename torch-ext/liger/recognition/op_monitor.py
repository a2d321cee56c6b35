"""Intercepts each PyTorch operation of a `forward`, and stops at the first one that we cannot account for.

A numeric comparison at one shape misses a clamp that its inputs do not reach, a value that is stored for an
auxiliary loss, or a branch on the number of tokens. `OpMonitor` sees these as an unexpected operation, a
tensor that outlives the call, and a comparison of a `TokenCount`.

Its subclasses are in `probe.py` (single ops), `router.py` and `dataflow.py` (whole layers).
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SIZES = frozenset(("shape", "size", "numel", "len"))
_DEVICE = frozenset(("device", "is_cuda", "is_cpu"))
_RANK = frozenset(("dim", "ndim"))
#: Attributes and methods that read a tensor's metadata, and compute nothing.
METADATA_QUERIES = (
    _SIZES | _DEVICE | _RANK | {"dtype", "requires_grad", "is_floating_point", "is_complex", "itemsize"}
)
CAST_OPS = frozenset("to type type_as float double half bfloat16".split())
#: Views, reshapes and slices: operations that only rearrange elements.
VIEW_OPS = frozenset(
    "view view_as reshape reshape_as flatten unflatten transpose permute contiguous "
    "getitem narrow chunk split split_with_sizes tensor_split".split()
)
_SYNONYMS = {"truediv": "div", "true_divide": "div", "multiply": "mul", "clip": "clamp", "concat": "cat"}


class NotRecognised(BaseException):
    """Carries the reason to leave a module alone.

    It is a `BaseException` so that an `except Exception` in the model's code cannot swallow it.
    """


class Operation(NamedTuple):
    """One intercepted call of a PyTorch function or tensor method."""

    function: Callable[..., Any]
    name: str  # the same for `torch.add`, `+`, `+=` and `add_`
    in_place: bool
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def operands(self) -> list[Any]:
        return flat_items((self.args, tuple(self.kwargs.values())))

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)


def flat_items(value: object) -> list[Any]:
    """The items of nested tuples and lists, in one flat list."""
    if isinstance(value, (tuple, list)):
        return [leaf for item in value for leaf in flat_items(item)]
    return [value]


def _describe_operation(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Operation:
    name = getattr(function, "__name__", repr(function))
    if name == "__get__":  # a property, such as `shape`
        name = function.__self__.__name__
    in_place, bare = name.endswith("_") and not name.endswith("__"), name.strip("_")
    if name.endswith("__") and bare[0] in "ir" and bare[1:] in ("add", "sub", "mul", "div", "truediv", "pow"):
        # `__iadd__` and `__radd__` both become "add".
        in_place, bare = bare[0] == "i", bare[1:]
    in_place |= bool(kwargs.get("inplace")) or kwargs.get("out") is not None
    return Operation(function, _SYNONYMS.get(bare, bare), in_place, tuple(args), kwargs)


class TokenCount(int):
    """A size that differs from call to call. Code may shape tensors by it, but a branch on it raises."""

    __hash__ = int.__hash__

    def _refuse_branch(self, *_: object) -> NoReturn:
        raise NotRecognised("it depends on the number of tokens")

    __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __float__ = __truediv__ = __rtruediv__ = _refuse_branch
    __pow__ = __rpow__ = _refuse_branch

    def __eq__(self, other: object) -> bool:
        """Checking that two tensors agree in shape does not count as a branch."""
        return True if isinstance(other, TokenCount) and int.__eq__(self, other) else self._refuse_branch()

    def __ne__(self, other: object) -> bool:
        return not self == other


def _arithmetic(name: str) -> Callable[[TokenCount, Any], TokenCount]:
    """An integer operator whose result is a `TokenCount` again."""

    def method(self: TokenCount, other: Any) -> TokenCount:
        return (
            TokenCount(getattr(int, name)(self, other)) if isinstance(other, int) else self._refuse_branch()
        )

    return method


for _name in ("add", "sub", "mul", "floordiv", "mod"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(TokenCount, _method, _arithmetic(_method))


def is_noop_dropout(operation: Operation) -> bool:
    """Whether this is a dropout that drops nothing. `F.dropout` passes both arguments on by keyword."""
    rate, training = operation.kwargs.get("p"), operation.kwargs.get("training")
    return operation.name == "dropout" and (rate == 0 or training is False)


class OpMonitor(TorchFunctionMode):
    """Passes each operation of the code that runs under it to `handle`, which subclasses implement.

    The tensors are on the CPU, but claim to be on `device`, so that a branch for the GPU can be probed
    without one. Any size in `token_counts` reaches the code as a `TokenCount`.
    """

    #: The operations that may take a `TokenCount` as an argument.
    shape_operations = VIEW_OPS | {"expand"}

    def __init__(self, token_counts: Collection[int], device: str) -> None:
        super().__init__()
        self.token_counts, self.device = token_counts, torch.device(device)
        self.asked_device = self.asked_rank = False  # whether the code has read `device`, or `dim()`
        self._paused = False
        self._grad_enabled = torch.is_grad_enabled()
        self._tracked: dict[int, tuple[weakref.ref[Tensor], Any]] = {}

    def handle(self, operation: Operation) -> Any:
        """Check and run the operation. Returns its result, after passing each new tensor to `track`."""
        raise NotImplementedError

    def track(self, tensor: Tensor, value: object) -> Tensor:
        """Attach `value` to a tensor, by a weak reference. The tensor must be gone when the call ends."""
        self._tracked[id(tensor)] = weakref.ref(tensor), value
        return tensor

    def value_of(self, tensor: Tensor) -> Any:
        """The value that `track` has attached to this tensor, or None."""
        reference, value = self._tracked.get(id(tensor), (None, None))
        return value if reference is not None and reference() is tensor else None

    def alive(self) -> list[Any]:
        """The values of the tracked tensors that something still refers to."""
        return [value for reference, value in self._tracked.values() if reference() is not None]

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Let operations through unchecked, while a stand-in of ours runs inside the monitored code."""
        self.check_modes()
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def check_modes(self) -> None:
        """Raise if the code has changed grad mode, as `no_grad` and a custom autograd function do."""
        if torch.is_grad_enabled() != self._grad_enabled:
            raise NotRecognised("it switches autograd on or off, or has an autograd function of its own")

    def answer_query(self, query: Operation) -> Any:
        """Answer a query for metadata, with the pretended device and with `TokenCount`s as sizes."""
        if query.name in _DEVICE:
            self.asked_device = True
            return self.device if query.name == "device" else query.name == f"is_{self.device.type}"
        self.asked_rank |= query.name in _RANK
        result = query.run()
        if query.name == "len":  # `len()` would turn a `TokenCount` into a plain int
            raise NotRecognised("it depends on the number of tokens")
        if isinstance(result, torch.Size):
            return torch.Size([self._as_token_count(size) for size in result])
        if query.name == "numel":
            return TokenCount(result)
        return self._as_token_count(result) if query.name == "size" else result

    def _as_token_count(self, size: int) -> int:
        return TokenCount(size) if size in self.token_counts else size

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if self._paused:
            return function(*args, **(kwargs or {}))
        operation = _describe_operation(function, args, kwargs or {})
        if operation.name in METADATA_QUERIES:
            return self.answer_query(operation)
        if operation.name == "set_grad_enabled":
            return operation.run()
        self.check_modes()
        shape_operations = operation.name in self.shape_operations
        if not shape_operations and any(isinstance(operand, TokenCount) for operand in operation.operands()):
            raise NotRecognised("it depends on the number of tokens")
        kwargs = {name: self._real_argument(value) for name, value in operation.kwargs.items()}
        return self.handle(operation._replace(args=self._real_argument(operation.args), kwargs=kwargs))

    def _real_argument(self, value: Any) -> Any:
        """Turn the pretended device back into the CPU, and a `TokenCount` into a plain int."""
        if isinstance(value, (torch.device, str)) and str(value).split(":")[0] in ("cpu", "cuda"):
            if value is not self.device:
                raise NotRecognised("it names a device")
            return torch.device("cpu")
        if type(value) in (tuple, list, torch.Size):
            return type(value)(map(self._real_argument, value))
        return int(value) if isinstance(value, TokenCount) else value
