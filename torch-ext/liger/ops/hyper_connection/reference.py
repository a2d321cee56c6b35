"""Manifold-constrained hyper-connections (arXiv 2512.24880): a residual stream that is n streams wide.

A token's streams x, (n, width), are normed and projected onto n² + 2n *logits*, which become three weights:

    pre        (n,)     sigmoid    collapses the streams into the layer's input
    post       (n,)     sigmoid    expands the layer's output onto the streams
    residual   (n, n)   Sinkhorn   mixes the streams; its rows and columns sum to 1

Here every tensor has the tokens as its one leading dimension, and each function fills its outputs.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ...core.tensors import Maybe, widen


class Options(NamedTuple):
    iterations: int
    eps: float  # of the norm
    pre_eps: float
    sinkhorn_eps: float
    post_scale: float


class Weights(NamedTuple):
    pre: Tensor
    post: Tensor
    residual: Tensor


class Streams(NamedTuple):
    """What a mix reads or writes for each token: streams, followed by one more vector. Either may be None."""

    streams: Maybe  # (tokens, n, width)
    single: Maybe  # (tokens, width)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Autocast leaves a call with `out` alone."""
    return torch.matmul(a, b, out=a.new_empty((*a.shape[:-1], b.shape[-1])))


def _stacked(vectors: Streams, dtype: torch.dtype) -> Tensor:
    return torch.cat([(t if t.dim() == 3 else t[:, None]).to(dtype) for t in vectors if t is not None], 1)


def mix(inputs: Streams, weights: Tensor, outputs: Streams, others: Streams, products: Maybe) -> None:
    """outputs = weights @ inputs, and products = inputs @ othersᵀ. A single output is the last row's."""
    stacked = _stacked(inputs, weights.dtype)
    if outputs.streams is not None:
        outputs.streams.copy_(_product(weights[:, : outputs.streams.shape[1]], stacked))
    if outputs.single is not None:
        outputs.single.copy_(_product(weights[:, -1:], stacked)[:, 0])
    if products is not None:
        products.copy_(_product(stacked, _stacked(others, weights.dtype).mT))


def _parts(values: Tensor, n: int) -> tuple[Tensor, Tensor, Tensor]:
    return values[..., :n], values[..., n : 2 * n], values[..., 2 * n :].unflatten(-1, (n, n))


def _spread(scales: Tensor, n: int) -> Tensor:
    return torch.cat([scale.expand(count) for scale, count in zip(scales, (n, n, n * n))])


def _sinkhorn(softmax: Tensor, o: Options) -> list[tuple[Tensor, Tensor, int]]:
    """After each step: the matrix, the sums that it was divided by, and their dimension."""
    matrix, steps = softmax + o.sinkhorn_eps, []
    for dim in (-2, *(-1, -2) * (o.iterations - 1)):
        sums = matrix.sum(dim, keepdim=True) + o.sinkhorn_eps
        matrix = matrix / sums
        steps.append((matrix, sums, dim))
    return steps


def weights(
    x: Tensor, phi: Tensor, bias: Tensor, scales: Tensor, o: Options, out: Weights, projected: Tensor
) -> None:
    """`projected` is for backward: the normed projection, followed by the norm's factor."""
    flat, n = widen(x).flatten(1).to(projected.dtype), x.shape[1]
    factor = (flat.square().mean(1, keepdim=True) + o.eps).rsqrt()
    projected.copy_(torch.cat([_product(flat, phi.to(flat.dtype)) * factor, factor], 1))
    pre, post, residual = _parts(projected[:, :-1] * _spread(scales, n) + bias, n)
    out.pre.copy_(pre.sigmoid() + o.pre_eps)
    out.post.copy_(post.sigmoid() * o.post_scale)
    out.residual.copy_(_sinkhorn(residual.softmax(-1), o)[-1][0])


def weights_backward(
    x: Tensor, phi: Tensor, bias: Tensor, scales: Tensor, projected: Tensor, o: Options,
    dweights: Weights, dcollapsed: Maybe, passing: Maybe, dx: Maybe, dphi: Maybe, terms: Tensor,
) -> None:  # fmt: skip
    """dx also gets pre times `dcollapsed`, and `passing`.

    `terms` gets each token's share of the gradients of the bias and of the three scales.
    """
    n, normed, factor = x.shape[1], projected[:, :-1], projected[:, -1:]
    pre, post, residual = _parts(normed * _spread(scales, n) + bias, n)
    softmax, d = residual.softmax(-1), dweights.residual
    for matrix, sums, dim in reversed(_sinkhorn(softmax, o)):
        d = (d - (d * matrix).sum(dim, keepdim=True)) / sums
    parts = (
        dweights.pre * pre.sigmoid() * (-pre).sigmoid(),
        dweights.post * post.sigmoid() * (-post).sigmoid() * o.post_scale,
        (softmax * (d - (d * softmax).sum(-1, keepdim=True))).flatten(1),
    )
    dlogits = torch.cat(parts, 1)
    dscales = [part.flatten(1).sum(1, keepdim=True) for part in _parts(dlogits * normed, n)]
    terms.copy_(torch.cat([dlogits, *dscales], 1))

    flat, g = x.flatten(1).to(terms.dtype), dlogits * _spread(scales, n) * factor
    if dphi is not None:
        dphi.copy_(_product(flat.T, g))
    if dx is not None:
        shrink = (g * normed).sum(1, keepdim=True) * factor / flat.shape[1]
        total = (_product(g, phi.to(g.dtype).T) - shrink * flat).view(x.shape)
        if dcollapsed is not None:
            total += (pre.sigmoid() + o.pre_eps)[..., None] * dcollapsed[:, None]
        dx.copy_(total if passing is None else total + passing)
