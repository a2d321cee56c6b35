"""The stages that multiply in FP8, and those that write their operands.

A value that only a projection reads passes between them as a `Narrowed`, in the slot that its tensor would
have had. So does the gradient of a projection's output that only one stage reads. Neither is ever saved.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.tensors import Maybe
from ...ops.fp8 import producers
from ...ops.fp8.reference import Scaled
from ..projection import Group, has_adapter
from ..stages import Gate, Normalize, Pass, Project, Rest, Values, _give, _rows
from . import projection
from .copies import Copies
from .projection import Gradients, Operand


class Narrowed(NamedTuple):
    """The FP8 form of a gradient is that of all outputs of its projections, side by side."""

    operand: Operand
    leading: tuple[int, ...]  # the tensor's sizes before its last


def _narrowed(wide: Any, data: Any, scales: Any, like: Tensor, dtype: torch.dtype) -> Narrowed:
    fp8 = None if data is None else Scaled(data, scales)
    return Narrowed(Operand(None if wide is None else _rows(wide), fp8, dtype), tuple(like.shape[:-1]))


@dataclass(frozen=True)
class Fp8Project(Project):
    copies: tuple[int, ...] = ()  # the slots of the four tensors of `Copies`, if the weights have them

    @property
    def inputs(self) -> tuple[int, ...]:
        return (self.x, *self.saves(), *self.copies[:2], *(() if self.residual is None else (self.residual,)))

    def saves(self) -> tuple[int, ...]:
        return (*super().saves(), *self.copies[2:])

    @property
    def reads_wide_input(self) -> bool:
        return has_adapter(self.projections)

    @property
    def reads_wide_gradients(self) -> bool:
        return self.reads_wide_input or any(member.bias for member in self.projections)

    def trains_weights(self, p: Pass) -> bool:
        return any(projection.trained_weights(Group(self.projections, p.autocast), self._needs(p)))

    def multiplies_gradients(self, p: Pass) -> bool:
        return self.x in p.tracked or self.trains_weights(p)

    def _copies(self, values: Values) -> Copies | None:
        found: list[Any] = [values.get(slot) for slot in self.copies]
        return Copies(Scaled(*found[:2]), Scaled(*found[2:])) if found else None

    def _input(self, values: Values) -> tuple[Operand, tuple[int, ...]]:
        x = values[self.x]
        return x if isinstance(x, Narrowed) else _narrowed(x, None, None, x, x.dtype)

    def _incoming(self, grads: Values) -> tuple[Gradients, tuple[int, ...]]:
        first = next(grads[y] for y in self.ys if y in grads)
        if isinstance(first, Narrowed):
            return Gradients([grads.pop(y).operand.wide for y in self.ys], first.operand.fp8), first.leading
        wide, leading = super()._incoming(grads)
        return Gradients(wide, None), leading

    def _project(
        self, values: Values, x: Operand, residual: Maybe, wanted: bool, p: Pass
    ) -> tuple[list[Tensor], list[Tensor]]:
        (group, tensors, seed), copies = self._operands(values, p), self._copies(values)
        return projection.forward(
            group, tensors, copies, x, seed, self.ys[0], residual, wanted, self.x in p.tracked
        )

    def _differentiate(
        self, values: Values, kept: Sequence[Tensor], dys: Gradients, p: Pass
    ) -> tuple[Maybe, Callable[[Any, Any], list[Maybe]]]:
        """`torch._scaled_mm` cannot add to its result, so the `totals` are left to autograd."""
        (group, tensors, seed), needs, salt = self._operands(values, p), self._needs(p), self.ys[0]
        dx, carried, left = projection.input_gradient(
            group, tensors, self._copies(values), kept, seed, salt, dys, needs, self.x in p.tracked
        )
        return dx, lambda x, totals: projection.parameter_gradients(
            group, tensors, carried, x, seed, salt, left, needs
        )


def _forms_again(reader: Fp8Project | None, y: int, p: Pass) -> tuple[bool, bool]:
    """Whether backward has to write `y` again in its wide form, and in FP8."""
    if y not in p.wanted or reader is None:
        return y in p.wanted, False
    return reader.reads_wide_input, reader.trains_weights(p)


@dataclass(frozen=True)
class Fp8Normalize(Normalize):
    reader: Fp8Project | None = None  # the only one of y
    source: Fp8Project | None = None  # whose single output only this stage reads

    def forward(self, values: Values, p: Pass) -> list[Tensor]:
        if self.reader is None:
            return super().forward(values, p)
        kept, residual = [], None
        if self.add is not None and values[self.add.a].shape == values[self.add.b].shape:
            x, residual = values[self.add.b], values[self.add.a]
        else:
            kept = [] if self.add is None else self.add.forward(values, p)
            x = values[self.x]
        dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
        n = self.of(values, dtype)
        settings = n.settings(x, dtype)
        y, summed, data, scales = producers.norm_forward(
            x, residual, n.weight, n.bias, settings, self.reader.reads_wide_input
        )
        values[self.y] = _narrowed(y, data, scales, x, settings.dtype)
        if summed is not None:
            values[self.x] = summed
        return kept

    def backward(self, values: Values, grads: Values, kept: Sequence[Tensor], p: Pass) -> Rest:
        if self.y not in grads:
            return super().backward(values, grads, kept, p)
        x, dy = values[self.x], grads.pop(self.y)
        n = self.of(values, x.dtype)
        sources = (self.x,) if self.add is None else self.add.inputs
        needs = [any(slot in p.tracked for slot in sources), self.weight in p.tracked, self.bias in p.tracked]
        # What is kept says that the sum has broadcast, and then dx is not the projection's gradient.
        source = self.source if self.source and not kept and self.source.multiplies_gradients(p) else None
        y_wide, y_fp8 = _forms_again(self.reader, self.y, p)
        passing = grads.pop(self.x) if self.x in grads else None
        dx, dweight, dbias, y, *fp8 = producers.norm_backward(
            x,
            n.weight,
            n.bias,
            dy,
            passing,
            n.settings(x, x.dtype),
            [*needs, y_wide, source is not None, y_fp8],
        )
        for slot, gradient in ((self.x, dx), (self.weight, dweight), (self.bias, dbias)):
            _give(grads, slot, gradient, p)
        if y_wide or y_fp8:
            values[self.y] = _narrowed(y, fp8[2], fp8[3], x, dy.dtype) if y_fp8 else y
        if self.add is not None and self.x in grads:
            self.add.backward(values, grads, kept, p)
        if source is not None:
            grads[source.ys[0]] = _narrowed(dx, fp8[0], fp8[1], x, x.dtype)
        return None


@dataclass(frozen=True)
class Fp8Gate(Gate):
    reader: Fp8Project | None = None  # the only one of y
    source: Fp8Project | None = None  # whose outputs are this stage's inputs, which nothing else reads

    def forward(self, values: Values, p: Pass) -> list[Tensor]:
        if self.reader is None:
            return super().forward(values, p)
        gate, up = self._operands(values)
        y, data, scales = producers.glu_forward(gate, up, self.activation, self.reader.reads_wide_input)
        values[self.y] = _narrowed(y, data, scales, gate, gate.dtype)
        return []

    def backward(self, values: Values, grads: Values, kept: Sequence[Tensor], p: Pass) -> Rest:
        source = self.source if self.source and self.source.multiplies_gradients(p) else None
        y_wide, y_fp8 = _forms_again(self.reader, self.y, p)
        if source is None and not y_fp8:
            return super().backward(values, grads, kept, p)
        (gate, up), dy = self._operands(values), grads.pop(self.y)
        wide = source is None or source.reads_wide_gradients
        needs = [wide and self.gate in p.tracked, wide and self.up is not None and self.up in p.tracked]
        dgate, dup, y, *fp8 = producers.glu_backward(
            gate, up, dy, self.activation, [*needs, y_wide, source is not None, y_fp8]
        )
        for slot, gradient in zip(self.inputs, (dgate, dup)):
            if source is None:
                _give(grads, slot, gradient, p)
            else:
                grads[slot] = _narrowed(gradient, fp8[0], fp8[1], gate, gate.dtype)
        if y_wide or y_fp8:
            values[self.y] = _narrowed(y, fp8[2], fp8[3], gate, dy.dtype) if y_fp8 else y
        return None
