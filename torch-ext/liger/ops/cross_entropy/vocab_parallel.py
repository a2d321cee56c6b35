"""Cross entropy when each rank holds a part of the vocabulary, in the order of the ranks.

Each rank takes the statistics of its own logits, as if they were all. Four numbers a token then
cross the ranks, and give the terms and the slopes of `reference.py` for the whole row.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.torch_private import process_group_named
from ..logits.reference import LogitTransform
from .reference import Options, Tokens


class Part(NamedTuple):
    """This rank's classes. Like `torch.chunk`, every rank but the last has `most`."""

    group: Any
    vocabulary: int
    most: int
    start: int
    size: int

    @staticmethod
    def of(group_name: str, vocabulary: int) -> Part:
        group = process_group_named(group_name)
        most = -(-vocabulary // group.size())
        start = group.rank() * most
        return Part(group, vocabulary, most, start, min(most, vocabulary - start))

    def options(self, o: Options) -> Options:
        """For the kernels, which see this rank's classes alone."""
        own = None if o.class_weight is None else o.class_weight[self.start : self.start + self.size]
        return Options(own, o.smooth)

    def _gather(self, *columns: Tensor) -> tuple[Tensor, ...]:
        """Each column as (ranks, tokens)."""
        mine = torch.stack(columns)
        everyone = mine.new_empty((self.group.size(), *mine.shape))
        torch.distributed.all_gather(list(everyone), mine, self.group)
        return everyone.unbind(1)

    def statistics(
        self, kernels: Any, logits: Tensor, transform: LogitTransform, tokens: Tokens, o: Options
    ) -> Tensor:
        """Fill the outputs in `tokens`. Returns the labels to form this rank's gradient with."""
        owned = (tokens.labels >= self.start) & (tokens.labels < self.start + self.size)
        labels = torch.where(owned, tokens.labels - self.start, tokens.labels.clamp(max=0))
        unit = torch.zeros_like(tokens.weights)
        unit[:, 0] = 1  # makes the slope `soft` the reciprocal of Σ exp(z - shift)
        kernels.statistics(logits, transform, tokens._replace(labels=labels, weights=unit), self.options(o))

        shift, soft = tokens.slopes[:, 0], tokens.slopes[:, 1]
        masked = (shift < -1e38) & ~soft.isfinite()  # every logit here is -inf
        local = tokens.terms[:, 0].masked_fill(masked, math.inf)  # the loss among this rank's classes
        spread = tokens.terms[:, 1].masked_fill(masked, math.inf) if o.smooth else tokens.terms[:, 1]
        log_total = -soft.masked_fill(masked, 1).log()
        best = () if tokens.predicted is None else ((tokens.predicted + self.start).to(shift.dtype),)
        shifts, log_totals, locals_, spreads, *bests = self._gather(
            shift.masked_fill(masked, -math.inf), log_total, local, spread, *best
        )

        # Each rank's share of the probability, from differences: the logits may be large.
        peak, leader = shifts.max(0, keepdim=True)
        relative = (shifts - peak) + (log_totals - log_totals.gather(0, leader))
        log_rest = relative.exp().scatter(0, leader, 0).sum(0).log1p()
        log_shares = relative - log_rest
        lse = peak[0] + log_totals.gather(0, leader)[0] + log_rest
        owner = tokens.labels.clamp(min=0)[None] // self.most
        loss = (locals_ - log_shares).gather(0, owner)[0]
        if o.smooth:
            ones = shift.new_ones(self.vocabulary) if o.class_weight is None else o.class_weight
            class_totals = torch.stack([part.sum() for part in ones.split(self.most)])
            spread, class_total = (spreads - class_totals[:, None] * log_shares).sum(0), class_totals.sum()
        else:
            class_total = shift.new_zeros(())

        probability = (-loss).exp()
        factor = probability[:, None] if o.by_probability else 1
        nll, flat, square = (factor * tokens.weights).unbind(1)
        pull = flat * class_total + lse * (2 * square)
        push = (nll + pull) * log_shares[self.group.rank()].exp()
        # On a rank without the label, class 0 stands in its slot and gets an ordinary gradient.
        hard = torch.where(owned, pull * probability + nll * (-loss).expm1(), push * (-local).exp())
        slopes = (shift.masked_fill(masked, 0), push * soft.masked_fill(masked, 0), hard, flat)
        squared = lse.square().clamp(max=torch.finfo(lse.dtype).max)
        tokens.terms.copy_(factor * torch.stack((loss, spread, squared), 1))
        tokens.slopes.copy_(torch.stack(slopes, 1))
        if tokens.predicted is not None:
            tokens.predicted.copy_(bests[0].gather(0, leader)[0])
        return labels
