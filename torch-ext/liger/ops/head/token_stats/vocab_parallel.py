"""Vocabulary-parallel log-probabilities and entropies: each rank of a group holds an equal shard of the head.

Each rank runs the ordinary `token_stats` on its shard, and autograd differentiates the merge.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...logits.labels import classify_labels, flat_labels
from ...logits.sharded import VocabularyShard, merge_logsumexp
from .op import token_stats


class _AllReduceGradient(torch.autograd.Function):
    """The identity in forward. Backward sums dX over the ranks, as each has only its shard's part of it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> tuple[Tensor, None]:
        dx = dx.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(dx, group=ctx.group)
        return dx, None


def vocab_parallel_token_stats(
    x: Tensor, weight: Tensor, target: Tensor, group: dist.ProcessGroup | None, entropy: bool,
    ignore_index: int, **options: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Each token's log-probability, and its entropy if that is asked for. All ranks get the same result.

    `weight` is this rank's shard. `options` go to `token_stats`.
    """
    shard = VocabularyShard.of(group, dist.get_world_size(group) * weight.shape[0])
    classified = classify_labels(flat_labels("target", target, "x", x), shard.vocabulary, ignore_index)
    labels, counted, invalid = (t.view(target.shape) for t in classified)
    local_labels = torch.where(counted, shard.local_labels(labels), -100)
    stats = ("lse", "entropy") if entropy else ("lse",)
    local = token_stats(_AllReduceGradient.apply(x, group), weight, local_labels, stats=stats, **options)

    gathered = shard.all_gather(*[t for t in (local.logp, local.lse, local.entropy) if t is not None])
    logps, lses, *entropies = gathered
    log_shares = merge_logsumexp(lses, torch.zeros_like(lses)).log_shares
    logp = shard.from_owner(logps + log_shares, labels)
    factors = counted.to(logp.dtype).masked_fill(invalid, math.nan)
    if not entropy:
        return factors * logp, None
    return factors * logp, factors * (log_shares.exp() * (entropies[0] - log_shares)).sum(0)
