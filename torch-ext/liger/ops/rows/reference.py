"""The types of the ops over rows, and the driver that runs a formula in plain PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ...core.tensors import Maybe, widen

#: How a parameter is broadcast over the rows.
#: - "per_column": a value for each column, the same in all rows.
#: - "per_group": values of its own for each group of rows; see `ParamLayout`.
#: - "scalar": one value.
#: - "reduced_scalar": one value, whose gradient a Triton formula returns already summed over each row.
Kind = Literal["per_column", "per_group", "scalar", "reduced_scalar"]
Kinds = tuple[Kind, ...]
SCALARS: Kinds = ("scalar", "reduced_scalar")


class RowSettings(NamedTuple):
    """An op reads only the fields that its formula has."""

    folder: str  # of `ops`
    dtype: torch.dtype  # of y
    eps: float = 0.0
    offset: float = 0.0  # added to a norm's weight
    round_first: bool = False  # whether the normed x and the gain are rounded before they are multiplied
    variant: str = ""  # the op's name, if that is not its folder's


class ParamLayout(NamedTuple):
    """Which rows and columns share a value of a "per_group" parameter."""

    groups: int = 1
    interleaved: bool = False  # neighbouring rows are of different groups
    repeat: int = 1  # the neighbouring columns that share one value


class Evaluated(NamedTuple):
    """What a formula in plain PyTorch returns."""

    y: Any
    #: From dy to dx, followed by each parameter's gradient before it is summed over the elements.
    gradients: Callable[[Tensor], Sequence[Any]]


ReferenceFormula = Callable[[Tensor, Sequence[Any], RowSettings], Evaluated]


def _grouped(x: Tensor, layout: ParamLayout) -> Tensor:
    """`x` in fp32, as (rows, groups, width) if interleaved, and otherwise as (groups, rows, width)."""
    count = x.shape[:-1].numel() // layout.groups
    leading = (count, layout.groups) if layout.interleaved else (layout.groups, count)
    return widen(x).reshape(*leading, x.shape[-1])


def _broadcast(p: Tensor, kind: Kind, layout: ParamLayout) -> Tensor:
    values = widen(p).flatten()
    if kind != "per_group":
        return values
    values = values.repeat_interleave(layout.repeat).view(layout.groups, -1)
    return values if layout.interleaved else values[:, None]


def _reduce(terms: Tensor, kind: Kind, layout: ParamLayout) -> Tensor:
    """The transpose of `_broadcast`."""
    if kind == "per_group":
        return terms.sum(0 if layout.interleaved else 1).reshape(-1, layout.repeat).sum(-1)
    return terms.sum() if kind in SCALARS else terms.sum((0, 1))


def _evaluate(
    formula: ReferenceFormula, kinds: Kinds, x: Tensor, parameters: Sequence[Maybe], s: RowSettings,
    layout: ParamLayout,
) -> Evaluated:  # fmt: skip
    values = [None if p is None else _broadcast(p, kind, layout) for p, kind in zip(parameters, kinds)]
    return formula(_grouped(x, layout), values, s)


def forward(
    formula: ReferenceFormula, kinds: Kinds, x: Tensor, parameters: Sequence[Maybe], s: RowSettings,
    layout: ParamLayout, y: Tensor,
) -> None:  # fmt: skip
    if x.numel() > 0:
        y.copy_(_evaluate(formula, kinds, x, parameters, s, layout).y.reshape(y.shape))


def backward(
    formula: ReferenceFormula, kinds: Kinds, x: Tensor, dy: Tensor, parameters: Sequence[Maybe],
    s: RowSettings, layout: ParamLayout, dx: Maybe, gradients: Sequence[Maybe],
) -> None:  # fmt: skip
    if x.numel() == 0:
        for gradient in gradients:
            if gradient is not None:
                gradient.zero_()
        return
    through, *terms = _evaluate(formula, kinds, x, parameters, s, layout).gradients(_grouped(dy, layout))
    if dx is not None:
        dx.copy_(through.reshape(dx.shape))
    for term, kind, gradient in zip(terms, kinds, gradients):
        if gradient is not None:
            gradient.copy_(_reduce(term, kind, layout).view(gradient.shape))
