"""From each token's projection to its three weights, and back, in registers.

Backward runs Sinkhorn's iterations again and keeps only their sums, by which it then undoes each step.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.elementary import exp_of_any_size
from ...core.kernels.launch import cdiv, launch_often, power_of_two
from ...core.kernels.tiles import indices
from ...core.tensors import Maybe
from .reference import Options, Weights


@triton.jit
def _sigmoids(z: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The sigmoid and its derivative, which does not cancel."""
    e = exp_of_any_size(-tl.abs(z), False)
    larger = tl.div_rn(1.0, 1 + e)
    return tl.where(z < 0, e * larger, larger), e * larger * larger


@triton.jit
def _normalised(
    matrix: tl.tensor, exists: tl.tensor, eps: tl.tensor, kept: tl.tensor, step: tl.tensor, AXIS: tl.constexpr
) -> tl.tensor:
    """`exists` is (1, streams). `kept`, if given, receives each step's sums."""
    sums = tl.where(exists, tl.sum(matrix, AXIS) + eps, 1.0)
    if kept is not None:
        tl.store(kept + step * sums.shape[1], sums)
    return tl.div_rn(matrix, tl.broadcast_to(tl.expand_dims(sums, AXIS), matrix.shape))


@triton.jit
def _before_normalising(
    matrix: tl.tensor, d: tl.tensor, kept: tl.tensor, step: tl.tensor, AXIS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The matrix and its gradient, one step earlier."""
    sums = tl.broadcast_to(tl.expand_dims(tl.load(kept + step * matrix.shape[1]), AXIS), matrix.shape)
    return matrix * sums, tl.div_rn(d - tl.expand_dims(tl.sum(d * matrix, AXIS), AXIS), sums)


@triton.jit
def _sum_of_shares(at: tl.tensor, inside: tl.tensor, count: tl.tensor, stride: tl.tensor) -> tl.tensor:
    total = tl.zeros(at.shape, tl.float32)
    for i in range(count):
        total += tl.load(at + i * stride, inside, other=0.0)
    return total


@triton.jit(do_not_specialize=["tokens", "count", "iterations"])
def _token_weights(
    projected: tl.tensor, shares: tl.tensor, bias: tl.tensor, scales: tl.tensor,
    pre: tl.tensor, post: tl.tensor, residual: tl.tensor,
    dpre: tl.tensor, dpost: tl.tensor, dresidual: tl.tensor,
    kept: tl.tensor, terms: tl.tensor, slopes: tl.tensor, shrinks: tl.tensor,
    tokens: tl.tensor, count: tl.tensor, features: tl.tensor, iterations: tl.tensor,
    eps: tl.tensor, pre_eps: tl.tensor, sinkhorn_eps: tl.tensor, post_scale: tl.tensor,
    slopes_stride: tl.tensor, N: tl.constexpr, PADDED: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """Forward sums `count` `shares` into `projected`, and fills the weights.

    Backward reads `projected`, and fills `pre`, `terms`, `slopes` with the gradient of x @ phi, and `shrinks`
    with the factor of x in dx. `kept` is its scratch for Sinkhorn's sums.
    """
    token, i = indices(tl.program_id(0), TOKENS)[:, None], tl.arange(0, PADDED)[None, :]
    pair, LOGITS = i[:, :, None] * N + i[:, None, :], N * N + 2 * N
    is_pair = (i < N)[:, :, None] & (i < N)[:, None, :]
    real = token < tokens
    in_vector, in_matrix, row = real & (i < N), real[:, :, None] & is_pair, token * (LOGITS + 1)
    # Where a token's three parts lie in `projected`, and which of their entries exist.
    at, inside = (row + i, row + N + i, row[:, :, None] + 2 * N + pair), (in_vector, in_vector, in_matrix)

    if shares is None:
        factor = tl.load(projected + row + LOGITS, real, other=0.0)
    else:
        stride = tokens.to(tl.int64) * (LOGITS + 1)
        squares = _sum_of_shares(shares + row + LOGITS, real, count, stride)
        factor = tl.where(real, tl.div_rn(1.0, tl.sqrt_rn(squares / features + eps)), 0.0)
        tl.store(projected + row + LOGITS, factor, real)
    factors, offsets = (factor, factor, factor[:, :, None]), (i, N + i, 2 * N + pair)
    normed = ()  # type: tuple[tl.tensor, ...]
    logits = ()  # type: tuple[tl.tensor, ...]
    for part in tl.static_range(3):
        if shares is None:
            values = tl.load(projected + at[part], inside[part], other=0.0)
        else:
            values = _sum_of_shares(shares + at[part], inside[part], count, stride) * factors[part]
            tl.store(projected + at[part], values, inside[part])
        added = tl.load(bias + offsets[part], offsets[part] < LOGITS, other=0.0).to(tl.float32)
        normed += (values,)
        logits += (values * tl.load(scales + part).to(tl.float32) + added,)

    gate, gate_slope = _sigmoids(logits[0])
    tl.store(pre + token * N + i, gate + pre_eps, in_vector)
    post_gate, post_slope = _sigmoids(logits[1])
    z = tl.where((i < N)[:, None, :], logits[2], -float("inf"))
    e = exp_of_any_size(z - tl.max(z, 2)[:, :, None], False)
    softmax = tl.where(is_pair, tl.div_rn(e, tl.broadcast_to(tl.sum(e, 2)[:, :, None], e.shape)), 0.0)
    if kept is not None:
        kept += token * (2 * iterations * PADDED) + i
    matrix = _normalised(tl.where(is_pair, softmax + sinkhorn_eps, 0.0), i < N, sinkhorn_eps, kept, 0, 1)
    for step in range(1, iterations):
        matrix = _normalised(matrix, i < N, sinkhorn_eps, kept, 2 * step - 1, 2)
        matrix = _normalised(matrix, i < N, sinkhorn_eps, kept, 2 * step, 1)

    if kept is None:
        tl.store(post + token * N + i, post_gate * post_scale, in_vector)
        tl.store(residual + token[:, :, None] * (N * N) + pair, matrix, in_matrix)
    else:
        tl.debug_barrier()  # other threads read the sums than wrote them
        d = tl.load(dresidual + token[:, :, None] * (N * N) + pair, in_matrix, other=0.0)
        for step in range(iterations - 1, 0, -1):
            matrix, d = _before_normalising(matrix, d, kept, 2 * step, 1)
            matrix, d = _before_normalising(matrix, d, kept, 2 * step - 1, 2)
        matrix, d = _before_normalising(matrix, d, kept, 0, 1)
        dlogits = (
            tl.load(dpre + token * N + i, in_vector, other=0.0) * gate_slope,
            tl.load(dpost + token * N + i, in_vector, other=0.0) * post_slope * post_scale,
            softmax * (d - tl.sum(d * softmax, 2)[:, :, None]),
        )
        shrink, own = tl.zeros_like(factor), terms + token * (LOGITS + 3)
        slopes += token * slopes_stride
        starts, slope_starts = (own, own, own[:, :, None]), (slopes, slopes, slopes[:, :, None])
        for part in tl.static_range(3):
            scale, products = tl.load(scales + part).to(tl.float32), dlogits[part] * normed[part]
            dscale = tl.sum(tl.sum(products, 2) if part == 2 else products, 1)[:, None]
            tl.store(starts[part] + offsets[part], dlogits[part], inside[part])
            tl.store(own + LOGITS + part, dscale, real)
            tl.store(slope_starts[part] + offsets[part], dlogits[part] * scale * factors[part], inside[part])
            shrink += dscale * scale
        tl.store(shrinks + token, -shrink * factor * factor / features, real)


def _tokens_at_once(n: int) -> int:
    return max(1, 128 // power_of_two(n) ** 2)


def _launch(x: Tensor, tensors: tuple[Maybe, ...], count: int, o: Options, slopes_stride: int) -> None:
    tokens, n, width = x.shape
    launch_often(
        _token_weights, (cdiv(tokens, _tokens_at_once(n)),), tensors, tokens, count, float(n * width), *o,
        slopes_stride, n, power_of_two(n), _tokens_at_once(n), num_warps=1, fused_multiply_add=False,
    )  # fmt: skip


def forward(
    x: Tensor, shares: Tensor, bias: Tensor, scales: Tensor, o: Options, out: Weights, projected: Tensor
) -> None:
    _launch(
        x, (projected, shares, bias.contiguous(), scales.contiguous(), *out, *[None] * 7), len(shares), o, 0
    )


def backward(
    x: Tensor, projected: Tensor, bias: Tensor, scales: Tensor, o: Options, dweights: Weights,
    terms: Tensor, slopes: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Fills `terms` and `slopes`, and returns pre and the shrinks."""
    tokens, n, _ = x.shape
    pre, shrinks = terms.new_empty((tokens, n)), terms.new_empty(tokens)
    whole_tiles = cdiv(tokens, _tokens_at_once(n)) * _tokens_at_once(n)
    kept = terms.new_empty((whole_tiles, 2 * o.iterations, power_of_two(n)))
    parameters, incoming = ([t.contiguous() for t in group] for group in ((bias, scales), dweights))
    tensors = projected, None, *parameters, pre, None, None, *incoming, kept, terms, slopes, shrinks
    _launch(x, tensors, 0, o, slopes.stride(0))
    return pre, shrinks
