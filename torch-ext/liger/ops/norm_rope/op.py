"""The norms of queries and keys, fused with their rotation."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...core.autograd import distinct, first_derivative_only, needs_grad
from ...core.registry import kernel_op
from ...core.sharding import is_dtensor
from ...core.tensors import Maybe
from ..norm.op import Norm, norm
from ..norm.reference import NormSettings
from ..recompute import recomputed
from ..rope import op as rope
from ..rope.reference import Pairing


@kernel_op("norm_rope", "forward")
def _forward(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    p: Pairing,
    s: NormSettings,
) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(s.dtype, cos.dtype)
    return rope.heads_like(q, q.is_contiguous(), dtype), rope.heads_like(k, k.is_contiguous(), dtype)


@kernel_op("norm_rope", "backward")
def _backward(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor,
    dq_out: Tensor, dk_out: Tensor, p: Pairing, s: NormSettings, needs: list[bool],
) -> tuple[Maybe, Maybe, Maybe]:  # fmt: skip
    dq, dk = (rope.heads_like(x if needs[0] else None, x.is_contiguous(), q.dtype) for x in (q, k))
    return dq, dk, q_weight.new_empty((2, q_weight.shape[0])) if needs[1] else None


class _NormRope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: tuple[Pairing, NormSettings], *tensors: Tensor) -> Any:
        ctx.save_for_backward(*tensors)
        ctx.settings = settings
        return _forward(*tensors, *settings)

    @staticmethod
    def backward(ctx: Any, dq_out: Tensor, dk_out: Tensor) -> Any:
        first_derivative_only("norm_rope")
        needs = [ctx.needs_input_grad[1], ctx.needs_input_grad[3] or ctx.needs_input_grad[4]]
        dq, dk, dweights = _backward(*ctx.saved_tensors, dq_out, dk_out, *ctx.settings, needs)
        return None, dq, dk, *((None, None) if dweights is None else dweights.unbind()), None, None


def _alike(q: Norm, k: Norm) -> bool:
    rms = all(n.weight is not None and n.bias is None and not n.center for n in (q, k))
    return rms and q[2:] == k[2:] and q.weight.dtype == k.weight.dtype


def norm_rope(
    norms: Sequence[Norm],
    xs: Sequence[Tensor],
    cos: Tensor,
    sin: Tensor,
    unsqueeze_dim: int,
    interleaved: bool,
    half_width: bool,
) -> tuple[Tensor, Tensor, Any]:
    """`rope.rotate` of the norms of q and k, and a context in which autograd does not keep those results.

    One kernel serves two RMSNorms that are alike, if all features turn by constant tables.
    """
    q, k = xs
    if not (
        _alike(*norms)
        and not is_dtensor(q)
        and rope.check(xs, cos, sin, unsqueeze_dim, half_width) is None
        and cos.shape[-1] * (2 if half_width else 1) == q.shape[-1]
        and not (needs_grad(cos) or needs_grad(sin))
    ):
        q, k = rope.rotate(list(map(norm, xs, norms)), cos, sin, unsqueeze_dim, interleaved, half_width)
        return q, k, contextlib.nullcontext()
    s, _ = (n.settings(x, x.dtype) for x, n in zip(xs, norms))
    settings = (Pairing(interleaved, half_width), s)
    tensors = distinct(q, k, norms[0].weight, norms[1].weight, cos, sin)
    ys = _NormRope.apply(settings, *tensors)
    return ys[0], ys[1], recomputed(ys, partial(_forward, *tensors, *settings))
