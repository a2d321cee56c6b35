"""The public function of PolyNorm."""

from __future__ import annotations

from torch import Tensor

from ...core import checks
from ..rows.op import check_parameter, check_scalar, run_on_rows
from ..rows.reference import ParamLayout, RowSettings


def poly_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """`w₀ rms_norm(x³) + w₁ rms_norm(x²) + w₂ rms_norm(x) + bias`, in x's dtype. The bias is one number."""
    checks.floating("x", x)
    checks.has_features("x", x)
    checks.floating("weight", weight)  # refuses None, which `check_parameter` allows
    check_parameter(x, "weight", weight, (3,), "one for each power")
    if bias is not None:
        check_scalar(x, "bias", bias)
    settings = RowSettings("poly_norm", x.dtype, checks.number("eps", eps, 0))
    return run_on_rows(settings, ParamLayout(), x, *weight.unbind(), bias)
