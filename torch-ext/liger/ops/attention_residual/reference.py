"""Attention residuals (arXiv 2603.15031): y = Σ softmax(query · rms_norm(sources)) sources, over the sources.

`sources` is (count, tokens, width). `statistics` is (3, count, tokens): each source's norm factor, its score,
and its share of y. The keys are rounded as an RMSNorm in the sources' dtype rounds them.

Backward compares each source with y. For a 16-bit y it also gets `lost`, what its rounding has lost: without
that, the query's gradient has several times the error.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ...core.tensors import Maybe


def forward(
    sources: Tensor, query: Tensor, weight: Tensor, eps: float, y: Tensor, lost: Maybe, statistics: Tensor
) -> None:
    v = sources.to(statistics.dtype)
    factors = (v.square().mean(-1, keepdim=True) + eps).rsqrt()
    keys = (v * factors).to(sources.dtype) * weight
    scores = (keys.to(v.dtype) * query.to(v.dtype)).sum(-1, keepdim=True)
    shares = scores.softmax(0)
    y.copy_(total := (shares * v).sum(0))
    if lost is not None:
        lost.copy_(total - y)
    statistics.copy_(torch.stack([factors, scores, shares])[..., 0])


def backward(
    sources: Tensor, direction: Tensor, y: Tensor, lost: Maybe, statistics: Tensor, dy: Tensor,
    dsources: Maybe, ddirection: Maybe,
) -> None:  # fmt: skip
    """`direction` is query * weight."""
    v, dy, (factors, scores, shares) = (
        sources.to(direction.dtype),
        dy.to(direction.dtype),
        statistics[..., None],
    )
    mean = y if lost is None else y.to(v.dtype) + lost
    slopes = shares * ((v - mean) * dy).sum(-1, keepdim=True) * factors
    if dsources is not None:
        dsources.copy_(shares * dy + slopes * (direction - v * (factors * scores / v.shape[-1])))
    if ddirection is not None:
        ddirection.copy_((slopes * v).sum((0, 1)))
