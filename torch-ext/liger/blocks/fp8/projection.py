"""The three phases of `blocks/projection.py`, with the big GEMMs in FP8. Adapters stay as they are.

Backward casts the weights again, because it needs their transpose. So forward keeps only their largest scale.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.tensors import Maybe
from ...ops.fp8 import op as fp8
from ...ops.fp8.reference import Scaled
from ...ops.low_rank import op as low_rank
from ...ops.low_rank import terms
from .. import projection
from ..projection import Group
from .copies import Copies


class Operand(NamedTuple):
    """A matrix of tokens, as the kernel that made it has stored it. A form that nothing reads is None.

    An adapter reads the wide forms of x and of dy.
    """

    wide: Any
    fp8: Any  # a `Scaled`
    dtype: torch.dtype  # of the wide form


class Gradients(NamedTuple):
    """Those of a group's outputs: each in its wide form, and all side by side in FP8."""

    wide: Sequence[Any]
    fp8: Scaled | None


def trained_weights(group: Group, needs: Sequence[bool]) -> list[bool]:
    return [projection.trains_weight(wanted) for wanted in projection.members_of(group, needs)]


def _dtype(group: Group) -> Any:
    """Of the GEMMs' results. `choice.py` has seen to it that the members agree on one of 16 bits."""
    return group.autocast or group.projections[0].dtype


def _weights(group: Group, members: Sequence[Any]) -> tuple[Tensor, list[Tensor]]:
    first, *others = [projection.weight_of(member, None, _dtype(group)) for member in members]
    return first, others


def _fp8_of(x: Operand) -> Scaled:
    return fp8.cast(x.wide, []) if x.fp8 is None else x.fp8


def _ranges(group: Group) -> list[slice]:
    """Each member's rows among the stacked weights, and its columns among the gradients."""
    edges = [0, *itertools.accumulate([member.out_features for member in group.projections])]
    return [slice(start, stop) for start, stop in zip(edges, edges[1:])]


def _check(group: Group, x: Operand) -> None:
    matrix = x.fp8.data if x.wide is None else x.wide
    for member in group.projections:
        if matrix.shape[1] != member.in_features:
            raise ValueError(f"x has shape {tuple(matrix.shape)}, expected (tokens, {member.in_features})")
        if group.autocast is None and member.quantization is None and x.dtype != member.dtype:
            raise TypeError(f"x has dtype {x.dtype} but weight has {member.dtype}")


def forward(
    group: Group, tensors: Sequence[Any], copies: Copies | None, x: Operand, seed: Maybe, salt: int,
    residual: Maybe, outputs: bool, needs_dx: bool,
) -> tuple[list[Tensor], list[Tensor]]:  # fmt: skip
    """With `copies` the weights among `tensors` are not read, and may be None."""
    _check(group, x)
    members, adapters = projection.members_of(group, tensors), projection.adapters_of(group, seed, salt)
    dtype, thins = _dtype(group), projection.thin_products(group, members, x.wide, adapters)
    kept = list(thins)
    if copies is not None:
        data, scales = copies.stacked
    elif outputs or needs_dx:
        data, scales = fp8.stack(*_weights(group, members), outputs)
        kept += [scales.amax()] if needs_dx else []
    if not outputs:
        return [], kept

    narrow = _fp8_of(x)
    ys = [
        fp8.multiply(*narrow, Scaled(data[rows], scales[rows]), projection.bias_of(member, dtype), dtype)
        for member, rows in zip(members, _ranges(group))
    ]
    like = narrow.data.new_empty(0, dtype=x.dtype)
    dtypes = [projection.output_dtype(group, member, like) for member in group.projections]
    if residual is not None:
        dtypes = [torch.promote_types(dtypes[0], residual.dtype)]
    if thins:
        first, others = terms.plus_outputs(ys[0], ys[1:], thins, [m.b for m in members], residual, dtypes[0])
        ys = [first, *others]
    elif residual is not None:
        ys = [ys[0] + residual]
    return [projection.in_dtype(y, wanted) for y, wanted in zip(ys, dtypes)], kept


def input_gradient(
    group: Group, tensors: Sequence[Any], copies: Copies | None, kept: Sequence[Tensor], seed: Maybe,
    salt: int, dys: Gradients, needs: Sequence[bool], needs_dx: bool,
) -> tuple[Maybe, list[Tensor], Gradients]:  # fmt: skip
    """dx, and what `parameter_gradients` takes over."""
    members, adapters = projection.members_of(group, tensors), projection.adapters_of(group, seed, salt)
    wanted, dtype = projection.members_of(group, needs), _dtype(group)
    adapted = [member.adapter is not None for member in group.projections]
    needs_ds = [has and (needs_dx or bool(w.a)) for has, w in zip(adapted, wanted)]
    products: list[Tensor] = []
    db: list[Tensor] = []
    if any(needs_ds) or any(w.b for w in wanted):
        (s,) = projection.spread(kept, adapted)
        s = [thin if w.b else None for thin, w in zip(s, wanted)]
        wide = [projection.in_dtype(dy, dtype) for dy in dys.wide]
        products, db = low_rank.contract(wide[0], wide, [m.b for m in members], s, needs_ds, adapters, True)
    (ds,), dx = projection.spread(products, needs_ds), None
    trains = any(trained_weights(group, needs))
    narrow = fp8.cast(dys.wide[0], [*dys.wide[1:]]) if dys.fp8 is None and (needs_dx or trains) else dys.fp8
    if needs_dx and narrow is not None:
        weights = (
            fp8.transposed_stack(*_weights(group, members), kept[-1]) if copies is None else copies.transposed
        )
        dx = fp8.multiply(*narrow, weights, None, dtype)
        if products:
            dx = terms.plus_input_gradient(dx, ds, [m.a for m in members], adapters)
    carried = [thin for thin, w in zip(ds, wanted) if w.a and thin is not None]
    for_biases = [dy if w.bias or w.adapter_bias else None for dy, w in zip(dys.wide, wanted)]
    return dx, [*carried, *db], Gradients(for_biases, narrow if trains else None)


def parameter_gradients(
    group: Group, tensors: Sequence[Any], carried: Sequence[Tensor], x: Any, seed: Maybe, salt: int,
    dys: Gradients, needs: Sequence[bool],
) -> list[Maybe]:  # fmt: skip
    """x is an `Operand`, or None unless `projection.needs_input`."""
    starts = projection.weight_positions(group.projections)
    others = [needed and i not in starts for i, needed in enumerate(needs)]
    wide = None if x is None else x.wide
    gradients = projection.parameter_gradients(
        group, tensors, (), carried, wide, seed, salt, dys.wide, others
    )
    if dys.fp8 is None:
        return gradients
    narrow, trained = _fp8_of(x), trained_weights(group, needs)
    dtypes = [member.dtype for member in group.projections]
    joint = None
    if all(trained) and len(set(dtypes)) == 1:
        joint = fp8.weight_gradient(*dys.fp8, narrow, dtypes[0])
    for start, columns, dtype, trains in zip(starts, _ranges(group), dtypes, trained):
        if joint is not None:
            gradients[start] = joint[columns]
        elif trains:
            gradients[start] = fp8.weight_gradient(dys.fp8.data[:, columns], dys.fp8.scales, narrow, dtype)
    return gradients
