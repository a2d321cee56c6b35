"""w = code[nibble] * scale, with a scale for each block of the flattened weight, as bitsandbytes stores it.

A byte holds two weights, the earlier in its upper half. Under double quantisation the scales are bytes too:
scale = scale_code[byte] * group_scale + offset, with a `group_scale` for each `GROUP` of them.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ...core.tensors import Maybe

GROUP = 256


class Scales(NamedTuple):
    """The last three are there under double quantisation only."""

    code: Tensor
    blocks: Tensor
    scale_code: Maybe = None
    groups: Maybe = None
    offset: Maybe = None


def forward(
    packed: Tensor, scales: Scales, block_size: int, shape: list[int], dtype: torch.dtype, weight: Tensor
) -> None:
    code, blocks, scale_code, groups, offset = scales
    if scale_code is not None and groups is not None and offset is not None:
        blocks = scale_code[blocks.int()] * groups.repeat_interleave(GROUP)[: len(blocks)] + offset
    pairs, size = packed.flatten().view(torch.uint8), weight.numel()
    nibbles = torch.stack((pairs >> 4, pairs & 15), -1).flatten()[:size]
    weight.view(-1).copy_(code[nibbles.int()] * blocks.repeat_interleave(block_size)[:size])
