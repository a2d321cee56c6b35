"""The public function of dynamic tanh: it checks its arguments, and hands them to `run_on_rows`."""

from __future__ import annotations

from torch import Tensor

from ...core import checks
from ..rows.op import check_parameter, check_scalar, promoted_dtype, run_on_rows
from ..rows.reference import ParamLayout, RowSettings


def dyt(x: Tensor, alpha: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Dynamic tanh: `weight * tanh(alpha * x) + bias`, where `alpha` is one number."""
    checks.floating("x", x)
    checks.has_features("x", x)
    checks.floating("weight", weight)  # refuses None, which `check_parameter` allows
    for name, vector in (("weight", weight), ("bias", bias)):
        check_parameter(x, name, vector, x.shape[-1:], "the last dimension of x")
    check_scalar(x, "alpha", alpha)
    settings = RowSettings(folder="dyt", dtype=promoted_dtype(x, weight, bias))
    # The parameters go in the order of `reference.KINDS`. Only "per_group" ones need a layout.
    return run_on_rows(settings, ParamLayout(), x, weight, bias, alpha)
