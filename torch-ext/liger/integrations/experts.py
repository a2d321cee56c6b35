"""Our experts as a back end of transformers' `ExpertsInterface`."""

from __future__ import annotations

import inspect
import warnings
from typing import Any

from torch import Tensor

from ..core import activity
from ..core.modules import is_defined_in
from ..core.torch_private import untraced
from ..recognition import experts as known_experts
from .transformers_private import experts_back_end

_HOME = "transformers.integrations.moe"
#: transformers' own ways to the same result. Any other back end was the user's choice.
_REPLACEABLE = (None, "eager", "auto", "batched_mm", "grouped_mm", "liger")


def is_chosen_by_name(module: Any) -> bool:
    return experts_back_end(module) == "liger"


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
    return known_experts.recipe_of(module)


def _decide(module: Any) -> known_experts.Recipe | str:
    found = recipe_of(module)
    if not isinstance(found, str) and isinstance(reason := found.parameters(module), str):
        found = reason
    if isinstance(found, str) and experts_back_end(module) in _REPLACEABLE:  # another one is a choice
        warnings.warn(f"liger leaves this call to {type(module).__name__}: {found}", stacklevel=2)
    activity.record(module, "experts", found if isinstance(found, str) else None)
    return found


def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
    """The back end, which `apply` also gives to single modules as their `forward`."""
    recipe, stock = untraced(_decide, self), type(self).forward
    if not isinstance(recipe, str):
        names = list(inspect.signature(stock).parameters)[1 + len(args) : 4] if kwargs else ()
        return recipe.run(self, recipe.parameters(self), *args, *(kwargs[name] for name in names))  # type: ignore[arg-type]
    if not is_chosen_by_name(self):
        return stock(self, *args, **kwargs)
    from transformers.integrations.moe import grouped_mm_experts_forward

    return grouped_mm_experts_forward(self, *args, **kwargs)


def register_experts() -> None:
    """Make `experts_implementation="liger"` valid in transformers, for this process."""
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register("liger", forward)
