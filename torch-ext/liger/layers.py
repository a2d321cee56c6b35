"""Stateless layers for `kernels.kernelize`, which binds their `forward` to a model's own modules.

One layer name can hide different mathematics, so a layer first confirms what the `forward` that it
replaces computes. If that is not ours, it warns once and keeps calling that `forward`.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from .core.torch_private import untraced
from .nn.causal_loss import LigerForCausalLMLoss
from .ops.rope.op import rope
from .recognition import causal_loss as known_loss
from .recognition import gated_norm as known_gated_norm
from .recognition import glu as known_glu
from .recognition import norm as known_norm
from .recognition import rope as known_rope
from .recognition.verdict import noted

__all__ = [
    "LigerForCausalLMLoss",
    "LigerForCausalLMLossLayer",
    "LigerGEGLUMLP",
    "LigerLayerNorm",
    "LigerLinear",
    "LigerRMSNorm",
    "LigerRMSNormGated",
    "LigerSwiGLUMLP",
    "LigerTiledGEGLUMLP",
    "LigerTiledSwiGLUMLP",
    "liger_rotary_pos_emb",
    "liger_rotary_pos_emb_layer",
]


# `kernels` turns a tagged function into a module whose forward looks `self` up among the active
# replacements. Under compile it finds this layer again, unless `self` is some other object.
_UNREPLACED = nn.Module()


def _stock(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call the `forward` that a layer replaced."""
    return type(module).forward(_UNREPLACED if type(module).__name__ == "Func" else module, *args, **kwargs)


class _Layer(nn.Module):
    can_torch_compile = True
    has_backward = True


class _Norm(_Layer):
    def forward(self, hidden_states: Tensor) -> Tensor:
        return known_norm.forward(self, hidden_states)


class LigerRMSNorm(_Norm):
    """For `RMSNorm` and `RMSNormZeroCentered`."""


class LigerLayerNorm(_Norm):
    """For `LayerNorm`, with or without a weight and a bias."""


class LigerRMSNormGated(_Layer):
    """For `RMSNormGated`, with a SiLU gate before or after the norm."""

    def forward(self, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
        return known_gated_norm.forward(self, hidden_states, gate)


class LigerLinear(_Layer):
    """Keeps the module's own `forward`. A projection holds only its input, so tiles would save nothing."""

    def forward(self, input: Tensor) -> Tensor:
        return _stock(self, input)


class _GatedMLP(_Layer):
    def forward(self, x: Tensor) -> Tensor:
        return known_glu.forward(self, x)


class LigerSwiGLUMLP(_GatedMLP):
    """For `SwiGLUMLP`. The projections are called as modules, so adapters and hooks still run."""


class LigerGEGLUMLP(_GatedMLP):
    """For `GeGLUMLP`, exact or with tanh, as the module's own activation is."""


class _TiledMLP(_Layer):
    def forward(self, x: Tensor) -> Tensor:
        return known_glu.tiled_forward(self, x)


class LigerTiledSwiGLUMLP(_TiledMLP):
    """`LigerSwiGLUMLP` over tiles of the sequence. It keeps only its input, and recomputes in backward."""


class LigerTiledGEGLUMLP(_TiledMLP):
    """`LigerGEGLUMLP`, tiled in the same way."""


def liger_rotary_pos_emb(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    """Llama's `apply_rotary_pos_emb`. A function cannot see what it replaces; the layer can."""
    if cos.shape[-1] != q.shape[-1]:
        raise ValueError(
            f"cos has {cos.shape[-1]} columns but q has {q.shape[-1]}, which is either a partial rotation "
            "or a table of pairs. Use the layer liger_rotary_pos_emb_layer, which finds out."
        )
    return rope(q, k, cos, sin, unsqueeze_dim=unsqueeze_dim)


# `kernels.FuncRepository` reads this flag from a function.
for _function in (liger_rotary_pos_emb, LigerForCausalLMLoss):
    vars(_function)["can_torch_compile"] = True


class liger_rotary_pos_emb_layer(_Layer):
    """For `rotary_pos_emb`, in any layout. Without `unsqueeze_dim`, the replaced function's default holds."""

    def forward(
        self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int | None = None
    ) -> tuple[Tensor, Tensor]:
        recipe = untraced(noted, self, known_rope.recipe_of, known_rope.op_of)
        arguments = (q, k, cos, sin) if unsqueeze_dim is None else (q, k, cos, sin, unsqueeze_dim)
        if isinstance(recipe, str) or not recipe.serves(*arguments):
            return _stock(self, *arguments)
        return recipe.run(*arguments)


class LigerForCausalLMLossLayer(_Layer):
    """For `ForCausalLMLoss`, in a model that hands its loss the head and not only the logits."""

    def forward(
        self,
        logits: Tensor | None,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        hidden_states: Tensor | None = None,
        lm_head_weight: Tensor | None = None,
        lm_head_bias: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        arguments = (logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels)
        head = (hidden_states, lm_head_weight, lm_head_bias)
        if isinstance(untraced(noted, self, known_loss.recipe_of, known_loss.op_of), str):
            return _stock(self, *arguments, *head, **kwargs)
        return LigerForCausalLMLoss(*arguments, *head, **kwargs)
