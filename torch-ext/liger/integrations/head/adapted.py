"""A head with LoRA, in 4 bits, or with some trainable rows, as a frozen weight and a low-rank term."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...blocks.projection import Projection, describe_linear, why_called
from ...core.autograd import autocast_dtype
from ...core.modules import is_defined_in
from ...core.torch_private import children_of
from ...ops.dequantize.op import dequantize
from ...ops.dequantize.reference import Scales
from .. import projections
from .call import HeadCall
from .operands import Head, Operands

_TOKENS, _WRAPPERS = "peft.tuners.trainable_tokens.layer", "peft.utils.other"
#: Beyond this many trainable rows, their one-hot matrix costs more than PEFT's merged weight.
_MOST_ROWS = 512


def is_adapted(head: Any) -> bool:
    return type(head).__module__.startswith(("peft.", "bitsandbytes."))


def _token_layer(head: nn.Module) -> Any:
    """PEFT's layer for `trainable_token_indices`, or None."""
    layer = children_of(head).get("token_adapter", head)
    return layer if type(layer).__module__ == _TOKENS else None


def _describe(head: Any) -> Projection | str:
    layer = _token_layer(head)
    if layer is None:
        return projections.describe(head)
    reason = projections.why_unknown("peft") or why_called(layer, _TOKENS)
    if reason := reason or (None if head is layer else why_called(head, _WRAPPERS)):
        return reason
    if not is_defined_in(type(layer).forward_adapters, _TOKENS, "forward_adapters"):
        return "has a patched forward_adapters"
    if layer.merged and layer.disable_adapters:
        return "unmerges its adapters in its next call"
    if len(layer.active_adapters) > 1:
        return "has several active adapters"
    return describe_linear(layer.base_layer)


def why_not_served(head: nn.Module) -> str | None:
    found, kind = _describe(head), type(head)
    if found == f"is a {kind.__name__}, not a Linear":  # most of PEFT's layers are called `Linear`
        return f"its head is a {kind.__module__}.{kind.__name__}, which liger does not serve"
    return f"its head {found}" if isinstance(found, str) else None


def _with_rows(hidden: Tensor, layer: Any) -> Operands:
    """The trained rows' difference to the frozen ones, which a one-hot B adds to their classes."""
    weight, bias = layer.base_layer.weight, layer.base_layer.bias
    names = [name for name in layer.active_adapters if name in layer.trainable_tokens_delta]
    if layer.disable_adapters or layer.merged or not names:
        return Operands(hidden, weight, bias)
    indices = layer.token_indices[names[0]]
    if weight.requires_grad or not 0 < len(set(indices)) == len(indices) <= _MOST_ROWS:
        return Operands(hidden, layer.get_merged_weights(names), bias)
    rows, dtype = torch.tensor(indices).to(weight.device), autocast_dtype(hidden) or weight.dtype
    difference = layer.trainable_tokens_delta[names[0]].to(weight).to(dtype) - weight[rows].to(dtype)
    one_hot = weight.new_zeros(len(weight), len(rows), dtype=dtype).scatter_(0, rows[None], 1)
    return Operands(hidden, weight, bias, F.linear(hidden, difference), one_hot)


def _with_lora(hidden: Tensor, head: Any, projection: Projection) -> Operands:
    weight: Tensor | None
    weight, *rest = projections.tensors_of(head, projection)
    scales, rest, unpack = rest[: projection.scale_count], rest[projection.scale_count :], None
    if projection.quantization is not None:
        shape, block = [projection.out_features, projection.in_features], projection.quantization.block_size
        weight, unpack = None, functools.partial(dequantize, weight, Scales(*scales), block, shape)
    bias = rest.pop(0) if projection.bias else None
    if (adapter := projection.adapter) is None:
        return Operands(hidden, weight, bias, unpack=unpack)
    a, b, *adapter_bias = rest
    if adapter_bias:
        bias = adapter.scale * adapter_bias[0] + (0 if bias is None else bias)
    x = hidden.to(a.dtype)
    s = adapter.scale * F.linear(F.dropout(x, adapter.dropout) if adapter.dropout else x, a)
    return Operands(hidden, weight, bias, s, b, unpack=unpack)


class AdaptedHeadCall(HeadCall):
    """The adapter's small product is computed at once, with the dropout mask that PEFT would have drawn."""

    intercepts = True

    def __init__(self, hidden: Tensor, head: Any) -> None:
        projection: Any = _describe(head)
        layer = _token_layer(head)
        operands = _with_lora(hidden, head, projection) if layer is None else _with_rows(hidden, layer)
        self._begin(operands, projection.out_features, operands.tensors)
        self.gemm_dtype = self.autocast or projection.dtype or hidden.dtype
        if projection.quantization is not None:
            self.dtype = hidden.dtype  # bitsandbytes answers in the input's

    def _logits(self) -> Tensor:
        return self._on_operands(Head.logits).to(self.dtype)
