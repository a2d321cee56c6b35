"""Reads LoRA on experts out of PEFT's `ParamWrapper`s. These nest around the experts, one for each parameter.

PEFT adds `B @ A` to the whole weights of all experts in each call. We hand the factors to our op instead, and
call neither the inner wrappers nor the experts. Nothing is cached, and PEFT is not imported.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core.modules import has_hooks, instance_forward, is_defined_in, is_plain_tensor
from ..core.torch_private import children_of, has_global_hooks, is_module_call_patched
from ..ops.experts.reference import ExpertLowRank
from ..recognition.experts import ExpertsRecipe
from . import swaps
from .accelerate_private import is_only_placed
from .peft_private import active_adapters, is_disabled, merging_methods, merging_proxies, stores_outputs_first
from .projections import why_unknown

_LORA = "peft.tuners.lora.layer"


class ExpertAdapter(NamedTuple):
    """One active adapter on one parameter. It holds no tensor, so that Dynamo can guard on it."""

    depth: int  # the index of its wrapper in `wrapper_chain`
    name: str
    target: int  # the index in `recipe.names` of the parameter that it adapts: 0 and 1 are the weights
    scale: float
    transposed: bool  # whether its A faces the weight's outputs, and its B the inputs


def is_wrapper(module: object) -> bool:
    """Whether this is a `ParamWrapper`. It may be a subclass, which FSDP2 gives to the modules it shards."""
    cls = getattr(sys.modules.get(_LORA), "ParamWrapper", None)
    return cls is not None and isinstance(module, cls)


def wrapper_chain(module: nn.Module) -> list[Any]:
    """The module, each wrapper inside it, and last the module that they adapt."""
    chain = [module]
    while is_wrapper(chain[-1]):
        chain.append(children_of(chain[-1])["base_layer"])
    return chain


def is_merging(module: nn.Module) -> bool:
    """Whether PEFT's own code is calling this module now, with adapters merged into one of its weights."""
    added = children_of(module).get("parametrizations")
    return added is not None and any(type(m).__module__ == _LORA for m in added.modules())


def names_in_use(wrapper: nn.Module) -> list[str]:
    """The adapters that a call of the wrapper applies: the active ones, unless disabled or merged."""
    if is_disabled(wrapper) or vars(wrapper)["merged_adapters"]:
        return []
    return [name for name in active_adapters(wrapper) if name in children_of(children_of(wrapper)["lora_A"])]


def swap_under_placement(module: nn.Module) -> Callable[..., Any] | None:
    """`swaps.swap_of`, but it also looks beneath the hook that accelerate adds for a `device_map`."""
    if is_only_placed(module) and not hasattr(forward := instance_forward(module), "__wrapped__"):
        return getattr(forward, "swap", None)
    return swaps.swap_of(module)


def has_other_forward(module: nn.Module, ours: Callable[..., Any] | None = None) -> bool:
    """Whether the instance has a `forward` that is neither its class's nor `ours`."""
    if "forward" not in vars(module) or (ours is not None and swap_under_placement(module) is ours):
        return False
    is_bare = is_only_placed(module) or getattr(vars(module)["forward"], "__self__", None) is module
    return not is_bare or instance_forward(module) is not None


def why_patched(wrapper: nn.Module) -> str | None:
    """A reason if the wrapper is monkeypatched or from an unknown release, and may compute something else."""
    if reason := why_unknown("peft"):
        return f"its ParamWrapper {reason}"
    for name, method in {"forward": type(wrapper).forward, **merging_methods(wrapper)}.items():
        if not is_defined_in(method, _LORA, name) or (name != "forward" and name in vars(wrapper)):
            return f"ParamWrapper.{name} has been replaced"
    for proxy in merging_proxies(sys.modules[_LORA]):
        if not is_defined_in(proxy.forward, _LORA, "forward"):
            return f"the forward of PEFT's {proxy.__name__} has been replaced"
    return None


def why_calls_are_needed(modules: list[nn.Module], ours: Callable[..., Any]) -> str | None:
    """A reason if skipping the call of one of these modules would bypass a hook or a patch."""
    if has_global_hooks() or is_module_call_patched():
        return "a hook is registered for all modules, or nn.Module.__call__ has been replaced"
    for module in modules:
        if has_hooks(module):
            return f"its {type(module).__name__} has a hook"
        if has_other_forward(module, ours) or type(module).__call__ is not nn.Module.__call__:
            return f"the forward of its {type(module).__name__} has been replaced"
    return None


def _factors(wrapper: nn.Module, name: str) -> list[Tensor]:
    return [getattr(wrapper, side)[name].weight for side in ("lora_A", "lora_B")]


def _why_unfit(wrapper: Any, name: str, weight: Tensor) -> str | None:
    (a, b), scale = _factors(wrapper, name), wrapper.scaling[name]
    if not isinstance(scale, (int, float)):
        return f"its scaling is a {type(scale).__name__}"
    if not all(is_plain_tensor(t) and t.dim() == 2 and t.device == weight.device for t in (a, b)):
        return "its adapters are sharded, or not on the device of their weights"
    if weight.dim() == 3 and (len(weight) == 1 or len(weight) != wrapper.num_experts):
        return "it has a single expert, or another number of them than its adapters"
    return None


def describe(
    chain: list[Any], recipe: ExpertsRecipe, device: torch.device
) -> tuple[ExpertAdapter, ...] | str:
    """The adapters that a call of `chain[0]` applies now, or why PEFT's own code has to run."""
    *wrappers, experts = chain
    if "parametrizations" in children_of(experts):
        return "PEFT merges another of its adapters" if is_merging(experts) else "it has a parametrization"
    if isinstance(reason := recipe.parameters(experts), str):
        return reason
    if any(getattr(experts, name).device != device for name in recipe.names):
        return "its weights are not on the device of its input"
    found = []
    for depth, wrapper in enumerate(wrappers):
        if refusal := why_patched(wrapper):
            return refusal
        if is_disabled(wrapper) and wrapper.merged_adapters:
            return "it unmerges its adapters in its next call"
        for name in names_in_use(wrapper):
            if (parameter := wrapper.parameter_name) not in recipe.names:
                return f"its {parameter} has an adapter"
            if refusal := _why_unfit(wrapper, name, getattr(experts, parameter)):
                return refusal
            target, scale = recipe.names.index(parameter), float(wrapper.scaling[name])
            found.append(
                ExpertAdapter(depth, name, target, scale, stores_outputs_first(wrapper) == recipe.transposed)
            )
    return tuple(found)


def _low_rank(wrapper: Any, adapter: ExpertAdapter) -> ExpertLowRank:
    """The factors by expert. PEFT has two matrices: A's rows are expert-major, B's columns rank-major."""
    a, b = _factors(wrapper, adapter.name)
    a = a.unflatten(0, (wrapper.num_experts, -1))
    b = b.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    a, b = (b.mT, a.mT) if adapter.transposed else (a, b)
    return ExpertLowRank(a, b if adapter.scale == 1 else b * adapter.scale)


def _concatenated(terms: list[ExpertLowRank]) -> ExpertLowRank | None:
    """Several active adapters are equal to one whose rank is the sum of theirs."""
    if len(terms) < 2:
        return terms[0] if terms else None
    return ExpertLowRank(torch.cat([term.a for term in terms], 1), torch.cat([term.b for term in terms], 2))


class ExpertOperands(NamedTuple):
    parameters: list[Any]  # as from `ExpertsRecipe.parameters`
    low_ranks: list[ExpertLowRank | None]  # for the two weights


def operands(chain: list[Any], recipe: ExpertsRecipe, adapters: tuple[ExpertAdapter, ...]) -> ExpertOperands:
    """The tensors for `recipe.run`. A bias is small, so an adapter on it is simply merged."""
    parameters: Any = recipe.parameters(chain[-1])
    terms: tuple[list[ExpertLowRank], ...] = [], []
    for adapter in adapters:
        wrapper, target = chain[adapter.depth], adapter.target
        if target < 2:
            terms[target].append(_low_rank(wrapper, adapter))
        else:
            parameters[target] = parameters[target] + wrapper.get_delta_weight(adapter.name)
    return ExpertOperands(parameters, [_concatenated(of_weight) for of_weight in terms])
