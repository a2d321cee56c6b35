"""The public function of the modulated RMSNorm. Each row of `scale` and `shift` serves a group of rows."""

from __future__ import annotations

import torch
from torch import Tensor

from ...core import checks
from ..norm.op import NormSpec
from ..rows.op import check_parameter, promoted_dtype, run_on_rows
from ..rows.reference import ParamLayout, RowSettings


def modulated_rms_norm(
    x: Tensor,
    weight: Tensor | None,
    scale: Tensor,
    shift: Tensor | None = None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    casting_mode: str = "llama",
) -> Tensor:
    """`rms_norm(x, weight, ...) * (1 + scale) + shift`.

    `scale` and `shift` have the same shape: either (features,), or that of `x` with a 1 for any number of the
    dimensions just before the last. For x of (batch, tokens, features), that is (1, 1, features),
    (batch, 1, features) or (batch, tokens, features).
    """
    checks.floating("x", x)
    norm = NormSpec(weight, None, eps, offset, False, casting_mode).settings(x, x.dtype)
    checks.floating("scale", scale, ("x", x))
    ones = (1,) * (x.dim() - 1)
    shapes = [x.shape[-1:], *((*x.shape[:i], *ones[i:], x.shape[-1]) for i in range(x.dim()))]
    if not any(scale.shape == shape for shape in shapes):
        expected = ", ".join(str(tuple(shape)) for shape in shapes)
        raise ValueError(f"scale has shape {tuple(scale.shape)}, expected one of {expected}")
    check_parameter(x, "shift", shift, scale.shape, "the shape of scale")
    dtype = torch.promote_types(norm.dtype, promoted_dtype(scale, shift))
    settings = RowSettings(
        "modulated_norm", dtype, norm.eps, norm.offset, norm.round_first, variant="modulated_rms_norm"
    )
    return run_on_rows(settings, ParamLayout(groups=scale.shape[:-1].numel()), x, weight, None, scale, shift)
