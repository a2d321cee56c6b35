"""y = rms_norm(x) * (offset + w) * (1 + scale) + shift."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...core.tensors import Maybe
from ..norm.reference import normalised, through_norm
from ..rows import reference as rows
from ..rows.reference import Evaluated, Kinds, ParamLayout, RowSettings

#: The weight, the bias of the norms' formula (always None here), the scale and the shift.
KINDS: Kinds = ("per_column", "per_column", "per_group", "per_group")


def _modulated_norm(
    x: Tensor, parameters: Sequence[Any], s: RowSettings, x_dtype: torch.dtype, weight: Maybe
) -> Evaluated:
    """`x_dtype` and `weight` are as the op got them: `round_first` rounds to their dtypes."""
    w, _, scale, shift = parameters
    normed, rstd = normalised(x, s.eps, center=False)
    gain, factor = 1 if w is None else s.offset + w, 1 + scale
    if s.round_first and weight is not None:
        affine = normed.to(x_dtype).to(x.dtype) * (s.offset + w).to(weight.dtype)
    else:
        affine = normed * gain

    def gradients(dy: Tensor) -> Sequence[Any]:
        g = dy * factor
        return through_norm(g * gain, normed, rstd, center=False), g * normed, None, dy * affine, dy

    return Evaluated(affine * factor + (0 if shift is None else shift), gradients)


def forward(x: Tensor, parameters: Sequence[Maybe], s: RowSettings, layout: ParamLayout, y: Tensor) -> None:
    formula = partial(_modulated_norm, x_dtype=x.dtype, weight=parameters[0])
    rows.forward(formula, KINDS, x, parameters, s, layout, y)


def backward(x: Tensor, dy: Tensor, parameters: Sequence[Maybe], s: RowSettings, *rest: Any) -> None:
    formula = partial(_modulated_norm, x_dtype=x.dtype, weight=parameters[0])
    rows.backward(formula, KINDS, x, dy, parameters, s, *rest)
