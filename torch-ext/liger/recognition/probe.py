"""Runs a module or a function against our reference, on small CPU inputs.

A formula names the operations that it is made of. They are smooth, or bend only where the formula does, so
code that uses no others and agrees on random inputs agrees on all.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..core.torch_private import call_instead
from .recorder import CASTS, Operation, Recorder, Unaccounted, is_idle_dropout, leaves
from .specimen import Snapshot, autocast, isolated, specimen

T = TypeVar("T")

ARITHMETIC = CASTS | {*"add sub mul div neg pow square contiguous clone".split()}
_INDEX_ARITHMETIC = frozenset("arange xor mod remainder floordiv lt gt where".split())

#: The leading dimensions of an input. Each shape has six rows.
_LEADING = ((2, 3), (6,), (2, 1, 3))


class _Formula(Recorder):
    """Lets only `allowed` operations through, and notes their constants."""

    shaping = Recorder.shaping | {"repeat"}

    def __init__(
        self, allowed: Collection[str], held: Collection[Tensor], token_counts: Collection[int], device: str
    ) -> None:
        super().__init__(token_counts, device)
        self.allowed, self.held = allowed, set(map(id, held))
        self.constants: dict[str, set[float]] = {}
        self.last, self.last_under_autocast = "", False  # the last operation
        self.inputs: set[int] = set()  # their storages

    def check_known(self, values: Any) -> None:
        for tensor in leaves(values):
            if isinstance(tensor, Tensor) and id(tensor) not in self.held and not self.value_of(tensor):
                raise Unaccounted("it uses a tensor that is neither its input nor its weight")

    def step(self, operation: Operation) -> Any:
        if is_idle_dropout(operation):
            return operation.args[0]
        operands = operation.operands()
        on_indices = not any(isinstance(t, Tensor) and t.is_floating_point() for t in operands)
        if operation.name not in self.allowed and not (on_indices and operation.name in _INDEX_ARITHMETIC):
            raise Unaccounted(f"it computes something else too ({operation.name})")
        target = operation.kwargs.get("out", operands[0]) if operation.in_place else None
        if target is not None and (
            id(target) in self.held or target.untyped_storage().data_ptr() in self.inputs
        ):
            raise Unaccounted("it changes its input or its weight in place")
        self.check_known(operands)
        numbers = (n for n in operands if type(n) in (int, float))
        self.constants.setdefault(operation.name, set()).update(numbers)
        self.last, self.last_under_autocast = operation.name, torch.is_autocast_enabled("cpu")
        result = operation.run()
        for tensor in leaves(result):
            if isinstance(tensor, Tensor) and id(tensor) not in self.held:
                self.track(tensor, True)
        return result


class Trial:
    """One of the settings in which a module has to compute the same."""

    def __init__(
        self, allowed: Collection[str], training: bool, half: torch.dtype, device: str, rank: int
    ) -> None:
        self.allowed, self.training, self.half, self.device = allowed, training, half, device
        self.leading = _LEADING[rank]
        self.token_counts = {2, 3, 5, 6}  # the sizes that the code may not branch on
        self.generator = torch.Generator().manual_seed(0)
        self.asked_device = self.asked_rank = False
        self.constants: dict[str, set[float]] = {}  # the numbers that the last run gave to each operation
        self.last, self.last_under_autocast = "", False  # its last operation
        self._weights: list[Tensor] = []
        self._recorder: _Formula | None = None

    def noise(self, *shape: int) -> Tensor:
        """DeepSpeed's `zero.Init` changes the device and the dtype of new tensors, in every thread."""
        return torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu").float()

    def rows_of_every_size(self, width: int) -> Tensor:
        """The small rows show where eps goes, and the large ones show a clamp."""
        sizes = torch.tensor([1e-3, 0.05, 1, 2, 30, 3e3], device="cpu").float()
        return (self.noise(6, width) * sizes[:, None]).view(*self.leading, width)

    def specimen(self, module: nn.Module, **stand_ins: Callable[[Tensor], Any]) -> Any:
        """In this trial's mode. A child that is named is a single step, which that function takes."""

        def child(name: str, inner: nn.Module) -> nn.Module:
            if name not in stand_ins:
                return specimen(inner)
            twin = specimen(inner, lambda *_: None)
            call_instead(twin, lambda x: self._single_step(stand_ins[name], x))
            return twin

        twin = specimen(module, child)
        for inner in twin.modules():
            vars(inner)["training"] = self.training
        return twin

    def holding(self, twin: Any, **weights: Tensor | None) -> Any:
        """The specimen, with these in the place of its parameters."""
        vars(twin).update(weights)
        self._weights = [t for t in weights.values() if t is not None]
        return twin

    def _single_step(self, function: Callable[[Tensor], Any], x: Tensor) -> Any:
        if self._recorder is None:
            return function(x)
        with self._recorder.paused():
            self._recorder.check_known(x)
            result = function(x)
            for tensor in leaves(result):
                self._recorder.track(tensor, True)
            return result

    def run(self, twin: Any, function: Callable[..., Any], inputs: Sequence[Any], cast: bool = False) -> Any:
        """`function(*inputs)`, under autocast if `cast`, with every operation accounted for.

        It runs twice. The first run has inputs of its own and drops its result, which shows what it keeps.
        """
        with autocast(self.half if cast else None):
            with torch.set_grad_enabled(self.training):
                copies = [
                    t.detach().clone().requires_grad_(t.requires_grad and self.training)
                    if isinstance(t, Tensor)
                    else t
                    for t in inputs
                ]
                result, recorder = self._recorded(twin, function, copies)
                first = [t.detach().clone() for t in leaves(result)]
                del copies, result
                if recorder.alive():
                    raise Unaccounted("it keeps a value that it has computed")
            result, _ = self._recorded(twin, function, inputs)
        second = [*leaves(result)]
        if "linear" in recorder.constants:  # the CPU's GEMM does not always repeat its bits
            same = agree(first, second, outliers=0.01)
        else:
            same = all(a.dtype == b.dtype and a.isclose(b, 0, 0, True).all() for a, b in zip(first, second))
        if not same:
            raise Unaccounted("it computes something else without gradients")
        return result

    def _recorded(
        self, twin: Any, function: Callable[..., Any], inputs: Sequence[Any]
    ) -> tuple[Any, _Formula]:
        snapshot = None if twin is None else Snapshot(twin)
        recorder = _Formula(self.allowed, self._weights, self.token_counts, self.device)
        for tensor in (t for t in inputs if isinstance(t, Tensor)):
            recorder.inputs.add(recorder.track(tensor, True).untyped_storage().data_ptr())
        self._recorder = recorder
        try:
            with recorder:
                result = function(*inputs)
        finally:
            self._recorder = None
        recorder.check_known(result)
        if snapshot is not None:
            snapshot.check()
        self.asked_device |= recorder.asked_device
        self.asked_rank |= recorder.asked_rank
        self.constants = recorder.constants
        self.last, self.last_under_autocast = recorder.last, recorder.last_under_autocast
        return result, recorder


def confirmed(probe: Callable[[Trial], T | str], allowed: Collection[str]) -> T | str:
    """What `probe` finds in training and in evaluation, with bf16 and with fp16, if that is always the same.

    A GPU and inputs of other ranks are tried too, if the code asks for those.
    """

    def everywhere() -> T | str:
        found, devices, ranks = [], ["cpu"], [0]
        for device in devices:
            for rank in ranks:
                for training, half in itertools.product((True, False), (torch.bfloat16, torch.float16)):
                    trial = Trial(allowed, training, half, device, rank)
                    try:
                        found.append(probe(trial))
                    except (RuntimeError, ValueError):
                        if rank == 0:  # a rank that it refuses is one that it never gets
                            raise
                    if isinstance(found[-1], str):
                        return found[-1]
                    if found[-1] != found[0]:
                        return "what it computes depends on the mode, the dtype, the device or the rank"
                    devices[1:] = ["cuda"] if trial.asked_device else devices[1:]
                    ranks[1:] = [1, 2] if trial.asked_rank else ranks[1:]
        return found[0]

    return isolated(everywhere)


def inputs(module: nn.Module) -> int:
    return len(inspect.signature(type(module).forward).parameters) - 1


def behaviour(outputs: Sequence[Tensor], leaves: Sequence[Tensor]) -> list[Tensor]:
    """`outputs`, followed by the leaves' gradients for a fixed, irregular incoming one."""
    upstream = [
        torch.arange(y.numel(), device="cpu").view(y.shape).float().sin().to(y.dtype) for y in outputs
    ]
    return [*outputs, *torch.autograd.grad(outputs, leaves, upstream)]


def agree(
    theirs: Sequence[Tensor], ours: Sequence[Tensor], outliers: float = 0.0, within: float = 2e-5
) -> bool:
    """Equal shapes and dtypes, and values `within` a share of their row's largest: by default, fp32 noise.

    That is far less than one rounding to 16 bits, so it tells rounding orders apart. A different
    order of summation flips a few such roundings too: `outliers` is the share allowed.
    """
    for a, b in zip(theirs, ours):
        if a.shape != b.shape or a.dtype != b.dtype:
            return False
        close = (a.float() - b.float()).abs() <= within * b.float().abs().amax(-1, keepdim=True)
        if (~close).sum() > outliers * close.numel():
            return False
    return len(theirs) == len(ours)


def agree_in_16_bits(
    trial: Trial, twin: Any, theirs: Callable[..., Any], ours: Callable[..., Any], inputs: Sequence[Tensor]
) -> bool:
    """The same dtypes, and the same values but for a few roundings, from 16-bit inputs and under autocast."""
    modest = [2 * trial.noise(*t.shape) for t in inputs]
    for cast, given in ((False, [t.to(trial.half) for t in modest]), (True, modest)):
        expected = trial.run(twin, theirs, given, cast)
        with autocast(trial.half if cast else None):
            if not agree([expected], [ours(*given)], within=4 * torch.finfo(trial.half).eps):
                return False
    return True
