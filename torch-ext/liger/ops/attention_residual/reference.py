"""Attention residuals (arXiv 2603.15031) in plain PyTorch.

For each token, with vᵢ for its row in source i:

    scoreᵢ = query · rms_norm(vᵢ, weight)       p = softmax(scores)       y = Σ pᵢ vᵢ

`sources` is (count, tokens, width). The keys are rounded as an RMSNorm in the sources' dtype rounds them.

Forward has two more outputs, which only backward reads, and which are None if there will be none:

- `statistics`, (3, count, tokens): each source's rstd, its score and its probability p.
- `y_error`, for a 16-bit y: the fp32 result minus the rounded y. Backward needs vᵢ - y, which cancels, so
  from the rounded y alone the query's gradient would have several times the error.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ...core.tensors import widen


def forward(
    sources: Tensor, query: Tensor, weight: Tensor, eps: float, for_backward: bool,
    y: Tensor, y_error: Tensor | None, statistics: Tensor | None,
) -> None:  # fmt: skip
    v = widen(sources)
    rstd = (v.square().mean(-1, keepdim=True) + eps).rsqrt()
    keys = (v * rstd).to(sources.dtype) * weight
    scores = (keys.to(v.dtype) * query.to(v.dtype)).sum(-1, keepdim=True)
    p = scores.softmax(0)
    y.copy_(wide_y := (p * v).sum(0))
    if y_error is not None:
        y_error.copy_(wide_y - y)
    if statistics is not None:
        statistics.copy_(torch.stack([rstd, scores, p])[..., 0])


def backward(
    sources: Tensor, direction: Tensor, y: Tensor, y_error: Tensor | None, statistics: Tensor, dy: Tensor,
    needs: list[bool], dsources: Tensor | None, ddirection: Tensor | None,
) -> None:  # fmt: skip
    """`direction` is query * weight, so that scoreᵢ = rstdᵢ (vᵢ · direction)."""
    v, dy = sources.to(direction.dtype), dy.to(direction.dtype)
    rstd, scores, p = statistics[..., None]
    wide_y = y if y_error is None else y.to(v.dtype) + y_error
    ddot = p * ((v - wide_y) * dy).sum(-1, keepdim=True) * rstd  # the gradient of vᵢ · direction
    if dsources is not None:
        dsources.copy_(p * dy + ddot * (direction - v * (rstd * scores / v.shape[-1])))
    if ddirection is not None:
        ddirection.copy_((ddot * v).sum((0, 1)))
