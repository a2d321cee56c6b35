"""Divergences that are sums over elements. With a the first tensor and b the second:

    "kl"              b * (log(max(b, eps)) - a)
    "log_kl"          exp(b) * (b - a)
    "reverse_log_kl"  exp(a) * (a - b)
    "tvd"             |a - b| / 2
    "jsd"             β exp(b) (b - m) + (1 - β) exp(a) (a - m), m = log(β exp(b) + (1 - β) exp(a))

Where the probability in front is 0, so is the product, even if the other factor is infinite.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.tensors import Maybe, widen


class Measure(NamedTuple):
    kind: str
    beta: float = 0.5
    eps: float = 0.0

    @staticmethod
    def jsd(beta: float) -> Measure:
        """By convention its two ends are the KL divergences, though the formula tends to 0 there."""
        return Measure("log_kl" if beta == 0 else "reverse_log_kl" if beta == 1 else "jsd", beta)


def _weighted(p: Tensor, gap: Tensor, a: Tensor) -> Tensor:
    return (p * gap).masked_fill_((p == 0) & ~a.isnan(), 0)


def _log_over_mixture(gap: Tensor, own: float, other: float) -> Tensor:
    """log(q / (own q + other p)) for gap = log q - log p, where the two weights sum to 1."""
    excess = gap.neg().expm1_().mul_(other)  # m / q - 1
    rough = torch.logaddexp(math.log(other) - gap, gap.new_full((), math.log(own)))
    return torch.where(excess.abs() < 0.5, excess.log1p_(), rough).neg_()


def jensen_shannon(q: Tensor, p: Tensor, gap: Tensor, beta: float) -> tuple[Tensor, Tensor, Tensor]:
    """`pointwise` for "jsd", from the probabilities and a finite gap = log q - log p."""
    da = _log_over_mixture(gap, 1 - beta, beta).mul_(q).mul_(1 - beta)
    db = _log_over_mixture(-gap, beta, 1 - beta).mul_(p).mul_(beta)
    return da + db, da, db


def pointwise(a: Tensor, b: Tensor, measure: Measure) -> tuple[Tensor, Tensor, Tensor]:
    """Each element's loss, and its derivatives with respect to a and b."""
    kind, beta, eps = measure
    if kind == "kl":
        gap = b.clamp(min=eps).log() - a
        return _weighted(b, gap, a), -b, gap + (b >= eps)
    if kind == "log_kl":
        p = b.exp()
        loss = _weighted(p, b - a, a)
        return loss, -p, loss + p
    if kind == "reverse_log_kl":
        loss, db, da = pointwise(b, a, Measure("log_kl"))
        return loss, da, db
    if kind == "tvd":
        gap = a - b
        da = torch.where(gap.isnan(), gap, gap.sign() / 2)
        return gap.abs() / 2, da, -da
    a, b = a.clamp(min=-1e30), b.clamp(min=-1e30)
    loss, da, db = jensen_shannon(a.exp(), b.exp(), a - b, beta)
    return loss.clamp_(min=0), da, db


def divergence(
    a: Tensor,
    b: Tensor,
    factors: Tensor,
    upstream: Maybe,
    needs: list[bool],
    reduce: bool,
    measure: Measure,
    loss: Maybe,
    da: Maybe,
    db: Maybe,
) -> None:
    """Fill the outputs that are not None. `factors` weighs each row; one of 0 is not looked at."""
    column = factors.view(*a.shape[:-1], 1)
    losses, *slopes = pointwise(widen(a), widen(b), measure)
    if loss is not None:
        losses = torch.where(column == 0, 0, losses * column)
        loss.copy_(losses.sum() if reduce else losses)
    for out, slope in zip((da, db), slopes):
        if out is not None:
            out.copy_(
                torch.where(column == 0, 0, slope * (column if upstream is None else column * upstream))
            )
