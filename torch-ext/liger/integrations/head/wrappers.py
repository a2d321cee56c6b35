"""Tells what wraps a model's head: an engine that only moves tensors, or something that needs logits."""

from __future__ import annotations

from typing import Any

from torch import nn

from ...core.modules import is_plain
from ...core.sharding import is_dtensor, splits_vocabulary
from .. import swaps
from .call import GatheredHeadCall, HeadCall, PlacedHeadCall, SplitHeadCall

#: The package that a hook or a wrapper of `forward` comes from -> how the head is called under it.
_ENGINES = {
    "accelerate.hooks.AlignDevicesHook": PlacedHeadCall,
    "torch.distributed.fsdp.": GatheredHeadCall,
    "deepspeed.": GatheredHeadCall,
    "torch.distributed.tensor.": SplitHeadCall,
    "transformers.distributed.tensor_parallel.": SplitHeadCall,
}


def _engine(wrapper: Any) -> type[HeadCall] | None:
    named = wrapper if hasattr(wrapper, "__qualname__") else type(wrapper)
    origin = f"{named.__module__}.{named.__qualname__}"
    return next((kind for prefix, kind in _ENGINES.items() if origin.startswith(prefix)), None)


def _wrappers(head: Any) -> list[Any]:
    hooks = (head._forward_pre_hooks, head._forward_hooks, head._backward_pre_hooks, head._backward_hooks)
    placing = [head._hf_hook] if "_hf_hook" in vars(head) else []
    return [*(hook for kind in hooks for hook in kind.values()), *placing]


def head_of(model: Any) -> nn.Module:
    """PEFT's `modules_to_save` keeps a copy of the head for each adapter, and calls the active one."""
    head = model.get_output_embeddings()
    if "modules_to_save" not in head._modules or _wrappers(head):
        return head
    active = [name for name in head.active_adapters if name in head.modules_to_save]
    return head.modules_to_save[active[0]] if active and not head.disable_adapters else head.original_module


def watching_engine(head: nn.Module) -> str | None:
    """The engine, if any, that starts its backward from hooks on the tensors in the model's output."""
    if hasattr(head, "_is_fsdp_managed_module"):
        return "FSDP"
    ddp = nn.parallel.DistributedDataParallel._active_ddp_module
    return "DDP with a static graph" if ddp is not None and ddp.static_graph else None


def way_to_call(head: Any) -> type[HeadCall] | str:
    """How a call of `head` can be put off, or why it must really be made."""
    if type(head).forward is not nn.Linear.forward:
        return f"its head is a {type(head).__module__}.{type(head).__name__}, not a plain Linear"
    weight: Any = getattr(head, "weight", None)  # FSDP1 takes it away between passes
    if weight is not None and not is_plain(weight._local_tensor if is_dtensor(weight) else weight):
        return f"its head's weight is a {type(head.weight).__name__}, not a plain tensor"
    if getattr(head, "_is_replica", False):
        return "nn.DataParallel gathers the logits; DistributedDataParallel does not"
    kinds = {_engine(wrapper) for wrapper in _wrappers(head)}
    if None in kinds:
        return "its head has a hook, which needs the logits"
    if swaps.foreign_forward(head):
        if _engine(swaps.own_forward(head)) is not SplitHeadCall:
            return "its head's forward has been replaced"
        kinds.add(SplitHeadCall)
    if len(kinds) > 1:
        return "its head is wrapped by two engines at once"
    kind = kinds.pop() if kinds else None
    if kind is SplitHeadCall and not splits_vocabulary(head.weight, 0):
        return "its head is tensor-parallel, but not along the vocabulary"
    return kind or HeadCall
