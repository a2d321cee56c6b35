"""Rotary embedding under liger-kernel's name. It has no state, so there it is a function too."""

from __future__ import annotations

from torch import Tensor

from ..ops.rope import rope


def liger_rotary_pos_emb(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    unsqueeze_dim: int = 1,
    rotary_dim: int | None = None,
) -> tuple[Tensor, Tensor]:
    """`functional.rope`. With `rotary_dim`, the tables' first `rotary_dim / 2` angles are used.

    `position_ids` has no effect: the tables already hold each token's angles.
    """
    if q.dim() == 4 and cos.dim() == 2:  # one table for every sequence
        cos, sin = cos[None], sin[None]
    elif q.dim() == cos.dim():  # the heads' dimension is there already
        cos, sin = cos.squeeze(unsqueeze_dim), sin.squeeze(unsqueeze_dim)
    if rotary_dim is None:
        return rope(q, k, cos, sin, unsqueeze_dim=unsqueeze_dim)
    if rotary_dim % 2 or not 0 < rotary_dim <= 2 * cos.shape[-1]:
        raise ValueError(f"rotary_dim is {rotary_dim}, expected an even number from 2 to {2 * cos.shape[-1]}")
    pairs = rotary_dim // 2
    return rope(q, k, cos[..., :pairs], sin[..., :pairs], unsqueeze_dim=unsqueeze_dim, half_width=True)
