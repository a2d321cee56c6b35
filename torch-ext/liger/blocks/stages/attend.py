"""The stage for variable-length attention, which lets a layer on packed tokens be a single segment."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ...ops.attention import op as attention
from .base import Deferred, PassInfo, Stage, Values, add_gradient


@dataclass(frozen=True)
class Attend(Stage):
    """Causal attention within each of the sequences that are packed into one row.

    q, k and v are (1, heads, tokens, head size), and y is (1, tokens, heads * head size). The slots `bounds`
    and `longest` hold those fields of `Sequences`, in `blocks/packing.py`.
    """

    q: int
    k: int
    v: int
    bounds: int
    longest: int
    y: int
    scale: float | None
    window: int | None

    @property
    def inputs(self) -> tuple[int, ...]:
        return (self.q, self.k, self.v, self.bounds, self.longest)

    @property
    def outputs(self) -> tuple[int, ...]:
        return (self.y,)

    def saved_slots(self) -> tuple[int, ...]:
        return (*self.inputs, self.y)

    def _operands(self, values: Values, info: PassInfo) -> tuple[list[Tensor], attention.AttentionSettings]:
        """q, k and v as (tokens, heads, head size), in autocast's dtype; and the op's settings."""
        xs = [values[slot][0].transpose(0, 1) for slot in (self.q, self.k, self.v)]
        settings = attention.AttentionSettings(self.scale, self.window, values[self.longest].shape[1])
        return [x if info.autocast is None else x.to(info.autocast) for x in xs], settings

    def forward(self, values: Values, info: PassInfo) -> list[Tensor]:
        (q, k, v), settings = self._operands(values, info)
        y, *extras = attention.forward(q, k, v, values[self.bounds], settings)
        values[self.y] = y.reshape(1, len(y), -1)
        return extras

    def backward(self, values: Values, grads: Values, extras: Sequence[Tensor], info: PassInfo) -> Deferred:
        (q, k, v), settings = self._operands(values, info)
        dy, results = grads.pop(self.y).reshape(q.shape).to(q.dtype), [values[self.y].view(q.shape), *extras]
        dxs = attention.backward(dy, q, k, v, results, values[self.bounds], settings)
        for slot, dx in zip((self.q, self.k, self.v), dxs):
            add_gradient(grads, slot, dx.transpose(0, 1)[None], info)
        return None
