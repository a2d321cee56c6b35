"""The gated MLPs as modules."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ..blocks.mlp import projected_glu
from ..blocks.tiled import tiled
from ..core import checks


def check_silu(config: Any) -> None:
    checks.one_of("config.hidden_act", config.hidden_act, ("silu", "swish"))


def _activation_of(config: Any) -> str | None:
    return getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", None)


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
        check_silu(config)
        super().__init__(config, intermediate_size, "silu")


class LigerGEGLUMLP(_GatedMLP):
    """`down_proj(gelu(gate_proj(x)) * up_proj(x))`, sized by a transformers config.

    The GELU is the exact one if the config names "gelu", and the tanh approximation otherwise.
    """

    def __init__(self, config: Any) -> None:
        super().__init__(config, None, "gelu" if _activation_of(config) == "gelu" else "gelu_tanh")


class LigerFalconH1SwiGLUMLP(LigerSwiGLUMLP):
    """`LigerSwiGLUMLP`, with the config's `mlp_multipliers` on the gate and on the result."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.gate_multiplier, self.down_multiplier = map(float, config.mlp_multipliers)

    def forward(self, x: Tensor) -> Tensor:
        gate = self.gate_proj(x) * self.gate_multiplier
        return projected_glu(gate, self.up_proj(x), "silu", self.down_proj) * self.down_multiplier


class LigerPhi3SwiGLUMLP(nn.Module):
    """`LigerSwiGLUMLP`, with gate and up as the halves of one projection."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        check_silu(config)
        self.gate_up_proj = nn.Linear(config.hidden_size, 2 * config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return projected_glu(self.gate_up_proj(x), None, "silu", self.down_proj)


class LigerSwiGLUMLPForMuseGlimmer(_GatedMLP):
    """`LigerSwiGLUMLP` for a config that names its activation `hidden_activation`."""

    def __init__(self, config: Any) -> None:
        checks.one_of("config.hidden_activation", _activation_of(config), ("silu", "swish"))
        super().__init__(config, None, "silu")


class _Tiled(nn.Module):
    """A mixin that runs a `_GatedMLP` on one tile of the sequence at a time."""

    def __init__(self, config: Any, num_shards: int | None = None) -> None:
        super().__init__(config)
        if num_shards is not None:
            checks.number("num_shards", checks.integer("num_shards", num_shards), 1)
        self.num_shards = num_shards

    def forward(self, x: Tensor) -> Tensor:
        return tiled(_GatedMLP.forward, self, x, self.num_shards)


class LigerTiledSwiGLUMLP(_Tiled, LigerSwiGLUMLP):
    """`LigerSwiGLUMLP` over `num_shards` tiles of the sequence. The default is 1 to 8, by the length.

    Like activation checkpointing, it saves only its input, and recomputes each tile in backward.
    """


class LigerTiledGEGLUMLP(_Tiled, LigerGEGLUMLP):
    """`LigerGEGLUMLP`, tiled as `LigerTiledSwiGLUMLP` is."""
