"""y = w₃ rms_norm(x³) + w₂ rms_norm(x²) + w₁ rms_norm(x) + b in plain PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ..norm.reference import norm_input_gradient, normalise
from ..rows import reference as rows
from ..rows.reference import FormulaResult, ParamKinds, RowSettings

KINDS: ParamKinds = ("reduced_scalar",) * 4  # w₃, w₂, w₁ and b


def _poly_norm(x: Tensor, parameters: Sequence[Any], settings: RowSettings) -> FormulaResult:
    *weights, b = parameters
    norms = [
        (power, w, *normalise(x**power, settings.eps, center=False)) for power, w in zip((3, 2, 1), weights)
    ]

    def gradients(dy: Tensor) -> Sequence[Any]:
        dx = sum(
            norm_input_gradient(w * dy, normed, rstd, center=False) * power * x ** (power - 1)
            for power, w, normed, rstd in norms
        )
        return dx, *(dy * normed for _, _, normed, _ in norms), dy

    y: Any = sum(w * normed for _, w, normed, _ in norms)
    return FormulaResult(y + (0 if b is None else b), gradients)


forward, backward = partial(rows.forward, _poly_norm, KINDS), partial(rows.backward, _poly_norm, KINDS)
