"""Activation offloading: keeps a checkpointed layer's input in pinned host memory until backward."""

from __future__ import annotations

import functools
import weakref

import torch
from torch import Tensor


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Offloaded:
    """A tensor that is copied to the host and back on a side stream, so that the copies overlap with compute.

    `previous` is the offloaded input of the layer before. Its device memory is freed when this one is made.
    Backward needs it next after this one, so `fetch` prefetches it.
    """

    def __init__(self, x: Tensor, previous: Offloaded | None) -> None:
        self._device, self._previous = x.device, None if previous is None else weakref.ref(previous)
        self._host = torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=True)
        self._start_copy(self._host, x.detach())
        self._on_device: Tensor | None = x.detach()  # stays allocated while a copy may be using it
        if previous is not None:
            previous.release()

    def _start_copy(self, target: Tensor, source: Tensor) -> None:
        side = _side_stream(self._device)
        side.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(side):
            target.copy_(source, non_blocking=True)
        self._copied = side.record_event()

    def release(self) -> Tensor | None:
        """Makes the current stream wait for the copy, then lets go of the device tensor and returns it.

        `record_stream` would instead block that memory from reuse for as long as the CPU is ahead of the GPU.
        """
        tensor, self._on_device = getattr(self, "_on_device", None), None  # `__init__` may have failed
        if tensor is not None:
            torch.cuda.current_stream(self._device).wait_event(self._copied)
        return tensor

    __del__ = release

    def _prefetch(self) -> None:
        if self._on_device is None:
            self._on_device = torch.empty_like(self._host, device=self._device, pin_memory=False)
            self._start_copy(self._on_device, self._host)

    def fetch(self) -> Tensor:
        """The tensor on the device, ready for use on the current stream."""
        self._prefetch()
        tensor = self.release()
        if self._previous is not None and (previous := self._previous()) is not None:
            previous._prefetch()
        return tensor  # type: ignore[return-value]
