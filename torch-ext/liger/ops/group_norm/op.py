"""The public function of GroupNorm, which reshapes its input into one row for each sample and group."""

from __future__ import annotations

from torch import Tensor

from ...core import checks
from ..rows.op import check_parameter, fp32_under_autocast, run_on_rows
from ..rows.reference import ParamLayout, RowSettings


def group_norm(
    x: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`F.group_norm` of (batch, channels, ...), in fp32 throughout, rounded once at the end."""
    checks.floating("x", x)
    checks.number("num_groups", checks.integer("num_groups", num_groups), 1)
    if x.dim() < 2 or x.shape[1] % num_groups:
        raise ValueError(f"x has shape {tuple(x.shape)}, expected (batch, a multiple of {num_groups}, ...)")
    for name, vector in (("weight", weight), ("bias", bias)):
        check_parameter(x, name, vector, x.shape[1:2], "the channels of x")
    pixels = x.shape[2:].numel()
    settings = RowSettings("group_norm", fp32_under_autocast(x), checks.number("eps", eps, 0))
    rows = x.reshape(x.shape[0], num_groups, x.shape[1] // num_groups * pixels)
    layout = ParamLayout(num_groups, interleaved=True, repeat=pixels)
    return run_on_rows(settings, layout, rows, weight, bias).view(x.shape)
