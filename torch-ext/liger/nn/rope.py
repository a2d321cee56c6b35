"""Rotary embeddings under liger-kernel's names. They have no state, so there they are functions too."""

from __future__ import annotations

import torch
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


def liger_llama4_text_rotary_pos_emb(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> tuple[Tensor, Tensor]:
    """For (batch, length, heads, features), whose neighbours pair up, and a complex table of the pairs."""
    table = (
        freqs_cis
        if freqs_cis.is_complex()
        else torch.complex(freqs_cis.float(), torch.zeros_like(freqs_cis).float())
    )
    cos, sin = torch.view_as_real(table).unbind(-1)
    q, k = rope(xq, xk, cos, sin, unsqueeze_dim=-2, interleaved=True, half_width=True)
    return q.to(xq.dtype), k.to(xk.dtype)


def liger_llama4_vision_rotary_pos_emb(query: Tensor, key: Tensor, freqs_ci: Tensor) -> tuple[Tensor, Tensor]:
    """The same for the tower's table, which may have a dimension for the heads, or be cast to reals."""
    has_heads = freqs_ci.dim() > 2 and freqs_ci.shape[-2] == 1
    return liger_llama4_text_rotary_pos_emb(query, key, freqs_ci.squeeze(-2) if has_heads else freqs_ci)
