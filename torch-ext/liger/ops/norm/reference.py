"""y = (x - mean) * rstd * (offset + w) + b. Unless `center` is set, the mean is taken as 0."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ...core.tensors import Maybe, widen


class NormSettings(NamedTuple):
    dtype: torch.dtype  # of y
    round_first: bool = False  # whether the normed x and the gain are rounded before they are multiplied
    eps: float = 0.0
    offset: float = 0.0
    center: bool = False


def rounding(x: torch.dtype, weight: Tensor | None, casting_mode: str) -> tuple[torch.dtype, bool]:
    """A casting mode as the first two of `NormSettings`."""
    if weight is None or casting_mode == "gemma":
        return x, False
    return torch.promote_types(x, weight.dtype), casting_mode == "llama"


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


def norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, s: NormSettings) -> Tensor:
    y, _ = normalised(x, s.eps, s.center)
    if weight is not None:
        y = y.to(x.dtype) * (s.offset + weight) if s.round_first else y * (s.offset + widen(weight))
    return (y if bias is None else y + bias).to(s.dtype)


def forward(
    x: Tensor, residual: Maybe, weight: Maybe, bias: Maybe, s: NormSettings, y: Tensor, summed: Maybe
) -> None:
    y.copy_(norm(x if residual is None else torch.add(x, residual, out=summed), weight, bias, s))


def backward(
    x: Tensor,
    weight: Maybe,
    bias: Maybe,
    dy: Tensor,
    dsummed: Maybe,
    s: NormSettings,
    needs: list[bool],
    *outputs: Maybe,
) -> None:
    dx, dw, db, y = outputs
    if y is not None:
        y.copy_(norm(x, weight, bias, s._replace(dtype=y.dtype)).reshape(y.shape))
    normed, rstd = normalised(x, s.eps, s.center)
    dy = widen(dy).reshape(x.shape)
    if dx is not None:
        g = dy if weight is None else dy * (s.offset + widen(weight))
        through = through_norm(g, normed, rstd, s.center)
        dx.copy_(through if dsummed is None else through + dsummed)
    if dw is not None:
        dw.copy_((dy * normed).sum_to_size(dw.shape))
    if db is not None:
        db.copy_(dy.sum_to_size(db.shape))
