"""LayerNorm's formula, on rows that each hold one group of channels of one sample."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ..norm.reference import normalised, through_norm
from ..rows import reference as rows
from ..rows.reference import Evaluated, Kinds, RowSettings

KINDS: Kinds = ("per_group", "per_group")  # the weight and the bias


def _group_norm(x: Tensor, parameters: Sequence[Any], s: RowSettings) -> Evaluated:
    w, b = parameters
    normed, rstd = normalised(x, s.eps, center=True)
    gain = 1 if w is None else w

    def gradients(dy: Tensor) -> Sequence[Any]:
        return through_norm(dy * gain, normed, rstd, center=True), dy * normed, dy

    return Evaluated(normed * gain + (0 if b is None else b), gradients)


forward, backward = partial(rows.forward, _group_norm, KINDS), partial(rows.backward, _group_norm, KINDS)
