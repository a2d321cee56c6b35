"""The smaller ops over rows. Each formula gives y, and a function from dy to dx and to each element's
share of the parameters' gradients.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...core.tensors import Maybe
from ..norm.reference import NormSettings, normalised, through_norm
from ..rows.reference import ParamLayout


def _or(value: Any, default: float) -> Any:
    return default if value is None else value


def _norm(x: Tensor, parameters: list[Any], s: NormSettings, dtypes: Any = None) -> Any:
    """`dtypes` are those to which the normed x and the gain are rounded before they meet."""
    w, b, scale, shift = (*parameters, None, None)[:4]
    normed, rstd = normalised(x, s.eps, s.center)
    gain: Any = 1 if w is None else s.offset + w
    product = normed.to(dtypes[0]).to(x.dtype) * gain.to(dtypes[1]) if dtypes else normed * gain
    affine, factor = product + _or(b, 0), 1 + _or(scale, 0)

    def gradients(dy: Tensor) -> Any:
        g = dy * factor
        return through_norm(g * gain, normed, rstd, s.center), g * normed, g, dy * affine, dy

    return affine * factor + _or(shift, 0), gradients


def _poly_norm(x: Tensor, parameters: list[Any], s: NormSettings) -> Any:
    """y = w₀ rms(x³) + w₁ rms(x²) + w₂ rms(x) + b."""
    terms = [(power, w, *normalised(x**power, s.eps, False)) for power, w in zip((3, 2, 1), parameters)]

    def gradients(dy: Tensor) -> Any:
        dx = sum(through_norm(w * dy, n, rstd, False) * p * x ** (p - 1) for p, w, n, rstd in terms)
        return dx, *(dy * n for _, _, n, _ in terms), dy

    return sum(w * n for _, w, n, _ in terms) + _or(parameters[3], 0), gradients


def _dyt(x: Tensor, parameters: list[Any], _: Any) -> Any:
    """y = w tanh(α x) + b."""
    w, b, alpha = parameters
    t = torch.tanh(alpha * x)
    return t * w + _or(b, 0), lambda dy: ((g := dy * w * (1 - t * t)) * alpha, dy * t, dy, g * x)


def _sparsemax(x: Tensor, *_: Any) -> Any:
    """y = max(x - τ, 0), with the τ at which it sums to 1."""
    z = x - x.amax(-1, keepdim=True)
    ranks = torch.arange(1, x.shape[-1] + 1, device=x.device)
    tau = ((z.sort(descending=True).values.cumsum(-1) - 1) / ranks).amax(-1, keepdim=True)
    return (z - tau).relu(), None


def _centred_on(weights: Tensor, total: Any) -> Any:
    return None, lambda dy: (weights * (dy - (weights * dy).sum(-1, keepdim=True) / total),)


_FORWARD: dict[str, Any] = {
    "group_norm": _norm,
    "modulated_rms_norm": _norm,
    "poly_norm": _poly_norm,
    "dyt": _dyt,
    "relu_squared": lambda x, *_: (x.relu().square(), lambda dy: (torch.where(x <= 0, 0, 2 * x * dy),)),
    "softmax": lambda x, *_: (x.softmax(-1), None),
    "sparsemax": _sparsemax,
}
#: The last two get their output in the place of x.
_BACKWARD: dict[str, Any] = {
    **_FORWARD,
    "softmax": lambda y, *_: _centred_on(y, 1),
    "sparsemax": lambda y, *_: _centred_on(torch.where(y > 0, 1, y), (y > 0).sum(-1, keepdim=True)),
}


def _evaluate(formula: Any, x: Tensor, parameters: list[Any], s: NormSettings, layout: ParamLayout) -> Any:
    rows = layout.rows(x)
    if x.numel() == 0:
        return rows, lambda dy: (dy,) * 5
    values = [layout.broadcast(p, kind, x.shape[-1]) for p, kind in zip(parameters, layout.kinds)]
    return (
        _norm(rows, values, s, (x.dtype, parameters[0].dtype)) if s.round_first else formula(rows, values, s)
    )


def forward(
    x: Tensor, parameters: list[Maybe], name: str, s: NormSettings, layout: ParamLayout, y: Tensor
) -> None:
    y.copy_(_evaluate(_FORWARD[name], x, parameters, s, layout)[0].reshape(y.shape))


def backward(
    x: Tensor,
    dy: Tensor,
    parameters: list[Maybe],
    name: str,
    s: NormSettings,
    layout: ParamLayout,
    dtype: torch.dtype,
    needs: list[bool],
    dx: Maybe,
    *gradients: Maybe,
) -> None:
    through, *shares = _evaluate(_BACKWARD[name], x, parameters, s, layout)[1](layout.rows(dy))
    if dx is not None:
        dx.copy_(through.reshape(dx.shape))
    for share, kind, gradient in zip(shares, layout.kinds, gradients):
        if gradient is not None:
            layout.gather(share, kind, gradient)
