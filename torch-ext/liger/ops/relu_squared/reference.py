"""y = max(x, 0)² in plain PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..rows import reference as rows
from ..rows.reference import FormulaResult, ParamKinds, RowSettings

KINDS: ParamKinds = ()


def _relu_squared(x: Tensor, parameters: Sequence[Any], settings: RowSettings) -> FormulaResult:
    return FormulaResult(x.relu().square(), lambda dy: (torch.where(x <= 0, 0, 2 * x * dy),))


forward, backward = partial(rows.forward, _relu_squared, KINDS), partial(rows.backward, _relu_squared, KINDS)
