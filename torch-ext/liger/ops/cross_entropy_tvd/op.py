"""Cross entropy with the total variation distance: the ops, the autograd function and the public function."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core import checks
from ...core.autograd import dense_like, first_derivative_only, function_inputs
from ...core.dispatch import backend
from ...core.registry import kernel_op, op
from ...core.tensors import wide_dtype
from ..logits.labels import classify_labels, flat_labels


class _ForwardOutputs(NamedTuple):
    losses: Tensor  # (2, tokens): the cross entropy and the distance
    summary: Tensor  # (tokens, 7): see `reference.py`
    factors: Tensor  # of each token's gradient: 1, or 0 if it is ignored, or NaN if its label is invalid
    labels: Tensor  # -1 for an ignored token


def _allocate(student: Tensor, teacher: Tensor, target: Tensor, ignore_index: int) -> _ForwardOutputs:
    tokens, dtype = target.shape[0], wide_dtype(student.dtype)
    losses, summary, factors = (
        student.new_empty(shape, dtype=dtype) for shape in ((2, tokens), (tokens, 7), (tokens,))
    )
    return _ForwardOutputs(losses, summary, factors, target.new_empty(tokens))


@op("cross_entropy_tvd_forward", _allocate)
def _forward(student: Tensor, teacher: Tensor, target: Tensor, ignore_index: int) -> _ForwardOutputs:
    losses, summary, factors, _ = _allocate(student, teacher, target, ignore_index)
    labels, counted, invalid = classify_labels(target, student.shape[-1], ignore_index)
    labels = torch.where(counted, labels, -1)
    backend("cross_entropy_tvd", student).forward(student, teacher, labels, losses, summary)
    factors.copy_(counted).masked_fill_(invalid, math.nan)
    return _ForwardOutputs(torch.where(counted, losses * factors, 0), summary, factors, labels)


@kernel_op("cross_entropy_tvd", "backward")
def _backward(student: Tensor, teacher: Tensor, labels: Tensor, summary: Tensor, upstream: Tensor) -> Tensor:
    return dense_like(student)


class _CrossEntropyTVD(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, student: Tensor, teacher: Tensor, target: Tensor, ignore_index: int) -> Tensor:
        losses, summary, factors, labels = _forward(student, teacher, target, ignore_index)
        ctx.save_for_backward(student, teacher, labels, summary, factors)
        return losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        first_derivative_only("cross_entropy_tvd")
        *tensors, factors = ctx.saved_tensors
        return _backward(*tensors, upstream * factors), None, None, None


def cross_entropy_tvd(
    logits: Tensor, teacher_logits: Tensor, target: Tensor, *, ignore_index: int = -100
) -> tuple[Tensor, Tensor]:
    """Each token's cross entropy, and the total variation distance of its softmax from the teacher's.

    Both are in fp32, and 0 for an ignored token. The teacher is frozen.
    """
    checks.logits(logits)
    checks.floating("teacher_logits", teacher_logits, ("logits", logits))
    checks.shape("teacher_logits", teacher_logits, logits.shape, "the shape of logits")
    if teacher_logits.requires_grad:
        raise RuntimeError("teacher_logits requires a gradient, but the teacher is frozen: detach it")
    target = flat_labels("target", target, "logits", logits)
    losses = _CrossEntropyTVD.apply(
        *function_inputs(logits, teacher_logits), target, checks.integer("ignore_index", ignore_index)
    )
    return losses[0].reshape(logits.shape[:-1]).clone(), losses[1].reshape(logits.shape[:-1]).clone()
