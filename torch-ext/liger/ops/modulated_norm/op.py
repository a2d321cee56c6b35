"""RMSNorm with a scale and a shift for each sample or token, as in diffusion transformers."""

from __future__ import annotations

import torch
from torch import Tensor

from ...core import checks
from ..norm.op import Norm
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

    `scale` and `shift` have x's dimensions. They are the same for all tokens, or differ along the first
    few dimensions, as (batch, 1, features) does; or they are one vector.
    """
    checks.floating("x", x)
    n = Norm(weight, None, eps, offset, False, casting_mode).settings(x, x.dtype)
    checks.floating("scale", scale, ("x", x))
    ones = (1,) * (x.dim() - 1)
    shapes = [x.shape[-1:], *((*x.shape[:i], *ones[i:], x.shape[-1]) for i in range(x.dim()))]
    if not any(scale.shape == shape for shape in shapes):
        expected = ", ".join(str(tuple(shape)) for shape in shapes)
        raise ValueError(f"scale has shape {tuple(scale.shape)}, expected one of {expected}")
    check_parameter(x, "shift", shift, scale.shape, "the shape of scale")
    dtype = torch.promote_types(n.dtype, promoted_dtype(scale, shift))
    s = RowSettings("modulated_norm", dtype, n.eps, n.offset, n.round_first, variant="modulated_rms_norm")
    return run_on_rows(s, ParamLayout(groups=scale.shape[:-1].numel()), x, weight, None, scale, shift)
