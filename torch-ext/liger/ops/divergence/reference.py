"""Divergences that are sums of an elementwise loss, in plain PyTorch.

With a the first tensor (the input, or the student) and b the second (the target, or the teacher):

    kind              loss
    "kl"              b * (log(max(b, eps)) - a)
    "log_kl"          exp(b) * (b - a)
    "reverse_log_kl"  exp(a) * (a - b)
    "tvd"             |a - b| / 2
    "jsd"             β exp(b) (b - m) + (1 - β) exp(a) (a - m), m = log(β exp(b) + (1 - β) exp(a))

Where the leading probability is 0, so is the product, even if the other factor is infinite.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.tensors import widen


class DivergenceSpec(NamedTuple):
    """Which divergence to compute: a `kind` from the table above, or for an LM head also "cosine"."""

    kind: str
    beta: float = 0.5  # for "jsd"
    eps: float = 0.0  # for "kl"

    @staticmethod
    def jsd(beta: float) -> DivergenceSpec:
        """By convention β = 0 and β = 1 mean the two KL divergences, though the formula tends to 0 there."""
        return DivergenceSpec("log_kl" if beta == 0 else "reverse_log_kl" if beta == 1 else "jsd", beta)


def _times_probability(p: Tensor, gap: Tensor, a: Tensor) -> Tensor:
    """p * gap, where 0 * inf is 0. A NaN in `a` propagates."""
    return (p * gap).masked_fill_((p == 0) & ~a.isnan(), 0)


def _log_over_mixture(gap: Tensor, own: float, other: float) -> Tensor:
    """log(q / (own q + other p)), from gap = log q - log p, where own + other = 1.

    For q close to p it goes through `expm1` and `log1p`, because the direct formula would cancel.
    """
    excess = gap.neg().expm1_().mul_(other)  # m / q - 1
    direct = torch.logaddexp(math.log(other) - gap, gap.new_full((), math.log(own)))
    return torch.where(excess.abs() < 0.5, excess.log1p_(), direct).neg_()


def jensen_shannon(q: Tensor, p: Tensor, gap: Tensor, beta: float) -> tuple[Tensor, Tensor, Tensor]:
    """`pointwise` for "jsd", from the probabilities and a finite gap = log q - log p."""
    da = _log_over_mixture(gap, 1 - beta, beta).mul_(q).mul_(1 - beta)
    db = _log_over_mixture(-gap, beta, 1 - beta).mul_(p).mul_(beta)
    return da + db, da, db


def pointwise(a: Tensor, b: Tensor, measure: DivergenceSpec) -> tuple[Tensor, Tensor, Tensor]:
    """Each element's loss, and its derivatives with respect to a and b."""
    kind, beta, eps = measure
    if kind == "kl":
        gap = b.clamp(min=eps).log() - a
        return _times_probability(b, gap, a), -b, gap + (b >= eps)
    if kind == "log_kl":
        p = b.exp()
        loss = _times_probability(p, b - a, a)
        return loss, -p, loss + p
    if kind == "reverse_log_kl":
        loss, db, da = pointwise(b, a, DivergenceSpec("log_kl"))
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
    upstream: Tensor | None,
    needs: list[bool],
    reduce: bool,
    measure: DivergenceSpec,
    loss: Tensor | None,
    da: Tensor | None,
    db: Tensor | None,
) -> None:
    """Fills those of `loss`, `da` and `db` that are not None.

    `factors` multiplies each row. A row whose factor is 0 gives 0, even if it holds NaN. `upstream`
    multiplies the gradients: it is a scalar with `reduce`, and otherwise has the shape of `a`.
    """
    column = factors.view(*a.shape[:-1], 1)
    losses, *derivatives = pointwise(widen(a), widen(b), measure)
    if loss is not None:
        losses = torch.where(column == 0, 0, losses * column)
        loss.copy_(losses.sum() if reduce else losses)
    for out, derivative in zip((da, db), derivatives):
        if out is not None:
            out.copy_(
                torch.where(column == 0, 0, derivative * (column if upstream is None else column * upstream))
            )
