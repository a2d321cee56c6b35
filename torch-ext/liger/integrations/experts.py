"""Our `forward` for experts. It is a back end of transformers' `ExpertsInterface`, and `apply` gives it to:

- the experts behind that interface;
- PEFT's wrappers around them, whose adapters `expert_adapters.py` reads;
- a block that sends every token to every expert, which `dense_experts.py` runs.
"""

from __future__ import annotations

import functools
import inspect
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from ..core import activity
from ..core.modules import is_defined_in, is_plain
from ..core.torch_private import children_of, untraced
from ..recognition import experts as known_experts
from . import dense_experts, expert_adapters, swaps
from .expert_adapters import Adapter, is_wrapper, nest_of
from .transformers_private import experts_back_end

_HOME = "transformers.integrations.moe"
#: transformers' own ways to the same result. Any other back end was the user's choice.
_REPLACEABLE = (None, "eager", "auto", "batched_mm", "grouped_mm", "liger")
_IN_DENSE_BLOCK = "_liger_in_dense_block"
_MERGED = "PEFT adds its adapters to the whole weights in each call, before our kernels run"

# The experts behind the interface


def is_chosen_by_name(module: Any) -> bool:
    return known_experts.is_candidate(module) and experts_back_end(module) == "liger"


def recipe_of(module: Any) -> known_experts.Recipe | str:
    """Or why our `forward` may not take the place of the class's."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    chosen = experts_back_end(module)
    if chosen != "liger":
        if not is_defined_in(type(module).forward, _HOME, "forward"):
            return "its forward does more than call a back end"
        function = ALL_EXPERTS_FUNCTIONS.get(chosen)
        if chosen not in _REPLACEABLE or not (
            function is None or is_defined_in(function, _HOME, f"{chosen}_experts_forward")
        ):
            return f"its back end is {chosen!r}" + " and has been replaced" * (chosen in _REPLACEABLE)
    # While PEFT merges, the module is of a new class in each call, so no verdict would last.
    return known_experts.recipe_of(module, probes=not expert_adapters.is_merging(module))


def _decide(module: Any) -> known_experts.Recipe | str:
    found = recipe_of(module)
    if not isinstance(found, str) and isinstance(reason := found.parameters(module), str):
        found = reason
    note = found if isinstance(found, str) else None
    if note is None and expert_adapters.is_merging(module):
        note = _MERGED
        warnings.warn(
            f"liger: {_MERGED}, which is slow. Call liger.apply(model); if you have, liger.report says why.",
            stacklevel=2,
        )
    elif note is not None and experts_back_end(module) in _REPLACEABLE:  # another one is a choice
        warnings.warn(f"liger leaves this call to {type(module).__name__}: {found}", stacklevel=2)
    activity.record(module, "experts", note)
    return found


def _in_order(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """The tokens, their experts and their weights, whatever the module's class calls them."""
    names = list(inspect.signature(type(module).forward).parameters)[1 + len(args) : 4] if kwargs else ()
    return *args, *(kwargs[name] for name in names)


def _forward_of_experts(module: Any, *args: Any, **kwargs: Any) -> Tensor:
    recipe = untraced(_decide, module)
    if not isinstance(recipe, str):
        return recipe.run(module, recipe.parameters(module), (), *_in_order(module, args, kwargs))  # type: ignore[arg-type]
    if not is_chosen_by_name(module):
        return type(module).forward(module, *args, **kwargs)
    from transformers.integrations.moe import grouped_mm_experts_forward

    return grouped_mm_experts_forward(module, *args, **kwargs)


# PEFT's wrappers around them


def _leads_to_us(module: nn.Module) -> bool:
    """Whether these experts have our `forward`, as their own or as their back end."""
    if expert_adapters.swap_under_placement(module) is forward:
        return True
    if not is_chosen_by_name(module) or not is_defined_in(type(module).forward, _HOME, "forward"):
        return False
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    return ALL_EXPERTS_FUNCTIONS.get("liger") is forward


def _adapted(nest: list[Any], device: torch.device) -> tuple[known_experts.Recipe, tuple[Adapter, ...]] | str:
    if reason := expert_adapters.why_called(nest[1:], forward):
        return reason
    if not _leads_to_us(nest[-1]):
        return "its experts do not run on our op"
    if isinstance(recipe := recipe_of(nest[-1]), str):
        return recipe
    adapters = expert_adapters.describe(nest, recipe, device)
    return adapters if isinstance(adapters, str) else (recipe, adapters)


def _decide_for_wrapper(wrapper: nn.Module, device: torch.device) -> Any:
    """None if PEFT's own code is to run. With no adapter in use, that only calls what it wraps."""
    nest = nest_of(wrapper)
    if not expert_adapters.names_in_use(wrapper):
        activity.record(wrapper, "experts", None)
        return None
    if isinstance(found := _adapted(nest, device), str):
        activity.record(wrapper, "experts", f"PEFT merges its adapters, because {found}")
        return None
    for module in nest:
        activity.record(module, "experts", None)
    return found


def _forward_of_wrapper(wrapper: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    """A batch that mixes adapters comes with their names, which PEFT refuses."""
    usual = len(args) > 0 and len(args) + len(kwargs) == 3 and "adapter_names" not in kwargs
    found = untraced(_decide_for_wrapper, wrapper, args[0].device) if usual else None
    if found is None:
        return type(wrapper).forward(wrapper, *args, **kwargs)
    nest, (recipe, adapters) = nest_of(wrapper), found
    parameters, low_ranks = expert_adapters.operands(nest, recipe, adapters)
    return recipe.run(nest[-1], parameters, low_ranks, *_in_order(nest[-1], args, kwargs))


def _adopt(parent: nn.Module, name: str, child: Any) -> None:
    if name == "base_layer" and is_wrapper(parent) and "forward" not in vars(parent) and child is not None:
        if known_experts.is_candidate(experts := nest_of(child)[-1]) and _leads_to_us(experts):
            swaps.put_forward(parent, forward)


@functools.cache
def _adopt_later_wrappers() -> None:
    """A wrapper has merged before it calls our experts, so it must get our `forward` when PEFT builds it."""
    nn.modules.module.register_module_module_registration_hook(_adopt)


# Blocks that send every token to every expert


def is_in_dense_block(module: nn.Module) -> bool:
    """Whether the report speaks of these experts under their block's name."""
    return _IN_DENSE_BLOCK in vars(module)


def _decide_for_block(block: nn.Module, device: torch.device | None) -> dense_experts.Recipe | str:
    found: dense_experts.Recipe | str = "its input is not one plain tensor"
    if device is not None:
        found = dense_experts.recipe_for_call(block, device, forward)
    if isinstance(found, str):
        warnings.warn(f"liger leaves this call to {type(block).__name__}: {found}", stacklevel=2)
    activity.record(block, "experts", found if isinstance(found, str) else None)
    return found


def _forward_of_block(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    inputs = (*args, *kwargs.values())
    device = inputs[0].device if len(inputs) == 1 and is_plain(inputs[0]) else None
    recipe = untraced(_decide_for_block, block, device)
    return (
        type(block).forward(block, *args, **kwargs) if isinstance(recipe, str) else recipe.run(block, *inputs)
    )


# All three


def is_candidate(module: nn.Module) -> bool:
    return known_experts.is_candidate(nest_of(module)[-1]) or dense_experts.roles_of(module) is not None


def prepare(module: nn.Module) -> Any:
    """For `apply`: a candidate's recipe, or why it is left."""
    if (roles := dense_experts.roles_of(module)) is not None:
        vars(nest_of(children_of(module)[roles.experts])[-1])[_IN_DENSE_BLOCK] = True
        return dense_experts.recipe_of(module)
    register_experts()
    return (is_wrapper(module) and expert_adapters.why_patched(module)) or recipe_of(nest_of(module)[-1])


def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    if is_wrapper(self):
        return _forward_of_wrapper(self, *args, **kwargs)
    if known_experts.is_candidate(self):
        return _forward_of_experts(self, *args, **kwargs)
    return _forward_of_block(self, *args, **kwargs)


def register_experts() -> None:
    """Make `experts_implementation="liger"` valid in transformers, for this process."""
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register("liger", forward)
    _adopt_later_wrappers()
