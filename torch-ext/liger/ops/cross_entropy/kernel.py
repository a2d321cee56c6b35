"""Cross entropy's two kernels. `reference.py` defines the terms and the `coefs` that pass between them.

Neither kernel reads the row of an ignored token.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.elementary import exp
from ...core.kernels.launch import cdiv, launch, power_of_two, strided_rows, warps
from ...core.kernels.tiles import row_and_columns, row_start
from ..logits.kernel import (
    block_columns,
    init_lanes,
    lanes_and_warps,
    load_logits,
    reduce_lanes,
    times_exp,
    update_lanes,
)
from ..logits.reference import LogitTransform
from .reference import TermOptions, TokenBuffers

#: Temporary bytes for each logit, which an LM head counts against its budget.
WORKING_BYTES = 0


@triton.jit
def finish_row(
    terms: tl.tensor,
    weights: tl.tensor,
    label_z: tl.tensor,
    shift: tl.tensor,
    others: tl.tensor,
    class_sum: tl.tensor,
    class_dot: tl.tensor,
    BY_PROBABILITY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Stores a token's three terms, and returns its exp_coef, label_grad and uniform_coef.

    `others` is Σ exp(z - shift) over all classes but the label, whose logit is `label_z`. `class_sum` is Σ
    class_weight, and `class_dot` is Σ class_weight * (z - shift), or None without smoothing. label_grad is
    computed from `others`, so a confident token loses nothing to cancellation.
    """
    label_exp = exp(label_z - shift)
    sum_exp = others + label_exp
    # Adds back what the sum rounded away.
    log_sum = tl.log(sum_exp) + (others - (sum_exp - label_exp)) / sum_exp
    lse = shift + log_sum
    factor = label_exp / sum_exp if BY_PROBABILITY else 1.0
    tl.store(terms, factor * (shift - label_z + log_sum))
    tl.store(terms + 1, 0.0 if class_dot is None else factor * (class_sum * log_sum - class_dot))
    tl.store(terms + 2, factor * tl.minimum(lse * lse, 3e38))  # finite, so a weight of 0 gives 0
    nll_weight = factor * tl.load(weights)
    uniform_coef = factor * tl.load(weights + 1)
    lse_weight = uniform_coef * class_sum + lse * (2 * factor * tl.load(weights + 2))
    return (
        (nll_weight + lse_weight) / sum_exp,
        (lse_weight * label_exp - nll_weight * others) / sum_exp,
        uniform_coef,
    )


@triton.jit
def _class_weights(class_weight: tl.tensor, cols: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    if class_weight is None:
        weights = (cols < VOCABULARY).to(tl.float32)
    else:
        weights = tl.load(class_weight + cols, cols < VOCABULARY, other=0.0)
    return weights


@triton.jit(do_not_specialize_on_alignment=["labels", "weights", "terms", "predicted"])
def _statistics(
    logits: tl.tensor,
    transform: tl.tensor,
    class_weight: tl.tensor,
    labels: tl.tensor,
    weights: tl.tensor,
    terms: tl.tensor,
    coefs: tl.tensor,
    predicted: tl.tensor,
    SMOOTH: tl.constexpr,
    BY_PROBABILITY: tl.constexpr,
    EXCLUDE_NEG_INF: tl.constexpr,
    VOCABULARY: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """lse = log Σ exp(z) by an online softmax, and from it the token's terms, coefs and argmax.

    Reads the logits once. A program takes one row.
    """
    token = tl.program_id(0).to(tl.int64)
    row = row_start(logits, token)
    label = tl.load(labels + token).to(tl.int32)
    end = tl.where(label < 0, 0, VOCABULARY)
    label = tl.maximum(label, 0)
    label_z, _ = load_logits(row, label, transform, VOCABULARY)
    if EXCLUDE_NEG_INF:
        label_z = tl.full((), -float("inf"), tl.float32)

    pivot = tl.where(label_z > -float("inf"), label_z, 0.0)  # subtracted so that `class_dots` stays small
    maxima, sums = init_lanes(LANES)
    argmaxes = tl.zeros((LANES,), tl.int32)
    class_sums = tl.zeros((LANES,), tl.float32)
    class_dots = tl.zeros((LANES,), tl.float32)
    for start in range(0, end, 8 * LANES):
        cols = block_columns(start, LANES, VOCABULARY)
        z, _slope = load_logits(row, cols, transform, VOCABULARY)
        is_other = (cols < VOCABULARY) & (cols != label)
        if EXCLUDE_NEG_INF:
            is_other &= tl.load(row + cols, cols < VOCABULARY, other=0.0).to(tl.float32) != -float("inf")
        new_maxima, sums = update_lanes(maxima, sums, z, is_other, None)
        if predicted is not None:
            first = tl.min(tl.where(is_other & (z == new_maxima[:, None]), cols, VOCABULARY), 1)
            argmaxes = tl.where(new_maxima > maxima, first, argmaxes)
        maxima = new_maxima
        if SMOOTH:
            cw = _class_weights(class_weight, cols, VOCABULARY)
            class_sums += tl.sum(cw, 1)
            class_dots += tl.sum(cw * (z - pivot), 1)

    z_max, others = reduce_lanes(maxima, sums, None)
    if predicted is not None:  # ties go to the lowest index, as in PyTorch
        argmax = tl.min(tl.where(maxima == z_max, argmaxes, VOCABULARY))
        argmax = tl.where(label_z == z_max, tl.minimum(argmax, label), argmax)
        tl.store(predicted + token, tl.where(label_z > z_max, label, argmax))
    shift = tl.maximum(z_max, label_z)
    class_sum = tl.sum(class_sums)
    class_dot = tl.sum(class_dots) - class_sum * (shift - pivot)
    exp_coef, label_grad, uniform_coef = finish_row(
        terms + 3 * token, weights + 3 * token, label_z, shift, others * exp(z_max - shift),
        class_sum, class_dot if SMOOTH else None, BY_PROBABILITY,
    )  # fmt: skip
    tl.store(coefs + 4 * token, shift)
    tl.store(coefs + 4 * token + 1, exp_coef)
    tl.store(coefs + 4 * token + 2, label_grad)
    tl.store(coefs + 4 * token + 3, uniform_coef)


@triton.jit
def label_gradient(z: tl.tensor, cols: tl.tensor, label: tl.tensor, coefs: tl.tensor) -> tl.tensor:
    """dz without the `uniform_coef` part. `coefs` points to the token's four."""
    return tl.where(cols == label, tl.load(coefs + 2), tl.load(coefs + 1) * exp(z - tl.load(coefs)))


@triton.jit(do_not_specialize_on_alignment=["labels"])
def _gradient(
    logits: tl.tensor,
    transform: tl.tensor,
    class_weight: tl.tensor,
    labels: tl.tensor,
    coefs: tl.tensor,
    out: tl.tensor,
    entropy_coef: tl.tensor,
    SMOOTH: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """out = dz * slope, with dz from the token's coefs.

    Reads the logits once and writes the gradient once, possibly over them. A program takes one block of a
    row.
    """
    token, cols = row_and_columns(tl.program_id(0), VOCABULARY, BLOCK, tl.int32)
    label = tl.load(labels + token).to(tl.int32)
    if label < 0:
        tl.store(row_start(out, token) + cols, 0.0, cols < VOCABULARY)
        return
    z, slope = load_logits(row_start(logits, token), cols, transform, VOCABULARY)
    dz = label_gradient(z, cols, label, coefs + 4 * token)
    if entropy_coef is not None:
        d = z - tl.load(coefs + 4 * token)
        dz += tl.load(entropy_coef + token) * times_exp(d, exp(d))
    if SMOOTH:
        dz -= tl.load(coefs + 4 * token + 3) * _class_weights(class_weight, cols, VOCABULARY)
    tl.store(row_start(out, token) + cols, dz * slope, cols < VOCABULARY)


def statistics(logits: Tensor, transform: LogitTransform, tokens: TokenBuffers, options: TermOptions) -> None:
    vocabulary = logits.shape[-1]
    lanes, num_warps = lanes_and_warps(vocabulary)
    launch(
        _statistics, (len(tokens.labels),),
        strided_rows(logits), tuple(transform), options.class_weight, *tokens,
        options.smooth, options.by_probability, options.exclude_neg_inf,
        vocabulary, lanes, num_warps=num_warps,
    )  # fmt: skip


def gradient(
    logits: Tensor,
    transform: LogitTransform,
    labels: Tensor,
    coefs: Tensor,
    options: TermOptions,
    out: Tensor,
    entropy_coef: Tensor | None = None,
) -> None:
    vocabulary = logits.shape[-1]
    block = min(2048, power_of_two(vocabulary))
    launch(
        _gradient, (len(labels) * cdiv(vocabulary, block),),
        strided_rows(logits), tuple(transform), options.class_weight, labels, coefs, strided_rows(out),
        entropy_coef, options.smooth, vocabulary, block, num_warps=warps(block, 16),
    )  # fmt: skip
