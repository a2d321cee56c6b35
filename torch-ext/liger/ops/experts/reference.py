"""The steps around the GEMMs of a mixture of experts, in plain PyTorch, and their types.

A *pair* is a token together with one of its top-k choices of expert; its number is token * k + choice. The
GEMMs work on a matrix with a row for each pair, sorted by expert and then by pair. Each expert's rows are one
of the `Groups` of `ops/gemm/`, so they are padded with zeros to whole tiles. A pair's *slot* is its row, and
a row's *source* is its pair.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.tensors import widen
from ..gemm.ragged_reference import TILE, Groups
from ..glu.reference import activate, activate_backward, halves

#: The slot of a pair whose expert index equals the number of experts, which is how expert parallelism marks
#: an expert on another rank. Such a pair adds nothing.
DROPPED = -1
#: The slot of a pair with any other index out of range. Its token's output becomes NaN.
INVALID = -2


class Routes(NamedTuple):
    """The permutation between pairs and rows, in int32. The last four fields are those of `Groups`."""

    slots: Tensor  # (tokens, choices): each pair's row, or `DROPPED` or `INVALID`
    sources: Tensor  # (rows,): each row's pair, or -1 for padding
    used: Tensor
    starts: Tensor
    counts: Tensor
    owners: Tensor

    def groups(self) -> Groups:
        return Groups(*self[2:])


class ExpertLowRank(NamedTuple):
    """LoRA on the experts: expert e's weight acts as `weight[e] + b[e] @ a[e]`. Any strides and dtypes."""

    a: Tensor  # (experts, rank, in_features)
    b: Tensor  # (experts, out_features, rank), already multiplied by the adapter's scale


class ExpertGate(NamedTuple):
    """The gated activation between an expert's two projections: `act(alpha * gate) / alpha * (up + lift)`.

    `up` is first clamped to ±`limit`. `gate` is clamped to at most `limit`: before the activation, or after
    it if `late`. `layout` says where the two lie in the first projection's output.
    """

    activation: str = "silu"  # or "gelu_tanh", "gelu", "relu_squared", "identity"
    layout: str = "halves"  # or "interleaved"; or "ungated", for act(x) alone
    limit: float = math.inf
    late: bool = False
    alpha: float = 1.0
    lift: float = 0.0

    def bounds(self) -> tuple[float, float]:
        """The upper bounds on `gate`, before and after the activation."""
        return (math.inf, self.limit) if self.late else (self.limit, math.inf)

    def gate_and_up(self, x: Tensor) -> tuple[Tensor, ...]:
        """The two parts of the first projection's output, as views."""
        return (x[..., 0::2], x[..., 1::2]) if self.layout == "interleaved" else halves(x, None)

    def __call__(self, x: Tensor) -> Tensor:
        if self.layout == "ungated":
            return activate(x, self.activation)
        gate, up = self.gate_and_up(x)
        gate = activate(self.alpha * gate.clamp(max=self.bounds()[0]), self.activation) / self.alpha
        return gate.clamp(max=self.bounds()[1]) * (up.clamp(-self.limit, self.limit) + self.lift)


def route(index: Tensor, routes: Routes) -> None:
    """Fills `routes` from each pair's expert `index`: a stable sort by expert."""
    experts, keys = len(routes.counts), index.flatten().long()
    valid = (keys >= 0) & (keys < experts)
    pairs = torch.where(valid, keys, experts).argsort(stable=True)[: int(valid.sum())]
    counts = keys[pairs].bincount(minlength=experts)
    tiles = -(-counts // TILE)
    starts = (tiles.cumsum(0) - tiles) * TILE
    rows = torch.arange(len(pairs), device=keys.device) + (starts - counts.cumsum(0) + counts)[keys[pairs]]
    routes.slots.copy_(torch.where(index == experts, DROPPED, INVALID)).view(-1)[pairs] = rows.int()
    routes.sources.fill_(-1)[rows] = pairs.int()
    routes.owners.zero_()[: int(tiles.sum())] = torch.repeat_interleave(tiles)
    for out, values in ((routes.used, tiles.sum() * TILE), (routes.starts, starts), (routes.counts, counts)):
        out.copy_(values)


def gather(x: Tensor, routes: Routes, out: Tensor) -> None:
    """Copies each row's token from `x` to `out`, and zeros to the padding rows."""
    rows = (routes.sources >= 0).nonzero()[:, 0]
    out.zero_()[rows] = x[routes.sources[rows] // routes.slots.shape[1]].to(out.dtype)


def zero_unused_rows(rows: Tensor, routes: Routes) -> None:
    """Zeros the rows past the used ones in a tensor that autograd sees: anomaly mode would find NaN there."""
    rows[int(routes.used) :] = 0


def combine(rows: Tensor, bias: Tensor | None, weights: Tensor | None, routes: Routes, out: Tensor) -> None:
    """out[token] = Σ weight * (the pair's row + its expert's bias), over the token's choices."""
    slots = routes.slots.clamp(min=0)
    picked = widen(rows[slots]) if bias is None else widen(rows[slots]) + bias[routes.owners[slots // TILE]]
    picked = picked if weights is None else picked * weights[..., None]
    absent = torch.where(routes.slots == INVALID, math.nan, 0)[..., None]
    out.copy_(torch.where(routes.slots[..., None] < 0, absent, picked).sum(1))


def _biased(x: Tensor, bias: Tensor | None, routes: Routes) -> Tensor:
    return widen(x) if bias is None else widen(x) + bias[routes.owners.repeat_interleave(TILE)]


def activation(x: Tensor, bias: Tensor | None, gate: ExpertGate, routes: Routes, out: Tensor) -> None:
    """out = gate(x + the row's expert's bias)."""
    out.copy_(gate(_biased(x, bias, routes)))


def activation_backward(
    x: Tensor, bias: Tensor | None, gate: ExpertGate, routes: Routes, weights: Tensor, dy: Tensor,
    dx: Tensor | None, y: Tensor | None, dweights: Tensor,
) -> None:  # fmt: skip
    """The backward of y = activation(x), fused with that of the routing weight.

    `dy` has not yet been multiplied by the pair's weight. It fills `dx`; `y`, recomputed and multiplied by
    the weight, for the down projection's dW; and `dweights` = y · dy. The first two may be None.
    """
    valid = routes.sources >= 0
    factors = weights.new_zeros(len(x), dtype=widen(x).dtype)
    factors[valid] = weights.flatten()[routes.sources[valid]].to(factors.dtype)
    z, d = _biased(x, bias, routes), widen(dy)
    h = gate(z)
    dweights.view(-1)[routes.sources[valid]] = (h * d).sum(1)[valid].to(dweights.dtype)
    if y is not None:
        y.copy_(h * factors[:, None])
    if dx is None:
        return
    d = d * factors[:, None]
    if gate.layout == "ungated":
        dx.copy_(activate_backward(d, z, gate.activation))
        return
    (g, u), (dg, du) = gate.gate_and_up(z), gate.gate_and_up(dx)
    before, after = gate.bounds()
    scaled = gate.alpha * g.clamp(max=before)
    active = activate(scaled, gate.activation) / gate.alpha
    du.copy_((d * active.clamp(max=after)).masked_fill_(u.abs() > gate.limit, 0))
    through = activate_backward(d * (u.clamp(-gate.limit, gate.limit) + gate.lift), scaled, gate.activation)
    dg.copy_(through.masked_fill_((g > before) | (active > after), 0))
