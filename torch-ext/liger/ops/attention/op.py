"""Forward and backward of variable-length causal attention, for a stage of a planned layer to call.

q, k and v are (tokens, heads, head size), and k and v may have fewer heads (grouped-query attention).
`bounds` is FlashAttention's `cu_seqlens`, in int32: sequence i is the tokens from `bounds[i]` to
`bounds[i + 1]`, and may be empty.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ...core.torch_private import flash_attention_backward, flash_attention_forward
from . import reference
from .reference import AttentionSettings


@functools.lru_cache(64)
def _flash_supports(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    if torch.version.hip or head_size % 8 or dtype not in (torch.float16, torch.bfloat16):
        return False
    # Ask for a tensor that requires a gradient: some cards have only the forward kernel.
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.empty(1, 1, 2, head_size, device=device, dtype=dtype, requires_grad=True)
        cuda = torch.backends.cuda
        return cuda.can_use_flash_attention(cuda.SDPAParams(x, x, x, None, 0.0, True, False))


def serves(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether this op can run: with FlashAttention on CUDA, or with the reference on the CPU."""
    if device.type != "cuda":
        return device.type == "cpu"
    return torch.backends.cuda.flash_sdp_enabled() and _flash_supports(device, dtype, head_size)


def _aligned(x: Tensor) -> Tensor:
    """`x`, or a copy if its heads are not contiguous and 16-byte aligned, as FlashAttention's loads need."""
    is_aligned = x.stride(2) == 1 and not (x.stride(0) % 8 or x.stride(1) % 8 or x.storage_offset() % 8)
    return x if is_aligned else x.clone(memory_format=torch.contiguous_format)


def forward(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, settings: AttentionSettings) -> list[Tensor]:
    """The output, followed on CUDA by the softmax's log-sum-exp, which backward needs."""
    if not q.is_cuda:
        return reference.forward(q, k, v, bounds, settings)
    return flash_attention_forward(_aligned(q), _aligned(k), _aligned(v), bounds, *settings)


def backward(
    dy: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    results: Sequence[Tensor],
    bounds: Tensor,
    settings: AttentionSettings,
) -> list[Tensor]:
    """dq, dk and dv. `results` is what `forward` has returned."""
    if not q.is_cuda:
        return reference.backward(dy, q, k, v, bounds, settings)
    y, lse = results
    return flash_attention_backward(dy, _aligned(q), _aligned(k), _aligned(v), y, lse, bounds, *settings)
