"""Gradient checkpointing for a planned layer: it keeps its input, and runs once more in backward.

This does what `torch.utils.checkpoint` does without `use_reentrant`. That passes each saved tensor, the
weights too, through Python hooks three times, which costs a short batch more CPU time than the layer itself.
Here a segment hands over all that it saves at once, and the last one leaves out the GEMM that nothing reads.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.torch_private import version_of


class _Recomputed(Exception):
    """Everything that backward needs is there again."""


def generators_of(device: torch.device) -> list[torch.Generator] | None:
    """The default generators that code on that device draws from, if PyTorch exposes them."""
    if device.type == "cpu":
        return [torch.default_generator]
    found = (
        getattr(torch.get_device_module(device), "default_generators", None)
        if device.type != "meta"
        else None
    )
    return [torch.default_generator, found[device.index]] if found else None


class Checkpoint:
    """Only tickets among autograd's saved tensors refer to it, so it is freed when those are."""

    def __init__(
        self, run: Callable[[Checkpoint], Any], x: Tensor, generators: list[torch.Generator]
    ) -> None:
        self.recomputing = False
        self._run, self._x, self._version = run, x, version_of(x)
        self._generators, self._states = generators, [generator.get_state() for generator in generators]
        kind = x.device.type
        self._autocast = (
            kind,
            torch.get_autocast_dtype(kind),
            torch.is_autocast_enabled(kind),
            torch.is_autocast_cache_enabled(),
        )
        self._count = self._total = 0
        self._saved: dict[int, Any] = {}

    def is_last(self) -> bool:
        """Whether the recomputation ends with the next ticket."""
        return self.recomputing and self._count == self._total - 1

    def _number_for(self, saved: Any) -> int:
        number, self._count = self._count, self._count + 1
        if not self.recomputing:
            self._total = self._count
            return number
        self._saved[number] = saved
        if self._count == self._total:
            raise _Recomputed
        return number

    def ticket_for(self, saved: Any) -> Tensor:
        """An empty tensor to save in their place, which `redeem` exchanges for the recomputed ones."""
        ticket = torch.empty(0, device="cpu")
        vars(ticket)["claim"] = self, self._number_for(saved)
        return ticket

    @staticmethod
    def redeem(ticket: Tensor) -> Any:
        checkpoint, number = vars(ticket)["claim"]
        return checkpoint._take(number)

    def hooks(self) -> Any:
        """A context for code that is not ours, such as attention."""
        return torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)

    def _pack(self, tensor: Tensor) -> tuple[int, torch.Size]:
        return self._number_for(tensor.detach() if self.recomputing else None), tensor.shape

    def _unpack(self, packed: tuple[int, torch.Size]) -> Tensor:
        tensor = self._take(packed[0])
        if getattr(tensor, "shape", None) != packed[1]:
            raise torch.utils.checkpoint.CheckpointError(_CHANGED)
        return tensor

    def _take(self, number: int) -> Any:
        if number not in self._saved:
            self._recompute()
        return self._saved.pop(number)

    def _recompute(self) -> None:
        if version_of(self._x) != self._version:
            raise RuntimeError("A checkpointed layer's input has been modified by an inplace operation")
        now = [generator.get_state() for generator in self._generators]
        self.recomputing, self._count = True, 0
        try:
            for generator, state in zip(self._generators, self._states):
                generator.set_state(state)
            with torch.enable_grad(), torch.autocast(*self._autocast):
                self._run(self)
        except _Recomputed:
            return
        except BaseException:
            self._saved.clear()
            raise
        finally:
            self.recomputing = False
            for generator, state in zip(self._generators, now):
                generator.set_state(state)
        raise torch.utils.checkpoint.CheckpointError(_CHANGED)


_CHANGED = "A checkpointed layer saved other tensors when it was recomputed than in forward"
