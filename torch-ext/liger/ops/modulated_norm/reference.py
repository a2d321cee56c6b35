"""y = rms_norm(x) * (offset + w) * (1 + scale) + shift in plain PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..norm.reference import norm_input_gradient, normalise
from ..rows import reference as rows
from ..rows.reference import FormulaResult, ParamKinds, ParamLayout, RowSettings

#: The weight, the bias, the scale and the shift. The bias is always None, but the Triton formula has one.
KINDS: ParamKinds = ("per_column", "per_column", "per_group", "per_group")


def _modulated_norm(
    x: Tensor, parameters: Sequence[Any], settings: RowSettings, x_dtype: torch.dtype, weight: Tensor | None
) -> FormulaResult:
    """`x_dtype` and `weight` are from before the cast to fp32: `round_first` rounds to their dtypes."""
    w, _, scale, shift = parameters
    normed, rstd = normalise(x, settings.eps, center=False)
    gain, factor = 1 if w is None else settings.offset + w, 1 + scale
    if settings.round_first and weight is not None:
        affine = normed.to(x_dtype).to(x.dtype) * (settings.offset + w).to(weight.dtype)
    else:
        affine = normed * gain

    def gradients(dy: Tensor) -> Sequence[Tensor | None]:
        g = dy * factor
        return norm_input_gradient(g * gain, normed, rstd, center=False), g * normed, None, dy * affine, dy

    return FormulaResult(affine * factor + (0 if shift is None else shift), gradients)


def forward(
    x: Tensor, parameters: Sequence[Tensor | None], settings: RowSettings, layout: ParamLayout, y: Tensor
) -> None:
    formula = partial(_modulated_norm, x_dtype=x.dtype, weight=parameters[0])
    rows.forward(formula, KINDS, x, parameters, settings, layout, y)


def backward(
    x: Tensor, dy: Tensor, parameters: Sequence[Tensor | None], settings: RowSettings, layout: ParamLayout,
    dx: Tensor | None, gradients: Sequence[Tensor | None],
) -> None:  # fmt: skip
    formula = partial(_modulated_norm, x_dtype=x.dtype, weight=parameters[0])
    rows.backward(formula, KINDS, x, dy, parameters, settings, layout, dx, gradients)
