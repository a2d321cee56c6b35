"""y = rms_norm(x) * (offset + w) * (1 + scale) + shift, by the Triton formula in `ops/norm/`."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ..norm.kernel import norm_formula
from ..rows import launch as rows
from ..rows.reference import ParamLayout, RowSettings
from .reference import KINDS


def forward(
    x: Tensor, parameters: Sequence[Tensor | None], settings: RowSettings, layout: ParamLayout, y: Tensor
) -> None:
    formula = norm_formula(center=False, round_first=settings.round_first, kinds=KINDS)
    rows.forward(formula, x, parameters, settings, layout, y)


def backward(
    x: Tensor, dy: Tensor, parameters: Sequence[Tensor | None], settings: RowSettings, layout: ParamLayout,
    dx: Tensor | None, gradients: Sequence[Tensor | None],
) -> None:  # fmt: skip
    formula = norm_formula(center=False, round_first=settings.round_first, kinds=KINDS)
    rows.backward(formula, x, dy, parameters, settings, layout, dx, gradients)
