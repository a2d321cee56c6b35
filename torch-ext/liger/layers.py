"""Stateless layers for `kernels.kernelize`, which binds their `forward` to a model's own modules.

So `self` is the model's module, and the loader rejects a layer class that has state or further methods. Each
layer's docstring gives the layer name that it serves.

Models use one layer name for different mathematics. So a layer first checks what the `forward` that it
replaces computes. If that is not our op, the layer warns once and falls back to that `forward`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn

from .core.torch_private import untraced
from .integrations import experts, planned_layer
from .nn.causal_loss import LigerForCausalLMLoss
from .ops.rope.op import rope
from .recognition import attention as known_attention
from .recognition import causal_loss as known_loss
from .recognition import experts as known_experts
from .recognition import formulas as known_formulas
from .recognition import gated_norm as known_gated_norm
from .recognition import glu as known_glu
from .recognition import norm as known_norm
from .recognition import rope as known_rope
from .recognition.verdict import resolve_recipe

__all__ = [
    "LigerDyT",
    "LigerExperts",
    "LigerForCausalLMLoss",
    "LigerForCausalLMLossLayer",
    "LigerGEGLUMLP",
    "LigerGroupNorm",
    "LigerLayerNorm",
    "LigerLinear",
    "LigerPlannedLayer",
    "LigerPolyNorm",
    "LigerRMSNorm",
    "LigerRMSNormGated",
    "LigerReLUSquared",
    "LigerRotaryAttention",
    "LigerSwiGLUMLP",
    "LigerTiledGEGLUMLP",
    "LigerTiledSwiGLUMLP",
    "liger_rotary_pos_emb",
    "liger_rotary_pos_emb_layer",
]


# `kernels` wraps a tagged function in a module of class `Func`, whose `forward` looks `self` up among the
# active replacements. Under `torch.compile` that would lead back to our layer, so `_stock` passes this
# module, which has no replacement, as `self`.
_UNREPLACED = nn.Module()


def _stock(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call the `forward` of the module's class, which the layer has replaced."""
    return type(module).forward(_UNREPLACED if type(module).__name__ == "Func" else module, *args, **kwargs)


_Forward = TypeVar("_Forward", bound=Callable[..., Any])


def _same_as(swap: Callable[..., Any]) -> Callable[[_Forward], _Forward]:
    """Mark a layer's `forward` as equivalent to this swap of `apply`'s, so that a plan may fuse it."""

    def mark(forward: _Forward) -> _Forward:
        vars(forward)["swap"] = swap
        return forward

    return mark


class _Layer(nn.Module):
    """The flags by which the loader learns that a layer supports `torch.compile` and training."""

    can_torch_compile = True
    has_backward = True


class _Norm(_Layer):
    @_same_as(known_norm.forward)
    def forward(self, hidden_states: Tensor) -> Tensor:
        return known_norm.forward(self, hidden_states)


class LigerRMSNorm(_Norm):
    """For `RMSNorm` and `RMSNormZeroCentered`."""


class LigerLayerNorm(_Norm):
    """For `LayerNorm`, with or without a weight and a bias."""


class LigerRMSNormGated(_Layer):
    """For `RMSNormGated`, with a SiLU gate before or after the norm."""

    @_same_as(known_gated_norm.forward)
    def forward(self, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
        return known_gated_norm.forward(self, hidden_states, gate)


class _Formula(_Layer):
    @_same_as(known_formulas.forward)
    def forward(self, x: Tensor) -> Tensor:
        return known_formulas.forward(self, x)


class LigerGroupNorm(_Formula):
    """For `GroupNorm`. It falls back to PyTorch for a channels-last input."""


class LigerPolyNorm(_Formula):
    """For `PolyNorm`."""


class LigerDyT(_Formula):
    """For `DyT`, the dynamic tanh."""


class LigerReLUSquared(_Formula):
    """For `ReLUSquared`."""


class LigerLinear(_Layer):
    """Keeps the module's own `forward`: a `Linear` saves only its input, so tiling would free nothing."""

    def forward(self, input: Tensor) -> Tensor:
        return _stock(self, input)


class _GatedMLP(_Layer):
    @_same_as(known_glu.forward)
    def forward(self, x: Tensor) -> Tensor:
        return known_glu.forward(self, x)


class LigerSwiGLUMLP(_GatedMLP):
    """For `SwiGLUMLP`. The projections are called as modules, so adapters and hooks still run."""


class LigerGEGLUMLP(_GatedMLP):
    """For `GeGLUMLP`, with the exact GELU or its tanh approximation, whichever the module uses."""


class _TiledMLP(_Layer):
    @_same_as(known_glu.tiled_forward)
    def forward(self, x: Tensor) -> Tensor:
        return known_glu.tiled_forward(self, x)


class LigerTiledSwiGLUMLP(_TiledMLP):
    """`LigerSwiGLUMLP` over tiles of the sequence. It saves only its input, and recomputes in backward."""


class LigerTiledGEGLUMLP(_TiledMLP):
    """`LigerGEGLUMLP`, tiled in the same way."""


def _why_not_experts(_: nn.Module) -> str:
    return "it does not go through transformers' ExpertsInterface"


def _experts_op(*_: Any) -> str:
    return "experts"


class LigerExperts(_Layer):
    """For `GroupedExperts`: the experts behind transformers' `ExpertsInterface`."""

    @_same_as(experts.forward)
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if not known_experts.is_candidate(self):
            untraced(resolve_recipe, self, _why_not_experts, _experts_op)
            return _stock(self, hidden_states, top_k_index, top_k_weights)
        return experts.forward(self, hidden_states, top_k_index, top_k_weights)


class LigerRotaryAttention(_Layer):
    """For `RotaryAttention`: the module's own `forward`, with our op for its rotary functions."""

    @_same_as(known_attention.forward)
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return known_attention.forward(self, *args, **kwargs)


class LigerPlannedLayer(_Layer):
    """For `PlannedLayer`: a whole decoder layer, fused with those of its children that run on our layers."""

    @_same_as(planned_layer.forward)
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return planned_layer.forward(self, *args, **kwargs)


def liger_rotary_pos_emb(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    """Llama's `apply_rotary_pos_emb`. For other layouts use the layer, which checks what it replaces."""
    if cos.shape[-1] != q.shape[-1]:
        raise ValueError(
            f"cos has {cos.shape[-1]} columns but q has {q.shape[-1]}, which is either a partial rotation "
            "or a table of pairs. Use the layer liger_rotary_pos_emb_layer, which finds out."
        )
    return rope(q, k, cos, sin, unsqueeze_dim=unsqueeze_dim)


# A function has no class attributes, so `kernels.FuncRepository` reads this flag from the function itself.
for _function in (liger_rotary_pos_emb, LigerForCausalLMLoss):
    vars(_function)["can_torch_compile"] = True


class liger_rotary_pos_emb_layer(_Layer):
    """For `rotary_pos_emb`, in any layout. Without `unsqueeze_dim`, the replaced function's default holds."""

    def forward(
        self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int | None = None
    ) -> tuple[Tensor, Tensor]:
        recipe = untraced(resolve_recipe, self, known_rope.recipe_of, known_rope.op_of)
        arguments = (q, k, cos, sin) if unsqueeze_dim is None else (q, k, cos, sin, unsqueeze_dim)
        if isinstance(recipe, str) or not recipe.serves(*arguments):
            return _stock(self, *arguments)
        return recipe.run(*arguments)


class LigerForCausalLMLossLayer(_Layer):
    """For `ForCausalLMLoss`, in a model that passes its loss the hidden states and the head's weight."""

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
        if isinstance(untraced(resolve_recipe, self, known_loss.recipe_of, known_loss.op_of), str):
            return _stock(self, *arguments, *head, **kwargs)
        return LigerForCausalLMLoss(*arguments, *head, **kwargs)
