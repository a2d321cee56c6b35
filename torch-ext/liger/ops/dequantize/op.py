"""The op that expands a 4-bit weight to a dense matrix, for a GEMM to read."""

from __future__ import annotations

import torch
from torch import Tensor

from ...core.registry import kernel_op
from .reference import BLOCKS_PER_GROUP, Scales


@kernel_op("dequantize", "forward")
def dequantize(
    packed: Tensor, scales: Scales, block_size: int, shape: list[int], dtype: torch.dtype
) -> Tensor:
    """The dense weight, bit for bit as bitsandbytes computes it.

    `packed` may have any storage dtype (bitsandbytes' `quant_storage`): only its bytes matter.
    """
    size = shape[0] * shape[1]
    capacities = [2 * packed.numel() * packed.itemsize, scales.blocks.numel() * block_size]
    if scales.groups is not None:
        capacities.append(scales.groups.numel() * BLOCKS_PER_GROUP * block_size)
    if min(capacities) < size:  # for example, only a shard of the weight
        raise ValueError(f"the 4-bit weight and its scales hold {min(capacities)} elements, expected {size}")
    return packed.new_empty(shape, dtype=dtype)
