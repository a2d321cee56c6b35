"""The public functions of softmax and sparsemax."""

from __future__ import annotations

from torch import Tensor

from ...core import checks
from ..rows.op import fp32_under_autocast, run_on_rows
from ..rows.reference import ParamLayout, RowSettings


def _along(name: str, x: Tensor, dim: int) -> Tensor:
    """The op of that name along `dim`, which is moved to the end to form the rows."""
    checks.floating("x", x)
    checks.has_features("x", x)
    checks.number("dim", checks.integer("dim", dim), -x.dim(), x.dim() - 1)
    dtype = fp32_under_autocast(x) if name == "softmax" else x.dtype
    settings = RowSettings("softmax", dtype, variant=name)
    return run_on_rows(settings, ParamLayout(), x.movedim(dim, -1), saves_output=True).movedim(-1, dim)


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """`torch.softmax`. The result is saved for backward, so it must not be modified in place."""
    return _along("softmax", x, dim)


def sparsemax(x: Tensor, dim: int = -1) -> Tensor:
    """The Euclidean projection of `x` onto the simplex: `max(x - τ, 0)`, with τ such that it sums to 1."""
    return _along("sparsemax", x, dim)
