"""Runs a token-wise module a tile of tokens at a time, and keeps only its input for backward."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..core import activity
from ..core.modules import foreign_forward
from ..core.torch_private import buffers_of, hooks_of, is_fsdp1_unit, parameters_of, untraced

# With eight, a tile's activations are about the size of the input and the output, which stay whole.
# More would save little, and each tile rounds a 16-bit weight's gradient once more.
_MOST_TILES = 8
# Each tile adds up the weights' gradients once more, which only a long tile's GEMMs outweigh.
_LEAST_TOKENS = 2048
#: Where the code comes from that is known to treat each token by itself, wherever it stands in the sequence.
_TOKEN_WISE = re.compile(
    r"torch\.nn\.modules\.(linear|dropout|activation|container|module)$|transformers\.(activations|integrations\.)"
    r"|peft\.tuners\.lora\.|bitsandbytes\.|torchao\.|torch\.distributed\.|deepspeed\.|accelerate\."
)


def _why_whole(module: nn.Module, hooks_too: bool) -> str | None:
    """Why a child's result may depend on a token's position, which a tile does not have."""
    for name, child in list(module.named_modules())[1:]:
        code = [type(child).forward]
        if hooks_too:
            code += [hook for hooks in hooks_of(child) for hook in hooks.values()]
            code += [child.forward] if foreign_forward(child) else []
        for function in code:
            function = getattr(function, "func", function)
            if not _TOKEN_WISE.match(
                getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
            ):
                return f"its {name} may depend on the position, so it runs as one tile"
        if any("ALora" in type(variant).__name__ for variant in vars(child).get("lora_variant", {}).values()):
            return f"the adapter of its {name} starts at a position, so it runs as one tile"
    return None


def _may_communicate(module: nn.Module) -> bool:
    """Whether a call of a child may gather its weights from other ranks, as under ZeRO-3 or FSDP."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    return any(
        hooks_of(child)[1] or is_fsdp1_unit(child) for child in module.modules() if child is not module
    )


def _count(module: nn.Module, x: Tensor) -> int:
    """A power of two, so that the compiler meets few of them."""
    if _may_communicate(module):  # every rank must make the same calls, whatever its length
        return _MOST_TILES
    count, tokens = 1, x.shape[:-1].numel()
    while 2 * count <= min(_MOST_TILES, x.shape[-2]) and tokens >= 2 * count * _LEAST_TOKENS:
        count *= 2
    return count


def _with_tensors_of_forward(
    function: Callable[[Any, Tensor], Tensor], module: nn.Module
) -> Callable[[Tensor], Tensor]:
    """`functional_call` lends the module other tensors for one pass, and backward needs those again."""
    if torch.compiler.is_compiling() or _may_communicate(module):  # engines exchange tensors themselves
        return lambda x: function(module, x)
    tables = [table for child in module.modules() for table in (parameters_of(child), buffers_of(child))]
    then = [dict(table) for table in tables]

    def run(x: Tensor) -> Tensor:
        now = [dict(table) for table in tables]
        try:
            for table, tensors in zip(tables, then):
                table.update(tensors)
            return function(module, x)
        finally:
            for table, tensors in zip(tables, now):
                table.update(tensors)

    return run


def tiled(
    function: Callable[[Any, Tensor], Tensor],
    module: nn.Module,
    x: Tensor,
    count: int | None = None,
    trusts_hooks: bool = True,
) -> Tensor:
    """`function(module, x)`, over `count` parts of the sequence.

    All tiles are in one autograd graph, so each weight gets one gradient, as DDP and FSDP expect.
    The batch stays whole, because an adapter may differ from sequence to sequence. Whoever hooks a module
    that is tiled by its class expects tiles; under `apply` a hook was written for the whole sequence.
    """
    if x.dim() < 2:
        return function(module, x)
    reason = untraced(_why_whole, module, not trusts_hooks)
    activity.note(module, "tiled_mlp", reason)
    count, length = 1 if reason else count or _count(module, x), x.shape[-2]
    tiles = x.split([(length + i) // count for i in range(count)], -2) if count > 1 else (x,)
    if torch.is_grad_enabled():
        run = _with_tensors_of_forward(function, module)
        outputs = [checkpoint(run, tile, use_reentrant=False) for tile in tiles]
    else:
        outputs = [function(module, tile) for tile in tiles]
    return torch.cat(outputs, -2) if count > 1 else outputs[0]
