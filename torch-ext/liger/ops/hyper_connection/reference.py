"""Manifold-constrained hyper-connections (arXiv 2512.24880): a residual stream that is n streams wide.

A token's streams x, (n, width), are RMS-normalised as one vector and projected by `phi` onto n² + 2n logits.
Each logit is multiplied by one of three `scales` and gets a `bias`. They then become three weights:

    pre        (n,)     sigmoid    collapses the streams into the layer's input
    post       (n,)     sigmoid    expands the layer's output onto the streams
    residual   (n, n)   Sinkhorn   mixes the streams; its rows and columns sum to 1

This file is the op in plain PyTorch. The tokens are the one leading dimension of every activation, and each
public function fills the outputs that it is given.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ...core.tensors import widen


class HyperSettings(NamedTuple):
    """The arguments that are not tensors."""

    iterations: int  # of Sinkhorn's normalisation
    eps: float  # of the RMSNorm
    pre_eps: float  # added to pre
    sinkhorn_eps: float  # added to the initial matrix, and to each sum that divides it
    post_scale: float  # multiplies post


class Weights(NamedTuple):
    """Each token's three mixing weights, or their gradients. They are in fp32."""

    pre: Tensor
    post: Tensor
    residual: Tensor


class Streams(NamedTuple):
    """The vectors that `mix` reads or writes for each token: the n streams, and then a single one more.

    That one is the layer's input or output. Either field may be None.
    """

    streams: Tensor | None  # (tokens, n, width)
    single: Tensor | None  # (tokens, width)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b in their own dtype: autocast does not apply to a call with `out`."""
    return torch.matmul(a, b, out=a.new_empty((*a.shape[:-1], b.shape[-1])))


def _stacked(vectors: Streams, dtype: torch.dtype) -> Tensor:
    return torch.cat([(t if t.dim() == 3 else t[:, None]).to(dtype) for t in vectors if t is not None], 1)


def mix(inputs: Streams, weights: Tensor, outputs: Streams, others: Streams, products: Tensor | None) -> None:
    """For each token, outputs = weights @ inputs, and products = inputs @ othersᵀ.

    `outputs.single` takes the last row of `weights`. Backward is the same function, with the weights
    transposed, the incoming gradients as `inputs` and forward's inputs as `others`. `products` is then the
    weights' gradient.
    """
    stacked = _stacked(inputs, weights.dtype)
    if outputs.streams is not None:
        outputs.streams.copy_(_matmul(weights[:, : outputs.streams.shape[1]], stacked))
    if outputs.single is not None:
        outputs.single.copy_(_matmul(weights[:, -1:], stacked)[:, 0])
    if products is not None:
        products.copy_(_matmul(stacked, _stacked(others, weights.dtype).mT))


def _split_logits(values: Tensor, n: int) -> tuple[Tensor, Tensor, Tensor]:
    return values[..., :n], values[..., n : 2 * n], values[..., 2 * n :].unflatten(-1, (n, n))


def _scale_of_each_logit(scales: Tensor, n: int) -> Tensor:
    return torch.cat([scale.expand(count) for scale, count in zip(scales, (n, n, n * n))])


def _sinkhorn(softmax: Tensor, options: HyperSettings) -> list[tuple[Tensor, Tensor, int]]:
    """Normalises the columns, and then the rows and the columns in turn.

    Returns for each step the resulting matrix, the sums that it was divided by, and their dimension.
    """
    matrix, steps = softmax + options.sinkhorn_eps, []
    for dim in (-2, *(-1, -2) * (options.iterations - 1)):
        sums = matrix.sum(dim, keepdim=True) + options.sinkhorn_eps
        matrix = matrix / sums
        steps.append((matrix, sums, dim))
    return steps


def weights(
    x: Tensor, phi: Tensor, bias: Tensor, scales: Tensor, options: HyperSettings,
    pre: Tensor, post: Tensor, residual: Tensor, projected: Tensor,
) -> None:  # fmt: skip
    """Fills the three weights, and for backward `projected`: each token's rms_norm(x) @ phi, and its rstd."""
    flat, n = widen(x).flatten(1).to(projected.dtype), x.shape[1]
    rstd = (flat.square().mean(1, keepdim=True) + options.eps).rsqrt()
    projected.copy_(torch.cat([_matmul(flat, phi.to(flat.dtype)) * rstd, rstd], 1))
    logits = projected[:, :-1] * _scale_of_each_logit(scales, n) + bias
    pre_logits, post_logits, residual_logits = _split_logits(logits, n)
    pre.copy_(pre_logits.sigmoid() + options.pre_eps)
    post.copy_(post_logits.sigmoid() * options.post_scale)
    residual.copy_(_sinkhorn(residual_logits.softmax(-1), options)[-1][0])


def weights_backward(
    x: Tensor, phi: Tensor, bias: Tensor, scales: Tensor, projected: Tensor, options: HyperSettings,
    dweights: Weights, dcollapsed: Tensor | None, dbypass: Tensor | None, dx: Tensor | None,
    dphi: Tensor | None, param_terms: Tensor,
) -> None:  # fmt: skip
    """Fills `dx` and `dphi`, unless they are None, and `param_terms`.

    So that dx is written only once, it includes the other two paths from x, where they are given: pre times
    `dcollapsed`, the gradient of the layer's input, and `dbypass`, the gradient from the mix after the layer.

    `param_terms` is (tokens, logits + 3): each token's terms of the gradients of the bias and of the scales.
    """
    n, normed, rstd = x.shape[1], projected[:, :-1], projected[:, -1:]
    pre, post, residual = _split_logits(normed * _scale_of_each_logit(scales, n) + bias, n)
    softmax, d = residual.softmax(-1), dweights.residual
    for matrix, sums, dim in reversed(_sinkhorn(softmax, options)):
        d = (d - (d * matrix).sum(dim, keepdim=True)) / sums
    parts = (
        dweights.pre * pre.sigmoid() * (-pre).sigmoid(),
        dweights.post * post.sigmoid() * (-post).sigmoid() * options.post_scale,
        (softmax * (d - (d * softmax).sum(-1, keepdim=True))).flatten(1),
    )
    dlogits = torch.cat(parts, 1)
    dscales = [part.flatten(1).sum(1, keepdim=True) for part in _split_logits(dlogits * normed, n)]
    param_terms.copy_(torch.cat([dlogits, *dscales], 1))

    flat, g = x.flatten(1).to(param_terms.dtype), dlogits * _scale_of_each_logit(scales, n) * rstd
    if dphi is not None:
        dphi.copy_(_matmul(flat.T, g))
    if dx is not None:
        through_rstd = (g * normed).sum(1, keepdim=True) * rstd / flat.shape[1]
        total = (_matmul(g, phi.to(g.dtype).T) - through_rstd * flat).view(x.shape)
        if dcollapsed is not None:
            total += (pre.sigmoid() + options.pre_eps)[..., None] * dcollapsed[:, None]
        dx.copy_(total if dbypass is None else total + dbypass)
