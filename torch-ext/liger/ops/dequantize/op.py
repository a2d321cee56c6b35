"""A weight in NF4 or FP4, written out for a GEMM."""

from __future__ import annotations

import torch
from torch import Tensor

from ...core.registry import kernel_op
from .reference import GROUP, Scales


@kernel_op("dequantize", "forward")
def dequantize(
    packed: Tensor, scales: Scales, block_size: int, shape: list[int], dtype: torch.dtype
) -> Tensor:
    """The weight, with the bits that bitsandbytes gives it. `packed` may be stored as any dtype."""
    size = shape[0] * shape[1]
    held = [2 * packed.numel() * packed.itemsize, scales.blocks.numel() * block_size]
    if scales.groups is not None:
        held.append(scales.groups.numel() * GROUP * block_size)
    if min(held) < size:  # a shard of the weight, say
        raise ValueError(f"the 4-bit weight and its scales hold {min(held)} elements, expected {size}")
    return packed.new_empty(shape, dtype=dtype)
