"""The embedding lookup: its checks and its autograd function."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from ...core import checks
from ...core.autograd import first_derivative_only, function_inputs
from ...core.registry import kernel_op
from ..logits.labels import to_device_of
from .reference import NO_PADDING


@kernel_op("embedding", "forward")
def _forward(weight: Tensor, indices: Tensor) -> Tensor:
    return weight.new_empty((*indices.shape, weight.shape[1]))


@kernel_op("embedding", "backward")
def _backward(dy: Tensor, indices: Tensor, n_rows: int, padding_idx: int) -> Tensor:
    return dy.new_empty((n_rows, dy.shape[-1]))


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, indices: Tensor, padding_idx: int) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.n_rows, ctx.padding_idx = weight.shape[0], padding_idx
        return _forward(weight, indices)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        first_derivative_only("embedding")
        return _backward(dy, *ctx.saved_tensors, ctx.n_rows, ctx.padding_idx), None, None


def embedding(indices: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` at `indices`, as in `F.embedding`. The row at `padding_idx` gets no gradient.

    An index outside the table raises on the CPU. On a GPU, where that would take a host sync, it gives NaN.
    """
    checks.floating("weight", weight)
    checks.integral("indices", indices)
    if weight.dim() != 2:
        raise ValueError(f"weight has shape {tuple(weight.shape)}, expected (rows, features)")
    n_rows = weight.shape[0]
    padding_idx = None if padding_idx is None else operator.index(padding_idx)  # a NumPy integer too
    if padding_idx is not None and not -n_rows <= padding_idx < n_rows:
        raise ValueError(f"padding_idx is {padding_idx}, expected a row from {-n_rows} to {n_rows - 1}")
    indices = to_device_of(weight, indices if indices.dtype == torch.int32 else indices.long())
    padding_row = NO_PADDING if padding_idx is None else padding_idx % n_rows
    return _Embedding.apply(*function_inputs(weight, indices), padding_row)
