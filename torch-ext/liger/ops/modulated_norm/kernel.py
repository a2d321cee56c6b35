"""y = rms_norm(x) * (offset + w) * (1 + scale) + shift, by the norms' formula."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...core.tensors import Maybe
from ..norm.kernel import formula
from ..rows import launch as rows
from ..rows.reference import ParamLayout, RowSettings
from .reference import KINDS


def forward(x: Tensor, parameters: Sequence[Maybe], s: RowSettings, layout: ParamLayout, y: Tensor) -> None:
    rows.forward(formula(False, s.round_first, KINDS), x, parameters, s, layout, y)


def backward(x: Tensor, dy: Tensor, parameters: Sequence[Maybe], s: RowSettings, *rest: Any) -> None:
    rows.backward(formula(False, s.round_first, KINDS), x, dy, parameters, s, *rest)
