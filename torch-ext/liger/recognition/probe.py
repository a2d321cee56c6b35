"""Probes a module or a function: runs it on small CPU inputs, for comparison with the reference of one op.

The recogniser lists the operations that its formula is made of, and any other operation ends the probe. The
listed ones are smooth, or have kinks only where the formula has. So code that uses no others, and agrees with
the formula on random inputs, agrees with it on all inputs.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..core.torch_private import redirect_calls
from .op_monitor import CAST_OPS, NotRecognised, Operation, OpMonitor, flat_items, is_noop_dropout
from .sandbox import Snapshot, autocast, run_isolated, sandbox_copy

T = TypeVar("T")

ARITHMETIC = CAST_OPS | {*"add sub mul div neg pow square contiguous clone".split()}
#: Allowed in every formula, as long as no operand is floating-point.
_INDEX_ARITHMETIC = frozenset("arange xor mod remainder floordiv lt gt where".split())

#: The leading dimensions of a test input: the usual rank first, then two others. Each has six rows.
_LEADING: tuple[tuple[int, ...], ...] = ((2, 3), (6,), (2, 1, 3))


class _FormulaMonitor(OpMonitor):
    """Allows only the `allowed` operations, on the inputs and `weights`, and collects their constants."""

    shape_operations = OpMonitor.shape_operations | {"repeat"}

    def __init__(
        self,
        allowed: Collection[str],
        weights: Collection[Tensor],
        token_counts: Collection[int],
        device: str,
    ) -> None:
        super().__init__(token_counts, device)
        self.allowed, self.weights = allowed, set(map(id, weights))
        self.constants: dict[str, set[float]] = {}  # by operation name
        self.last_operation, self.last_under_autocast = "", False
        self.input_storages: set[int] = set()

    def check_provenance(self, values: object) -> None:
        """Raise unless each tensor is an input, a weight, or computed from those."""
        for tensor in flat_items(values):
            if isinstance(tensor, Tensor) and id(tensor) not in self.weights and not self.value_of(tensor):
                raise NotRecognised("it uses a tensor that is neither its input nor its weight")

    def handle(self, operation: Operation) -> Any:
        if is_noop_dropout(operation):
            return operation.args[0]
        operands = operation.operands()
        on_indices = not any(isinstance(t, Tensor) and t.is_floating_point() for t in operands)
        if operation.name not in self.allowed and not (on_indices and operation.name in _INDEX_ARITHMETIC):
            raise NotRecognised(f"it computes something else too ({operation.name})")
        target = operation.kwargs.get("out", operands[0]) if operation.in_place else None
        if target is not None and (
            id(target) in self.weights or target.untyped_storage().data_ptr() in self.input_storages
        ):
            raise NotRecognised("it changes its input or its weight in place")
        self.check_provenance(operands)
        numbers = (n for n in operands if type(n) in (int, float))
        self.constants.setdefault(operation.name, set()).update(numbers)
        self.last_operation, self.last_under_autocast = operation.name, torch.is_autocast_enabled("cpu")
        result = operation.run()
        for tensor in flat_items(result):
            if isinstance(tensor, Tensor) and id(tensor) not in self.weights:
                self.track(tensor, True)
        return result


class Trial:
    """One combination of mode, 16-bit dtype, device and input rank, with the tools to probe in it."""

    def __init__(
        self, allowed: Collection[str], bitwise_repeatable: bool, training: bool, half: torch.dtype,
        device: str, leading: tuple[int, ...],
    ) -> None:  # fmt: skip
        self.allowed, self.bitwise_repeatable = allowed, bitwise_repeatable
        self.training, self.half, self.device, self.leading = training, half, device, leading
        self.token_counts = {2, 3, 5, 6}  # the sizes that the code may not branch on
        self.generator = torch.Generator().manual_seed(0)
        self.asked_device = self.asked_rank = False
        self.constants: dict[str, set[float]] = {}  # the last run's scalar operands, by operation name
        self.last_operation, self.last_under_autocast = "", False  # the last run's final operation
        self._weights: list[Tensor] = []
        self._monitor: _FormulaMonitor | None = None

    def noise(self, *shape: int) -> Tensor:
        """Seeded normal values in fp32 on the CPU.

        Both are explicit because DeepSpeed's `zero.Init` changes the default device and dtype in every
        thread.
        """
        return torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu").float()

    def rows_of_all_magnitudes(self, width: int) -> Tensor:
        """An input whose six rows range from 1e-3 to 3e3. Small rows reveal eps, and large ones a clamp."""
        sizes = torch.tensor([1e-3, 0.05, 1, 2, 30, 3e3], device="cpu").float()
        return (self.noise(6, width) * sizes[:, None]).view(*self.leading, width)

    def sandbox_copy(self, module: nn.Module, **stand_ins: Callable[[Tensor], Any]) -> nn.Module:
        """A sandboxed copy in this trial's mode. A child named in `stand_ins` runs that function instead."""

        def child(name: str, inner: nn.Module) -> nn.Module:
            if name not in stand_ins:
                return sandbox_copy(inner)
            sandboxed = sandbox_copy(inner, lambda *_: None)
            redirect_calls(sandboxed, lambda x: self._run_stand_in(stand_ins[name], x))
            return sandboxed

        sandboxed = sandbox_copy(module, child)
        for inner in sandboxed.modules():
            vars(inner)["training"] = self.training
        return sandboxed

    def with_weights(self, sandboxed: nn.Module, **weights: Tensor | None) -> nn.Module:
        """Give the sandboxed module these tensors in place of its parameters, and return it."""
        vars(sandboxed).update(weights)
        self._weights = [t for t in weights.values() if t is not None]
        return sandboxed

    def _run_stand_in(self, function: Callable[[Tensor], Any], x: Tensor) -> Any:
        if self._monitor is None:
            return function(x)
        with self._monitor.paused():
            self._monitor.check_provenance(x)
            result = function(x)
            for tensor in flat_items(result):
                self._monitor.track(tensor, True)
            return result

    def run(
        self,
        sandboxed: nn.Module | None,
        function: Callable[..., Any],
        inputs: Sequence[Any],
        use_autocast: bool = False,
    ) -> Any:
        """`function(*inputs)`, with every operation checked. `sandboxed` must not be written to meanwhile.

        It runs twice. The first run is in the grad mode of training or evaluation, on copies of the inputs.
        Its result is dropped, so any tensor that is still alive has been stored by the code. The second run
        has gradients, and must give the same values.
        """
        with autocast(self.half if use_autocast else None):
            with torch.set_grad_enabled(self.training):
                copies = [
                    t.detach().clone().requires_grad_(t.requires_grad and self.training)
                    if isinstance(t, Tensor)
                    else t
                    for t in inputs
                ]
                result, monitor = self._run_monitored(sandboxed, function, copies)
                first = [t.detach().clone() for t in flat_items(result)]
                del copies, result
                if monitor.alive():
                    raise NotRecognised("it keeps a value that it has computed")
            result, _ = self._run_monitored(sandboxed, function, inputs)
        second = flat_items(result)
        if not (
            _identical(first, second) if self.bitwise_repeatable else agree(first, second, outliers=0.01)
        ):
            raise NotRecognised("it computes something else without gradients")
        return result

    def _run_monitored(
        self, sandboxed: nn.Module | None, function: Callable[..., Any], inputs: Sequence[Any]
    ) -> tuple[Any, _FormulaMonitor]:
        snapshot = None if sandboxed is None else Snapshot(sandboxed)
        monitor = _FormulaMonitor(self.allowed, self._weights, self.token_counts, self.device)
        for tensor in (t for t in inputs if isinstance(t, Tensor)):
            monitor.input_storages.add(monitor.track(tensor, True).untyped_storage().data_ptr())
        self._monitor = monitor
        try:
            with monitor:
                result = function(*inputs)
        finally:
            self._monitor = None
        monitor.check_provenance(result)
        if snapshot is not None:
            snapshot.check()
        self.asked_device |= monitor.asked_device
        self.asked_rank |= monitor.asked_rank
        self.constants = monitor.constants
        self.last_operation, self.last_under_autocast = monitor.last_operation, monitor.last_under_autocast
        return result, monitor


def run_trials(
    probe: Callable[[Trial], T | str], allowed: Collection[str], *, bitwise_repeatable: bool = True
) -> T | str:
    """Run `probe` in training and evaluation mode, with bf16 and fp16. Returns the recipe if all agree.

    Otherwise it returns the reason. If the code reads a tensor's device or rank, a pretended GPU or other
    ranks are tried too. `allowed` names the operations that the code may use. Pass `bitwise_repeatable=False`
    if one of them can round differently from run to run: `Trial.run` then compares its two runs within a
    tolerance.
    """

    def run_all() -> T | str:
        found: list[T | str] = []
        # Both lists grow during the loop, if the code turns out to read the device or the rank.
        devices, shapes = ["cpu"], [_LEADING[0]]
        for device in devices:
            for leading in shapes:
                for training, half in itertools.product((True, False), (torch.bfloat16, torch.float16)):
                    trial = Trial(allowed, bitwise_repeatable, training, half, device, leading)
                    try:
                        found.append(probe(trial))
                    except (RuntimeError, ValueError):
                        if leading == _LEADING[0]:  # if the code raises on another rank, it never gets that
                            raise
                    if isinstance(found[-1], str):
                        return found[-1]
                    if found[-1] != found[0]:
                        return "what it computes depends on the mode, the dtype, the device or the rank"
                    if trial.asked_device:
                        devices[1:] = ["cuda"]
                    if trial.asked_rank:
                        shapes[1:] = _LEADING[1:]
        return found[0]

    return run_isolated(run_all)


def input_count(module: nn.Module) -> int:
    """The number of parameters of the module's `forward`, without `self`."""
    return len(inspect.signature(type(module).forward).parameters) - 1


def outputs_and_grads(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """`outputs`, followed by the gradients of `inputs` for a fixed, irregular incoming gradient."""
    upstream = [
        torch.arange(y.numel(), device="cpu").view(y.shape).float().sin().to(y.dtype) for y in outputs
    ]
    return [*outputs, *torch.autograd.grad(outputs, inputs, upstream)]


def _identical(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return all(
        a.dtype == b.dtype and a.isclose(b, rtol=0, atol=0, equal_nan=True).all()
        for a, b in zip(first, second)
    )


def agree(
    theirs: Sequence[Tensor], ours: Sequence[Tensor], outliers: float = 0.0, within: float = 2e-5
) -> bool:
    """Whether the shapes and dtypes are equal, and the errors at most `within` times the row's largest value.

    The default allows for fp32 noise. That is far less than one rounding to 16 bits, so it tells rounding
    orders apart. A different order of summation flips a few such roundings too: `outliers` is the share of
    the elements that may be further off.
    """
    for a, b in zip(theirs, ours):
        if a.shape != b.shape or a.dtype != b.dtype:
            return False
        close = (a.float() - b.float()).abs() <= within * b.float().abs().amax(-1, keepdim=True)
        if (~close).sum() > outliers * close.numel():
            return False
    return len(theirs) == len(ours)


def agree_in_16_bits(
    trial: Trial,
    sandboxed: nn.Module,
    theirs: Callable[..., Any],
    ours: Callable[..., Any],
    inputs: Sequence[Tensor],
) -> bool:
    """Whether the dtypes match, and the values up to a few roundings, in 16 bits and under autocast."""
    moderate = [2 * trial.noise(*t.shape) for t in inputs]
    for use_autocast, given in ((False, [t.to(trial.half) for t in moderate]), (True, moderate)):
        expected = trial.run(sandboxed, theirs, given, use_autocast)
        with autocast(trial.half if use_autocast else None):
            if not agree([expected], [ours(*given)], within=4 * torch.finfo(trial.half).eps):
                return False
    return True
