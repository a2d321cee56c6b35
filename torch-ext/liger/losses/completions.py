"""Masked reductions over sampled completions. `mask` is (sequences, tokens), and 0 for padding."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor


def token_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean over all unmasked tokens, or 0 if there are none."""
    return (values * mask).sum() / mask.sum().clamp(min=1)


def sequence_means(values: Tensor, mask: Tensor) -> Tensor:
    """Each sequence's mean over its unmasked tokens, as (sequences, 1)."""
    return (values * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)


def global_token_mean(values: Tensor, mask: Tensor, tokens: Tensor | None) -> Tensor:
    """This rank's sum over `tokens`, the count on all ranks, times the number of ranks.

    Data parallelism averages the ranks' gradients, which makes this the mean over all ranks' tokens. If
    `tokens` is None, an all-reduce counts them.
    """
    ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    if tokens is None:
        tokens = mask.sum()
        if ranks > 1:
            dist.all_reduce(tokens)
    return (values * mask).sum() * ranks / tokens.clamp(min=1)


def in_top_share(values: Tensor, counted: Tensor, share: float) -> Tensor:
    """Whether each value reaches the quantile `1 - share` of those where `counted` is True.

    It sorts all values, because selecting the counted ones for `torch.quantile` would be a host sync.
    """
    if values.numel() == 0:
        return counted
    ordered = torch.where(counted, values, torch.inf).flatten().sort().values
    # The quantile's index, in integer millionths: in floats, an exact index could be rounded up past itself.
    index = (counted.sum() - 1).clamp(min=0) * round((1 - share) * 10**6)
    return values >= ordered.gather(0, -(-index // 10**6)[None])
