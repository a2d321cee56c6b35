"""Log-probabilities and entropies when each rank of a group holds an equal part of the head."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...logits.labels import classify_labels, flat_labels
from .op import token_stats


class _SumsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> Any:
        dx = dx.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(dx, group=ctx.group)
        return dx, None


def split_token_stats(
    x: Tensor, weight: Tensor, target: Tensor, group: Any, entropy: bool, ignore_index: int, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """The ranks exchange the `token_stats` of their own classes. All get the same result."""
    rank, ranks, size = dist.get_rank(group), dist.get_world_size(group), weight.shape[0]
    flat = flat_labels("target", target, "x", x)
    labels, counted, stray = (t.view(target.shape) for t in classify_labels(flat, ranks * size, ignore_index))
    local = torch.where(counted, labels % size, -100)
    own = token_stats(
        _SumsGradient.apply(x, group), weight, local, stats=("lse", "entropy")[: 1 + entropy], **options
    )
    mine = torch.stack([t for t in own[:3] if t is not None])
    parts = list(mine.new_empty((ranks, *mine.shape)))
    dist.all_gather(parts, mine.detach(), group)
    parts[rank] = mine  # every rank's loss is the same, so each differentiates its own part alone
    logps, lses, *entropies = torch.stack(parts).unbind(1)
    log_shares = lses.log_softmax(0)
    logp = (logps + log_shares).gather(0, labels[None] // size)[0]
    factors = counted.to(logp.dtype).masked_fill(stray, math.nan)
    if not entropy:
        return factors * logp, None
    return factors * logp, factors * (log_shares.exp() * (entropies[0] - log_shares)).sum(0)
