"""q, k and v are (tokens, heads, head size), and k and v may have fewer heads.

Sequence i is the tokens from `bounds[i]` to `bounds[i + 1]`, in int32. It may be empty.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ...core.torch_private import flash_attention_backward, flash_attention_forward
from . import reference
from .reference import Attention


@functools.lru_cache(64)
def _flash_takes(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    if torch.version.hip or head_size % 8 or dtype not in (torch.float16, torch.bfloat16):
        return False
    with torch.inference_mode(False), torch.enable_grad():  # some cards have only the forward kernel
        x = torch.empty(1, 1, 2, head_size, device=device, dtype=dtype, requires_grad=True)
        cuda = torch.backends.cuda
        return cuda.can_use_flash_attention(cuda.SDPAParams(x, x, x, None, 0.0, True, False))


def serves(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    if device.type != "cuda":
        return device.type == "cpu"
    return torch.backends.cuda.flash_sdp_enabled() and _flash_takes(device, dtype, head_size)


def _aligned(x: Tensor) -> Tensor:
    """The kernels load 16 bytes at a time."""
    regular = x.stride(2) == 1 and not (x.stride(0) % 8 or x.stride(1) % 8 or x.storage_offset() % 8)
    return x if regular else x.clone(memory_format=torch.contiguous_format)


def forward(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, s: Attention) -> list[Tensor]:
    """The result, and then what else backward needs."""
    if not q.is_cuda:
        return reference.forward(q, k, v, bounds, s)
    return flash_attention_forward(_aligned(q), _aligned(k), _aligned(v), bounds, *s)


def backward(
    dy: Tensor, q: Tensor, k: Tensor, v: Tensor, results: Sequence[Tensor], bounds: Tensor, s: Attention
) -> list[Tensor]:
    """`results` are forward's."""
    if not q.is_cuda:
        return reference.backward(dy, q, k, v, bounds, s)
    y, lse = results
    return flash_attention_backward(dy, _aligned(q), _aligned(k), _aligned(v), y, lse, bounds, *s)
