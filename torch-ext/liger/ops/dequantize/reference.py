"""w = code[nibble] * scale, in bitsandbytes' format: one scale for each block of the flattened weight.

A byte holds two weights, the first in its high nibble. Under double quantisation the scales are themselves
quantised to bytes: scale = scale_code[byte] * group's scale + offset.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

#: Under double quantisation, this many blocks share a group's scale.
BLOCKS_PER_GROUP = 256


class Scales(NamedTuple):
    """The tensors of bitsandbytes' `QuantState`. The last three exist only under double quantisation."""

    code: Tensor  # the 16 values that a nibble stands for
    blocks: Tensor  # each block's scale (`absmax`), or its byte under double quantisation
    scale_code: Tensor | None = None  # the 256 values that such a byte stands for
    groups: Tensor | None = None  # each group's scale
    offset: Tensor | None = None


def forward(
    packed: Tensor, scales: Scales, block_size: int, shape: list[int], dtype: torch.dtype, weight: Tensor
) -> None:
    code, blocks, scale_code, groups, offset = scales
    if scale_code is not None and groups is not None and offset is not None:
        blocks = scale_code[blocks.int()] * groups.repeat_interleave(BLOCKS_PER_GROUP)[: len(blocks)] + offset
    pairs, size = packed.flatten().view(torch.uint8), weight.numel()
    nibbles = torch.stack((pairs >> 4, pairs & 15), -1).flatten()[:size]
    weight.view(-1).copy_(code[nibbles.int()] * blocks.repeat_interleave(block_size)[:size])
