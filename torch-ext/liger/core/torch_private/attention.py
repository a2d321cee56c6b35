"""PyTorch's variable-length FlashAttention, with forward and backward as separate calls.

The public `varlen_attn` of torch 2.11 offers its backward only through autograd, which a stage cannot use.
q, k and v are (tokens, heads, head size). `bounds` is FlashAttention's `cu_seqlens`, `longest` its
`max_seqlen`, and `window` the number of earlier tokens that a query sees, or None for all of them.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def _flash_options(scale: float | None, window: int | None) -> dict[str, Any]:
    return {
        "scale": scale,
        **({} if window is None else {"window_size_left": window, "window_size_right": 0}),
    }


def flash_attention_forward(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, scale: float | None, window: int | None, longest: int
) -> list[Tensor]:
    """Causal attention without dropout. Returns its output and the log-sum-exp of the scores."""
    results = torch.ops.aten._flash_attention_forward.default(
        q, k, v, bounds, bounds, longest, longest, 0.0, True, False, **_flash_options(scale, window)
    )
    return list(results[:2])


def flash_attention_backward(
    dy: Tensor, q: Tensor, k: Tensor, v: Tensor, y: Tensor, lse: Tensor, bounds: Tensor,
    scale: float | None, window: int | None, longest: int,
) -> list[Tensor]:  # fmt: skip
    """Returns dq, dk and dv."""
    rng_state = q.new_empty(2, dtype=torch.uint64)  # required, but only dropout reads it
    gradients = torch.ops.aten._flash_attention_backward.default(
        dy, q, k, v, y, lse, bounds, bounds, longest, longest, 0.0, True, rng_state, rng_state,
        **_flash_options(scale, window),
    )  # fmt: skip
    return list(gradients)
