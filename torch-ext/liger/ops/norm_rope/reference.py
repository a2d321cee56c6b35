"""y = rope(rms_norm(x, w)) for each head of q and k, from the references of those two ops."""

from __future__ import annotations

from torch import Tensor

from ..norm import reference as norm
from ..norm.reference import NormSettings
from ..rope.reference import Pairing, rope


def forward(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor,
    pairing: Pairing, settings: NormSettings, q_out: Tensor, k_out: Tensor,
) -> None:  # fmt: skip
    for x, weight, out in ((q, q_weight, q_out), (k, k_weight, k_out)):
        out.copy_(rope(norm.norm(x, weight, None, settings), cos, sin, *pairing))


def backward(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor,
    dq_out: Tensor, dk_out: Tensor, pairing: Pairing, settings: NormSettings, needs: list[bool],
    dq: Tensor | None, dk: Tensor | None, dweights: Tensor | None,
) -> None:  # fmt: skip
    dws = (None, None) if dweights is None else dweights.unbind()
    for x, weight, dy, dx, dw in zip((q, k), (q_weight, k_weight), (dq_out, dk_out), (dq, dk), dws):
        dnormed = rope(dy, cos, sin, *pairing, transposed=True)
        norm.backward(x, weight, None, dnormed, None, settings, needs, dx, dw, None, None)
