"""Gradient checkpointing for a planned layer: it keeps its input, and runs once more in backward.

This does what `torch.utils.checkpoint` does with `use_reentrant=False`, with less CPU overhead. That passes
each saved tensor, the weights too, through Python hooks three times, which for a short batch takes longer
than the layer itself. Here a segment hands over all its saved tensors at once. In the recomputation the last
segment also skips the GEMM whose result nothing reads.

A plan that is a single segment does not need this: the segment recomputes itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.torch_private import version_of
from .budget import Keep, Lease

_MISMATCH = "A checkpointed layer saved other tensors when it was recomputed than in forward"


class _StopRecomputation(Exception):
    """Ends a recomputation early, once it has restored everything that forward saved."""


def generators_of(device: torch.device) -> list[torch.Generator] | None:
    """The default random generators of code on that device, or None if PyTorch does not expose them."""
    if device.type == "cpu":
        return [torch.default_generator]
    if device.type == "meta":
        return None
    by_index = getattr(torch.get_device_module(device), "default_generators", None)
    return [torch.default_generator, by_index[device.index]] if by_index else None


def placeholder_for(payload: object) -> Tensor:
    """An empty tensor for `save_for_backward`. `payload` lives until autograd frees the saved tensors."""
    placeholder = torch.empty(0, device="cpu")
    vars(placeholder)["payload"] = payload
    return placeholder


def payload_of(placeholder: Tensor) -> Any:
    return vars(placeholder)["payload"]


class Checkpoint:
    """One checkpointed call of a layer. Only autograd's saved tensors refer to it, so it is freed with them.

    `run(x, checkpoint)` runs the layer. Whatever the layer saves becomes an *entry*, numbered in order: a
    list of tensors from a segment, or one tensor from other code. Backward asks for entries by number, and
    the first one that is missing starts the recomputation.

    With `collects`, the entries of the first forward pass are held until `apply_lease`, which may keep them.
    """

    def __init__(
        self, run: Callable[[Tensor, Checkpoint], object], x: Tensor, generators: list[torch.Generator],
        collects: bool = False,
    ) -> None:  # fmt: skip
        self.wants_tensors = collects  # whether entries are held now, or only counted
        self._recomputing = False
        self._run, self._x, self._x_version = run, x, version_of(x)
        self._x_requires_grad = x.requires_grad
        self._generators, self._rng_states = generators, [generator.get_state() for generator in generators]
        device_type = x.device.type
        self._autocast = (  # the arguments of `torch.autocast`
            device_type,
            torch.get_autocast_dtype(device_type),
            torch.is_autocast_enabled(device_type),
            torch.is_autocast_cache_enabled(),
        )
        self._next_number = self._entry_count = 0
        self._entries: dict[int, Any] = {}
        self._versions: dict[int, list[int]] = {}  # of the tensors in the entries that are held from forward
        self._lease: Lease | None = None

    def collected(self) -> list[Tensor]:
        """All tensors in the entries that are held."""
        return [tensor for entry in self._entries.values() for tensor in _tensors_in(entry)]

    def apply_lease(self, lease: Lease) -> None:
        """Call this after forward. It drops what the lease from the activation budget does not cover."""
        self._lease, self.wants_tensors = lease, False
        if lease.keep != Keep.ALL:
            self._entries.clear()
            self._versions.clear()
        if lease.offloaded is not None:
            self._x = None  # type: ignore[assignment]

    # For segments

    def next_is_last(self) -> bool:
        """Whether a recomputation is running, and ends with the next entry."""
        return self._recomputing and self._next_number == self._entry_count - 1

    def pack_segment(self, saved: list[Tensor | None]) -> Tensor:
        """Takes a segment's saved tensors, and returns the placeholder that it saves instead."""
        # An output of an autograd node would keep that node alive, and through its placeholder this object.
        saved = [t if t is None or t.grad_fn is None else t.detach() for t in saved]
        return placeholder_for((self, self._add_entry(saved)))

    @staticmethod
    def unpack_segment(placeholder: Tensor) -> list[Tensor | None]:
        """The saved tensors that a placeholder stands for. It recomputes the layer if necessary."""
        checkpoint, number = payload_of(placeholder)
        return checkpoint._pop_entry(number)

    # For other code

    def hooks(self) -> torch.autograd.graph.saved_tensors_hooks:
        """The saved-tensor hooks under which the plan's calls run, such as attention."""
        return torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)

    def _pack(self, tensor: Tensor) -> tuple[int, torch.Size]:
        return self._add_entry(tensor.detach() if self.wants_tensors else None), tensor.shape

    def _unpack(self, number_and_shape: tuple[int, torch.Size]) -> Tensor:
        number, shape = number_and_shape
        tensor = self._pop_entry(number)
        if getattr(tensor, "shape", None) != shape:
            raise torch.utils.checkpoint.CheckpointError(_MISMATCH)
        return tensor

    # Entries

    def _add_entry(self, entry: Any) -> int:
        """Returns the entry's number. In a recomputation, the last entry raises instead."""
        number, self._next_number = self._next_number, self._next_number + 1
        if self.wants_tensors:
            self._entries[number] = entry
        if not self._recomputing:
            self._entry_count = self._next_number
            if self.wants_tensors:
                self._versions[number] = list(map(version_of, _tensors_in(entry)))
        elif self._next_number == self._entry_count:
            raise _StopRecomputation
        return number

    def _pop_entry(self, number: int) -> Any:
        versions = self._versions.pop(number, None)
        if versions is not None and versions != list(map(version_of, _tensors_in(self._entries[number]))):
            del self._entries[number]  # it was modified in place after forward
        if number not in self._entries:
            self._recompute()
        return self._entries.pop(number)

    def _input(self) -> Tensor:
        if self._lease is not None and self._lease.offloaded is not None:
            return self._lease.offloaded.fetch().requires_grad_(self._x_requires_grad)
        if version_of(self._x) != self._x_version:
            raise RuntimeError("A checkpointed layer's input has been modified by an inplace operation")
        return self._x

    def _recompute(self) -> None:
        """Runs the layer again, with the random state and the autocast of forward, to fill the entries."""
        x, current_states = self._input(), [generator.get_state() for generator in self._generators]
        self._versions.clear()
        self._recomputing, self.wants_tensors, self._next_number = True, True, 0
        try:
            for generator, state in zip(self._generators, self._rng_states):
                generator.set_state(state)
            with torch.enable_grad(), torch.autocast(*self._autocast):
                self._run(x, self)
        except _StopRecomputation:
            return
        except BaseException:
            self._entries.clear()
            raise
        finally:
            self._recomputing = self.wants_tensors = False
            for generator, state in zip(self._generators, current_states):
                generator.set_state(state)
        raise torch.utils.checkpoint.CheckpointError(_MISMATCH)  # the layer saved fewer entries this time


def _tensors_in(entry: Tensor | list[Tensor | None]) -> list[Tensor]:
    return [entry] if isinstance(entry, Tensor) else [t for t in entry if t is not None]
