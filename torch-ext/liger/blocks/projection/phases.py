"""The forward pass of a group of projections, and the two phases of its backward.

For each member, with S = scale * dropout(x) Aᵀ as the adapter's low-rank activation:

    forward               y = x Wᵀ + S Bᵀ + bias
    input_gradient        dS from dy B; dB from dyᵀ S; dx, summed over the members, from dy W and dS A
    parameter_gradients   dW = dyᵀ x; dA from dSᵀ x; the biases' gradients

Only the second phase of backward reads x. That is why there are two: x is rarely saved, and the backward
kernel of the stage that made it recomputes it in between. The three functions share these arguments:

- `x` is (tokens, in_features), and each of `dys` is (tokens, out_features), with any strides.
- `tensors` are the members' parameters, one member after another, and `needs` says which need a gradient.
- `seed` is from `new_seed`, or None if no adapter has dropout. Groups that share a seed differ in `salt`.

They run with grad mode off, follow only the group's autocast setting, and never synchronise with the host.
They write to no input other than `grad_buffers`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core import checks
from ...ops.low_rank import op as low_rank
from .description import Group, has_adapter
from .operands import (
    GroupMember,
    adapters_of,
    autocast_copies_weight,
    bias_of,
    gemm_dtype,
    in_dtype,
    members_of,
    output_dtype,
    trains_weight,
    unpack_optional,
    weight_of,
)


def _check(group: Group, members: Sequence[GroupMember], x: Tensor, residual: Tensor | None) -> None:
    checks.floating("x", x)
    for projection, weight, _, bias, *_ in members:
        if x.dim() != 2 or x.shape[1] != projection.in_features:
            raise ValueError(f"x has shape {tuple(x.shape)}, expected (tokens, {projection.in_features})")
        for name, parameter in (("weight", weight), ("bias", bias)):
            if projection.quantization is None and parameter is not None:
                if group.autocast is None or parameter.dtype == torch.float64:  # autocast never casts float64
                    checks.same_dtype("x", x, name, parameter)
    if residual is not None:
        if len(members) != 1:
            raise ValueError(f"got a residual for {len(members)} projections, expected it for one")
        checks.floating("residual", residual, ("x", x))
        checks.shape("residual", residual, (x.shape[0], members[0].projection.out_features), "that of y")


def adapter_activations(
    group: Group, members: Sequence[GroupMember], x: Tensor, adapters: low_rank.Adapters
) -> list[Tensor]:
    """S for each member that has an adapter, without the big GEMMs. If none has one, x is not read."""
    if not has_adapter(group.projections):
        return []
    x, a, count = in_dtype(x, group.autocast), [m.a for m in members], len(members)
    return low_rank.contract(x, [x] * count, a, [None] * count, [True] * count, adapters, False)[0]


def forward(
    group: Group,
    tensors: Sequence[Tensor],
    x: Tensor,
    seed: Tensor | None,
    salt: int,
    residual: Tensor | None = None,
    needs_outputs: bool = True,
) -> tuple[list[Tensor], list[Tensor]]:
    """Returns each member's contiguous y, in the stock module's dtype; and the `extras` for backward.

    The extras are autocast's copies of the weights, then each S. A group of one may add a `residual`, which
    takes part in type promotion. Without `needs_outputs` the big GEMMs are skipped, and there is no y.
    """
    members, adapters = members_of(group, tensors), adapters_of(group, seed, salt)
    _check(group, members, x, residual)
    gemm_dtypes = [gemm_dtype(group, projection, x) for projection in group.projections]
    dtypes = [output_dtype(group, projection, x) for projection in group.projections]
    casts = [
        m.weight.to(group.autocast) if autocast_copies_weight(group, m.projection) else None for m in members
    ]
    saved_casts = [cast for cast in casts if cast is not None]
    if not needs_outputs:
        return [], [*saved_casts, *adapter_activations(group, members, x, adapters)]
    if residual is not None:
        dtypes = [torch.promote_types(dtypes[0], residual.dtype)]
    widest = dtypes[0]
    for dtype in dtypes[1:]:
        widest = torch.promote_types(widest, dtype)
    weights = [weight_of(*arguments) for arguments in zip(members, casts, gemm_dtypes)]
    biases = [bias_of(*arguments) for arguments in zip(members, gemm_dtypes)]
    x, a, b = in_dtype(x, group.autocast), [m.a for m in members], [m.b for m in members]
    ys, s = low_rank.project(x, weights, widest, a, adapters, b, biases, residual)
    return [in_dtype(y, dtype) for y, dtype in zip(ys, dtypes)], [*saved_casts, *s]


class _Carried(NamedTuple):
    """For each member, whether the first phase of backward hands the second each of these tensors."""

    ds: list[bool]  # if dA is needed
    db: list[bool]
    cast_dy: list[bool]  # dy in the GEMM's dtype, if dW is needed and dy came in another


def _carried(group: Group, flags: Sequence[GroupMember], dys: Sequence[Tensor]) -> _Carried:
    cast = [trains_weight(f) and dy.dtype != gemm_dtype(group, f.projection, dy) for f, dy in zip(flags, dys)]
    return _Carried([bool(f.a) for f in flags], [bool(f.b) for f in flags], cast)


def needs_input(group: Group, needs: Sequence[bool]) -> bool:
    """Whether `parameter_gradients` reads x, as it does for dW and for dA."""
    return any(trains_weight(flags) or bool(flags.a) for flags in members_of(group, needs))


def adapter_gradients(
    members: Sequence[GroupMember],
    flags: Sequence[GroupMember],
    s: Sequence[Tensor | None],
    dys: Iterable[Tensor],
    adapters: low_rank.Adapters,
    needs_dx: bool,
) -> tuple[list[Tensor | None], list[Tensor]]:
    """Returns each member's dS or None, and the adapters' part of `carried`: dS where dA is needed, then dB.

    `flags` are the members' `needs`. If neither dS nor dB is needed, `dys` is not read.
    """
    needs_ds = [f.projection.adapter is not None and (needs_dx or bool(f.a)) for f in flags]
    if not any(needs_ds) and not any(f.b for f in flags):
        return [None] * len(members), []
    s, dys = [one if f.b else None for one, f in zip(s, flags)], list(dys)
    # One pass over dy computes both dS and dB.
    products, db = low_rank.contract(dys[0], dys, [m.b for m in members], s, needs_ds, adapters, True)
    (ds,) = unpack_optional(products, needs_ds)
    return ds, [*(one for one, f in zip(ds, flags) if f.a and one is not None), *db]


def input_gradient(
    group: Group,
    tensors: Sequence[Tensor],
    extras: Sequence[Tensor],
    seed: Tensor | None,
    salt: int,
    dys: Sequence[Tensor],
    needs: Sequence[bool],
    needs_dx: bool,
) -> tuple[Tensor | None, list[Tensor]]:
    """Returns dx, and `carried` for `parameter_gradients`. dx has the GEMMs' dtype, which x may not have."""
    members, adapters = members_of(group, tensors), adapters_of(group, seed, salt)
    was_cast = [autocast_copies_weight(group, projection) for projection in group.projections]
    adapted = [projection.adapter is not None for projection in group.projections]
    casts, s = unpack_optional(extras, was_cast, adapted)
    flags = members_of(group, needs)
    carries_dy = _carried(group, flags, dys).cast_dy
    dtypes = [gemm_dtype(group, m.projection, dy) for m, dy in zip(members, dys)]
    # Without autocast, the adapter of a 4-bit weight gets dy as it came, not rounded to the compute dtype.
    dys = [
        dy if m.projection.quantization is not None and group.autocast is None else in_dtype(dy, dtype)
        for m, dy, dtype in zip(members, dys, dtypes)
    ]
    ds, carried = adapter_gradients(members, flags, s, dys, adapters, needs_dx)
    dx = None
    if needs_dx:
        weights = [weight_of(*arguments) for arguments in zip(members, casts, dtypes)]
        dys = [in_dtype(dy, dtype) for dy, dtype in zip(dys, dtypes)]
        dx = low_rank.input_gradient(dys[0], dys, weights, ds, [m.a for m in members], adapters)
    return dx, [*carried, *(dy for dy, carries in zip(dys, carries_dy) if carries)]


def parameter_gradients(
    group: Group,
    tensors: Sequence[Tensor],
    extras: Sequence[Tensor],
    carried: Sequence[Tensor],
    x: Any,
    seed: Tensor | None,
    salt: int,
    dys: Sequence[Tensor],
    needs: Sequence[bool],
    grad_buffers: Sequence[Tensor | None] | None = None,
) -> list[Tensor | None]:
    """Returns a contiguous gradient, or None, for each of `tensors`. x may be None unless `needs_input`.

    `grad_buffers` also has an entry for each of `tensors`. If a weight's is a tensor, its dW is added to that
    in place, and its returned gradient is None.
    """
    members, member_flags = members_of(group, tensors), members_of(group, needs)
    needs_da, needs_db, carries_dy = _carried(group, member_flags, dys)
    ds, db, cast_dys = unpack_optional(carried, needs_da, needs_db, carries_dy)
    if needs_input(group, needs):
        x = in_dtype(x, group.autocast)
    computed_da: list[Tensor] = []
    if any(needs_da):
        a, count, adapters = [m.a for m in members], len(members), adapters_of(group, seed, salt)
        computed_da = low_rank.contract(x, [x] * count, a, ds, [False] * count, adapters, False)[1]
    (da,) = unpack_optional(computed_da, needs_da)
    gradients: list[Tensor | None] = []
    buffers = members_of(group, grad_buffers or [None] * len(tensors))
    for i, (member, flags) in enumerate(zip(members, member_flags)):
        projection, cast = member.projection, cast_dys[i]
        dy = dys[i] if cast is None else cast
        needs_dw, buffer = trains_weight(flags), buffers[i].weight
        if needs_dw and buffer is not None:
            low_rank.add_weight_gradient(buffer, dy, x)
        returns_dw = needs_dw and buffer is None
        gradients.append(low_rank.weight_gradient(dy, x, member.weight.dtype) if returns_dw else None)
        gradients += [None] * projection.scale_count
        if projection.bias:
            gradients.append(_bias_gradient(dys[i], member.bias, 1.0) if flags.bias else None)
        if (adapter := projection.adapter) is not None:
            gradients += [da[i], db[i]]
            if adapter.bias:
                bias, needed = member.adapter_bias, flags.adapter_bias
                gradients.append(_bias_gradient(dys[i], bias, adapter.scale) if needed else None)
    return gradients


def _bias_gradient(dy: Tensor, bias: Tensor, scale: float) -> Tensor:
    sums = dy.sum(0, dtype=torch.promote_types(dy.dtype, bias.dtype))
    return in_dtype(sums if scale == 1 else sums * scale, bias.dtype)
