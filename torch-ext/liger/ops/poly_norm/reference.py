"""y = w₃ rms_norm(x³) + w₂ rms_norm(x²) + w₁ rms_norm(x) + b."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ..norm.reference import normalised, through_norm
from ..rows import reference as rows
from ..rows.reference import Evaluated, Kinds, RowSettings

KINDS: Kinds = ("reduced_scalar",) * 4  # w₃, w₂, w₁ and b


def _poly_norm(x: Tensor, parameters: Sequence[Any], s: RowSettings) -> Evaluated:
    *weights, b = parameters
    terms = [(power, w, *normalised(x**power, s.eps, False)) for power, w in zip((3, 2, 1), weights)]

    def gradients(dy: Tensor) -> Sequence[Any]:
        dx = sum(through_norm(w * dy, n, rstd, False) * p * x ** (p - 1) for p, w, n, rstd in terms)
        return dx, *(dy * n for _, _, n, _ in terms), dy

    return Evaluated(sum(w * n for _, w, n, _ in terms) + (0 if b is None else b), gradients)


forward, backward = partial(rows.forward, _poly_norm, KINDS), partial(rows.backward, _poly_norm, KINDS)
