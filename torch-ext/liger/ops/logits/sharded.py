"""A vocabulary that is sharded over the ranks of a process group, as in tensor parallelism.

Each rank takes the softmax over its own classes as if there were no others. The ranks then all-gather a few
numbers for each token, never the logits. A class's true probability is its local one times its rank's *share*
of the probability mass, which `merge_logsumexp` finds.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class MergedLogSumExp(NamedTuple):
    lse: Tensor  # (tokens,): over the whole vocabulary
    log_shares: Tensor  # (ranks, tokens): the logarithm of each rank's share of the probability mass
    leader: Tensor  # (1, tokens): the rank with the largest shift


def merge_logsumexp(shifts: Tensor, log_sums: Tensor) -> MergedLogSumExp:
    """Merges the ranks' log-sum-exps, each given as shift + log Σ exp(z - shift), (ranks, tokens).

    The two parts are kept apart, and taken relative to the leader's, because the logits may be so large that
    adding them would round away the digits of the second.
    """
    top, leader = shifts.max(0, keepdim=True)
    leaders_log_sum = log_sums.gather(0, leader)
    relative = (shifts - top) + (log_sums - leaders_log_sum)
    log_total = relative.exp().scatter(0, leader, 0).sum(0).log1p()  # the leader's own term is the 1
    return MergedLogSumExp(top[0] + leaders_log_sum[0] + log_total, relative - log_total, leader)


class VocabularyShard(NamedTuple):
    """This rank's classes. As with `torch.chunk`, each rank but the last has `full_size`, in rank order."""

    group: dist.ProcessGroup | None  # None is the default group
    rank: int
    vocabulary: int  # over all ranks
    full_size: int
    start: int
    size: int

    @staticmethod
    def of(group: dist.ProcessGroup | None, vocabulary: int) -> VocabularyShard:
        rank, full_size = dist.get_rank(group), -(-vocabulary // dist.get_world_size(group))
        start = rank * full_size
        return VocabularyShard(group, rank, vocabulary, full_size, start, min(full_size, vocabulary - start))

    def owns(self, labels: Tensor) -> Tensor:
        return (labels >= self.start) & (labels < self.start + self.size)

    def local_labels(self, labels: Tensor) -> Tensor:
        """Indices into this shard. Class 0 stands in for another rank's label; a negative label is kept."""
        return torch.where(self.owns(labels), labels - self.start, labels.clamp(max=0))

    def all_gather(self, *values: Tensor) -> tuple[Tensor, ...]:
        """Each of the per-token `values` from all ranks, as (ranks, tokens), in a single collective.

        Gradients flow to this rank's own values only. That is complete if all ranks compute the same loss.
        """
        mine = torch.stack(values)
        parts = list(mine.new_empty((dist.get_world_size(self.group), *mine.shape)))
        dist.all_gather(parts, mine.detach(), self.group)
        parts[self.rank] = mine
        return torch.stack(parts).unbind(1)

    def from_owner(self, values: Tensor, labels: Tensor) -> Tensor:
        """From `values`, (ranks, tokens), each token's entry on the rank that owns its label."""
        return values.gather(0, labels.clamp(min=0)[None] // self.full_size)[0]
