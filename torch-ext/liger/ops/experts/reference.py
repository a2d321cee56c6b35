"""What surrounds the GEMMs of a mixture of experts.

A pair is a token and one of its choices. The pairs are laid out as rows, expert by expert and in their
own order, in the groups of `gemm/`. A pair's slot is its row; a row's source is its pair, or -1.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.tensors import widen
from ..gemm.reference import TILE, Groups
from ..glu.reference import activate, activate_backward, halves

#: The slot of a pair whose expert is the number of experts, as for one on another rank: it adds nothing.
DROPPED = -1
#: That of a pair with any other expert that does not exist: its token becomes NaN.
STRAY = -2


class Routes(NamedTuple):
    slots: Tensor  # (tokens, choices)
    sources: Tensor
    used: Tensor
    starts: Tensor
    counts: Tensor
    owners: Tensor

    def groups(self) -> Groups:
        return Groups(*self[2:])


class LowRank(NamedTuple):
    """Expert e's weight counts as `weight[e] + b[e] @ a[e]`. Any strides and floating dtypes."""

    a: Tensor  # (experts, rank, in_features)
    b: Tensor  # (experts, out_features, rank), with the adapter's scale in it


class Gate(NamedTuple):
    """How an expert turns its first projection into the input of its second.

    That is `act(alpha * gate) / alpha * (up + lift)`. Up is first clamped to ±`limit`, and gate from above:
    before its activation, or if `late` after it.
    """

    activation: str = "silu"  # or "gelu_tanh", "gelu", "relu_squared", "identity"
    layout: str = "halves"  # or "interleaved"; or "ungated", for act(x) alone
    limit: float = math.inf
    late: bool = False
    alpha: float = 1.0
    lift: float = 0.0

    def bounds(self) -> tuple[float, float]:
        """Gate's, before and after its activation."""
        return (math.inf, self.limit) if self.late else (self.limit, math.inf)

    def sides(self, x: Tensor) -> tuple[Tensor, ...]:
        """Gate and up, as views."""
        return (x[..., 0::2], x[..., 1::2]) if self.layout == "interleaved" else halves(x, None)

    def __call__(self, x: Tensor) -> Tensor:
        if self.layout == "ungated":
            return activate(x, self.activation)
        gate, up = self.sides(x)
        gate = activate(self.alpha * gate.clamp(max=self.bounds()[0]), self.activation) / self.alpha
        return gate.clamp(max=self.bounds()[1]) * (up.clamp(-self.limit, self.limit) + self.lift)


def route(index: Tensor, routes: Routes) -> None:
    experts, keys = len(routes.counts), index.flatten().long()
    real = (keys >= 0) & (keys < experts)
    pairs = torch.where(real, keys, experts).argsort(stable=True)[: int(real.sum())]
    counts = keys[pairs].bincount(minlength=experts)
    tiles = -(-counts // TILE)
    starts = (tiles.cumsum(0) - tiles) * TILE
    rows = torch.arange(len(pairs), device=keys.device) + (starts - counts.cumsum(0) + counts)[keys[pairs]]
    routes.slots.copy_(torch.where(index == experts, DROPPED, STRAY)).view(-1)[pairs] = rows.int()
    routes.sources.fill_(-1)[rows] = pairs.int()
    routes.owners.zero_()[: int(tiles.sum())] = torch.repeat_interleave(tiles)
    for out, values in ((routes.used, tiles.sum() * TILE), (routes.starts, starts), (routes.counts, counts)):
        out.copy_(values)


def gather(x: Tensor, routes: Routes, out: Tensor) -> None:
    """Each row's token, and zeros for a row without one."""
    rows = (routes.sources >= 0).nonzero()[:, 0]
    out.zero_()[rows] = x[routes.sources[rows] // routes.slots.shape[1]].to(out.dtype)


def clear(rows: Tensor, routes: Routes) -> None:
    """Zeros past the used rows, in what autograd gets to see: its anomaly mode would take them for NaN."""
    rows[int(routes.used) :] = 0


def combine(rows: Tensor, bias: Tensor | None, weights: Tensor | None, routes: Routes, out: Tensor) -> None:
    """Each token's Σ weight * (row + its expert's bias) over its choices."""
    slots = routes.slots.clamp(min=0)
    picked = widen(rows[slots]) if bias is None else widen(rows[slots]) + bias[routes.owners[slots // TILE]]
    picked = picked if weights is None else picked * weights[..., None]
    absent = torch.where(routes.slots == STRAY, math.nan, 0)[..., None]
    out.copy_(torch.where(routes.slots[..., None] < 0, absent, picked).sum(1))


def _biased(x: Tensor, bias: Tensor | None, routes: Routes) -> Tensor:
    return widen(x) if bias is None else widen(x) + bias[routes.owners.repeat_interleave(TILE)]


def activation(x: Tensor, bias: Tensor | None, gate: Gate, routes: Routes, out: Tensor) -> None:
    out.copy_(gate(_biased(x, bias, routes)))


def activation_backward(
    x: Tensor, bias: Tensor | None, gate: Gate, routes: Routes, weights: Tensor, dy: Tensor,
    dx: Any, y: Any, dweights: Tensor,
) -> None:  # fmt: skip
    """`dy` lacks the pair's weight. Fills dx, y times that weight, and the weight's gradient y · dy."""
    real = routes.sources >= 0
    factors = weights.new_zeros(len(x), dtype=widen(x).dtype)
    factors[real] = weights.flatten()[routes.sources[real]].to(factors.dtype)
    z, d = _biased(x, bias, routes), widen(dy)
    h = gate(z)
    dweights.view(-1)[routes.sources[real]] = (h * d).sum(1)[real].to(dweights.dtype)
    if y is not None:
        y.copy_(h * factors[:, None])
    if dx is None:
        return
    d = d * factors[:, None]
    if gate.layout == "ungated":
        dx.copy_(activate_backward(d, z, gate.activation))
        return
    (g, u), (dg, du) = gate.sides(z), gate.sides(dx)
    before, after = gate.bounds()
    scaled = gate.alpha * g.clamp(max=before)
    active = activate(scaled, gate.activation) / gate.alpha
    du.copy_((d * active.clamp(max=after)).masked_fill_(u.abs() > gate.limit, 0))
    through = activate_backward(d * (u.clamp(-gate.limit, gate.limit) + gate.lift), scaled, gate.activation)
    dg.copy_(through.masked_fill_((g > before) | (active > after), 0))
