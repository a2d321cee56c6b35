"""Mixtures of experts as modules."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..blocks.mlp import projected_glu
from ..ops.experts.op import experts
from .glu import check_silu


def _first_attribute(config: object, *names: str) -> int:
    """The first of the attributes that is set: model families name the same size differently."""
    found = next((getattr(config, name) for name in names if getattr(config, name, None) is not None), None)
    if found is None:
        raise ValueError(f"config has none of {', '.join(names)}")
    return found


class LigerExperts(nn.Module):
    """`functional.experts` with SwiGLU, under transformers' parameter names and sized by its config."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        check_silu(config)
        self.num_experts = count = _first_attribute(
            config, "num_experts", "num_local_experts", "n_routed_experts"
        )
        self.intermediate_dim = inner = _first_attribute(config, "moe_intermediate_size", "intermediate_size")
        self.hidden_dim = hidden = config.hidden_size
        std = getattr(config, "initializer_range", 0.02)
        self.gate_up_proj = nn.Parameter(torch.empty(count, 2 * inner, hidden).normal_(0, std))
        self.down_proj = nn.Parameter(torch.empty(count, hidden, inner).normal_(0, std))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, index, weights = (t.flatten(0, -2) for t in (hidden_states, top_k_index, top_k_weights))
        return experts(x, index, weights, self.gate_up_proj, self.down_proj).view(hidden_states.shape)


class LigerBlockSparseTop2MLP(nn.Module):
    """A single expert's MLP, under Mixtral's parameter names: `w2(silu(w1(x)) * w3(x))`."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        check_silu(config)
        self.ffn_dim, self.hidden_dim = config.intermediate_size, config.hidden_size
        self.w1 = nn.Linear(self.hidden_dim, self.ffn_dim, bias=False)
        self.w2 = nn.Linear(self.ffn_dim, self.hidden_dim, bias=False)
        self.w3 = nn.Linear(self.hidden_dim, self.ffn_dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return projected_glu(self.w1(x), self.w3(x), "silu", self.w2)
