"""GroupNorm in plain PyTorch: LayerNorm on rows that each hold one group of channels of one sample."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ..norm.reference import norm_input_gradient, normalise
from ..rows import reference as rows
from ..rows.reference import FormulaResult, ParamKinds, RowSettings

KINDS: ParamKinds = ("per_group", "per_group")  # the weight and the bias


def _group_norm(x: Tensor, parameters: Sequence[Any], settings: RowSettings) -> FormulaResult:
    w, b = parameters
    normed, rstd = normalise(x, settings.eps, center=True)
    gain = 1 if w is None else w

    def gradients(dy: Tensor) -> Sequence[Tensor]:
        return norm_input_gradient(dy * gain, normed, rstd, center=True), dy * normed, dy

    return FormulaResult(normed * gain + (0 if b is None else b), gradients)


forward, backward = partial(rows.forward, _group_norm, KINDS), partial(rows.backward, _group_norm, KINDS)
