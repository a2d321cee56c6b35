"""From each token's projection to its three mixing weights, and back. See `reference.py`.

A token has only n² + 2n logits, so all of Sinkhorn's iterations run in registers, and the bytes moved are
negligible. Forward saves nothing of the iterations. Backward repeats them, storing only each step's row or
column sums, and then walks back through the steps: multiplying by a step's sums undoes it.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.elementary import accurate_exp
from ...core.kernels.launch import cdiv, launch_cached, power_of_two
from ...core.kernels.tiles import indices
from .reference import HyperSettings, Weights


@triton.jit
def _sigmoids(z: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The sigmoid s and its derivative, without forming 1 - s, which would cancel."""
    e = accurate_exp(-tl.abs(z), False)
    larger = tl.div_rn(1.0, 1 + e)
    return tl.where(z < 0, e * larger, larger), e * larger * larger


@triton.jit
def _sinkhorn_step(
    matrix: tl.tensor,
    exists: tl.tensor,
    eps: tl.tensor,
    saved_sums: tl.tensor,
    step: tl.tensor,
    AXIS: tl.constexpr,
) -> tl.tensor:
    """Divides the (tokens, n, n) `matrix` by its sums along AXIS, which `saved_sums` receives, if given.

    `exists` is the (1, PADDED) mask of the n streams.
    """
    sums = tl.where(exists, tl.sum(matrix, AXIS) + eps, 1.0)
    if saved_sums is not None:
        tl.store(saved_sums + step * sums.shape[1], sums)
    return tl.div_rn(matrix, tl.broadcast_to(tl.expand_dims(sums, AXIS), matrix.shape))


@triton.jit
def _undo_sinkhorn_step(
    matrix: tl.tensor, d: tl.tensor, saved_sums: tl.tensor, step: tl.tensor, AXIS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The matrix and its gradient `d` as they were before that step."""
    sums = tl.broadcast_to(tl.expand_dims(tl.load(saved_sums + step * matrix.shape[1]), AXIS), matrix.shape)
    return matrix * sums, tl.div_rn(d - tl.expand_dims(tl.sum(d * matrix, AXIS), AXIS), sums)


@triton.jit
def _sum_partials(pointers: tl.tensor, mask: tl.tensor, count: tl.tensor, stride: tl.tensor) -> tl.tensor:
    total = tl.zeros(pointers.shape, tl.float32)
    for i in range(count):
        total += tl.load(pointers + i * stride, mask, other=0.0)
    return total


@triton.jit(do_not_specialize=["tokens", "count", "iterations"])
def _token_weights(
    projected: tl.tensor, partial: tl.tensor, bias: tl.tensor, scales: tl.tensor,
    pre: tl.tensor, post: tl.tensor, residual: tl.tensor,
    dpre: tl.tensor, dpost: tl.tensor, dresidual: tl.tensor,
    saved_sums: tl.tensor, param_terms: tl.tensor, dprojection: tl.tensor, x_coefficients: tl.tensor,
    tokens: tl.tensor, count: tl.tensor, features: tl.tensor, iterations: tl.tensor,
    eps: tl.tensor, pre_eps: tl.tensor, sinkhorn_eps: tl.tensor, post_scale: tl.tensor,
    dprojection_stride: tl.tensor, N: tl.constexpr, PADDED: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """Both directions, for TOKENS tokens. N is the number of streams, and PADDED the next power of two.

    Forward adds up the projection's `count` `partial` sums, and fills `projected` and the three weights.

    Backward reads `projected` and the weights' gradients, and has `saved_sums` as scratch memory. It fills
    `param_terms`, and what the projection's backward needs: `pre` again, `dprojection` with the gradient of
    x @ phi, and `x_coefficients` with the multiple of x that the norm adds to each token's dx.
    """
    token, i = indices(tl.program_id(0), TOKENS)[:, None], tl.arange(0, PADDED)[None, :]
    pair, LOGITS = i[:, :, None] * N + i[:, None, :], N * N + 2 * N
    is_pair = (i < N)[:, :, None] & (i < N)[:, None, :]
    row_mask = token < tokens
    in_vector, in_matrix, row = row_mask & (i < N), row_mask[:, :, None] & is_pair, token * (LOGITS + 1)
    # For each of pre, post and residual: where its logits lie in `projected`, and their mask.
    positions = (row + i, row + N + i, row[:, :, None] + 2 * N + pair)
    masks = (in_vector, in_vector, in_matrix)

    if partial is None:
        rstd = tl.load(projected + row + LOGITS, row_mask, other=0.0)
    else:
        stride = tokens.to(tl.int64) * (LOGITS + 1)
        squares = _sum_partials(partial + row + LOGITS, row_mask, count, stride)
        rstd = tl.where(row_mask, tl.div_rn(1.0, tl.sqrt_rn(squares / features + eps)), 0.0)
        tl.store(projected + row + LOGITS, rstd, row_mask)
    rstds, offsets = (rstd, rstd, rstd[:, :, None]), (i, N + i, 2 * N + pair)
    normed = ()  # type: tuple[tl.tensor, ...]
    logits = ()  # type: tuple[tl.tensor, ...]
    for part in tl.static_range(3):
        if partial is None:
            values = tl.load(projected + positions[part], masks[part], other=0.0)
        else:
            values = _sum_partials(partial + positions[part], masks[part], count, stride) * rstds[part]
            tl.store(projected + positions[part], values, masks[part])
        biases = tl.load(bias + offsets[part], offsets[part] < LOGITS, other=0.0).to(tl.float32)
        normed += (values,)
        logits += (values * tl.load(scales + part).to(tl.float32) + biases,)

    # Both directions compute the weights from the logits.
    gate, gate_slope = _sigmoids(logits[0])
    tl.store(pre + token * N + i, gate + pre_eps, in_vector)
    post_gate, post_slope = _sigmoids(logits[1])
    z = tl.where((i < N)[:, None, :], logits[2], -float("inf"))
    e = accurate_exp(z - tl.max(z, 2)[:, :, None], False)
    softmax = tl.where(is_pair, tl.div_rn(e, tl.broadcast_to(tl.sum(e, 2)[:, :, None], e.shape)), 0.0)
    if saved_sums is not None:
        saved_sums += token * (2 * iterations * PADDED) + i
    matrix = tl.where(is_pair, softmax + sinkhorn_eps, 0.0)
    matrix = _sinkhorn_step(matrix, i < N, sinkhorn_eps, saved_sums, 0, 1)
    for step in range(1, iterations):
        matrix = _sinkhorn_step(matrix, i < N, sinkhorn_eps, saved_sums, 2 * step - 1, 2)
        matrix = _sinkhorn_step(matrix, i < N, sinkhorn_eps, saved_sums, 2 * step, 1)

    if saved_sums is None:  # forward
        tl.store(post + token * N + i, post_gate * post_scale, in_vector)
        tl.store(residual + token[:, :, None] * (N * N) + pair, matrix, in_matrix)
    else:
        tl.debug_barrier()  # a thread reads sums that other threads have stored
        d = tl.load(dresidual + token[:, :, None] * (N * N) + pair, in_matrix, other=0.0)
        for step in range(iterations - 1, 0, -1):
            matrix, d = _undo_sinkhorn_step(matrix, d, saved_sums, 2 * step, 1)
            matrix, d = _undo_sinkhorn_step(matrix, d, saved_sums, 2 * step - 1, 2)
        matrix, d = _undo_sinkhorn_step(matrix, d, saved_sums, 0, 1)
        dlogits = (
            tl.load(dpre + token * N + i, in_vector, other=0.0) * gate_slope,
            tl.load(dpost + token * N + i, in_vector, other=0.0) * post_slope * post_scale,
            softmax * (d - tl.sum(d * softmax, 2)[:, :, None]),
        )
        through_rstd, term_row = tl.zeros_like(rstd), param_terms + token * (LOGITS + 3)
        dprojection += token * dprojection_stride
        term_rows = (term_row, term_row, term_row[:, :, None])
        dprojection_rows = (dprojection, dprojection, dprojection[:, :, None])
        for part in tl.static_range(3):
            scale, products = tl.load(scales + part).to(tl.float32), dlogits[part] * normed[part]
            dscale = tl.sum(tl.sum(products, 2) if part == 2 else products, 1)[:, None]
            tl.store(term_rows[part] + offsets[part], dlogits[part], masks[part])
            tl.store(term_row + LOGITS + part, dscale, row_mask)
            pointers = dprojection_rows[part] + offsets[part]
            tl.store(pointers, dlogits[part] * scale * rstds[part], masks[part])
            through_rstd += dscale * scale
        tl.store(x_coefficients + token, -through_rstd * rstd * rstd / features, row_mask)


def _tokens_per_program(n: int) -> int:
    return max(1, 128 // power_of_two(n) ** 2)


def _launch(
    x: Tensor, tensors: tuple[Tensor | None, ...], count: int, options: HyperSettings, dprojection_stride: int
) -> None:
    tokens, n, width = x.shape
    tile = _tokens_per_program(n)
    launch_cached(
        _token_weights, (cdiv(tokens, tile),), tensors, tokens, count, float(n * width), *options,
        dprojection_stride, n, power_of_two(n), tile, num_warps=1, fused_multiply_add=False,
    )  # fmt: skip


def forward(
    x: Tensor, partial: Tensor, bias: Tensor, scales: Tensor, options: HyperSettings, weights: Weights,
    projected: Tensor,
) -> None:  # fmt: skip
    """Fills `weights` and `projected` from the projection's `partial` sums. `x` gives only the shape."""
    tensors = (projected, partial, bias.contiguous(), scales.contiguous(), *weights, *[None] * 7)
    _launch(x, tensors, len(partial), options, 0)


def backward(
    x: Tensor, projected: Tensor, bias: Tensor, scales: Tensor, options: HyperSettings, dweights: Weights,
    param_terms: Tensor, dprojection: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Fills `param_terms` and `dprojection`, and returns `pre` and `x_coefficients`."""
    tokens, n, _ = x.shape
    pre, x_coefficients = param_terms.new_empty((tokens, n)), param_terms.new_empty(tokens)
    padded_tokens = cdiv(tokens, _tokens_per_program(n)) * _tokens_per_program(n)  # its stores have no mask
    saved_sums = param_terms.new_empty((padded_tokens, 2 * options.iterations, power_of_two(n)))
    parameters, incoming = ([t.contiguous() for t in group] for group in ((bias, scales), dweights))
    outputs = (saved_sums, param_terms, dprojection, x_coefficients)
    tensors = (projected, None, *parameters, pre, None, None, *incoming, *outputs)
    _launch(x, tensors, 0, options, dprojection.stride(0))
    return pre, x_coefficients
