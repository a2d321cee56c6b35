"""Runs a token-wise module a tile of tokens at a time, and keeps only its input for backward."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

# With eight, a tile's activations are about the size of the input and the output, which stay whole.
# More would save little, and each tile rounds a 16-bit weight's gradient once more.
_MOST_TILES = 8
# Each tile adds up the weights' gradients once more, which only a long tile's GEMMs outweigh.
_LEAST_TOKENS = 2048


def _may_communicate(module: nn.Module) -> bool:
    """Whether a call of a child may gather its weights from other ranks, as under ZeRO-3 or FSDP."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    return any(
        child._forward_pre_hooks or hasattr(child, "_fsdp_wrapped_module")
        for child in module.modules()
        if child is not module
    )


def _count(module: nn.Module, x: Tensor) -> int:
    """A power of two, so that the compiler meets few of them."""
    if _may_communicate(module):  # every rank must make the same calls, whatever its length
        return _MOST_TILES
    count, tokens = 1, x.shape[:-1].numel()
    while 2 * count <= min(_MOST_TILES, x.shape[-2]) and tokens >= 2 * count * _LEAST_TOKENS:
        count *= 2
    return count


def tiled(
    function: Callable[[Any, Tensor], Tensor], module: nn.Module, x: Tensor, count: int | None = None
) -> Tensor:
    """`function(module, x)`, over `count` parts of the sequence.

    All tiles are in one autograd graph, so each weight gets one gradient, as DDP and FSDP expect.
    The batch stays whole, because an adapter may differ from sequence to sequence.
    """
    if x.dim() < 2:
        return function(module, x)
    count, length = count or _count(module, x), x.shape[-2]
    tiles = x.split([(length + i) // count for i in range(count)], -2) if count > 1 else (x,)
    if torch.is_grad_enabled():
        outputs = [checkpoint(function, module, tile, use_reentrant=False) for tile in tiles]
    else:
        outputs = [function(module, tile) for tile in tiles]
    return torch.cat(outputs, -2) if count > 1 else outputs[0]
