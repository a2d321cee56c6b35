"""Selective checkpointing under a memory budget: shares `activation_bytes` among a model's layers.

Each checkpointed layer asks the model's `Budget` for a `Lease`, which says what it keeps for backward. The
layer recomputes the rest.
"""

from __future__ import annotations

import enum
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from .offload import Offloaded

#: The share that "auto" takes of the memory that a step would leave free. The rest is for fragmentation.
_SAFE_SHARE = 0.75


class Keep(enum.IntEnum):
    """What a checkpointed layer keeps on the device for backward."""

    NOTHING = 0  # even its input is offloaded to the host
    INPUT = 1  # ordinary checkpointing
    ATTENTION = 2  # its input and attention's output
    ALL = 3  # as much as without checkpointing


class Lease:
    """One layer's share of the budget. It counts until autograd frees the layer's saved tensors."""

    def __init__(self, keep: Keep, nbytes: int, offloaded: Offloaded | None) -> None:
        self.keep, self.nbytes, self.offloaded = keep, nbytes, offloaded


def bytes_of(tensors: Iterable[Tensor | None], besides: Iterable[object]) -> int:
    """The bytes of the storages of `tensors`, without those that any tensor in `besides` uses too."""

    # By storage and not by address: asking for a weight's data pointer would invalidate its FP8 copies.
    def storages(values: Iterable[object]) -> set[torch.UntypedStorage]:
        return {t.untyped_storage() for t in values if isinstance(t, Tensor)}

    return sum(storage.nbytes() for storage in storages(tensors) - storages(besides))


class _Baseline(NamedTuple):
    """The largest batch that has been trained on with ordinary checkpointing, and the memory that it took."""

    tokens: int
    padded_tokens: int
    transient_bytes: int  # its peak, above what stays allocated between steps


class Budget:
    """The activation memory of one model. `limit` is in bytes, and includes the layers' inputs.

    A `limit` of None is "auto". The layers then keep only their inputs until an optimizer step has allocated
    the optimizer's state. From then on they share what the peak of those first steps would leave free.
    """

    def __init__(self, limit: float | None) -> None:
        self.limit = limit
        self.optimizer_has_state = limit is not None
        self._leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        self._last_offloaded: Callable[[], Offloaded | None] = lambda: None  # a weak reference
        self._layers_left, self._allowed_bytes = 0, limit or 0.0
        # For "auto". Once layers keep more than their inputs, the peak includes that and is no longer read.
        self._baseline, self._baseline_is_final = _Baseline(1, 1, 0), False
        self._device: torch.device | None = None
        self._peak = 0
        if limit is None:
            weak_self = weakref.ref(self)

            def after_step(*_: object) -> None:
                if (budget := weak_self()) is not None:
                    budget.optimizer_has_state = True
                    budget._read_peak()  # a callback that logs the peak may reset it before the next batch

            weakref.finalize(self, register_optimizer_step_post_hook(after_step).remove)

    def __deepcopy__(self, memo: dict[int, Any]) -> Budget:
        return Budget(self.limit)

    def _held(self) -> int:
        """The bytes of all leases that are alive."""
        return sum(lease.nbytes for lease in self._leases)

    def _read_peak(self) -> int:
        if self._device is not None and not self._baseline_is_final:
            self._peak = max(self._peak, torch.cuda.max_memory_allocated(self._device))
        return self._peak

    def _spare_memory(self, x: Tensor, padded_tokens: int) -> float:
        """The "auto" budget for the batch of x. One longer than the baseline gets less, so that it fits."""
        tokens, baseline, device = x.shape[:-1].numel(), self._baseline, x.device
        spare, self._device = 0.0, device if x.is_cuda else None
        if x.is_cuda and self.optimizer_has_state:
            resident = torch.cuda.memory_allocated(device) - self._held()
            if not self._baseline_is_final:
                transient = max(baseline.transient_bytes, self._read_peak() - resident)
                baseline = baseline._replace(transient_bytes=transient)
            free, total = torch.cuda.mem_get_info(device)
            allowed = total * torch.cuda.get_per_process_memory_fraction(device)
            capacity = min(free + torch.cuda.memory_reserved(device), allowed)
            growth = max(1, tokens / baseline.tokens, padded_tokens / baseline.padded_tokens)
            spare = _SAFE_SHARE * (capacity - resident - growth * baseline.transient_bytes)
        self._baseline_is_final |= spare > 0
        if not self._baseline_is_final:
            baseline = _Baseline(
                max(baseline.tokens, tokens),
                max(baseline.padded_tokens, padded_tokens),
                baseline.transient_bytes,
            )
        self._baseline = baseline
        return spare

    def lease(self, x: Tensor, sizes: Mapping[Keep, int], layers_left: int, padded_tokens: int) -> Lease:
        """Grants a layer the highest level of `Keep` that fits an equal share of the remaining budget.

        `sizes` has the bytes of each level that the layer offers, without its input x. `layers_left` includes
        this layer. What the first layers leave goes to the last ones, whose memory backward frees first.
        """
        if layers_left >= self._layers_left and self.limit is None:  # a new forward pass has begun
            self._allowed_bytes = self._spare_memory(x, padded_tokens)
        self._layers_left = layers_left
        share = (self._allowed_bytes - self._held()) / layers_left
        keep = max((keep for keep, nbytes in sizes.items() if x.nbytes + nbytes <= share), default=Keep.INPUT)
        must_offload = x.nbytes > share and self.limit is not None
        if must_offload and x.is_cuda and not torch.cuda.is_current_stream_capturing():
            offloaded = Offloaded(x, self._last_offloaded())
            self._last_offloaded = weakref.ref(offloaded)
            return Lease(Keep.NOTHING, 0, offloaded)
        if (previous := self._last_offloaded()) is not None:
            previous.release()
        self._leases.add(lease := Lease(keep, x.nbytes + sizes.get(keep, 0), None))
        return lease
