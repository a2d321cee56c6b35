"""The stage for linear projections. It maps slots to the arguments of `blocks/projection/`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Optional

import torch
from torch import Tensor

from .. import projection
from ..projection import Group, Projection
from .arithmetic import broadcast_markers, gradients_of_sum
from .base import Deferred, PassInfo, Stage, Values, add_gradient, flatten_tokens

#: The second phase of backward. It takes x and each parameter's gradient buffer, and returns their gradients.
ParameterGradients = Callable[[Any, Sequence[Optional[Tensor]]], list[Optional[Tensor]]]


@dataclass(frozen=True)
class Project(Stage):
    """Projections that share the input x, such as q, k and v. A single one may add a residual in its GEMM."""

    x: int
    ys: tuple[int, ...]
    projections: tuple[Projection, ...]
    tensors: tuple[int, ...]  # the slots of the projections' parameters, one projection after another
    seed: int | None = None  # the slot of the seed for the adapters' dropout
    residual: int | None = None

    @property
    def inputs(self) -> tuple[int, ...]:
        return (self.x, *self.saved_slots(), *(() if self.residual is None else (self.residual,)))

    @property
    def outputs(self) -> tuple[int, ...]:
        return self.ys

    def saved_slots(self) -> tuple[int, ...]:
        """Leaves out x, which backward reads only in some passes: see `backward_reads_input`."""
        return self.tensors if self.seed is None else (*self.tensors, self.seed)

    @property
    def weights(self) -> tuple[int, ...]:
        """The slot of each projection's weight."""
        return tuple(self.tensors[i] for i in projection.weight_positions(self.projections))

    def backward_reads_input(self, info: PassInfo) -> bool:
        """Whether a parameter is trained whose gradient depends on x."""
        return projection.needs_input(Group(self.projections, info.autocast), self._needs(info))

    def forward(self, values: Values, info: PassInfo) -> list[Tensor]:
        x, token_shape = self._input(values)
        residual = None if self.residual is None else values[self.residual]
        shape = (*token_shape, self.projections[0].out_features)
        # The GEMM cannot broadcast a residual. One that has markers is added after it.
        markers = [] if residual is None else broadcast_markers(residual, tuple(residual.shape), shape)
        fused_residual = None if residual is None or markers else flatten_tokens(residual)
        needs_outputs = any(y in info.needed for y in self.ys)
        ys, extras = self._project(values, x, fused_residual, needs_outputs, info)
        for slot, y in zip(self.ys, ys):
            y = y.view(*token_shape, y.shape[1])
            values[slot] = y + residual if markers and residual is not None else y
        return [*markers, *extras]

    def backward(self, values: Values, grads: Values, extras: Sequence[Tensor], info: PassInfo) -> Deferred:
        """Computes dx now, and defers the parameters' gradients."""
        if self.residual is not None:
            markers = extras[:2] if extras and extras[0].dtype == torch.bool else []
            extras = extras[len(markers) :]
            dresidual, grads[self.ys[0]] = gradients_of_sum(grads[self.ys[0]], markers)
            add_gradient(grads, self.residual, dresidual, info)
        # For each parameter, whether its projection's output has a gradient. If not, it gets None, not zeros.
        used = [
            y in grads for y, member in zip(self.ys, self.projections) for _ in range(member.tensor_count)
        ]
        dys, token_shape = self._pop_output_gradients(grads)
        dx, parameter_gradients = self._input_gradient(values, extras, dys, info)
        add_gradient(grads, self.x, None if dx is None else dx.view(*token_shape, dx.shape[1]), info)

        def add_parameter_gradients() -> None:
            x = self._input(values)[0] if self.backward_reads_input(info) else None
            buffers = [
                info.grad_buffers.get(s) if is_used else None for s, is_used in zip(self.tensors, used)
            ]
            for slot, gradient, is_used in zip(self.tensors, parameter_gradients(x, buffers), used):
                add_gradient(grads, slot, gradient if is_used else None, info)

        return add_parameter_gradients

    def _needs(self, info: PassInfo) -> tuple[bool, ...]:
        """For each of `tensors`, whether it needs a gradient."""
        return tuple(slot in info.requires_grad for slot in self.tensors)

    def _operands(self, values: Values, info: PassInfo) -> tuple[Group, list[Tensor], Tensor | None]:
        """The `group`, `tensors` and `seed` of `blocks/projection/`. Their `salt` is the slot `ys[0]`."""
        seed = None if self.seed is None else values[self.seed]
        return Group(self.projections, info.autocast), [values[slot] for slot in self.tensors], seed

    # `Fp8Project` overrides the four methods below, and has other types for x and for dys.

    def _input(self, values: Values) -> tuple[Any, tuple[int, ...]]:
        """x as (tokens, features), and the dimensions that were flattened into its tokens."""
        return flatten_tokens(values[self.x]), tuple(values[self.x].shape[:-1])

    def _pop_output_gradients(self, grads: Values) -> tuple[Any, tuple[int, ...]]:
        """Like `_input`, for the list of the outputs' gradients. An output that has none gets zeros."""
        like = next(grads[y] for y in self.ys if y in grads)
        token_shape = tuple(like.shape[:-1])
        dys = [
            flatten_tokens(
                grads.pop(y) if y in grads else like.new_zeros((*token_shape, member.out_features))
            )
            for y, member in zip(self.ys, self.projections)
        ]
        return dys, token_shape

    def _project(
        self, values: Values, x: Any, residual: Tensor | None, needs_outputs: bool, info: PassInfo
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs and the extras."""
        group, tensors, seed = self._operands(values, info)
        return projection.forward(group, tensors, x, seed, self.ys[0], residual, needs_outputs)

    def _input_gradient(
        self, values: Values, extras: Sequence[Tensor], dys: Any, info: PassInfo
    ) -> tuple[Tensor | None, ParameterGradients]:
        """Runs the first phase of backward. Returns dx, and the second phase."""
        (group, tensors, seed), needs, salt = self._operands(values, info), self._needs(info), self.ys[0]
        dx, carried = projection.input_gradient(
            group, tensors, extras, seed, salt, dys, needs, self.x in info.requires_grad
        )
        return dx, lambda x, buffers: projection.parameter_gradients(
            group, tensors, extras, carried, x, seed, salt, dys, needs, buffers
        )
