"""The tiled MLP: runs a token-wise module on slices of the sequence, and checkpoints each such *tile*.

Only the input is saved for backward, and only one tile's activations exist at a time.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..core import activity
from ..core.modules import has_foreign_forward
from ..core.torch_private import (
    buffers_of,
    has_forward_pre_hooks,
    hooks_of,
    is_fsdp1_unit,
    parameters_of,
    untraced,
)

# With eight tiles, one tile's activations are about the size of the input and the output, which stay whole.
# More would save little, and each tile rounds a 16-bit weight's gradient once more.
_MAX_TILES = 8
# Each tile costs one more accumulation of the weights' gradients, which only a long tile's GEMMs amortise.
_MIN_TILE_TOKENS = 2048
#: The Python modules whose code is known to treat each token independently of its position.
_TOKEN_WISE = re.compile(
    r"torch\.nn\.modules\.(linear|dropout|activation|container|module)$|transformers\.(activations|integrations\.)"
    r"|peft\.tuners\.lora\.|bitsandbytes\.|torchao\.|torch\.distributed\.|deepspeed\.|accelerate\."
)


def _why_not_tiled(module: nn.Module, checks_hooks: bool) -> str | None:
    """Why the module cannot be tiled: a child may depend on a token's position, which a tile would change."""
    for name, child in list(module.named_modules())[1:]:
        code = [type(child).forward]
        if checks_hooks:
            code += [hook for hooks in hooks_of(child) for hook in hooks.values()]
            code += [child.forward] if has_foreign_forward(child) else []
        for function in code:
            function = getattr(function, "func", function)  # unwraps a `functools.partial`
            defined_in = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
            if not _TOKEN_WISE.match(defined_in):
                return f"its {name} may depend on the position, so it runs as one tile"
        if any("ALora" in type(variant).__name__ for variant in vars(child).get("lora_variant", {}).values()):
            return f"the adapter of its {name} starts at a position, so it runs as one tile"
    return None


def _may_communicate(module: nn.Module) -> bool:
    """Whether calling a child may all-gather its weights, as under ZeRO-3 or FSDP."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    return any(
        has_forward_pre_hooks(child) or is_fsdp1_unit(child)
        for child in module.modules()
        if child is not module
    )


def _tile_count(module: nn.Module, x: Tensor) -> int:
    """The number of tiles. It is a power of two, so that `torch.compile` recompiles for few values."""
    if _may_communicate(module):  # every rank must run the same collectives, whatever its sequence length
        return _MAX_TILES
    count, tokens = 1, x.shape[:-1].numel()
    while 2 * count <= min(_MAX_TILES, x.shape[-2]) and tokens >= 2 * count * _MIN_TILE_TOKENS:
        count *= 2
    return count


def _with_current_tensors(
    function: Callable[[Any, Tensor], Tensor], module: nn.Module
) -> Callable[[Tensor], Tensor]:
    """`function` on the module, with the parameters and buffers that the module has now.

    `torch.func.functional_call` swaps those for one forward pass, and the recomputation needs the same ones.
    """
    if torch.compiler.is_compiling() or _may_communicate(module):  # FSDP and ZeRO swap tensors themselves
        return lambda x: function(module, x)
    tables = [table for child in module.modules() for table in (parameters_of(child), buffers_of(child))]
    in_forward = [dict(table) for table in tables]

    def run(x: Tensor) -> Tensor:
        current = [dict(table) for table in tables]
        try:
            for table, tensors in zip(tables, in_forward):
                table.update(tensors)
            return function(module, x)
        finally:
            for table, tensors in zip(tables, current):
                table.update(tensors)

    return run


def tiled(
    function: Callable[[Any, Tensor], Tensor],
    module: nn.Module,
    x: Tensor,
    count: int | None = None,
    trusts_hooks: bool = True,
) -> Tensor:
    """`function(module, x)`, computed in `count` tiles of the sequence. None picks the count from the length.

    All tiles are in one autograd graph, so each weight gets one gradient, as DDP and FSDP expect.
    The batch dimension is never split, because each sequence may have its own adapter.

    With `trusts_hooks`, hooks on the children get tiles, as the user of a tiled class expects. Without it, an
    unknown hook prevents tiling: under `liger.apply` it was written for the whole sequence.
    """
    if x.dim() < 2:
        return function(module, x)
    reason = untraced(_why_not_tiled, module, not trusts_hooks)
    activity.note(module, "tiled_mlp", reason)
    count, length = 1 if reason else count or _tile_count(module, x), x.shape[-2]
    tiles = x.split([(length + i) // count for i in range(count)], -2) if count > 1 else (x,)
    if torch.is_grad_enabled():
        run = _with_current_tensors(function, module)
        outputs = [checkpoint(run, tile, use_reentrant=False) for tile in tiles]
    else:
        outputs = [function(module, tile) for tile in tiles]
    return torch.cat(outputs, -2) if count > 1 else outputs[0]
