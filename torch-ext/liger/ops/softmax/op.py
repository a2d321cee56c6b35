"""Softmax and sparsemax, which map each row to a distribution."""

from __future__ import annotations

from torch import Tensor

from ...core import checks
from ..rows.op import fp32_under_autocast, run_on_rows
from ..rows.reference import ParamLayout, RowSettings


def _along(name: str, x: Tensor, dim: int) -> Tensor:
    checks.floating("x", x)
    checks.has_features("x", x)
    checks.number("dim", checks.integer("dim", dim), -x.dim(), x.dim() - 1)
    s = RowSettings("softmax", fp32_under_autocast(x) if name == "softmax" else x.dtype, variant=name)
    return run_on_rows(s, ParamLayout(), x.movedim(dim, -1), saves_output=True).movedim(-1, dim)


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """`torch.softmax`. Backward needs the result, so that must not be changed in place."""
    return _along("softmax", x, dim)


def sparsemax(x: Tensor, dim: int = -1) -> Tensor:
    """The distribution that is nearest to `x`: `max(x - τ, 0)` for the τ at which that sums to 1."""
    return _along("sparsemax", x, dim)
