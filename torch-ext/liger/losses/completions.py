"""Sums over a batch of sampled completions, whose `mask` is (sequences, tokens)."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor


def token_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)


def sequence_means(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)


def global_token_mean(values: Tensor, mask: Tensor, tokens: Tensor | None) -> Tensor:
    """What, averaged over the ranks, is the mean over all their `tokens`. Those are counted if not given."""
    ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    if tokens is None:
        tokens = mask.sum()
        if ranks > 1:
            dist.all_reduce(tokens)
    return (values * mask).sum() * ranks / tokens.clamp(min=1)


def highest(values: Tensor, counted: Tensor, share: float) -> Tensor:
    """Whether each value reaches the quantile `1 - share` of those that are counted."""
    if values.numel() == 0:
        return counted
    ordered = torch.where(counted, values, torch.inf).flatten().sort().values
    # In millionths, so that a quantile that falls on a value is not rounded past it.
    below = (counted.sum() - 1).clamp(min=0) * round((1 - share) * 10**6)
    return values >= ordered.gather(0, -(-below // 10**6)[None])
