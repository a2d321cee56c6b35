"""A checkpointed layer's input in pinned host memory. The copies run on a side stream."""

from __future__ import annotations

import functools
import weakref

import torch
from torch import Tensor


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Offloaded:
    """`before` is that of the layer before this one, which backward will ask for next."""

    def __init__(self, x: Tensor, before: Offloaded | None) -> None:
        self._device, self._before = x.device, None if before is None else weakref.ref(before)
        self._host = torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=True)
        self._copy(self._host, x.detach())
        self._on_device: Tensor | None = x.detach()  # allocated for as long as a copy may be using it
        if before is not None:
            before.settle()

    def _copy(self, target: Tensor, source: Tensor) -> None:
        side = _side_stream(self._device)
        side.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(side):
            target.copy_(source, non_blocking=True)
        self._done = side.record_event()

    def settle(self) -> Tensor | None:
        """Let later work wait for the copy, and give up the memory on the device.

        `record_stream` would keep that memory from reuse for as long as the CPU is ahead of the device.
        """
        tensor, self._on_device = getattr(self, "_on_device", None), None
        if tensor is not None:
            torch.cuda.current_stream(self._device).wait_event(self._done)
        return tensor

    __del__ = settle

    def _prefetch(self) -> None:
        if self._on_device is None:
            self._on_device = torch.empty_like(self._host, device=self._device, pin_memory=False)
            self._copy(self._on_device, self._host)

    def fetch(self) -> Tensor:
        self._prefetch()
        tensor = self.settle()
        if self._before is not None and (before := self._before()) is not None:
            before._prefetch()
        return tensor  # type: ignore[return-value]
