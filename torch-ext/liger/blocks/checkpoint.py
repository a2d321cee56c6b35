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
from .budget import Keep, Lease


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


def ticket(claim: Any) -> Tensor:
    """An empty tensor for autograd to save, which keeps `claim` alive for as long as it is saved."""
    made = torch.empty(0, device="cpu")
    vars(made)["claim"] = claim
    return made


def claim_of(ticket: Tensor) -> Any:
    return vars(ticket)["claim"]


class Checkpoint:
    """Only tickets among autograd's saved tensors refer to it, so it is freed when those are.

    `run` takes the input and the checkpoint. With `collects`, forward's tensors are held until `settle`.
    """

    def __init__(
        self, run: Callable[[Tensor, Checkpoint], Any], x: Tensor, generators: list[torch.Generator],
        collects: bool = False,
    ) -> None:  # fmt: skip
        self.recomputing, self.wants_tensors = False, collects
        self._run, self._x, self._version = run, x, version_of(x)
        self._requires_grad = x.requires_grad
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
        self._lease: Lease | None = None
        self._versions: dict[int, list[int]] = {}  # of the tensors that are kept from forward

    def collected(self) -> list[Tensor]:
        return [tensor for saved in self._saved.values() for tensor in _tensors_in(saved)]

    def settle(self, lease: Lease) -> None:
        """After forward: hold only what the lease allows."""
        self._lease, self.wants_tensors = lease, False
        if lease.keep != Keep.ALL:
            self._saved.clear()
            self._versions.clear()
        if lease.offloaded is not None:
            self._x = None  # type: ignore[assignment]

    def is_last(self) -> bool:
        """Whether the recomputation ends with the next ticket."""
        return self.recomputing and self._count == self._total - 1

    def _number_for(self, saved: Any) -> int:
        number, self._count = self._count, self._count + 1
        if self.wants_tensors:
            self._saved[number] = saved
        if not self.recomputing:
            self._total = self._count
            if self.wants_tensors:
                self._versions[number] = list(map(version_of, _tensors_in(saved)))
        elif self._count == self._total:
            raise _Recomputed
        return number

    def ticket_for(self, saved: list[Any]) -> Tensor:
        """To save in their place. `redeem` exchanges it for the recomputed ones."""
        # A node's output would keep that node alive, and with it this checkpoint.
        saved = [t if t is None or t.grad_fn is None else t.detach() for t in saved]
        return ticket((self, self._number_for(saved)))

    @staticmethod
    def redeem(ticket: Tensor) -> Any:
        checkpoint, number = claim_of(ticket)
        return checkpoint._take(number)

    def hooks(self) -> Any:
        """A context for code that is not ours, such as attention."""
        return torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)

    def _pack(self, tensor: Tensor) -> tuple[int, torch.Size]:
        return self._number_for(tensor.detach() if self.wants_tensors else None), tensor.shape

    def _unpack(self, packed: tuple[int, torch.Size]) -> Tensor:
        tensor = self._take(packed[0])
        if getattr(tensor, "shape", None) != packed[1]:
            raise torch.utils.checkpoint.CheckpointError(_CHANGED)
        return tensor

    def _take(self, number: int) -> Any:
        versions = self._versions.pop(number, None)
        if versions is not None and versions != list(map(version_of, _tensors_in(self._saved[number]))):
            del self._saved[number]
        if number not in self._saved:
            self._recompute()
        return self._saved.pop(number)

    def _input(self) -> Tensor:
        if self._lease is not None and self._lease.offloaded is not None:
            return self._lease.offloaded.fetch().requires_grad_(self._requires_grad)
        if version_of(self._x) != self._version:
            raise RuntimeError("A checkpointed layer's input has been modified by an inplace operation")
        return self._x

    def _recompute(self) -> None:
        x, now = self._input(), [generator.get_state() for generator in self._generators]
        self._versions.clear()
        self.recomputing, self.wants_tensors, self._count = True, True, 0
        try:
            for generator, state in zip(self._generators, self._states):
                generator.set_state(state)
            with torch.enable_grad(), torch.autocast(*self._autocast):
                self._run(x, self)
        except _Recomputed:
            return
        except BaseException:
            self._saved.clear()
            raise
        finally:
            self.recomputing = self.wants_tensors = False
            for generator, state in zip(self._generators, now):
                generator.set_state(state)
        raise torch.utils.checkpoint.CheckpointError(_CHANGED)


def _tensors_in(saved: Any) -> list[Tensor]:
    return [saved] if isinstance(saved, Tensor) else [t for t in saved if t is not None]


_CHANGED = "A checkpointed layer saved other tensors when it was recomputed than in forward"
