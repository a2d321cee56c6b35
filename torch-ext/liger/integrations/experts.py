"""Our `forward` for mixture-of-experts layers. It decides in each call whether our op may run.

It is registered as the back end "liger" of transformers' `ExpertsInterface`. `apply` also swaps it into three
kinds of module:

- the experts behind that interface;
- PEFT's wrappers around them, whose adapters `expert_adapters.py` reads;
- a dense block, which sends every token to every expert, and which `dense_experts.py` runs sparsely.
"""

from __future__ import annotations

import functools
import inspect
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core import activity
from ..core.modules import is_defined_in, is_plain_tensor
from ..core.torch_private import children_of, untraced
from ..recognition import experts as experts_recognition
from ..recognition.experts import ExpertsRecipe
from . import dense_experts, expert_adapters, swaps
from .expert_adapters import ExpertAdapter, is_wrapper, wrapper_chain
from .transformers_private import experts_back_end

_MOE_MODULE = "transformers.integrations.moe"
#: The back ends that we may replace: transformers' defaults, and ours. Any other one is the user's choice.
_REPLACEABLE = (None, "eager", "auto", "batched_mm", "grouped_mm", "liger")
_IN_DENSE_BLOCK = "_liger_in_dense_block"
_MERGED = "PEFT adds its adapters to the whole weights in each call, before our kernels run"

# The experts behind the interface


def is_chosen_by_name(module: nn.Module) -> bool:
    """Whether the model's config selects our back end, with `experts_implementation="liger"`."""
    return experts_recognition.is_candidate(module) and experts_back_end(module) == "liger"


def recipe_of(module: nn.Module) -> ExpertsRecipe | str:
    """The experts' recipe, or why our `forward` may not replace the class's."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    chosen = experts_back_end(module)
    if chosen != "liger":
        if not is_defined_in(type(module).forward, _MOE_MODULE, "forward"):
            return "its forward does more than call a back end"
        function = ALL_EXPERTS_FUNCTIONS.get(chosen)
        if chosen not in _REPLACEABLE or not (
            function is None or is_defined_in(function, _MOE_MODULE, f"{chosen}_experts_forward")
        ):
            return f"its back end is {chosen!r}" + " and has been replaced" * (chosen in _REPLACEABLE)
    # PEFT's parametrization gives the module a new class in each call, so a probe's verdict would not last.
    return experts_recognition.recipe_of(module, probes=not expert_adapters.is_merging(module))


def _decide_for_experts(module: nn.Module) -> ExpertsRecipe | str:
    """The recipe for this call, or why the model's own code runs. It warns, and tells the report."""
    found = recipe_of(module)
    if not isinstance(found, str) and isinstance(reason := found.parameters(module), str):
        found = reason
    reason_reported = found if isinstance(found, str) else None
    if reason_reported is None and expert_adapters.is_merging(module):
        reason_reported = _MERGED
        warnings.warn(
            f"liger: {_MERGED}, which is slow. Call liger.apply(model); if you have, liger.report says why.",
            stacklevel=2,
        )
    elif (
        reason_reported is not None and experts_back_end(module) in _REPLACEABLE
    ):  # no warning about the user's choice
        warnings.warn(f"liger leaves this call to {type(module).__name__}: {found}", stacklevel=2)
    activity.record(module, "experts", reason_reported)
    return found


def _positional_inputs(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """The tokens, their experts' indices and their weights, whatever the module's class calls them."""
    names = list(inspect.signature(type(module).forward).parameters)[1 + len(args) : 4] if kwargs else ()
    return *args, *(kwargs[name] for name in names)


def _forward_of_experts(module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    recipe = untraced(_decide_for_experts, module)
    if not isinstance(recipe, str):
        return recipe.run(module, recipe.parameters(module), (), *_positional_inputs(module, args, kwargs))  # type: ignore[arg-type]
    if not is_chosen_by_name(module):
        return type(module).forward(module, *args, **kwargs)
    from transformers.integrations.moe import grouped_mm_experts_forward

    return grouped_mm_experts_forward(module, *args, **kwargs)


# PEFT's wrappers around them


def _runs_our_forward(module: nn.Module) -> bool:
    """Whether these experts run our `forward`, as a swap or as their back end."""
    if expert_adapters.swap_under_placement(module) is forward:
        return True
    if not is_chosen_by_name(module) or not is_defined_in(type(module).forward, _MOE_MODULE, "forward"):
        return False
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    return ALL_EXPERTS_FUNCTIONS.get("liger") is forward


class _AdaptedExperts(NamedTuple):
    recipe: ExpertsRecipe
    adapters: tuple[ExpertAdapter, ...]


def _describe_adapted(chain: list[nn.Module], device: torch.device) -> _AdaptedExperts | str:
    if reason := expert_adapters.why_calls_are_needed(chain[1:], forward):
        return reason
    if not _runs_our_forward(chain[-1]):
        return "its experts do not run on our op"
    if isinstance(recipe := recipe_of(chain[-1]), str):
        return recipe
    adapters = expert_adapters.describe(chain, recipe, device)
    return adapters if isinstance(adapters, str) else _AdaptedExperts(recipe, adapters)


def _decide_for_wrapper(wrapper: nn.Module, device: torch.device) -> _AdaptedExperts | None:
    """What our op needs for this call; or None if PEFT's own code is to run.

    With no adapter in use, PEFT's code only calls the module that it wraps, so that is no loss.
    """
    chain = wrapper_chain(wrapper)
    if not expert_adapters.names_in_use(wrapper):
        activity.record(wrapper, "experts", None)
        return None
    if isinstance(found := _describe_adapted(chain, device), str):
        activity.record(wrapper, "experts", f"PEFT merges its adapters, because {found}")
        return None
    for module in chain:
        activity.record(module, "experts", None)
    return found


def _forward_of_wrapper(wrapper: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    # A batch that mixes adapters comes with `adapter_names`. PEFT's own code has to see that, and refuses it.
    usual = len(args) > 0 and len(args) + len(kwargs) == 3 and "adapter_names" not in kwargs
    found = untraced(_decide_for_wrapper, wrapper, args[0].device) if usual else None
    if found is None:
        return type(wrapper).forward(wrapper, *args, **kwargs)
    chain, (recipe, adapters) = wrapper_chain(wrapper), found
    parameters, low_ranks = expert_adapters.operands(chain, recipe, adapters)
    return recipe.run(chain[-1], parameters, low_ranks, *_positional_inputs(chain[-1], args, kwargs))


def _swap_new_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A module registration hook: gives our `forward` to a wrapper that PEFT puts around our experts."""
    if name == "base_layer" and is_wrapper(parent) and "forward" not in vars(parent) and child is not None:
        if experts_recognition.is_candidate(experts := wrapper_chain(child)[-1]) and _runs_our_forward(
            experts
        ):
            swaps.put_forward(parent, forward)


@functools.cache
def _swap_future_wrappers() -> None:
    """Install that hook, once for the process.

    A wrapper merges its adapters before it calls the experts, so swapping the experts alone would be too
    late.
    """
    nn.modules.module.register_module_module_registration_hook(_swap_new_wrapper)


# Blocks that send every token to every expert


def is_in_dense_block(module: nn.Module) -> bool:
    """Whether these experts belong to a dense block, under whose name the report lists them."""
    return _IN_DENSE_BLOCK in vars(module)


def _decide_for_block(block: nn.Module, device: torch.device | None) -> dense_experts.SparseRun | str:
    found: dense_experts.SparseRun | str = "its input is not one plain tensor"
    if device is not None:
        found = dense_experts.recipe_for_call(block, device, forward)
    if isinstance(found, str):
        warnings.warn(f"liger leaves this call to {type(block).__name__}: {found}", stacklevel=2)
    activity.record(block, "experts", found if isinstance(found, str) else None)
    return found


def _forward_of_block(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    inputs = (*args, *kwargs.values())
    device = inputs[0].device if len(inputs) == 1 and is_plain_tensor(inputs[0]) else None
    recipe = untraced(_decide_for_block, block, device)
    return (
        type(block).forward(block, *args, **kwargs) if isinstance(recipe, str) else recipe.run(block, *inputs)
    )


# The entry points, for all three kinds of module


def is_candidate(module: nn.Module) -> bool:
    return (
        experts_recognition.is_candidate(wrapper_chain(module)[-1])
        or dense_experts.roles_of(module) is not None
    )


def prepare(module: nn.Module) -> ExpertsRecipe | dense_experts.SparseRun | str:
    """For `apply`: register our back end if need be, and return a candidate's recipe or why it is left."""
    if (roles := dense_experts.roles_of(module)) is not None:
        vars(wrapper_chain(children_of(module)[roles.experts])[-1])[_IN_DENSE_BLOCK] = True
        return dense_experts.recipe_of(module)
    register_experts()
    return (is_wrapper(module) and expert_adapters.why_patched(module)) or recipe_of(
        wrapper_chain(module)[-1]
    )


def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if is_wrapper(self):
        return _forward_of_wrapper(self, *args, **kwargs)
    if experts_recognition.is_candidate(self):
        return _forward_of_experts(self, *args, **kwargs)
    return _forward_of_block(self, *args, **kwargs)


def register_experts() -> None:
    """Make `experts_implementation="liger"` valid in transformers, for this process."""
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register("liger", forward)
    _swap_future_wrappers()
