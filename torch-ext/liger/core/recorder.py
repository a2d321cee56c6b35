"""Records a function's allocations, PyTorch ops and Triton launches, and compiles them into a replay.

PyTorch's ops arrive through `__torch_dispatch__`. That is below autocast, whose casts are therefore recorded
as ops of their own. Triton's launches bypass the dispatcher, so `kernels/launch.py` reports them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

from . import torch_private
from .replay.aten import OpInfo, OpKind, classify
from .replay.expressions import Expressions, Unreplayable
from .replay.guards import guard_lines
from .replay.scratch import with_scratch_buffer
from .replay.script import Script, Statement
from .torch_private import count_dispatch_modes, dispatch_mode_at, pop_dispatch_mode, push_dispatch_mode

#: Takes the recorded function's tensors, and returns its results. If the tensors or the global settings do
#: not match the recording, it does nothing and returns None.
Replay = Callable[[Sequence[Optional[Tensor]]], Any]

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class DirectLaunch(NamedTuple):
    """A launch of a compiled kernel that bypassed Triton's JIT. Its arguments are in the kernel's order."""

    launcher: Any  # a `Launcher` of `kernels/triton_private.py`, which imports Triton
    grid: tuple[int, ...]
    stream: Callable[[int], int]  # from a device's index to its current raw stream
    descriptors: Sequence[Any]
    tensors: Sequence[Any]
    values: tuple[Any, ...]
    needs_triton: Callable[[], bool]  # whether launches must go through Triton now, as for a profiler's hooks


def device_index(descriptors: Sequence[Any], tensors: Sequence[Any]) -> int:
    """The index of a launch's device. Its first tensor may be None only if it has a TMA descriptor."""
    first = tensors[0] if tensors and tensors[0] is not None else next(filter(None, descriptors)).base
    return first.get_device()


def current() -> LaunchRecorder | None:
    """This thread's active recorder. None if there is none, or if another dispatch mode is active too."""
    if count_dispatch_modes() != 1:
        return None
    mode = dispatch_mode_at(0)
    return mode if type(mode) is LaunchRecorder else None


class LaunchRecorder:
    """A dispatch mode that runs each op as usual and adds it to a script. It keeps no intermediate alive.

    If the function does something that cannot be replayed, `failure` says what, and the function runs on
    without being recorded.
    """

    def __init__(self, inputs: Sequence[Tensor | None]) -> None:
        present = [t for t in inputs if t is not None]
        self.failure = ""
        self._inputs, self._device = inputs, present[0].device
        self._settings = torch_private.global_settings(self._device.type)
        self._autocast = torch.is_autocast_enabled(self._device.type)
        self._script = Script()
        self._expressions = Expressions(self._script)
        self._launch_setup: list[str] = []  # the lines that a script with direct launches starts with
        # The names are those of `guard_lines`. In reverse, so that a repeated tensor gets its first position.
        for i, tensor in reversed(list(enumerate(inputs))):
            if tensor is not None:
                self._expressions.define(tensor, f"t{i}", address=f"p{i}")
        if any(t.device != self._device for t in present):
            self.failure = "the tensors are on several devices"

    def __enter__(self) -> LaunchRecorder:
        # A cast of a weight from autocast's cache would be a tensor that no recorded op has made.
        self._autocast_cache = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        push_dispatch_mode(self)
        return self

    def __exit__(self, *exception: object) -> None:
        pop_dispatch_mode()
        torch.set_autocast_cache_enabled(self._autocast_cache)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A context in which ops are not recorded."""
        pop_dispatch_mode()
        try:
            yield
        finally:
            push_dispatch_mode(self)

    def _unless_failed(self, record: Callable[..., Any], *arguments: Any) -> Any:
        """Returns `record(*arguments)`, or None if the recording has failed or fails now."""
        if not self.failure:
            try:
                return record(*arguments)
            except Unreplayable as error:
                self.failure = str(error)
        return None

    # PyTorch's ops

    def __torch_dispatch__(
        self, op: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        info, args, kwargs = classify(op, args, kwargs or {})
        result = info.function(*args, **kwargs)
        self._unless_failed(self._record_op, info, args, kwargs, result)
        return result

    def _record_op(self, op: OpInfo, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        if op.why_unreplayable is not None:
            raise Unreplayable(op.why_unreplayable)
        if op.kind is OpKind.VIEW:
            for view in result if isinstance(result, (list, tuple)) else (result,):
                self._expressions.define_view(view, args[0])
        elif op.kind is OpKind.ALLOCATION:
            if result.device != self._device:
                raise Unreplayable("a tensor is on another device")
            self._expressions.allocate(result)
        elif op.kind is not OpKind.METADATA:
            self._record_call(op, args, kwargs, result)

    def _record_call(self, op: OpInfo, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        script, expressions, device = self._script, self._expressions, self._device
        uses: list[str] = []
        arguments = [expressions.value(value, uses, i in op.aliased) for i, value in enumerate(args)]
        arguments += [f"{key}={expressions.value(v, uses, key in op.aliased)}" for key, v in kwargs.items()]
        returns_several = isinstance(result, (list, tuple))
        targets = []
        for tensor in result if returns_several else (result,):
            if tensor is not None and (type(tensor) not in _PLAIN_TYPES or tensor.device != device):
                raise Unreplayable(f"{op.function} returns {type(tensor).__name__}, not a tensor on {device}")
            is_new = tensor is not None and not expressions.is_known(tensor)  # an in-place op's is not
            targets.append(expressions.define(tensor, script.new_variable()) if is_new else "_")
        defines = list(dict.fromkeys(targets)) if set(targets) - {"_"} else []
        code = f"{script.constant(op.function)}({', '.join(arguments)})"
        if defines:
            code = f"{', '.join(targets)}{',' if returns_several else ''} = {code}"
        script.statements.append(Statement(code, uses, defines, op.pure))

    # Triton's launches

    def called(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Records a launch that goes through Triton's JIT: the replay calls `function(*arguments)`."""
        self._unless_failed(self._record_jit_launch, function, arguments)

    def _record_jit_launch(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        uses: list[str] = []
        given = ", ".join([self._expressions.value(argument, uses) for argument in arguments])
        self._script.statements.append(Statement(f"{self._script.constant(function)}({given})", uses))

    def launched(self, launch: DirectLaunch) -> None:
        """Records a launch of a compiled kernel: the replay calls its launcher with raw addresses."""
        self._unless_failed(self._record_direct_launch, launch)

    def _record_direct_launch(self, launch: DirectLaunch) -> None:
        constant = self._script.constant
        if not self._launch_setup:
            index = device_index(launch.descriptors, launch.tensors)
            self._launch_setup = [
                f"if {constant(launch.needs_triton)}(): return None",
                f"stream = {constant(launch.stream)}({constant(index)})",
            ]
        uses: list[str] = []
        arguments = [self._expressions.value(descriptor, uses) for descriptor in launch.descriptors]
        arguments += [self._expressions.address(tensor, uses) for tensor in launch.tensors]
        given = f"{', '.join(arguments)}, *{constant(launch.values)}"
        launcher, grid = launch.launcher, constant(launch.grid)
        given = f"({given})" if launcher.takes_tuple else given
        code = f"{constant(launcher)}.run(*{grid}, stream, *{constant(launcher.handles)}, {given})"
        self._script.statements.append(Statement(code, uses))

    # The replay

    def compile(self, results: Any) -> Replay | None:
        """The replay of the function, given the `results` that it returned. None if there is a `failure`."""
        return self._unless_failed(self._compile, results)

    def _compile(self, results: Any) -> Replay:
        is_sequence = type(results) in (list, tuple)
        if not is_sequence or not all(result is None or type(result) in _PLAIN_TYPES for result in results):
            raise Unreplayable("the function returns something else than tensors")
        script = self._script
        uses: list[str] = []
        returned = "".join([f"{self._expressions.value(result, uses, tracked=True)}, " for result in results])
        script.statements = with_scratch_buffer(script, self._expressions.temporaries)
        final = f"return [{returned}]" if type(results) is list else f"return ({returned})"
        body = script.live_lines(Statement(final, uses))
        if self._autocast:  # its casts are in the script already
            body = [f"with {script.constant(torch_private.without_autocast)}():", *(f" {x}" for x in body)]
        allocate = f"allocate = {script.constant(_allocator(self._device))}"
        guards = guard_lines(script, self._inputs, self._device, self._settings)
        return script.compile([*guards, *self._launch_setup, allocate, *body])


def _allocator(device: torch.device) -> Callable[..., Tensor]:
    """The fastest function from (size, stride, dtype) to an empty tensor on that device."""
    bare = torch_private.BARE_ALLOCATORS.get(device.type)
    # Deterministic mode fills new memory, which a bare allocator would not do.
    if bare is not None and not torch.are_deterministic_algorithms_enabled():
        return bare
    return lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype, device=device)
