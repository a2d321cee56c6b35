"""The types of the ops over rows, and the driver that runs a formula in plain PyTorch.

A PyTorch formula is a function `formula(x, parameters, settings)` that returns a `FormulaResult`:

- `x` is the whole input, in fp32 (or float64), with three dimensions of which the last is the row.
- `parameters` has one entry for each of the op's `KINDS`: None, or a tensor in fp32 (or float64) that
  broadcasts against `x`.

The driver does the casts and the reshapes, sums each parameter's gradient, and handles empty inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ...core.tensors import widen

#: How a parameter is broadcast over x.
#: - "per_column": a value for each column, the same in all rows, like a norm's weight.
#: - "per_group": different values for each group of rows; see `ParamLayout`.
#: - "scalar": one value.
#: - "reduced_scalar": one value, whose gradient the Triton formula returns already summed over each row. That
#:   saves a tile of accumulators, if the formula needs the sum anyway.
ParamKind = Literal["per_column", "per_group", "scalar", "reduced_scalar"]
ParamKinds = tuple[ParamKind, ...]
SCALARS: ParamKinds = ("scalar", "reduced_scalar")


class RowSettings(NamedTuple):
    """The arguments of an op over rows that are not tensors. Each op sets only those that it uses."""

    folder: str  # the op's folder in `ops/`, whose kernel or reference runs
    dtype: torch.dtype  # of y
    eps: float = 0.0  # a Triton formula gets this and `offset` at run time, as fields of its `Tile`
    offset: float = 0.0  # added to a norm's weight
    round_first: bool = False  # as in `NormSettings`
    variant: str = ""  # the op's public name, if that is not its folder's; errors use it too


class ParamLayout(NamedTuple):
    """Which elements of x share a value of a "per_group" parameter.

    The rows form `groups` groups of equal size, and the parameter has `width / repeat` values for each.
    """

    groups: int = 1
    interleaved: bool = False  # row i is in group i % groups; otherwise a group's rows are consecutive
    repeat: int = 1  # how many neighbouring columns share one value, as a channel's pixels do in GroupNorm


class FormulaResult(NamedTuple):
    """What a PyTorch formula returns."""

    y: Tensor
    #: Backward, as a closure that only backward calls. From dy it gives dx, followed by each parameter's
    #: gradient before it is summed, in the shape of x. That may be None for a parameter that is None.
    gradients: Callable[[Tensor], Sequence[Any]]


#: The parameters are `Any` because each formula knows which of them can be None.
ReferenceFormula = Callable[[Tensor, Sequence[Any], RowSettings], FormulaResult]


def _grouped(x: Tensor, layout: ParamLayout) -> Tensor:
    """`x` in fp32, as (rows, groups, width) if interleaved, and otherwise as (groups, rows, width)."""
    rows = x.shape[:-1].numel() // layout.groups
    leading = (rows, layout.groups) if layout.interleaved else (layout.groups, rows)
    return widen(x).reshape(*leading, x.shape[-1])


def _broadcast(parameter: Tensor, kind: ParamKind, layout: ParamLayout) -> Tensor:
    """The parameter in fp32, in a shape that broadcasts against `_grouped(x)`."""
    values = widen(parameter).flatten()
    if kind != "per_group":
        return values
    values = values.repeat_interleave(layout.repeat).view(layout.groups, -1)
    return values if layout.interleaved else values[:, None]


def _sum_terms(terms: Tensor, kind: ParamKind, layout: ParamLayout) -> Tensor:
    """The backward of `_broadcast`: sums the terms of all elements that share a value."""
    if kind == "per_group":
        return terms.sum(0 if layout.interleaved else 1).reshape(-1, layout.repeat).sum(-1)
    return terms.sum() if kind in SCALARS else terms.sum((0, 1))


def _evaluate(
    formula: ReferenceFormula, kinds: ParamKinds, x: Tensor, parameters: Sequence[Tensor | None],
    settings: RowSettings, layout: ParamLayout,
) -> FormulaResult:  # fmt: skip
    values = [None if p is None else _broadcast(p, kind, layout) for p, kind in zip(parameters, kinds)]
    return formula(_grouped(x, layout), values, settings)


def forward(
    formula: ReferenceFormula, kinds: ParamKinds, x: Tensor, parameters: Sequence[Tensor | None],
    settings: RowSettings, layout: ParamLayout, y: Tensor,
) -> None:  # fmt: skip
    """Fills `y`. With `formula` and `kinds` bound, this is the `forward` of an op's reference.py."""
    if x.numel() > 0:
        y.copy_(_evaluate(formula, kinds, x, parameters, settings, layout).y.reshape(y.shape))


def backward(
    formula: ReferenceFormula, kinds: ParamKinds, x: Tensor, dy: Tensor, parameters: Sequence[Tensor | None],
    settings: RowSettings, layout: ParamLayout, dx: Tensor | None, gradients: Sequence[Tensor | None],
) -> None:  # fmt: skip
    """Fills `dx` and the parameters' `gradients`, except those that are None. It is bound as `forward` is."""
    if x.numel() == 0:
        for gradient in gradients:
            if gradient is not None:
                gradient.zero_()
        return
    result = _evaluate(formula, kinds, x, parameters, settings, layout)
    wide_dx, *all_terms = result.gradients(_grouped(dy, layout))
    if dx is not None:
        dx.copy_(wide_dx.reshape(dx.shape))
    for terms, kind, gradient in zip(all_terms, kinds, gradients):
        if gradient is not None:
            gradient.copy_(_sum_terms(terms, kind, layout).view(gradient.shape))
