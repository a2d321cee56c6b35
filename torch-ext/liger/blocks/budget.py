"""Shares `activation_bytes` among a model's checkpointed layers: what each keeps instead of recomputing."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..core.tensors import Maybe
from .offload import Offloaded

#: What "auto" takes of the memory that a step would leave free. The rest is for fragmentation.
_SAFE_SHARE = 0.75


class Keep(enum.IntEnum):
    NOTHING = 0  # the input goes to the host
    INPUT = 1
    ATTENTION = 2  # also attention's result
    ALL = 3


class Lease:
    """What one layer holds. It counts against the budget until autograd lets go of it."""

    def __init__(self, keep: Keep, nbytes: int, offloaded: Offloaded | None) -> None:
        self.keep, self.nbytes, self.offloaded = keep, nbytes, offloaded


def bytes_of(tensors: Iterable[Maybe], besides: Iterable[Any]) -> int:
    """The memory behind `tensors`, less what they share with those `besides`."""

    # Not by address: to ask for a weight's would outdate its FP8 copies.
    def storages(values: Iterable[Any]) -> set[torch.UntypedStorage]:
        return {t.untyped_storage() for t in values if isinstance(t, Tensor)}

    return sum(storage.nbytes() for storage in storages(tensors) - storages(besides))


class _Step(NamedTuple):
    """The largest batch that has been trained on with nothing kept."""

    tokens: int
    padded_tokens: int
    transient_bytes: int  # its peak, above what stays allocated between steps


class Budget:
    """`limit` is in bytes, and counts the layers' inputs. With None it follows the free memory."""

    def __init__(self, limit: float | None) -> None:
        self.limit = limit
        self._leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        self._last_offloaded: Any = lambda: None
        self._layers_left, self._allowed = 0, limit or 0.0
        self._plain, self._has_kept = _Step(1, 1, 0), False
        self._device: torch.device | None = None
        self._peak = 0
        self.optimizer_has_state = limit is not None
        if limit is None:
            this = weakref.ref(self)

            def after_step(*_: Any) -> None:
                if (budget := this()) is not None:
                    budget.optimizer_has_state = True
                    budget._read_peak()  # a callback that logs it may reset it before the next batch

            weakref.finalize(self, register_optimizer_step_post_hook(after_step).remove)

    def __deepcopy__(self, memo: dict[int, Any]) -> Budget:
        return Budget(self.limit)

    def _held(self) -> int:
        return sum(lease.nbytes for lease in self._leases)

    def _read_peak(self) -> int:
        if self._device is not None and not self._has_kept:
            self._peak = max(self._peak, torch.cuda.max_memory_allocated(self._device))
        return self._peak

    def _spare_memory(self, x: Tensor, padded_tokens: int) -> float:
        """It is measured for each batch, so a long one gets less, and always has room."""
        tokens, plain, device = x.shape[:-1].numel(), self._plain, x.device
        spare, self._device = 0.0, device if x.is_cuda else None
        if x.is_cuda and self.optimizer_has_state:
            resident = torch.cuda.memory_allocated(device) - self._held()
            if not self._has_kept:
                peak = self._read_peak()
                plain = plain._replace(transient_bytes=max(plain.transient_bytes, peak - resident))
            free, total = torch.cuda.mem_get_info(device)
            allowed = total * torch.cuda.get_per_process_memory_fraction(device)
            capacity = min(free + torch.cuda.memory_reserved(device), allowed)
            growth = max(1, tokens / plain.tokens, padded_tokens / plain.padded_tokens)
            spare = _SAFE_SHARE * (capacity - resident - growth * plain.transient_bytes)
        self._has_kept |= spare > 0
        if not self._has_kept:
            plain = _Step(max(plain.tokens, tokens), max(plain.padded_tokens, padded_tokens), plain[2])
        self._plain = plain
        return spare

    def lease(self, x: Tensor, sizes: Mapping[Keep, int], layers_left: int, padded_tokens: int) -> Lease:
        """The most that this layer and each one after it can keep. `sizes` do not count the input x.

        What the first layers leave goes to the last ones, whose memory backward frees first.
        """
        if layers_left >= self._layers_left and self.limit is None:  # a new pass
            self._allowed = self._spare_memory(x, padded_tokens)
        self._layers_left = layers_left
        share = (self._allowed - self._held()) / layers_left
        keep = max((keep for keep, nbytes in sizes.items() if x.nbytes + nbytes <= share), default=Keep.INPUT)
        if x.nbytes > share and self.limit is not None and x.is_cuda and not _is_capturing():
            offloaded = Offloaded(x, self._last_offloaded())
            self._last_offloaded = weakref.ref(offloaded)
            return Lease(Keep.NOTHING, 0, offloaded)
        if (offloaded := self._last_offloaded()) is not None:
            offloaded.settle()
        self._leases.add(lease := Lease(keep, x.nbytes + sizes.get(keep, 0), None))
        return lease


def _is_capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()
