"""y = w tanh(α x) + b in plain PyTorch. `ops/rows/reference.py` has the contract of such a formula."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..rows import reference as rows
from ..rows.reference import FormulaResult, ParamKinds, RowSettings

#: How w, b and α are broadcast over x. This order is that of the parameters everywhere: in the call of
#: `run_on_rows`, in both formulas' `parameters`, and in the gradients that they return.
KINDS: ParamKinds = ("per_column", "per_column", "scalar")


def _dyt(x: Tensor, parameters: Sequence[Any], settings: RowSettings) -> FormulaResult:
    w, b, alpha = parameters  # already in fp32, as x is; b may be None
    t = torch.tanh(alpha * x)

    def gradients(dy: Tensor) -> Sequence[Tensor]:
        """dx, and then dw, db and dα for each element. The driver sums those three."""
        du = dy * w * (1 - t * t)  # for u = α x
        return du * alpha, dy * t, dy, du * x

    return FormulaResult(t * w + (0 if b is None else b), gradients)


# `run_on_rows` calls these two by name, wherever the kernel cannot run.
forward, backward = partial(rows.forward, _dyt, KINDS), partial(rows.backward, _dyt, KINDS)
