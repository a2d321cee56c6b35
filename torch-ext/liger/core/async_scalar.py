"""Reads an integer from the device without a host sync: the host gets it only if the copy has finished."""

from __future__ import annotations

import torch
from torch import Tensor


class AsyncScalar:
    """An asynchronous copy of a tensor of one element to the host.

    Whether it arrives in time depends on timing. So use it only to skip work, never to change a result.
    """

    def __init__(self, number: Tensor) -> None:
        self._host_copy = number if number.is_cpu else None
        self._copied: torch.cuda.Event | None = None
        # A CUDA graph is replayed with other values, so it must not depend on this one.
        if number.is_cuda and not torch.cuda.is_current_stream_capturing():
            self._host_copy = number.to("cpu", non_blocking=True)
            self._copied = torch.cuda.current_stream(number.device).record_event()

    def if_arrived(self) -> int | None:
        """The value, or None if the host does not have it yet."""
        if self._host_copy is None or (self._copied is not None and not self._copied.query()):
            return None
        return int(self._host_copy)
