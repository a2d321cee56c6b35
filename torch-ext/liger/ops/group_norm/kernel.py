"""GroupNorm is LayerNorm's Triton formula, on rows that each hold one group of channels of one sample.

Only the parameters differ: each group has its own, and a channel's pixels share one value.
"""

from __future__ import annotations

from functools import partial

from ..norm.kernel import norm_formula
from ..rows import launch as rows
from .reference import KINDS

_FORMULA = norm_formula(center=True, round_first=False, kinds=KINDS)
forward, backward = partial(rows.forward, _FORMULA), partial(rows.backward, _FORMULA)
