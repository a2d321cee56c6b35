"""Tells what wraps a model's head: an engine that moves tensors, a watcher, or what needs the logits."""

from __future__ import annotations

import dis
import functools
import inspect
import operator
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

from ...core import torch_private
from ...core.modules import has_hooks, is_defined_in, is_plain, why_every_call_counts
from ...core.sharding import is_dtensor, splits_vocabulary
from .. import accelerate_private, swaps, transformers_private
from . import adapted, armed
from .call import GatheredHeadCall, HeadCall, PlacedHeadCall, SplitHeadCall, WatchedHeadCall

#: The package that a hook or a wrapper of `forward` comes from -> how the head is called under it.
_ENGINES = {
    "accelerate.hooks.AlignDevicesHook": PlacedHeadCall,
    "torch.distributed.fsdp.": GatheredHeadCall,
    "deepspeed.": GatheredHeadCall,
    "torch.distributed.tensor.": SplitHeadCall,
    transformers_private.TENSOR_PARALLEL: SplitHeadCall,
}

_HOOK_FOR_ALL = "a hook is registered for all modules, and may need the logits"

#: Names through which a function can reach its arguments without naming them.
_INTROSPECTION = frozenset(("locals", "vars", "eval", "exec", "currentframe", "_getframe", "breakpoint"))


def _engine(wrapper: Any) -> type[HeadCall] | None:
    named = wrapper if hasattr(wrapper, "__qualname__") else type(wrapper)
    origin = f"{named.__module__}.{named.__qualname__}"
    return next((kind for prefix, kind in _ENGINES.items() if origin.startswith(prefix)), None)


def _wrappers(head: nn.Module) -> list[Any]:
    placing = accelerate_private.placement_hook(head)
    hooks = [hook for kind in torch_private.hooks_of(head) for hook in kind.values()]
    return hooks if placing is None else [*hooks, placing]


@functools.lru_cache(256)
def _reads_argument(code: CodeType, position: int) -> bool:
    if position >= code.co_argcount and not code.co_flags & inspect.CO_VARARGS:
        return False
    name = code.co_varnames[
        position if position < code.co_argcount else code.co_argcount + code.co_kwonlyargcount
    ]
    # One instruction may load two variables.
    used = [step.argval for step in dis.get_instructions(code) if "FAST" in step.opname]
    mentioned = any(name == value or (isinstance(value, tuple) and name in value) for value in used)
    return mentioned or name in code.co_cellvars or not _INTROSPECTION.isdisjoint(code.co_names)


def _ignores(hook: Any, position: int) -> bool:
    """Whether the hook's bytecode shows that it never touches its argument at `position`."""
    if isinstance(hook, MethodType):
        return _ignores(hook.__func__, position + 1)
    if isinstance(hook, functools.partial):
        return _ignores(hook.func, position + len(hook.args))
    if isinstance(hook, FunctionType):
        return not _reads_argument(hook.__code__, position)
    call = type(hook).__call__
    return isinstance(call, FunctionType) and _ignores(call, position + 1)


def _under_plain_hooks(head: nn.Module) -> type[HeadCall] | None:
    """How a head is called whose hooks are not an engine's; None if one of them may need the logits."""
    kinds = zip(torch_private.hooks_of(head), torch_private.global_hooks())
    after, before, *backward = ({**own, **shared} for own, shared in kinds)
    if any(backward) or accelerate_private.placement_hook(head) is not None:
        return None
    if not after:  # hooks that come before `forward` have run by the time that it is put off
        return HeadCall
    blind = [_ignores(hook, 2 + torch_private.takes_keywords(head, key)) for key, hook in after.items()]
    blind += [_ignores(hook, 1) and _ignores(hook, 2) for hook in before.values()]
    return WatchedHeadCall if all(blind) else None


def output_embeddings(model: Any) -> Any:
    """Past the stand-in with which `under_trl.py` learns that TRL asks for them."""
    ours = swaps.holds(model, "get_output_embeddings")
    return type(model).get_output_embeddings(model) if ours else model.get_output_embeddings()


def head_of(model: nn.Module) -> nn.Module:
    return active_head(output_embeddings(model))


def active_head(head: Any) -> nn.Module:
    """PEFT's `modules_to_save` keeps a copy of the head for each adapter, and calls the active one."""
    if head is None or "modules_to_save" not in torch_private.children_of(head) or _wrappers(head):
        return head
    active = [name for name in head.active_adapters if name in head.modules_to_save]
    return head.modules_to_save[active[0]] if active and not head.disable_adapters else head.original_module


def path_of_head(model: nn.Module) -> str:
    head = output_embeddings(model)
    return next((name for name, module in model.named_modules() if module is head), "")


def holders_of(path: str) -> tuple[str, ...]:
    """The paths of the modules between a model and the one at `path`."""
    names = path.split(".")
    return tuple(".".join(names[:length]) for length in range(1, len(names)))


def watching_engine(head: nn.Module, as_stand_in: bool) -> str | None:
    """The engine, if any, that starts its backward from hooks on the tensors in the model's output."""
    if torch_private.is_under_fsdp(head):
        return "FSDP"
    ddp = torch_private.running_ddp() if as_stand_in else None  # a tensor takes its part in that backward
    return "DDP with a static graph" if ddp is not None and ddp.static_graph else None


def _why_not_linear(head: Any) -> str | None:
    if not isinstance(head, nn.Linear) or type(head).forward is not nn.Linear.forward:
        return f"its head is a {type(head).__module__}.{type(head).__name__}, not a plain Linear"
    if not is_defined_in(nn.Linear.forward, nn.Linear.__module__, "forward"):
        return "nn.Linear.forward has been replaced"
    if not torch_private.is_own_linear(nn.Linear.forward.__globals__["F"].linear):
        return "torch.nn.functional.linear has been replaced"
    if hasattr(type(head), "weight") or hasattr(type(head), "bias"):
        return "its head computes its weight or its bias anew at each use"
    weight: Any = getattr(head, "weight", None)  # FSDP1 takes it away between passes
    if weight is not None and not is_plain(
        torch_private.local_part(weight) if is_dtensor(weight) else weight
    ):
        return f"its head's weight is a {type(weight).__name__}, not a plain tensor"
    return None


def way_to_call(model: nn.Module, head: Any, around: tuple[str, ...]) -> type[HeadCall] | str:
    """How a call of `head` can be put off, or why it must really be made."""
    is_adapted = adapted.is_adapted(head)
    if is_adapted:
        armed.release_inner(head)
    if reason := (adapted.why_not_served if is_adapted else _why_not_linear)(head) or why_every_call_counts():
        return reason
    if torch_private.is_data_parallel_replica(head):
        return "nn.DataParallel gathers the logits; DistributedDataParallel does not"
    for name in around:
        if has_hooks(operator.attrgetter(name)(model)):
            return f"{name}, which holds its head, has a hook"
    if is_adapted:
        return _HOOK_FOR_ALL if torch_private.has_global_hooks() else adapted.AdaptedHeadCall
    kinds = {_engine(wrapper) for wrapper in _wrappers(head)}
    if kinds <= {None} and (kinds or torch_private.has_global_hooks()):
        kinds = {_under_plain_hooks(head)}
    if torch_private.has_global_hooks() and not kinds <= {HeadCall, WatchedHeadCall}:
        return _HOOK_FOR_ALL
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
