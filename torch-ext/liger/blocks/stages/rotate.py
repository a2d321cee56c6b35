"""The stage for rotary position embeddings, fused with the per-head norms of queries and keys (QK-norm)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...ops.norm.reference import NormSettings
from ...ops.norm_rope import op as norm_rope
from ...ops.rope import op as rope
from ...ops.rope.reference import RopeSettings
from ..rotation import Rotation
from .base import Deferred, PassInfo, Stage, Values, add_gradient
from .normalize import Normalize


class _FusedOperands(NamedTuple):
    """For the kernel that normalises and rotates. q and k are the norms' inputs, with the heads first."""

    q: Tensor
    k: Tensor
    q_weight: Tensor
    k_weight: Tensor
    settings: NormSettings


@dataclass(frozen=True)
class Rotate(Stage):
    """Takes q and k as (batch, tokens, heads, head size), and outputs them rotated, with the heads first.

    `norms` is empty, or has the two stages that would compute the slots `q` and `k`. This stage then runs
    them itself: in the same kernel if that supports them, and otherwise before it.
    """

    q: int
    k: int
    cos: int
    sin: int
    ys: tuple[int, int]
    rotation: Rotation
    norms: tuple[Normalize, ...] = ()

    @property
    def inputs(self) -> tuple[int, ...]:
        return self.saved_slots() if self.norms else (self.q, self.k, self.cos, self.sin)

    @property
    def outputs(self) -> tuple[int, ...]:
        return self.ys

    def saved_slots(self) -> tuple[int, ...]:
        return (*(slot for n in self.norms for slot in n.inputs), self.cos, self.sin)

    def _fused_operands(self, values: Values, cos: Tensor) -> _FusedOperands | None:
        """None if there are no norms, or the fused kernel does not support this call."""
        if not self.norms:
            return None
        q, k = (values[n.x].transpose(1, 2) for n in self.norms)
        norms = [n.norm_for(values, q.dtype) for n in self.norms]
        if (
            q.dtype != k.dtype
            or self.rotation.casts_back
            or not norm_rope.serves(norms, q, cos, self.rotation.pairing())
        ):
            return None
        settings = [
            n.settings(x, x.dtype) for n, x in zip(norms, (q, k))
        ]  # equal, but each checks its shapes
        return _FusedOperands(q, k, norms[0].weight, norms[1].weight, settings[0])

    def forward(self, values: Values, info: PassInfo) -> list[Tensor]:
        cos, sin = self.rotation.angles(values[self.cos], values[self.sin])
        pairing, fused = self.rotation.pairing(), self._fused_operands(values, cos)
        if fused is not None:
            q, k, q_weight, k_weight, settings = fused
            rope.check((q, k), cos, sin, 1, pairing.half_width)
            ys = norm_rope.forward(q, k, q_weight, k_weight, cos, sin, pairing, settings)
        else:
            xs = [n.recompute(values) for n in self.norms] or [values[self.q], values[self.k]]
            dtype = torch.promote_types(xs[0].dtype, xs[1].dtype)
            q, k = (x.to(dtype).transpose(1, 2) for x in xs)
            rope.check((q, k), cos, sin, 1, pairing.half_width)
            ys = rope.rotate_op(
                q, k, cos, sin, pairing, RopeSettings(False, False, torch.promote_types(dtype, cos.dtype))
            )
            ys = [y.to(x.dtype) if self.rotation.casts_back else y for x, y in zip(xs, ys)]
        values[self.ys[0]], values[self.ys[1]] = ys
        return []

    def backward(self, values: Values, grads: Values, extras: Sequence[Tensor], info: PassInfo) -> Deferred:
        cos, sin = self.rotation.angles(values[self.cos], values[self.sin])
        pairing = self.rotation.pairing()
        dq, dk = (grads.pop(y) if y in grads else None for y in self.ys)
        if dq is not None and dk is not None and (fused := self._fused_operands(values, cos)) is not None:
            q, k, q_weight, k_weight, settings = fused
            xs, weights = [n.x for n in self.norms], [n.weight for n in self.norms]
            needs = [any(slot in info.requires_grad for slot in slots) for slots in (xs, weights)]
            *dxs, dweights = norm_rope.backward(
                q, k, q_weight, k_weight, cos, sin, dq, dk, pairing, settings, needs
            )
            for i in range(2):
                add_gradient(grads, xs[i], None if dxs[i] is None else dxs[i].transpose(1, 2), info)
                add_gradient(grads, weights[i], None if dweights is None else dweights[i], info)
            return None

        # Apply the transposed rotation to the one or two gradients that exist, then the norms' backward.
        slots = [slot for slot, dy in ((self.q, dq), (self.k, dk)) if dy is not None]
        dys = [dy for dy in (dq, dk) if dy is not None]
        first, second = dys[0], dys[1].to(dys[0].dtype) if len(dys) == 2 else None
        dxs = rope.rotate_op(first, second, cos, sin, pairing, RopeSettings(True, False, first.dtype))
        for slot, dx in zip(slots, dxs):
            if self.norms:  # the slot is internal to this stage, so `info.requires_grad` does not list it
                grads[slot] = dx.transpose(1, 2)
            else:
                add_gradient(grads, slot, dx.transpose(1, 2), info)
        for n in self.norms:
            n.backward(values, grads, (), info)
        return None
