"""LayerNorm's formula, on rows that each hold one group of channels of one sample."""

from __future__ import annotations

from functools import partial

from ..norm.kernel import formula
from ..rows import launch as rows
from .reference import KINDS

_FORMULA = formula(center=True, round_first=False, kinds=KINDS)
forward, backward = partial(rows.forward, _FORMULA), partial(rows.backward, _FORMULA)
