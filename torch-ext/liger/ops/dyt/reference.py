"""y = w tanh(α x) + b."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..rows import reference as rows
from ..rows.reference import Evaluated, Kinds, RowSettings

KINDS: Kinds = ("per_column", "per_column", "scalar")  # w, b and α


def _dyt(x: Tensor, parameters: Sequence[Any], s: RowSettings) -> Evaluated:
    w, b, alpha = parameters
    t = torch.tanh(alpha * x)

    def gradients(dy: Tensor) -> Sequence[Any]:
        g = dy * w * (1 - t * t)
        return g * alpha, dy * t, dy, g * x

    return Evaluated(t * w + (0 if b is None else b), gradients)


forward, backward = partial(rows.forward, _dyt, KINDS), partial(rows.backward, _dyt, KINDS)
