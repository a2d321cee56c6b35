"""Deferred calls of a head with LoRA, a 4-bit weight, or PEFT's trainable tokens.

Each is expressed as logits = x Wᵀ + bias + S Bᵀ, which the fused ops take without merging the weight.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...blocks.projection import Projection, describe_linear, why_must_be_called
from ...core.autograd import autocast_dtype
from ...core.modules import is_defined_in
from ...core.torch_private import children_of
from ...ops.dequantize.op import dequantize
from ...ops.dequantize.reference import Scales
from .. import projections
from .call import HeadCall
from .saved_operands import HeadTensors, SavedOperands

#: Where PEFT defines its layer for trainable tokens, and the wrapper around that layer.
_TOKENS_MODULE, _WRAPPERS_MODULE = "peft.tuners.trainable_tokens.layer", "peft.utils.other"
#: Beyond this many trainable rows, their one-hot matrix costs more than PEFT's merged weight.
_MAX_TRAINABLE_ROWS = 512


def is_adapted(head: nn.Module) -> bool:
    """Whether the head is a layer of PEFT's or bitsandbytes'."""
    return type(head).__module__.startswith(("peft.", "bitsandbytes."))


def _token_layer(head: nn.Module) -> Any:
    """PEFT's layer for `trainable_token_indices`, or None."""
    layer = children_of(head).get("token_adapter", head)
    return layer if type(layer).__module__ == _TOKENS_MODULE else None


def _describe(head: nn.Module) -> Projection | str:
    """The projection that the head computes, less any trainable tokens; or why it must be called as it is."""
    layer = _token_layer(head)
    if layer is None:
        return projections.describe(head)
    reason = projections.why_unknown("peft") or why_must_be_called(layer, _TOKENS_MODULE)
    if reason := reason or (None if head is layer else why_must_be_called(head, _WRAPPERS_MODULE)):
        return reason
    if not is_defined_in(type(layer).forward_adapters, _TOKENS_MODULE, "forward_adapters"):
        return "has a patched forward_adapters"
    if layer.merged and layer.disable_adapters:
        return "unmerges its adapters in its next call"
    if len(layer.active_adapters) > 1:
        return "has several active adapters"
    return describe_linear(layer.base_layer)


def why_not_served(head: nn.Module) -> str | None:
    """Why `AdaptedHeadCall` cannot stand in for this adapted head, or None."""
    found, kind = _describe(head), type(head)
    if found == f"is a {kind.__name__}, not a Linear":  # most of PEFT's layers are called `Linear`
        return f"its head is a {kind.__module__}.{kind.__name__}, which liger does not serve"
    return f"its head {found}" if isinstance(found, str) else None


def _trainable_token_operands(hidden: Tensor, layer: Any) -> SavedOperands:
    """S = x (trained rows - frozen rows)ᵀ, and a one-hot B adds each column of S to its token's logit."""
    weight, bias = layer.base_layer.weight, layer.base_layer.bias
    names = [name for name in layer.active_adapters if name in layer.trainable_tokens_delta]
    if layer.disable_adapters or layer.merged or not names:
        return SavedOperands(hidden, weight, bias)
    indices = layer.token_indices[names[0]]
    if weight.requires_grad or not 0 < len(set(indices)) == len(indices) <= _MAX_TRAINABLE_ROWS:
        return SavedOperands(hidden, layer.get_merged_weights(names), bias)
    rows, dtype = torch.tensor(indices).to(weight.device), autocast_dtype(hidden) or weight.dtype
    difference = layer.trainable_tokens_delta[names[0]].to(weight).to(dtype) - weight[rows].to(dtype)
    one_hot = weight.new_zeros(len(weight), len(rows), dtype=dtype).scatter_(0, rows[None], 1)
    return SavedOperands(hidden, weight, bias, F.linear(hidden, difference), one_hot)


def _lora_operands(hidden: Tensor, head: Any, projection: Projection) -> SavedOperands:
    """S = scale · dropout(x) Aᵀ, and B is LoRA's own. A 4-bit head without an adapter has neither."""
    weight: Tensor | None
    weight, *rest = projections.tensors_of(head, projection)
    scales, rest, to_dense = rest[: projection.scale_count], rest[projection.scale_count :], None
    if projection.quantization is not None:
        shape, block = [projection.out_features, projection.in_features], projection.quantization.block_size
        weight, to_dense = None, functools.partial(dequantize, weight, Scales(*scales), block, shape)
    bias = rest.pop(0) if projection.bias else None
    if (adapter := projection.adapter) is None:
        return SavedOperands(hidden, weight, bias, dequantize=to_dense)
    a, b, *adapter_bias = rest
    if adapter_bias:
        bias = adapter.scale * adapter_bias[0] + (0 if bias is None else bias)
    x = hidden.to(a.dtype)
    s = adapter.scale * F.linear(F.dropout(x, adapter.dropout) if adapter.dropout else x, a)
    return SavedOperands(hidden, weight, bias, s, b, dequantize=to_dense)


class AdaptedHeadCall(HeadCall):
    """Computes the adapter's small GEMM at once, so that dropout draws the mask that PEFT would have."""

    intercepts_call = True

    def __init__(self, hidden: Tensor, head: nn.Module) -> None:
        projection: Any = _describe(head)
        layer = _token_layer(head)
        operands = (
            _lora_operands(hidden, head, projection)
            if layer is None
            else _trainable_token_operands(hidden, layer)
        )
        self._record(operands, projection.out_features, operands.tensors)
        self.gemm_dtype = self.autocast or projection.dtype or hidden.dtype
        if projection.quantization is not None:
            self.dtype = hidden.dtype  # bitsandbytes returns its input's dtype

    def _logits(self) -> Tensor:
        return self._on_operands(HeadTensors.logits).to(self.dtype)
