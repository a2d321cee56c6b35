"""Rotary embeddings under liger-kernel's names. They have no state, so they are functions, not modules."""

from __future__ import annotations

import torch
from torch import Tensor

from ..ops.rope.op import rope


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


def _rotate_complex_pairs(q: Tensor, k: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
    """Llama 4's RoPE, in fp32. `pairs` is (..., positions, features / 2, 2), and holds each cos and sin.

    It may have more positions than there are tokens.
    """
    cos, sin = pairs[..., : q.shape[1], :, :].float().unbind(-1)
    rotated = rope(q, k, cos, sin, unsqueeze_dim=-2, interleaved=True, half_width=True)
    return rotated[0].to(q.dtype), rotated[1].to(k.dtype)


def liger_llama4_text_rotary_pos_emb(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> tuple[Tensor, Tensor]:
    """Llama 4's RoPE of (batch, length, heads, features), where neighbouring features form a pair.

    `freqs_cis` is complex, or its real and imaginary parts: interleaved, or in a last dimension of 2.
    """
    pairs = torch.view_as_real(freqs_cis) if freqs_cis.is_complex() else freqs_cis
    is_flat = not freqs_cis.is_complex() and pairs.shape[-1] == xq.shape[-1]
    return _rotate_complex_pairs(xq, xk, pairs.unflatten(-1, (-1, 2)) if is_flat else pairs)


def liger_llama4_vision_rotary_pos_emb(query: Tensor, key: Tensor, freqs_ci: Tensor) -> tuple[Tensor, Tensor]:
    """The same for Llama 4's vision tower, whose complex table may have a dimension for the heads.

    `model.to(dtype)` discards such a table's imaginary part. So a real table is taken as cosines, with sines
    of 0, as the stock model takes it.
    """
    table = freqs_ci.squeeze(-2) if freqs_ci.dim() > 2 else freqs_ci
    return _rotate_complex_pairs(query, key, torch.view_as_real(table.to(torch.complex64)))
