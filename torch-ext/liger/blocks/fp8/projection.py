"""The three phases of `blocks/projection/phases.py`, with the big GEMMs in FP8. Adapters keep their dtype.

The members' weights are cast into one stacked matrix. Backward casts them again, because the GEMM for dx
needs their transpose, so forward saves only their largest scale. With `copies` no pass casts a weight.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops.fp8 import op as fp8
from ...ops.fp8.reference import Fp8Matrix
from ...ops.low_rank import terms
from ..projection import Group, has_adapter, phases, weight_positions
from ..projection.operands import (
    GroupMember,
    adapters_of,
    bias_of,
    in_dtype,
    members_of,
    output_dtype,
    trains_weight,
    unpack_optional,
    weight_of,
)
from .copies import WeightCopies


class Fp8Operand(NamedTuple):
    """A matrix of (tokens, features), in the forms that its kernel has stored. The other form may be None.

    The *wide* form is the tensor in its original precision. Adapters read that, for x and for dy.
    """

    wide: Any  # Tensor | None
    fp8: Any  # Fp8Matrix | None
    dtype: torch.dtype  # of the wide form


class OutputGradients(NamedTuple):
    """The gradients of a group's outputs."""

    wide: Sequence[Any]  # one for each member, which may be None if nothing reads it
    fp8: Fp8Matrix | None  # all of them side by side, if they have been cast


def trained_weights(group: Group, needs: Sequence[bool]) -> list[bool]:
    """For each member, whether dW is needed."""
    return [trains_weight(flags) for flags in members_of(group, needs)]


def _result_dtype(group: Group) -> Any:
    """That of the GEMMs' outputs. `choice.py` admits only groups whose members agree on a 16-bit one."""
    return group.autocast or group.projections[0].dtype


def _weights(group: Group, members: Sequence[GroupMember]) -> tuple[Tensor, list[Tensor]]:
    """The first weight and the others, as the casting ops take them. 4-bit weights are dequantised."""
    first, *others = [weight_of(member, None, _result_dtype(group)) for member in members]
    return first, others


def _in_fp8(x: Fp8Operand) -> Fp8Matrix:
    return fp8.cast(x.wide, []) if x.fp8 is None else x.fp8


def _member_slices(group: Group) -> list[slice]:
    """Each member's rows of the stacked weights, which are also its columns of the FP8 gradients."""
    edges = [0, *itertools.accumulate([member.out_features for member in group.projections])]
    return [slice(start, stop) for start, stop in zip(edges, edges[1:])]


def _check(group: Group, x: Fp8Operand) -> None:
    matrix = x.fp8.data if x.wide is None else x.wide
    for member in group.projections:
        if matrix.shape[1] != member.in_features:
            raise ValueError(f"x has shape {tuple(matrix.shape)}, expected (tokens, {member.in_features})")
        if group.autocast is None and member.quantization is None and x.dtype != member.dtype:
            raise TypeError(f"x has dtype {x.dtype} but weight has {member.dtype}")


def forward(
    group: Group, tensors: Sequence[Any], copies: WeightCopies | None, x: Fp8Operand, seed: Tensor | None,
    salt: int, residual: Tensor | None, needs_outputs: bool, needs_dx: bool,
) -> tuple[list[Tensor], list[Tensor]]:  # fmt: skip
    """Returns the outputs, and the extras: each adapter's S, then the weights' largest scale if dx needs it.

    With `copies`, the weights among `tensors` are not read, and may be None.
    """
    _check(group, x)
    members, adapters = members_of(group, tensors), adapters_of(group, seed, salt)
    dtype, s = _result_dtype(group), phases.adapter_activations(group, members, x.wide, adapters)
    extras = list(s)
    if copies is not None:
        data, scales = copies.stacked
    elif needs_outputs or needs_dx:
        data, scales = fp8.stack(*_weights(group, members), needs_outputs)
        extras += [scales.amax()] if needs_dx else []
    if not needs_outputs:
        return [], extras

    x_fp8 = _in_fp8(x)
    ys = [
        fp8.multiply(*x_fp8, Fp8Matrix(data[rows], scales[rows]), bias_of(member, dtype), dtype)
        for member, rows in zip(members, _member_slices(group))
    ]
    like_x = x_fp8.data.new_empty(0, dtype=x.dtype)  # x may have no wide form
    dtypes = [output_dtype(group, member, like_x) for member in group.projections]
    if residual is not None:
        dtypes = [torch.promote_types(dtypes[0], residual.dtype)]
    if s:
        first, others = terms.plus_outputs(ys[0], ys[1:], s, [m.b for m in members], residual, dtypes[0])
        ys = [first, *others]
    elif residual is not None:
        ys = [ys[0] + residual]
    return [in_dtype(y, y_dtype) for y, y_dtype in zip(ys, dtypes)], extras


def input_gradient(
    group: Group, tensors: Sequence[Any], copies: WeightCopies | None, extras: Sequence[Tensor],
    seed: Tensor | None, salt: int, dys: OutputGradients, needs: Sequence[bool], needs_dx: bool,
) -> tuple[Tensor | None, list[Tensor], OutputGradients]:  # fmt: skip
    """Returns dx, and for `parameter_gradients` its `carried` and those forms of `dys` that it reads."""
    members, adapters = members_of(group, tensors), adapters_of(group, seed, salt)
    flags, dtype = members_of(group, needs), _result_dtype(group)
    (s,) = unpack_optional(extras, [member.adapter is not None for member in group.projections])
    wide = (in_dtype(dy, dtype) for dy in dys.wide)  # lazy: they may be None if no adapter reads them
    ds, carried = phases.adapter_gradients(members, flags, s, wide, adapters, needs_dx)
    dx = None
    needs_dw = any(trained_weights(group, needs))
    dy_fp8 = fp8.cast(dys.wide[0], [*dys.wide[1:]]) if dys.fp8 is None and (needs_dx or needs_dw) else dys.fp8
    if needs_dx and dy_fp8 is not None:
        if copies is None:
            weights = fp8.transposed_stack(*_weights(group, members), extras[-1])
        else:
            weights = copies.transposed
        dx = fp8.multiply(*dy_fp8, weights, None, dtype)
        if has_adapter(group.projections):
            dx = terms.plus_input_gradient(dx, ds, [m.a for m in members], adapters)
    for_biases = [dy if f.bias or f.adapter_bias else None for dy, f in zip(dys.wide, flags)]
    return dx, carried, OutputGradients(for_biases, dy_fp8 if needs_dw else None)


def parameter_gradients(
    group: Group, tensors: Sequence[Any], carried: Sequence[Tensor], x: Any, seed: Tensor | None, salt: int,
    dys: OutputGradients, needs: Sequence[bool],
) -> list[Tensor | None]:  # fmt: skip
    """A gradient, or None, for each of `tensors`. x is an `Fp8Operand`, or None unless `needs_input`."""
    # The biases and the adapters get their gradients as they do without FP8.
    positions = weight_positions(group.projections)
    other_needs = [needed and i not in positions for i, needed in enumerate(needs)]
    wide = None if x is None else x.wide
    gradients = phases.parameter_gradients(
        group, tensors, (), carried, wide, seed, salt, dys.wide, other_needs
    )
    if dys.fp8 is None:
        return gradients
    x_fp8, trained = _in_fp8(x), trained_weights(group, needs)
    dtypes = [member.dtype for member in group.projections]
    stacked_dw = None
    if all(trained) and len(set(dtypes)) == 1:  # one GEMM serves all members
        stacked_dw = fp8.weight_gradient(*dys.fp8, x_fp8, dtypes[0])
    for i, columns, dtype, needs_dw in zip(positions, _member_slices(group), dtypes, trained):
        if stacked_dw is not None:
            gradients[i] = stacked_dw[columns]
        elif needs_dw:
            gradients[i] = fp8.weight_gradient(dys.fp8.data[:, columns], dys.fp8.scales, x_fp8, dtype)
    return gradients
