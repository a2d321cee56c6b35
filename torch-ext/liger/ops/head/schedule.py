"""The order in which an LM head takes its tokens, and how it skips the ignored ones without a host sync."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple, overload

import torch
from torch import Tensor

from ...core.async_scalar import AsyncScalar
from ...core.dispatch import backend
from ..gemm.ragged_reference import Groups


class ChunkSchedule(NamedTuple):
    """The tokens in chunks of `size`. A loss's step sees them in this schedule's order.

    To skip the ignored tokens, the counted ones are sorted to the front, and each chunk's ragged GEMMs read
    its number of rows from device memory. The host launches the empty chunks too, unless the asynchronous
    copy of the count has arrived by then. Without skipping the order is the original, and the last three
    fields are None.
    """

    size: int
    counted: Tensor  # whether each token is counted, in the schedule's order
    order: Tensor | None = None  # the original index of the token at each position
    used: Tensor | None = None  # the number of counted tokens in each chunk
    reading: AsyncScalar | None = None  # the total of those, on its way to the host

    @staticmethod
    def of(counted: Tensor, size: int, skip: bool, in_lockstep: bool = False) -> ChunkSchedule:
        """`in_lockstep` is for a step that contains a collective: every rank must then run every chunk."""
        if not skip:
            return ChunkSchedule(size, counted)
        count = counted.sum()
        reading = AsyncScalar(count) if len(counted) > size and not in_lockstep else None
        starts = torch.arange(0, len(counted), size, device=counted.device)
        order = torch.argsort(~counted, stable=True)
        return ChunkSchedule(size, counted[order], order, (count - starts).clamp(0, size).int(), reading)

    def ignored_from(self, start: int) -> Tensor | None:
        """The tokens from position `start` on, if the host already knows that all of them are ignored."""
        count = None if self.reading is None else self.reading.if_arrived()
        return None if self.order is None or count is None or count > start else self.order[start:]

    def groups(self, rows: slice) -> Groups | None:
        """A chunk's counted rows as the one group of a ragged GEMM, or None if nothing is skipped."""
        return None if self.used is None else Groups(self.used[rows.start // self.size, None])

    @overload
    def reorder(self, values: Tensor, rows: slice = ...) -> Tensor: ...
    @overload
    def reorder(self, values: None, rows: slice = ...) -> None: ...
    def reorder(self, values: Tensor | None, rows: slice = slice(None)) -> Tensor | None:
        """Per-token `values` in the schedule's order: all of them, or those of the chunk `rows`."""
        if values is None:
            return None
        return values[rows] if self.order is None else values.index_select(0, self.order[rows])

    @overload
    def restore_order(self, values: Tensor) -> Tensor: ...
    @overload
    def restore_order(self, values: None) -> None: ...
    def restore_order(self, values: Tensor | None) -> Tensor | None:
        """The inverse of `reorder`."""
        if values is None or self.order is None:
            return values
        return values.new_empty(values.shape).index_copy_(0, self.order, values)

    def gather(self, values: Tensor, rows: slice, buffer: Tensor) -> Tensor:
        """Copies a chunk's rows to `buffer`. Ignored tokens become zeros, so a NaN in one cannot spread."""
        out = buffer[: rows.stop - rows.start]
        if self.order is None:
            source = values[rows]
        else:
            source = torch.index_select(values, 0, self.order[rows], out=out)
        backend("scale", values).scale_rows(source, self.counted[rows], out)
        return out

    @contextlib.contextmanager
    def scatter(self, values: Tensor, rows: slice) -> Iterator[Tensor]:
        """Yields a buffer for a chunk's rows, which end up at their tokens' original places in `values`."""
        out = values[rows] if self.order is None else torch.empty_like(values[rows])
        yield out
        if self.order is not None:
            values.index_copy_(0, self.order[rows], out)
