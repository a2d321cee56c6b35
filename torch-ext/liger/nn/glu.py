"""The gated MLPs as modules."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ..ops import checks
from ..ops.glu import projected_glu
from ..ops.tiles import tiled


class _GatedMLP(nn.Module):
    def __init__(self, config: Any, intermediate_size: int | None, activation: str) -> None:
        super().__init__()
        self.config = config
        self.activation = activation
        self.hidden_size = config.hidden_size
        self.intermediate_size = config.intermediate_size if intermediate_size is None else intermediate_size
        bias = getattr(config, "mlp_bias", False)
        self.gate_proj = nn.Linear(self.hidden_size, self.intermediate_size, bias=bias)
        self.up_proj = nn.Linear(self.hidden_size, self.intermediate_size, bias=bias)
        self.down_proj = nn.Linear(self.intermediate_size, self.hidden_size, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return projected_glu(self.gate_proj(x), self.up_proj(x), self.activation, self.down_proj)


class LigerSwiGLUMLP(_GatedMLP):
    """`down_proj(silu(gate_proj(x)) * up_proj(x))`, sized by a transformers config."""

    def __init__(self, config: Any, intermediate_size: int | None = None) -> None:
        checks.one_of("config.hidden_act", config.hidden_act, ("silu", "swish"))
        super().__init__(config, intermediate_size, "silu")


class LigerGEGLUMLP(_GatedMLP):
    """`down_proj(gelu(gate_proj(x)) * up_proj(x))`, sized by a transformers config.

    The GELU is the exact one if the config names "gelu", and the tanh approximation otherwise.
    """

    def __init__(self, config: Any) -> None:
        named = getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", None)
        super().__init__(config, None, "gelu" if named == "gelu" else "gelu_tanh")


class _Tiled(nn.Module):
    def __init__(self, config: Any, num_shards: int | None = None) -> None:
        super().__init__(config)
        if num_shards is not None:
            checks.number("num_shards", checks.integer("num_shards", num_shards), 1)
        self.num_shards = num_shards

    def forward(self, x: Tensor) -> Tensor:
        return tiled(_GatedMLP.forward, self, x, self.num_shards)


class LigerTiledSwiGLUMLP(_Tiled, LigerSwiGLUMLP):
    """`LigerSwiGLUMLP` over `num_shards` tiles of the sequence: by default up to 8, by its length.

    It keeps only its input, and recomputes each tile in backward.
    """


class LigerTiledGEGLUMLP(_Tiled, LigerGEGLUMLP):
    """`LigerGEGLUMLP`, tiled as `LigerTiledSwiGLUMLP` is."""
