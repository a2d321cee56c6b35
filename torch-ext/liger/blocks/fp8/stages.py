"""The stage that multiplies in FP8, and the stages whose kernels cast its operands as they write them.

A value that only an FP8 projection reads is passed as an `Fp8Value`, in the slot that its tensor would have
had. So is the gradient of a projection's output that only one stage reads. Neither is ever saved.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops.fp8 import producers
from ...ops.fp8.reference import Fp8Matrix
from ...ops.norm import op as norm
from ...ops.norm.reference import NormSettings
from ..projection import Group, has_adapter
from ..stages import GatedActivation, Normalize, Project
from ..stages.base import Deferred, PassInfo, Values, add_gradient, flatten_tokens
from ..stages.project import ParameterGradients
from . import projection
from .copies import WeightCopies
from .projection import Fp8Operand, OutputGradients


class Fp8Value(NamedTuple):
    """For a gradient, `operand.fp8` holds those of all the outputs of its `Fp8Project`, side by side."""

    operand: Fp8Operand
    token_shape: tuple[int, ...]  # the dimensions before the last, which the operand has flattened


def _fp8_value(
    wide: Tensor | None, data: Tensor | None, scales: Any, like: Tensor, dtype: torch.dtype
) -> Fp8Value:
    """Wraps a kernel's outputs. `data` and `scales` are both None or both tensors. `like` has the tokens."""
    fp8 = None if data is None else Fp8Matrix(data, scales)
    operand = Fp8Operand(None if wide is None else flatten_tokens(wide), fp8, dtype)
    return Fp8Value(operand, tuple(like.shape[:-1]))


@dataclass(frozen=True)
class Fp8Project(Project):
    #: Empty, or the slots of the weights' `WeightCopies`: two tensors that forward reads, then two for
    #: backward.
    copies: tuple[int, ...] = ()

    @property
    def inputs(self) -> tuple[int, ...]:
        residual = () if self.residual is None else (self.residual,)
        return (self.x, *self.saved_slots(), *self.copies[:2], *residual)

    def saved_slots(self) -> tuple[int, ...]:
        return (*super().saved_slots(), *self.copies[2:])

    @property
    def reads_wide_input(self) -> bool:
        """Whether it reads x in its original precision, as adapters do."""
        return has_adapter(self.projections)

    @property
    def reads_wide_gradients(self) -> bool:
        """Whether it reads dy in its original precision, as adapters and the biases' gradients do."""
        return self.reads_wide_input or any(member.bias for member in self.projections)

    def trains_weights(self, info: PassInfo) -> bool:
        return any(projection.trained_weights(Group(self.projections, info.autocast), self._needs(info)))

    def reads_fp8_gradients(self, info: PassInfo) -> bool:
        """Whether backward runs an FP8 GEMM, for dx or for dW."""
        return self.x in info.requires_grad or self.trains_weights(info)

    def _copies(self, values: Values) -> WeightCopies | None:
        """A pass may lack the pair that only the other pass reads."""
        tensors: list[Any] = [values.get(slot) for slot in self.copies]
        return WeightCopies(Fp8Matrix(*tensors[:2]), Fp8Matrix(*tensors[2:])) if tensors else None

    def _input(self, values: Values) -> tuple[Fp8Operand, tuple[int, ...]]:
        x = values[self.x]
        return x if isinstance(x, Fp8Value) else _fp8_value(x, None, None, x, x.dtype)

    def _pop_output_gradients(self, grads: Values) -> tuple[OutputGradients, tuple[int, ...]]:
        first = next(grads[y] for y in self.ys if y in grads)
        if isinstance(first, Fp8Value):
            wide = [grads.pop(y).operand.wide for y in self.ys]
            return OutputGradients(wide, first.operand.fp8), first.token_shape
        wide, token_shape = super()._pop_output_gradients(grads)
        return OutputGradients(wide, None), token_shape

    def _project(
        self, values: Values, x: Fp8Operand, residual: Tensor | None, needs_outputs: bool, info: PassInfo
    ) -> tuple[list[Tensor], list[Tensor]]:
        (group, tensors, seed), copies = self._operands(values, info), self._copies(values)
        needs_dx = self.x in info.requires_grad
        return projection.forward(
            group, tensors, copies, x, seed, self.ys[0], residual, needs_outputs, needs_dx
        )

    def _input_gradient(
        self, values: Values, extras: Sequence[Tensor], dys: OutputGradients, info: PassInfo
    ) -> tuple[Tensor | None, ParameterGradients]:
        """`torch._scaled_mm` cannot add to its output, so autograd accumulates dW and `buffers` is unused."""
        (group, tensors, seed), needs, salt = self._operands(values, info), self._needs(info), self.ys[0]
        dx, carried, remaining_dys = projection.input_gradient(
            group, tensors, self._copies(values), extras, seed, salt, dys, needs, self.x in info.requires_grad
        )
        return dx, lambda x, buffers: projection.parameter_gradients(
            group, tensors, carried, x, seed, salt, remaining_dys, needs
        )


def _forms_to_recompute(consumer: Fp8Project | None, y: int, info: PassInfo) -> tuple[bool, bool]:
    """Whether backward has to recompute the slot `y` in its original precision, and whether in FP8."""
    if y not in info.needed or consumer is None:
        return y in info.needed, False
    return consumer.reads_wide_input, consumer.trains_weights(info)


@dataclass(frozen=True)
class Fp8Normalize(Normalize):
    """A norm that writes y in FP8 for its `consumer`, and dx in FP8 for its `producer`."""

    consumer: Fp8Project | None = None  # the only reader of y
    producer: Fp8Project | None = None  # a projection whose single output only this stage reads

    def _forward_op(
        self, x: Tensor, residual: Tensor | None, n: norm.NormSpec, settings: NormSettings
    ) -> tuple[Any, Tensor | None]:
        if self.consumer is None:
            return super()._forward_op(x, residual, n, settings)
        y, summed, data, scales = producers.norm_forward(
            x, residual, n.weight, n.bias, settings, self.consumer.reads_wide_input
        )
        return _fp8_value(y, data, scales, x, settings.dtype), summed

    def backward(self, values: Values, grads: Values, extras: Sequence[Tensor], info: PassInfo) -> Deferred:
        if self.y not in grads:
            return super().backward(values, grads, extras, info)
        x, y_dtype = values[self.x], grads[self.y].dtype
        # There are extras only if the sum has broadcast, and then dx is not the producer's gradient.
        casts_dx = self.producer is not None and not extras and self.producer.reads_fp8_gradients(info)
        needs_wide_y, needs_fp8_y = _forms_to_recompute(self.consumer, self.y, info)
        needs = [*self._needs(info), needs_wide_y, casts_dx, needs_fp8_y]
        dx, dweight, dbias, y, dx_data, dx_scales, y_data, y_scales = producers.norm_backward(
            *self._backward_arguments(values, grads), needs
        )
        self._add_gradients(grads, dx, dweight, dbias, info)
        if needs_wide_y or needs_fp8_y:
            values[self.y] = _fp8_value(y, y_data, y_scales, x, y_dtype) if needs_fp8_y else y
        self._backward_of_add(values, grads, extras, info)
        if casts_dx and self.producer is not None:
            grads[self.producer.ys[0]] = _fp8_value(dx, dx_data, dx_scales, x, x.dtype)
        return None


@dataclass(frozen=True)
class Fp8Gate(GatedActivation):
    """An activation that writes y in FP8 for its `consumer`, and dgate and dup in FP8 for its `producer`."""

    consumer: Fp8Project | None = None  # the only reader of y
    producer: Fp8Project | None = None  # its outputs are this stage's inputs, and nothing else reads them

    def forward(self, values: Values, info: PassInfo) -> list[Tensor]:
        if self.consumer is None:
            return super().forward(values, info)
        gate, up = self._operands(values)
        y, data, scales = producers.glu_forward(gate, up, self.activation, self.consumer.reads_wide_input)
        values[self.y] = _fp8_value(y, data, scales, gate, gate.dtype)
        return []

    def backward(self, values: Values, grads: Values, extras: Sequence[Tensor], info: PassInfo) -> Deferred:
        producer = self.producer if self.producer and self.producer.reads_fp8_gradients(info) else None
        needs_wide_y, needs_fp8_y = _forms_to_recompute(self.consumer, self.y, info)
        if producer is None and not needs_fp8_y:
            return super().backward(values, grads, extras, info)
        (gate, up), dy = self._operands(values), grads.pop(self.y)
        needs_wide = (
            self._needs(info) if producer is None or producer.reads_wide_gradients else [False, False]
        )
        dgate, dup, y, grad_data, grad_scales, y_data, y_scales = producers.glu_backward(
            gate, up, dy, self.activation, [*needs_wide, needs_wide_y, producer is not None, needs_fp8_y]
        )
        for slot, gradient in zip(self.inputs, (dgate, dup)):
            if producer is None:
                add_gradient(grads, slot, gradient, info)
            else:
                grads[slot] = _fp8_value(gradient, grad_data, grad_scales, gate, gate.dtype)
        if needs_wide_y or needs_fp8_y:
            values[self.y] = _fp8_value(y, y_data, y_scales, gate, dy.dtype) if needs_fp8_y else y
        return None
