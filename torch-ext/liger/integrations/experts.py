"""Our experts as a back end of transformers' `ExpertsInterface`."""

from __future__ import annotations

import inspect
import warnings
from typing import Any

import torch
from torch import Tensor

from ..recognition import experts as known_experts
from ..recognition.verdict import verdict
from .swaps import foreign_forward

#: transformers' own ways to the same result. Any other back end was the user's choice.
_REPLACEABLE = (None, "eager", "auto", "batched_mm", "grouped_mm", "liger")


def reason_to_leave(module: Any) -> str | None:
    """Why `apply` may not put our `forward` in the place of the class's."""
    if getattr(type(module).forward, "__globals__", {}).get("__name__") != "transformers.integrations.moe":
        return "its forward does more than call a back end"
    chosen = module.config._experts_implementation
    return None if chosen in _REPLACEABLE else f"its back end is {chosen!r}"


def _parameters(module: Any, recipe: Any) -> list[Any] | str:
    changed = "_apply_gate" in vars(module) or any(
        foreign_forward(getattr(module, name)) for name, _ in recipe.skipped
    )
    return "its gate has been replaced" if changed and recipe.activation else recipe.parameters(module)


def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
    """The back end, which `apply` also gives to single modules as their `forward`."""
    chosen, recipe, stock = (
        self.config._experts_implementation,
        verdict(self, known_experts.recognise),
        type(self).forward,
    )
    if chosen in _REPLACEABLE and not isinstance(recipe, str):
        parameters = _parameters(self, recipe)
        if not isinstance(parameters, str):
            names = list(inspect.signature(stock).parameters)[1 + len(args) : 4] if kwargs else ()
            return recipe.run(self, parameters, *args, *(kwargs[name] for name in names))
        if not torch.compiler.is_compiling():
            warnings.warn(f"liger leaves this call to {type(self).__name__}: {parameters}", stacklevel=2)
    if chosen != "liger":
        return stock(self, *args, **kwargs)
    from transformers.integrations.moe import grouped_mm_experts_forward

    return grouped_mm_experts_forward(self, *args, **kwargs)


def register_experts() -> None:
    """Make `experts_implementation="liger"` valid in transformers, for this process."""
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register("liger", forward)
