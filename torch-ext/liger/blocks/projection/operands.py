"""Turns a group's flat list of tensors into the operands of its GEMMs, in the stock modules' dtypes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops.dequantize.op import dequantize
from ...ops.dequantize.reference import Scales
from ...ops.low_rank import op as low_rank
from ...ops.low_rank.reference import DROPOUT_LEVELS
from .description import Adapter, Group, Projection


class GroupMember(NamedTuple):
    """One projection's entries of a list that has an entry for each of the group's tensors.

    That list may hold the tensors, whether they need gradients, or their gradient buffers. A tensor that the
    projection does not have is None.
    """

    projection: Projection
    weight: Any
    scales: list[Any]
    bias: Any
    a: Any
    b: Any
    adapter_bias: Any


def members_of(group: Group, entries: Sequence[Any]) -> list[GroupMember]:
    """Splits a list that has an entry for each of the group's tensors."""
    members, start = [], 0
    for projection in group.projections:
        own = list(entries[start : start + projection.tensor_count])
        start += projection.tensor_count
        scales, rest = own[1 : 1 + projection.scale_count], own[1 + projection.scale_count :]
        bias, a, b, adapter_bias = [*([] if projection.bias else [None]), *rest, None, None, None][:4]
        members.append(GroupMember(projection, own[0], scales, bias, a, b, adapter_bias))
    return members


def trains_weight(needs: GroupMember) -> bool:
    """Whether dW is needed, given a member's flags. A 4-bit weight never gets a gradient."""
    return bool(needs.weight) and needs.projection.quantization is None


def unpack_optional(tensors: Sequence[Tensor], *masks: Sequence[bool]) -> list[list[Tensor | None]]:
    """Returns a list for each mask, with the next of `tensors` for each True and None for each False.

    That restores lists that were concatenated without their Nones.
    """
    lists, taken = [], 0
    for mask in masks:
        entries: list[Tensor | None] = []
        for is_present in mask:
            entries.append(tensors[taken] if is_present else None)
            taken += 1 if is_present else 0
        lists.append(entries)
    return lists


# Dtypes


def in_dtype(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """`tensor.to(dtype)`, but with no call of `to` if `dtype` is None or is the tensor's already.

    Compiled by torch 2.11, an `autograd.Function` loses the gradient of an output that a no-op `to` returned.
    """
    return tensor if dtype is None or tensor.dtype == dtype else tensor.to(dtype)


def gemm_dtype(group: Group, projection: Projection, operand: Tensor) -> torch.dtype:
    """The dtype in which the weight is multiplied with `operand`, which is x or dy."""
    return group.autocast or projection.dtype or operand.dtype


def output_dtype(group: Group, projection: Projection, x: Tensor) -> torch.dtype:
    """The dtype that the stock module returns."""
    if projection.quantization is None:
        return group.autocast or x.dtype
    # bitsandbytes returns the dtype of x. PEFT adds the adapter's term to that, and casts the term first
    # unless autocast is on. It checks only CUDA's autocast.
    if group.autocast is not None and projection.adapter is not None and x.is_cuda:
        return torch.promote_types(x.dtype, group.autocast)
    return x.dtype


def autocast_copies_weight(group: Group, projection: Projection) -> bool:
    """Whether the weight is cast. Forward then saves that copy for backward, as the stock module does."""
    return (
        projection.quantization is None and group.autocast is not None and projection.dtype != group.autocast
    )


# Operands


def weight_of(member: GroupMember, cast: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The matrix for the GEMM: the weight, autocast's `cast` of it, or a 4-bit one dequantised to `dtype`."""
    projection = member.projection
    if projection.quantization is None:
        return member.weight if cast is None else cast
    shape = [projection.out_features, projection.in_features]
    return dequantize(member.weight, Scales(*member.scales), projection.quantization.block_size, shape, dtype)


def bias_of(member: GroupMember, dtype: torch.dtype) -> Tensor | None:
    """The sum of the projection's bias and its adapter's scaled bias, or None if it has neither."""
    bias, adapter = member.bias, member.projection.adapter
    if adapter is not None and adapter.bias:
        scaled = member.adapter_bias * adapter.scale
        bias = scaled if bias is None else bias + scaled
    return None if bias is None else in_dtype(bias, dtype)


def new_seed(device: torch.device) -> Tensor:
    """A dropout seed from PyTorch's generator. It stays on the device, so a CUDA graph draws a new one."""
    return torch.randint(1 << 62, (1,), device=device)


def adapters_of(group: Group, seed: Tensor | None, salt: int) -> low_rank.Adapters:
    """The scales and the dropout of the group's adapters, in the form that `ops/low_rank/` takes."""
    factors, thresholds = [], []
    for projection in group.projections:
        adapter = projection.adapter or Adapter(0, 0.0)
        if projection.has_dropout and seed is None:
            raise ValueError("seed is None, expected one from new_seed: an adapter has dropout")
        factors.append(adapter.scale / (1 - adapter.dropout) if adapter.dropout < 1 else 0.0)
        thresholds.append(int(adapter.dropout * DROPOUT_LEVELS + 0.5))
    # A Philox stream for each member. All are multiples of 16, so that Triton compiles one kernel for them.
    streams = [16 * (salt % 65536 * 1024 + member) for member in range(len(factors))]
    return low_rank.Adapters(group.autocast, factors, seed, streams, thresholds)
