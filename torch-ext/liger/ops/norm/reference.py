"""y = (x - mean) * rstd * (offset + w) + b in plain PyTorch. Without `center` the mean is taken as 0."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ...core.tensors import widen


class NormSettings(NamedTuple):
    """The arguments of the norm's registered ops that are not tensors."""

    dtype: torch.dtype  # of y
    #: Llama's rounding order: the normalised x is rounded to the dtype of x, and offset + w to that of w,
    #: before the two are multiplied.
    round_first: bool = False
    eps: float = 0.0
    offset: float = 0.0  # added to the weight; Gemma's is 1
    center: bool = False  # subtract the mean: LayerNorm and not RMSNorm


def rounding(x: torch.dtype, weight: Tensor | None, casting_mode: str) -> tuple[torch.dtype, bool]:
    """The `dtype` and `round_first` of `NormSettings`, for a casting mode and an input of dtype `x`."""
    if weight is None or casting_mode == "gemma":
        return x, False
    return torch.promote_types(x, weight.dtype), casting_mode == "llama"


def normalise(x: Tensor, eps: float, center: bool) -> tuple[Tensor, Tensor]:
    """(x - mean) * rstd, and rstd, in at least fp32."""
    x = widen(x)
    if center:
        x = x - x.mean(-1, keepdim=True)
        x = x - x.mean(-1, keepdim=True)  # removes the rounding error of a large mean
    rstd = torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return x * rstd, rstd


def norm_input_gradient(g: Tensor, normed: Tensor, rstd: Tensor, center: bool) -> Tensor:
    """The backward of `normalise`: dx from `g`, the gradient of `normed`."""
    projection = (g * normed).mean(-1, keepdim=True)
    return rstd * ((g - g.mean(-1, keepdim=True) if center else g) - normed * projection)


def norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, settings: NormSettings) -> Tensor:
    """y, out of differentiable ops. Recognition compares a model's own norm with this."""
    y, _ = normalise(x, settings.eps, settings.center)
    if weight is not None:
        offset = settings.offset
        y = y.to(x.dtype) * (offset + weight) if settings.round_first else y * (offset + widen(weight))
    return (y if bias is None else y + bias).to(settings.dtype)


def forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    settings: NormSettings,
    y: Tensor,
    summed: Tensor | None,
) -> None:
    y.copy_(norm(x if residual is None else torch.add(x, residual, out=summed), weight, bias, settings))


def backward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, dy: Tensor, dsummed: Tensor | None,
    settings: NormSettings, needs: list[bool], dx: Tensor | None, dweight: Tensor | None,
    dbias: Tensor | None, y: Tensor | None,
) -> None:  # fmt: skip
    if y is not None:
        y.copy_(norm(x, weight, bias, settings._replace(dtype=y.dtype)).reshape(y.shape))
    normed, rstd = normalise(x, settings.eps, settings.center)
    dy = widen(dy).reshape(x.shape)
    if dx is not None:
        g = dy if weight is None else dy * (settings.offset + widen(weight))
        wide_dx = norm_input_gradient(g, normed, rstd, settings.center)
        dx.copy_(wide_dx if dsummed is None else wide_dx + dsummed)
    if dweight is not None:
        dweight.copy_((dy * normed).sum_to_size(dweight.shape))
    if dbias is not None:
        dbias.copy_(dy.sum_to_size(dbias.shape))
