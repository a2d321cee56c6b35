"""y = (x - mean) * rstd * (offset + w) + b. Unless `center` is set, the mean is taken as 0."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import widen


def rounding(x: torch.dtype, weight: Tensor | None, casting_mode: str) -> tuple[bool, torch.dtype]:
    """A casting mode as the kernel takes it: whether to round before the weight, and y's dtype."""
    if weight is None or casting_mode == "gemma":
        return False, x
    return casting_mode == "llama", torch.promote_types(x, weight.dtype)


def normalised(x: Tensor, eps: float, center: bool) -> tuple[Tensor, Tensor]:
    x = widen(x)
    if center:
        x = x - x.mean(-1, keepdim=True)
        x = x - x.mean(-1, keepdim=True)  # what the rounding of a large mean left
    rstd = torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return x * rstd, rstd


def through_norm(g: Tensor, normed: Tensor, rstd: Tensor, center: bool) -> Tensor:
    """The gradient of x, from that of the normed x."""
    along = (g * normed).mean(-1, keepdim=True)
    return rstd * ((g - g.mean(-1, keepdim=True) if center else g) - normed * along)


def norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    offset: float,
    center: bool,
    round_first: bool,
    dtype: torch.dtype,
) -> Tensor:
    y, _ = normalised(x, eps, center)
    if weight is not None:
        y = y.to(x.dtype) * (offset + weight) if round_first else y * (offset + widen(weight))
    return (y if bias is None else y + bias).to(dtype)


def forward(x: Tensor, residual: Tensor | None, *rest: Any) -> None:
    """The other arguments of `norm`, then its output and the sum that it norms."""
    *arguments, y, summed = rest
    y.copy_(norm(x if residual is None else torch.add(x, residual, out=summed), *arguments))


def backward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    dy: Tensor,
    dsummed: Tensor | None,
    eps: float,
    offset: float,
    center: bool,
    round_first: bool,
    needs: list[bool],
    dx: Tensor | None,
    dw: Tensor | None,
    db: Tensor | None,
    y: Tensor | None,
) -> None:
    if y is not None:
        y.copy_(norm(x, weight, bias, eps, offset, center, round_first, y.dtype).reshape(y.shape))
    normed, rstd = normalised(x, eps, center)
    dy = widen(dy).reshape(x.shape)
    if dx is not None:
        g = dy if weight is None else dy * (offset + widen(weight))
        through = through_norm(g, normed, rstd, center)
        dx.copy_(through if dsummed is None else through + dsummed)
    if dw is not None:
        dw.copy_((dy * normed).sum_to_size(dw.shape))
    if db is not None:
        db.copy_(dy.sum_to_size(db.shape))
