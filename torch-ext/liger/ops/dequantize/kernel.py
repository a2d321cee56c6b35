"""4-bit dequantisation in Triton. `reference.py` describes the format."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.launch import cdiv, launch_cached
from ...core.tensors import dense
from .reference import BLOCKS_PER_GROUP, Scales

_OCTETS = 512  # for each program; an octet is 8 consecutive weights
_WARPS = 4


@triton.jit
def _dequantize(
    packed: tl.tensor,
    code: tl.tensor,
    blocks: tl.tensor,
    scale_code: tl.tensor,
    groups: tl.tensor,
    offset: tl.tensor,
    weight: tl.tensor,
    size: tl.tensor,
    size_in_bytes: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    BLOCKS_PER_GROUP: tl.constexpr,
    OCTETS: tl.constexpr,
) -> None:
    """w = code[nibble] * scale. Reads half a byte for each weight, and writes the weight once.

    A thread turns 4 bytes into 8 weights, so a warp's stores are contiguous and 16 bytes wide. The 16 values
    of `code` share one L1 cache line, which serves a whole warp's table lookup at once.
    """
    octets = tl.program_id(0).to(tl.int64) * OCTETS + tl.arange(0, OCTETS)[:, None]
    inside = octets * 8 < size
    block = octets // (BLOCK_SIZE // 8)
    offsets = octets * 4 + tl.arange(0, 4)[None, :]
    pairs = tl.load(packed + offsets, offsets < size_in_bytes, other=0).to(tl.int32)
    scale = tl.load(blocks + block, inside, other=0)
    if scale_code is not None:
        scale = tl.load(scale_code + scale.to(tl.int32)) * tl.load(groups + block // BLOCKS_PER_GROUP, inside)
        scale += tl.load(offset)
    values = tl.interleave(tl.load(code + (pairs >> 4)) * scale, tl.load(code + (pairs & 15)) * scale)
    offsets = octets * 8 + tl.arange(0, 8)[None, :]
    tl.store(weight + offsets, values, offsets < size)


def forward(
    packed: Tensor, scales: Scales, block_size: int, shape: list[int], dtype: torch.dtype, weight: Tensor
) -> None:
    size = weight.numel()
    pairs = packed.contiguous() if packed.dtype == torch.uint8 else packed.flatten().view(torch.uint8)
    launch_cached(
        _dequantize, (cdiv(size, 8 * _OCTETS),),
        (pairs, *map(dense, scales), weight), size, cdiv(size, 2), block_size, BLOCKS_PER_GROUP, _OCTETS,
        num_warps=_WARPS, fused_multiply_add=False,  # bitsandbytes rounds a scale before it adds the offset
    )  # fmt: skip
