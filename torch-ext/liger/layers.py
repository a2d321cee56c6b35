"""Stateless layers for `kernels.kernelize`, which binds their `forward` to a model's own modules.

One layer name can hide different mathematics, so a layer first confirms what the `forward` that it
replaces computes. If that is not ours, it warns once and keeps calling that `forward`.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .ops.cross_entropy import cross_entropy
from .ops.glu import glu
from .ops.labels import to_device_of
from .ops.linear_cross_entropy import linear_cross_entropy
from .ops.rope import rope
from .recognition import causal_loss as known_loss
from .recognition import glu as known_glu
from .recognition import norm as known_norm
from .recognition import rope as known_rope
from .recognition.verdict import verdict
from .reference import wide_dtype

__all__ = [
    "LigerForCausalLMLoss",
    "LigerForCausalLMLossLayer",
    "LigerGEGLUMLP",
    "LigerLayerNorm",
    "LigerRMSNorm",
    "LigerSwiGLUMLP",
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
        recipe = verdict(self, known_norm.recognise)
        return _stock(self, hidden_states) if isinstance(recipe, str) else recipe.run(self, hidden_states)


class LigerRMSNorm(_Norm):
    """For `RMSNorm` and `RMSNormZeroCentered`."""


class LigerLayerNorm(_Norm):
    """For `LayerNorm`, with or without a weight and a bias."""


class _GatedMLP(_Layer):
    gate_proj: nn.Module
    up_proj: nn.Module
    down_proj: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        recipe = verdict(self, known_glu.recognise)
        if isinstance(recipe, str) or not recipe.holds_for(self):
            return _stock(self, x)
        gate, up = self.gate_proj(x), self.up_proj(x)
        if gate.dtype != up.dtype:  # some adapters answer in fp32 under autocast
            dtype = torch.promote_types(gate.dtype, up.dtype)
            gate, up = gate.to(dtype), up.to(dtype)
        return self.down_proj(glu(gate, up, recipe.activation))


class LigerSwiGLUMLP(_GatedMLP):
    """For `SwiGLUMLP`. The projections are called as modules, so adapters and hooks still run."""


class LigerGEGLUMLP(_GatedMLP):
    """For `GeGLUMLP`, exact or with tanh, as the module's own activation is."""


def liger_rotary_pos_emb(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    """Llama's `apply_rotary_pos_emb`."""
    return rope(q, k, cos, sin, unsqueeze_dim=unsqueeze_dim)


class liger_rotary_pos_emb_layer(_Layer):
    """For `rotary_pos_emb`: whole or partial, interleaved or not, with tables of either width."""

    def forward(
        self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
    ) -> tuple[Tensor, Tensor]:
        recipe = verdict(self, known_rope.recognise)
        if isinstance(recipe, str):
            return _stock(self, q, k, cos, sin, unsqueeze_dim)
        return recipe.run(q, k, cos, sin, unsqueeze_dim)


def LigerForCausalLMLoss(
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
    """transformers' `ForCausalLMLoss`, fused with the head if that is given in place of `logits`.

    Of the keywords, which hold whatever the model was called with, it reads `logit_scale`,
    `final_logit_softcapping` and `scratch_bytes`. All three concern the fused head alone.
    """
    if shift_labels is None:
        shift_labels = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    reduction = "mean" if num_items_in_batch is None else "sum"

    if logits is not None:
        if logits.shape[-1] != vocab_size:
            raise ValueError(f"logits has {logits.shape[-1]} columns but vocab_size is {vocab_size}")
        target = shift_labels.reshape(logits.shape[:-1])
        loss = cross_entropy(logits, target, ignore_index=ignore_index, reduction=reduction)
        return loss if num_items_in_batch is None else loss / _count(num_items_in_batch, loss)

    if hidden_states is None or lm_head_weight is None:
        raise ValueError("logits is None, expected either logits, or hidden_states and lm_head_weight")
    x = hidden_states.flatten(0, -2)
    # As a token weight, the divisor is in the gradients that forward forms: none is scaled later.
    share = None if num_items_in_batch is None else (1 / _count(num_items_in_batch, x)).expand(x.shape[0])
    return linear_cross_entropy(
        x,
        lm_head_weight,
        shift_labels.reshape(-1),
        bias=lm_head_bias,
        token_weight=share,
        ignore_index=ignore_index,
        reduction=reduction,
        logit_scale=kwargs.get("logit_scale", 1.0),
        softcap=kwargs.get("final_logit_softcapping"),
        scratch_bytes=kwargs.get("scratch_bytes"),
    )


def _count(items: Tensor | int, beside: Tensor) -> Tensor:
    dtype = wide_dtype(beside.dtype)
    if isinstance(items, Tensor):
        return to_device_of(beside, items).to(dtype).reshape(())
    return beside.new_ones((), dtype=dtype) * items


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
        if isinstance(verdict(self, known_loss.recognise), str):
            return _stock(self, *arguments, *head, **kwargs)
        return LigerForCausalLMLoss(*arguments, *head, **kwargs)
