"""The registered ops of the fused QK-norm and RoPE.

There is no public function and no `autograd.Function`: a stage of a planned layer checks the arguments, and
calls both ops.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ...core.registry import kernel_op
from ..norm.op import NormSpec
from ..norm.reference import NormSettings
from ..rope import op as rope
from ..rope.reference import Pairing


@kernel_op("norm_rope", "forward")
def forward(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    pairing: Pairing,
    settings: NormSettings,
) -> tuple[Tensor, Tensor]:
    """The normalised and rotated q and k, each (batch, heads, length, features)."""
    dtype = torch.promote_types(settings.dtype, cos.dtype)
    return rope.heads_like(q, q.is_contiguous(), dtype), rope.heads_like(k, k.is_contiguous(), dtype)


@kernel_op("norm_rope", "backward")
def backward(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor,
    dq_out: Tensor, dk_out: Tensor, pairing: Pairing, settings: NormSettings, needs: list[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    """dq and dk if `needs[0]`, and if `needs[1]` the two weights' gradients, stacked as (2, features)."""
    dq, dk = (rope.heads_like(x if needs[0] else None, x.is_contiguous(), q.dtype) for x in (q, k))
    return dq, dk, q_weight.new_empty((2, q_weight.shape[0])) if needs[1] else None


def serves(norms: Sequence[NormSpec], q: Tensor, cos: Tensor, pairing: Pairing) -> bool:
    """Whether the fused op applies to the `norms` of q and k.

    Both must be RMSNorms with a weight that differ only in its values, and every feature must be rotated.
    """
    first, second = norms
    rms = all(n.weight is not None and n.bias is None and not n.center for n in norms)
    alike = rms and first[2:] == second[2:] and first.weight.dtype == second.weight.dtype
    return alike and cos.shape[-1] * (2 if pairing.half_width else 1) == q.shape[-1]
