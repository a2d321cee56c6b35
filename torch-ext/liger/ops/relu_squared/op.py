"""The public function of the squared ReLU."""

from __future__ import annotations

from torch import Tensor

from ...core import checks
from ..rows.op import run_on_rows
from ..rows.reference import ParamLayout, RowSettings


def relu_squared(x: Tensor) -> Tensor:
    """`relu(x)²`, in the dtype of `x`."""
    checks.floating("x", x)
    if x.dim() == 0:  # the row kernel needs a last dimension
        return relu_squared(x[None])[0]
    return run_on_rows(RowSettings("relu_squared", x.dtype), ParamLayout(), x)
