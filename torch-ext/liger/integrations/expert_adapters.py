"""Reads LoRA on experts out of PEFT's `ParamWrapper`s, which nest around the experts, one for each parameter.

PEFT adds the adapters to the whole weights in each call. We hand their factors to our op instead, and call
neither the inner wrappers nor the experts. Nothing is cached, and PEFT is not imported.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core.modules import has_hooks, is_defined_in, is_plain, own_forward
from ..core.torch_private import children_of, has_global_hooks, is_module_call_patched
from ..ops.experts.reference import LowRank
from ..recognition.experts import Recipe
from . import swaps
from .accelerate_private import is_only_placed
from .peft_private import active_adapters, is_disabled, merging_methods, merging_proxies, stores_outputs_first
from .projections import why_unknown

_LORA = "peft.tuners.lora.layer"


class Adapter(NamedTuple):
    depth: int  # of its wrapper in the nest, from the outside
    name: str
    target: int  # its parameter's place among the recipe's names
    scale: float
    transposed: bool  # whether its A is on the side of the outputs


def is_wrapper(module: Any) -> bool:
    """FSDP2 gives the modules that it shards a subclass."""
    kind = getattr(sys.modules.get(_LORA), "ParamWrapper", None)
    return kind is not None and isinstance(module, kind)


def nest_of(module: nn.Module) -> list[Any]:
    """The module, each wrapper inside it, and last the module that they adapt."""
    nest = [module]
    while is_wrapper(nest[-1]):
        nest.append(children_of(nest[-1])["base_layer"])
    return nest


def is_merging(module: nn.Module) -> bool:
    """Whether PEFT's own code is calling this module, with adapters added to a weight of it."""
    added = children_of(module).get("parametrizations")
    return added is not None and any(type(m).__module__ == _LORA for m in added.modules())


def names_in_use(wrapper: nn.Module) -> list[str]:
    if is_disabled(wrapper) or vars(wrapper)["merged_adapters"]:
        return []
    return [name for name in active_adapters(wrapper) if name in children_of(children_of(wrapper)["lora_A"])]


def swap_under_placement(module: nn.Module) -> Any:
    """`swaps.swap_of`, also beneath the hook of a `device_map`."""
    if is_only_placed(module) and not hasattr(forward := own_forward(module), "__wrapped__"):
        return getattr(forward, "swap", None)
    return swaps.swap_of(module)


def has_other_forward(module: nn.Module, ours: Callable[..., Any] | None = None) -> bool:
    """Than its class's and `ours`."""
    if "forward" not in vars(module) or (ours is not None and swap_under_placement(module) is ours):
        return False
    is_bare = is_only_placed(module) or getattr(vars(module)["forward"], "__self__", None) is module
    return not is_bare or own_forward(module) is not None


def why_patched(wrapper: nn.Module) -> str | None:
    """Why the wrapper may compute something other than what is read here."""
    if reason := why_unknown("peft"):
        return f"its ParamWrapper {reason}"
    for name, method in {"forward": type(wrapper).forward, **merging_methods(wrapper)}.items():
        if not is_defined_in(method, _LORA, name) or (name != "forward" and name in vars(wrapper)):
            return f"ParamWrapper.{name} has been replaced"
    for proxy in merging_proxies(sys.modules[_LORA]):
        if not is_defined_in(proxy.forward, _LORA, "forward"):
            return f"the forward of PEFT's {proxy.__name__} has been replaced"
    return None


def why_called(modules: list[nn.Module], ours: Callable[..., Any]) -> str | None:
    """Why a call of one of these modules may not be skipped."""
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
    if not all(is_plain(t) and t.dim() == 2 and t.device == weight.device for t in (a, b)):
        return "its adapters are sharded, or not on the device of their weights"
    if weight.dim() == 3 and (len(weight) == 1 or len(weight) != wrapper.num_experts):
        return "it has a single expert, or another number of them than its adapters"
    return None


def describe(nest: list[Any], recipe: Recipe, device: torch.device) -> tuple[Adapter, ...] | str:
    """The adapters that a call of `nest[0]` applies now, or the reason why PEFT's own code has to run."""
    *wrappers, experts = nest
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
                Adapter(depth, name, target, scale, stores_outputs_first(wrapper) == recipe.transposed)
            )
    return tuple(found)


def _low_rank(wrapper: Any, adapter: Adapter) -> LowRank:
    """PEFT keeps all experts' factors in two matrices: A's rows by expert, and B's columns by rank."""
    a, b = _factors(wrapper, adapter.name)
    a = a.unflatten(0, (wrapper.num_experts, -1))
    b = b.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    a, b = (b.mT, a.mT) if adapter.transposed else (a, b)
    return LowRank(a, b if adapter.scale == 1 else b * adapter.scale)


def _joined(terms: list[LowRank]) -> LowRank | None:
    """Several active adapters are one of their ranks' sum."""
    if len(terms) < 2:
        return terms[0] if terms else None
    return LowRank(torch.cat([term.a for term in terms], 1), torch.cat([term.b for term in terms], 2))


def operands(nest: list[Any], recipe: Recipe, adapters: tuple[Adapter, ...]) -> tuple[Any, Any]:
    """The parameters and the adapters for `recipe.run`. A bias is small, so its adapter is simply added."""
    parameters: Any = recipe.parameters(nest[-1])
    terms: tuple[list[LowRank], ...] = [], []
    for adapter in adapters:
        wrapper, target = nest[adapter.depth], adapter.target
        if target < 2:
            terms[target].append(_low_rank(wrapper, adapter))
        else:
            parameters[target] = parameters[target] + wrapper.get_delta_weight(adapter.name)
    return parameters, [_joined(of_weight) for of_weight in terms]
