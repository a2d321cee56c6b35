"""liger-kernel's modules and rotary functions for single families, where ours have other signatures."""

from __future__ import annotations

import copy
from typing import Any

from torch import Tensor

from ... import nn
from ...functional import rope


class LigerRMSNormForGemma3(nn.LigerRMSNorm):
    def __init__(
        self, dim: int, eps: float = 1e-6, offset: float = 1.0, casting_mode: str = "gemma",
        init_fn: str = "zeros", in_place: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(dim, eps, offset, casting_mode, init_fn, in_place)


class LigerGEGLUMLPForGemma4(nn.LigerGEGLUMLP):
    """With `use_double_wide_mlp`, the last layers, which share a KV cache, get an MLP twice as wide."""

    def __init__(self, config: Any, layer_idx: int | None = None) -> None:
        sized = copy.copy(config)
        if layer_idx is not None and getattr(config, "use_double_wide_mlp", False):
            if config.num_hidden_layers - layer_idx <= getattr(config, "num_kv_shared_layers", 0):
                sized.intermediate_size *= 2
        super().__init__(sized)
        self.config = config


class LigerHunyuanV1SwiGLUMLP(nn.LigerSwiGLUMLP):
    def __init__(self, config: Any, layer_idx: int | None = None, is_shared_mlp: bool = False) -> None:
        super().__init__(config)
        self.layer_idx = layer_idx


def liger_rotary_pos_emb_gpt_oss(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`cos` and `sin` are half as wide as a head: they hold one angle for each pair of features."""
    return nn.liger_rotary_pos_emb(q, k, cos, sin, rotary_dim=q.shape[-1])


def liger_rotary_pos_emb_vision(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`q` and `k` are (tokens, heads, features). They are rotated in fp32."""
    rotated = rope(q, k, cos.float(), sin.float(), unsqueeze_dim=-2)
    return rotated[0].to(q.dtype), rotated[1].to(k.dtype)
