"""Each head's RMSNorm, and then the rotation of all its features."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from . import norm
from .rope import rope


def forward(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor,
    interleaved: bool, half_width: bool, eps: float, offset: float, round_first: bool, dtype: Any,
    q_out: Tensor, k_out: Tensor,
) -> None:  # fmt: skip
    for x, weight, out in ((q, q_weight, q_out), (k, k_weight, k_out)):
        normed = norm.norm(x, weight, None, eps, offset, False, round_first, dtype)
        out.copy_(rope(normed, cos, sin, interleaved, half_width))


def backward(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor,
    dq_out: Tensor, dk_out: Tensor, interleaved: bool, half_width: bool, eps: float, offset: float,
    needs: list[bool], dq: Tensor | None, dk: Tensor | None, dweights: Tensor | None,
) -> None:  # fmt: skip
    dws = (None, None) if dweights is None else dweights.unbind()
    for x, weight, dy, dx, dw in zip((q, k), (q_weight, k_weight), (dq_out, dk_out), (dq, dk), dws):
        dnormed = rope(dy, cos, sin, interleaved, half_width, transposed=True)
        norm.backward(x, weight, None, dnormed, None, eps, offset, False, False, needs, dx, dw, None, None)
