"""Records what a function allocates, calls and launches, as a script that does the same for like tensors.

A view costs the script nothing until an op takes it, and a kernel gets it as an address. PyTorch's ops are
recorded below autocast, with its casts as steps of their own.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import torch_private
from .scratch import Temporary, sharing_scratch
from .script import Script, Step
from .tensors import Maybe
from .torch_private import count_dispatch_modes, dispatch_mode_at, pop_dispatch_mode, push_dispatch_mode

_TENSORS = (Tensor, torch.nn.Parameter)
_ALLOCATIONS = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
#: Views that change nothing but sizes, strides and the offset.
_VIEWS = {
    "_reshape_alias", "alias", "as_strided", "diagonal", "expand", "permute", "select", "slice", "split",
    "split_with_sizes", "squeeze", "t", "transpose", "unbind", "unsqueeze", "view.default",
}  # fmt: skip
_METADATA = {"can_cast", "is_same_size", "promote_types", "result_type"}
#: Ops whose Python binding takes the schema's arguments. It has less CPU overhead than `torch.ops`.
_BINDINGS = {
    "add.Tensor", "add.out", "add_.Tensor", "addmm", "addmm_", "bmm", "cat.default", "cat.out",
    "clone.default", "copy_.default", "detach", "fill_.Scalar", "mm", "mul.Tensor", "mul.out", "mul_.Tensor",
    "sum.IntList_out", "sum.dim_IntList", "zero_",
}  # fmt: skip


class _Op(NamedTuple):
    kind: str  # "allocation", "view", "metadata", "cast", "call", or why it cannot be replayed
    entry: Callable[..., Any]
    aliased: frozenset[int | str]
    pure: bool


@functools.cache
def _described(op: Any) -> _Op:
    name = str(op).split(".")[1]
    spellings = {name, op.__name__} if op.namespace == "aten" else set()
    if torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags:
        kind = f"{op} reads a value on the host"
    elif torch.Tag.inplace_view in op.tags:
        kind = f"{op} sets a tensor's layout"
    else:
        kinds = {"allocation": _ALLOCATIONS, "view": _VIEWS, "metadata": _METADATA, "cast": {"_to_copy"}}
        kind = next((kind for kind, names in kinds.items() if spellings & names), "call")
    entry = getattr(Tensor if name.endswith("_") else torch, name) if spellings & _BINDINGS else op
    return _Op(kind, entry, torch_private.aliased_arguments(op), op.is_view)


class _Root:
    """An input, an allocation or an op's result: a tensor that the script holds in a variable."""

    __slots__ = ("address", "name", "offset", "size", "stride")

    def __init__(self, name: str, tensor: Tensor) -> None:
        self.name, self.address = name, ""
        self.size, self.stride, self.offset = tensor.shape, tensor.stride(), tensor.storage_offset()


class _Refusal(Exception):
    pass


def current() -> Recorder | None:
    """The recorder of this thread, unless another mode is active too."""
    if count_dispatch_modes() != 1:
        return None
    mode = dispatch_mode_at(0)
    return mode if type(mode) is Recorder else None


class Recorder:
    """A dispatch mode that runs every op as it comes, and keeps no tensor alive."""

    def __init__(self, tensors: Sequence[Maybe]) -> None:
        present = [t for t in tensors if t is not None]
        self.inputs, self.device = tensors, present[0].device
        self.settings = torch_private.global_settings(self.device.type)
        self.script, self.refusal = Script(), ""
        #: By a tensor's id: a weak reference to it, its root, and whether it is only a view of that.
        self.known: dict[int, tuple[weakref.ref[Tensor], _Root, bool]] = {}
        self.views: dict[tuple[Any, ...], str] = {}
        self.prologue: list[str] = []  # what direct launches need
        self.temporaries: dict[str, Temporary] = {}  # allocations of which only the address is used so far
        for position, tensor in reversed(list(enumerate(tensors))):
            if tensor is not None:
                self._define(tensor, f"t{position}").address = f"p{position}"
        if any(t.device != self.device for t in present):
            self.refusal = "the tensors are on several devices"

    def __enter__(self) -> Recorder:
        # A weight's cast that autocast has kept from before would come from nowhere.
        self.caches_casts = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        push_dispatch_mode(self)
        return self

    def __exit__(self, *exception: object) -> None:
        pop_dispatch_mode()
        torch.set_autocast_cache_enabled(self.caches_casts)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        pop_dispatch_mode()
        try:
            yield
        finally:
            push_dispatch_mode(self)

    def _note(self, record: Callable[..., Any], *arguments: Any) -> Any:
        """After a refusal the function goes on, unrecorded."""
        if not self.refusal:
            try:
                return record(*arguments)
            except _Refusal as refusal:
                self.refusal = str(refusal)
        return None

    # Tensors as the script's expressions. Each adds the variables that it reads to `uses`.

    def _define(self, tensor: Tensor, name: str) -> _Root:
        root = _Root(name, tensor)
        self.known[id(tensor)] = weakref.ref(tensor), root, False
        return root

    def _origin(self, tensor: Tensor) -> tuple[_Root, bool]:
        reference, root, is_view = self.known.get(id(tensor)) or (None, None, False)
        if reference is None or root is None or reference() is not tensor:
            raise _Refusal("a tensor is neither an input nor made by an op")
        return root, is_view

    def _tensor(self, tensor: Tensor, uses: list[str], tracked: bool) -> str:
        """A view that is written or may be returned is `tracked`: it shares its base's version counter."""
        root, is_view = self._origin(tensor)
        name = root.name
        self.temporaries.pop(name, None)
        if is_view:
            size, stride, offset = tuple(tensor.shape), tensor.stride(), tensor.storage_offset() - root.offset
            if tracked or offset or size != root.size or stride != root.stride:
                key = (name, size, stride, offset, tracked and id(tensor))
                name = self.views.get(key) or self.views.setdefault(key, self._view(*key))
        elif tensor.shape != root.size:
            raise _Refusal("an op has resized its output")
        uses.append(name)
        return name

    def _view(self, root: str, size: Any, stride: Any, offset: Any, tracked: int) -> str:
        constant, name = self.script.constant, self.script.variable()
        layout = f"{constant(size)}, {constant(stride)}"
        if not tracked:
            code = f"{constant(torch_private.untracked_view)}({root}, {layout}, {constant(offset)})"
        elif offset:
            code = f"{root}.as_strided({layout}, {root}.storage_offset() + {constant(offset)})"
        else:
            code = f"{root}.as_strided({layout})"
        self.script.steps.append(Step(f"{name} = {code}", (root,), (name,), pure=True))
        return name

    def _address(self, tensor: Maybe, uses: list[str]) -> str:
        if tensor is None or not tensor.numel():
            return "None" if tensor is None else "0"
        root, _ = self._origin(tensor)
        if not root.address:
            root.address = f"{root.name}_address"
            self.script.steps.append(Step(f"{root.address} = {root.name}.data_ptr()", (root.name,)))
        uses.append(root.name)
        offset = (tensor.storage_offset() - root.offset) * tensor.itemsize
        return f"{root.address} + {self.script.constant(offset)}" if offset else root.address

    def _value(self, value: Any, uses: list[str], tracked: bool = False) -> str:
        if value is None:
            return "None"
        if isinstance(value, Tensor):
            return self._tensor(value, uses, tracked)
        if isinstance(value, (list, tuple)) and _holds_tensor(value):
            entries = ", ".join([self._value(entry, uses, tracked) for entry in value])
            if hasattr(value, "_fields"):
                return f"{self.script.constant(type(value))}({entries})"
            return f"[{entries}]" if isinstance(value, list) else f"({entries},)"
        if _is_descriptor(value):
            fields = {name: field for name, field in vars(value).items() if name != "base"}
            make = self.script.constant(functools.partial(_descriptor_of, type(value), fields))
            return f"{make}({self._tensor(value.base, uses, False)})"
        return self.script.constant(value)

    # PyTorch's ops

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        described, kwargs = _described(op), kwargs or {}
        if (
            described.kind == "cast"
            and len(kwargs) == 1
            and kwargs.get("dtype", args[0].dtype) != args[0].dtype
        ):
            described, args, kwargs = described._replace(entry=Tensor.to), (args[0], kwargs["dtype"]), {}
        elif op is torch.ops.aten.as_strided.default and len(args) > 3:
            described = described._replace(kind="as_strided is given an offset into a storage")
        result = described.entry(*args, **kwargs)
        self._note(self._op, described, args, kwargs, result)
        return result

    def _op(self, op: _Op, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        results = result if isinstance(result, (list, tuple)) else (result,)
        if op.kind == "view":
            root, _ = self._origin(args[0])
            for view in results:
                self.known[id(view)] = weakref.ref(view), root, True
        elif op.kind == "allocation" and result.device == self.device:
            layout = map(self.script.constant, (tuple(result.shape), result.stride(), result.dtype))
            name = self._define(result, self.script.variable()).name
            self.temporaries[name] = Temporary(result.untyped_storage().nbytes(), f"{name}_address")
            self.script.steps.append(Step(f"{name} = allocate({', '.join(layout)})", (), (name,), pure=True))
        elif op.kind in ("call", "cast"):
            self._call(op, args, kwargs, result)
        elif op.kind != "metadata":
            raise _Refusal("a tensor is on another device" if op.kind == "allocation" else op.kind)

    def _call(self, op: _Op, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        uses: list[str] = []
        arguments = [self._value(value, uses, i in op.aliased) for i, value in enumerate(args)]
        arguments += [
            f"{name}={self._value(value, uses, name in op.aliased)}" for name, value in kwargs.items()
        ]
        several = isinstance(result, (list, tuple))
        targets = []
        for tensor in result if several else (result,):
            if tensor is not None and (type(tensor) not in _TENSORS or tensor.device != self.device):
                raise _Refusal(f"{op.entry} returns {type(tensor).__name__}, not a tensor on {self.device}")
            known = self.known.get(id(tensor))
            is_new = tensor is not None and (known is None or known[0]() is not tensor)
            targets.append(self._define(tensor, self.script.variable()).name if is_new else "_")
        defines = list(dict.fromkeys(targets)) if set(targets) - {"_"} else []
        code = f"{self.script.constant(op.entry)}({', '.join(arguments)})"
        if defines:
            code = f"{', '.join(targets)}{',' if several else ''} = {code}"
        self.script.steps.append(Step(code, uses, defines, op.pure))

    # Triton's launches, which `kernels/launch.py` reports

    def called(self, function: Callable[..., Any], *arguments: Any) -> None:
        """`function(*arguments)` has launched a kernel through Triton."""
        self._note(self._called, function, arguments)

    def _called(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        uses: list[str] = []
        code = f"{self.script.constant(function)}({', '.join([self._value(a, uses) for a in arguments])})"
        self.script.steps.append(Step(code, uses))

    def launched(self, launch: DirectLaunch) -> None:
        self._note(self._launched, launch)

    def _launched(self, launch: DirectLaunch) -> None:
        constant, uses = self.script.constant, []  # type: ignore[var-annotated]
        if not self.prologue:
            index = device_index(launch.descriptors, launch.tensors)
            stream = f"stream = {constant(launch.stream)}({constant(index)})"
            self.prologue = [f"if {constant(launch.is_watched)}(): return None", stream]
        arguments = [self._value(descriptor, uses) for descriptor in launch.descriptors]
        arguments += [self._address(tensor, uses) for tensor in launch.tensors]
        given = f"{', '.join(arguments)}, *{constant(launch.values)}"
        launcher, grid = launch.launcher, constant(launch.grid)
        given = f"({given})" if launcher.takes_tuple else given
        code = f"{constant(launcher)}.run(*{grid}, stream, *{constant(launcher.handles)}, {given})"
        self.script.steps.append(Step(code, uses))

    # The whole

    def replay_of(self, results: Any) -> Callable[[Sequence[Maybe]], Any] | None:
        """The script that ends by returning `results`, or None if there is a `refusal`."""
        return self._note(self._replay_of, results)

    def _replay_of(self, results: Any) -> Callable[[Sequence[Maybe]], Any]:
        if type(results) not in (list, tuple) or not all(r is None or type(r) in _TENSORS for r in results):
            raise _Refusal("the function returns something else than tensors")
        uses: list[str] = []
        returned = "".join([f"{self._value(result, uses, tracked=True)}, " for result in results])
        self.script.steps = sharing_scratch(self.script, self.temporaries)
        body = self.script.lines(
            Step(f"return [{returned}]" if type(results) is list else f"return ({returned})", uses)
        )
        if self.settings[0] is not None:
            body = [
                f"with {self.script.constant(torch_private.without_autocast)}():",
                *(f" {line}" for line in body),
            ]
        allocate = f"allocate = {self.script.constant(_allocator(self.device))}"
        return self.script.function([*self._guards(), *self.prologue, allocate, *body])

    def _guards(self) -> list[str]:
        """Lines that name the inputs and their addresses, and return None unless all is as recorded."""
        constant, device = self.script.constant, self.device
        distinct: dict[str, Tensor] = {}
        changed = [f"{constant(torch_private.global_settings)}({device.type!r}) != {constant(self.settings)}"]
        for position, tensor in enumerate(self.inputs):
            name = "None" if tensor is None else self._origin(tensor)[0].name
            if tensor is not None and name == f"t{position}":
                distinct[name] = tensor
            else:
                changed.append(f"t{position} is not {name}")
        changed.append(
            f"not {constant(torch_private.tensor_guard([*distinct.values()]))}({', '.join(distinct)})"
        )
        residues = {f"p{name[1:]}": tensor.data_ptr() % 16 for name, tensor in distinct.items()}
        differences = " | ".join([f"({p} - {residue})" if residue else p for p, residue in residues.items()])
        lines = [
            f"if len(tensors) != {len(self.inputs)}: return None",
            f"{', '.join([f't{position}' for position in range(len(self.inputs))])}, = tensors",
            f"if {' or '.join(changed)}: return None",
            *[f"p{name[1:]} = {name}.data_ptr()" for name in distinct],
            f"if ({differences}) & 15: return None",
        ]
        if device.index is not None:  # Triton and the bare allocator work on the current device
            lines += [
                f"if {constant(torch_private.current_device_index)}() != {device.index}:",
                f" with {constant(torch.accelerator.device_index)}({device.index}): return replay(tensors)",
            ]
        return lines


class DirectLaunch(NamedTuple):
    """A call of a `Launcher` on `stream(device)`, with the descriptors, the addresses and the values."""

    launcher: Any
    grid: tuple[int, ...]
    stream: Callable[[int], int]
    descriptors: Sequence[Any]
    tensors: Sequence[Any]
    values: tuple[Any, ...]
    is_watched: Callable[[], bool]  # whether it has to go through Triton after all


def device_index(descriptors: Sequence[Any], tensors: Sequence[Any]) -> int:
    """That of a launch. Its first tensor may be None only if it has a descriptor."""
    first = tensors[0] if tensors and tensors[0] is not None else next(filter(None, descriptors)).base
    return first.get_device()


def _is_descriptor(value: Any) -> bool:
    return isinstance(getattr(value, "base", None), Tensor)


def _descriptor_of(kind: type, fields: dict[str, Any], base: Tensor) -> Any:
    """Without the constructor's checks, which cost more than the rest and have passed for a like tensor."""
    descriptor: Any = object.__new__(kind)
    vars(descriptor).update(fields, base=base)
    return descriptor


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any(map(_holds_tensor, value))
    return isinstance(value, Tensor) or _is_descriptor(value)


def _allocator(device: torch.device) -> Callable[..., Tensor]:
    bare = torch_private.BARE_ALLOCATORS.get(device.type)
    if bare is not None and not torch.are_deterministic_algorithms_enabled():  # which fills new memory
        return bare
    return lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype, device=device)
