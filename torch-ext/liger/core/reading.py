"""Lets the host use a number from the device if that has arrived, without ever waiting for it."""

from __future__ import annotations

import torch
from torch import Tensor


class Reading:
    """Whether it is there yet depends on timing, so it may spare work but must not change a result."""

    def __init__(self, number: Tensor) -> None:
        self._copy = number if number.is_cpu else None
        self._event: torch.cuda.Event | None = None
        if number.is_cuda and not torch.cuda.is_current_stream_capturing():  # a graph serves other values too
            self._copy = number.to("cpu", non_blocking=True)
            self._event = torch.cuda.current_stream(number.device).record_event()

    def if_arrived(self) -> int | None:
        if self._copy is None or (self._event is not None and not self._event.query()):
            return None
        return int(self._copy)
