"""Our experts as a back end of transformers' `ExpertsInterface`."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from ..recognition import experts as known_experts
from ..recognition.verdict import verdict


def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The back end, which `apply` also gives to single modules as their `forward`."""
    recipe = verdict(self, known_experts.recognise)
    parameters = recipe if isinstance(recipe, str) else recipe.parameters(self)
    if not isinstance(parameters, str):
        return recipe.run(self, parameters, hidden_states, top_k_index, top_k_weights)
    if parameters is not recipe and not torch.compiler.is_compiling():
        warnings.warn(f"liger leaves this call to {type(self).__name__}: {parameters}", stacklevel=2)
    stock = type(self).forward
    if self.config._experts_implementation == "liger":
        from transformers.integrations.moe import grouped_mm_experts_forward as stock  # type: ignore[no-redef]
    return stock(self, hidden_states, top_k_index, top_k_weights)


def register_experts() -> None:
    """Make `experts_implementation="liger"` valid in transformers, for this process."""
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register("liger", forward)
