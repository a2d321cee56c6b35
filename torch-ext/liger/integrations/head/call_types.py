"""Picks the `HeadCall` class that can defer a given head, or says why the head has to run as it is.

That depends on what the head is, and on its hooks. Here an *engine* is a library whose hooks move or gather
the head's weight: accelerate's `device_map`, FSDP, DeepSpeed or tensor parallelism. Any other hook is the
user's, and rules out deferring unless it provably does not look at the logits.
"""

from __future__ import annotations

import operator
from typing import Any

from torch import nn

from ...core import torch_private
from ...core.modules import active_global_patch, has_hooks, is_defined_in, is_plain_tensor
from ...core.sharding import is_dtensor, is_vocab_parallel
from .. import accelerate_private, swaps, transformers_private
from . import adapted_call, interception
from .call import HeadCall
from .hook_bytecode import ignores_argument
from .hooked_calls import HookedHeadCall, ObservedHeadCall, ShardedHeadCall, TensorParallelHeadCall
from .lookup import hooks_around

#: Maps the start of the qualified name of an engine's hook, or of its wrapper of `forward`, to a call type.
_ENGINE_CALL_TYPES = {
    "accelerate.hooks.AlignDevicesHook": HookedHeadCall,
    "torch.distributed.fsdp.": ShardedHeadCall,
    "deepspeed.": ShardedHeadCall,
    "torch.distributed.tensor.": TensorParallelHeadCall,
    transformers_private.TENSOR_PARALLEL: TensorParallelHeadCall,
}

_HOOK_FOR_ALL = "a hook is registered for all modules, and may need the logits"


def _engine_call_type(wrapper: Any) -> type[HeadCall] | None:
    """The call type for the engine that this hook or `forward` comes from; None if it comes from none."""
    named = wrapper if hasattr(wrapper, "__qualname__") else type(wrapper)
    origin = f"{named.__module__}.{named.__qualname__}"
    return next(
        (call_type for prefix, call_type in _ENGINE_CALL_TYPES.items() if origin.startswith(prefix)), None
    )


def _call_type_under_user_hooks(head: nn.Module) -> type[HeadCall] | None:
    """The call type for a head whose hooks are not an engine's; None if one of them may need the logits."""
    tables = zip(torch_private.hooks_of(head), torch_private.global_hooks())
    post_hooks, pre_hooks, *backward_hooks = ({**own, **shared} for own, shared in tables)
    if any(backward_hooks) or accelerate_private.placement_hook(head) is not None:
        return None
    if not post_hooks:  # pre-hooks have run by the time that `forward` is deferred
        return HeadCall
    # A forward hook takes (module, args, [kwargs,] output), and a pre-hook (module, args, [kwargs]).
    ignores_tensors = [
        ignores_argument(hook, 2 + torch_private.hook_takes_kwargs(head, key))
        for key, hook in post_hooks.items()
    ]
    ignores_tensors += [
        ignores_argument(hook, 1) and ignores_argument(hook, 2) for hook in pre_hooks.values()
    ]
    return ObservedHeadCall if all(ignores_tensors) else None


def engine_hooking_outputs(head: nn.Module, returns_non_tensor: bool) -> str | None:
    """The name of the engine, if any, that starts its backward from hooks on the model's output tensors.

    It would miss a gradient through logits that are materialized later. `returns_non_tensor` says that the
    output will hold `LazyLogits`, and not `TensorLogits`.
    """
    if torch_private.is_under_fsdp(head):
        return "FSDP"
    ddp = torch_private.running_ddp() if returns_non_tensor else None  # DDP does see `TensorLogits`
    return "DDP with a static graph" if ddp is not None and ddp.static_graph else None


def _why_not_linear(head: nn.Module) -> str | None:
    """Why calling the head may compute anything but PyTorch's `F.linear` of a plain weight and bias."""
    if not isinstance(head, nn.Linear) or type(head).forward is not nn.Linear.forward:
        return f"its head is a {type(head).__module__}.{type(head).__name__}, not a plain Linear"
    if not is_defined_in(nn.Linear.forward, nn.Linear.__module__, "forward"):
        return "nn.Linear.forward has been replaced"
    if not torch_private.is_unpatched_linear(nn.Linear.forward.__globals__["F"].linear):
        return "torch.nn.functional.linear has been replaced"
    if hasattr(type(head), "weight") or hasattr(type(head), "bias"):
        return "its head computes its weight or its bias anew at each use"
    weight: Any = getattr(head, "weight", None)  # FSDP1 removes the attribute between passes
    if weight is not None and not is_plain_tensor(
        torch_private.local_shard(weight) if is_dtensor(weight) else weight
    ):
        return f"its head's weight is a {type(weight).__name__}, not a plain tensor"
    return None


def call_type_of(model: nn.Module, head: nn.Module, head_ancestors: tuple[str, ...]) -> type[HeadCall] | str:
    """The class that can defer a call of `head`, or why none can.

    `head_ancestors` are the paths of the modules between `model` and `head`. Their hooks would see lazy
    logits.
    """
    is_adapted = adapted_call.is_adapted(head)
    if is_adapted:
        interception.release_wrapped_head(head)
    if (
        reason := (adapted_call.why_not_served if is_adapted else _why_not_linear)(head)
        or active_global_patch()
    ):
        return reason
    if torch_private.is_data_parallel_replica(head):
        return "nn.DataParallel gathers the logits; DistributedDataParallel does not"
    for name in head_ancestors:
        if has_hooks(operator.attrgetter(name)(model)):
            return f"{name}, which holds its head, has a hook"
    if is_adapted:
        return _HOOK_FOR_ALL if torch_private.has_global_hooks() else adapted_call.AdaptedHeadCall
    call_types = {_engine_call_type(hook) for hook in hooks_around(head)}  # None for a hook of the user's
    if call_types <= {None} and (call_types or torch_private.has_global_hooks()):
        call_types = {_call_type_under_user_hooks(head)}
    if torch_private.has_global_hooks() and not call_types <= {HeadCall, ObservedHeadCall}:
        return _HOOK_FOR_ALL
    if None in call_types:
        return "its head has a hook, which needs the logits"
    if swaps.has_foreign_forward(head):
        if _engine_call_type(swaps.instance_forward(head)) is not TensorParallelHeadCall:
            return "its head's forward has been replaced"
        call_types.add(TensorParallelHeadCall)
    if len(call_types) > 1:
        return "its head is wrapped by two engines at once"
    call_type = call_types.pop() if call_types else None
    if call_type is TensorParallelHeadCall and not is_vocab_parallel(head.weight, 0):
        return "its head is tensor-parallel, but not along the vocabulary"
    return call_type or HeadCall
