"""Neighbourhood attention along a sequence (arXiv 2504.16922), on `scaled_dot_product_attention`.

The queries are cut into blocks, and each block attends to the keys within reach of it. So time and memory
are linear in the length, and not quadratic.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core import checks

#: A block of queries is a multiple of this.
_BLOCK = 64


def check_window(kernel_size: int, dilation: int) -> None:
    for name, value in (("kernel_size", kernel_size), ("dilation", dilation)):
        if checks.integer(name, value) <= 0:
            raise ValueError(f"{name} is {value}, and must be positive")
    if kernel_size % 2 == 0:
        raise ValueError(f"kernel_size is {kernel_size}, and must be odd: the window has a middle")


def neighborhood_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_size: int = 7,
    dilation: int = 1,
    scale: float | None = None,
) -> Tensor:
    """Each token attends to the `kernel_size` tokens around it, `dilation` apart, as far as they exist.

    The tensors are (..., length, head size). `scale` is that of `scaled_dot_product_attention`.
    """
    check_window(kernel_size, dilation)
    checks.floating("query", query)
    if query.dim() < 2:
        raise ValueError(f"query has shape {tuple(query.shape)}, expected (..., length, head size)")
    for name, tensor in (("key", key), ("value", value)):
        checks.floating(name, tensor, ("query", query))
    checks.shape("key", key, query.shape, "the shape of query")
    checks.shape("value", value, (*query.shape[:-1], *value.shape[-1:]), "one for each query")
    length, reach = query.shape[-2], kernel_size // 2 * dilation
    # The keys on each side of a block. SDPA's fused kernels need a mask whose rows are a multiple of 8.
    margin = -(-reach // 8) * 8
    block = _BLOCK * max(1, -(-margin // _BLOCK))
    blocks = (length + block - 1) // block if length else 1
    padding = blocks * block - length

    def windows(x: Tensor, margin: int) -> Tensor:
        """Overlapping views of `x`, as (batch, blocks, block + 2 * margin, head size)."""
        padded = F.pad(x[None].flatten(0, -3), (0, 0, margin, padding + margin))
        return padded.unfold(1, block + 2 * margin, block).mT

    starts = torch.arange(blocks, device=query.device)[:, None, None] * block
    keys = torch.arange(-margin, block + margin, device=query.device)  # relative to a block's start
    distance = keys - torch.arange(block, device=query.device)[:, None]
    exists = (starts + keys >= 0) & (starts + keys < length)
    # A query in the padding attends to itself, so that its softmax has at least one key.
    mask = (distance.abs() <= reach) & (distance % dilation == 0) & (exists | (distance == 0))
    attended = F.scaled_dot_product_attention(
        windows(query, 0), windows(key, margin), windows(value, margin), mask[None], scale=scale
    )
    return attended.flatten(1, 2)[:, :length].contiguous().view(value.shape)
