"""The terms of cross entropy and their gradient, over rows of logits.

The mathematics is in `reference.py`. `_statistics` reads the logits once, a program
to a row. `_gradient` reads them again and writes the gradient, which may take their place.
Neither reads the row of an ignored token.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.elementary import exp
from ...core.kernels.launch import as_long_rows, cdiv, launch, power_of_two, warps
from ...core.kernels.tiles import row_and_columns, row_start
from ..logits.kernel import add_to_lanes, columns, load_logits, merge_lanes, start_lanes, times_exp, walk
from ..logits.reference import LogitTransform
from .reference import Options, Tokens

#: Bytes that a logit takes beside its slot in a head's scratch buffer.
WORKING_BYTES = 0


@triton.jit
def finish_row(
    terms: tl.tensor,
    weights: tl.tensor,
    picked: tl.tensor,
    shift: tl.tensor,
    others: tl.tensor,
    class_total: tl.tensor,
    class_dot: tl.tensor,
    BY_PROBABILITY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Store a row's terms, given others = Σ exp(z - shift) without the label's logit `picked`.

    `class_dot` is Σ class_weight * (z - shift). Returns the gradient's (soft, hard, flat). `hard`
    is formed from `others`, so that a confident token loses nothing to cancellation.
    """
    own = exp(picked - shift)
    total = others + own
    log_total = tl.log(total) + (others - (total - own)) / total  # what the sum rounded away
    lse = shift + log_total
    factor = own / total if BY_PROBABILITY else 1.0
    tl.store(terms, factor * (shift - picked + log_total))
    tl.store(terms + 1, 0.0 if class_dot is None else factor * (class_total * log_total - class_dot))
    tl.store(terms + 2, factor * tl.minimum(lse * lse, 3e38))  # finite, for a weight of 0
    nll = factor * tl.load(weights)
    flat = factor * tl.load(weights + 1)
    pull = flat * class_total + lse * (2 * factor * tl.load(weights + 2))
    return (nll + pull) / total, (pull * own - nll * others) / total, flat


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
    slopes: tl.tensor,
    predicted: tl.tensor,
    SMOOTH: tl.constexpr,
    BY_PROBABILITY: tl.constexpr,
    HOLES: tl.constexpr,
    VOCABULARY: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row = row_start(logits, token)
    label = tl.load(labels + token).to(tl.int32)
    end = tl.where(label < 0, 0, VOCABULARY)
    label = tl.maximum(label, 0)
    picked, _ = load_logits(row, label, transform, VOCABULARY)
    if HOLES:
        picked = tl.full((), -float("inf"), tl.float32)

    pivot = tl.where(picked > -float("inf"), picked, 0.0)  # keeps a common offset out of the sum
    peaks, sums = start_lanes(LANES)
    bests = tl.zeros((LANES,), tl.int32)
    class_totals = tl.zeros((LANES,), tl.float32)
    class_dots = tl.zeros((LANES,), tl.float32)
    for start in range(0, end, 8 * LANES):
        cols = columns(start, LANES, VOCABULARY)
        z, _slope = load_logits(row, cols, transform, VOCABULARY)
        rivals = (cols < VOCABULARY) & (cols != label)
        if HOLES:
            rivals &= tl.load(row + cols, cols < VOCABULARY, other=0.0).to(tl.float32) != -float("inf")
        tops, sums = add_to_lanes(peaks, sums, z, rivals, None)
        if predicted is not None:
            first = tl.min(tl.where(rivals & (z == tops[:, None]), cols, VOCABULARY), 1)
            bests = tl.where(tops > peaks, first, bests)
        peaks = tops
        if SMOOTH:
            cw = _class_weights(class_weight, cols, VOCABULARY)
            class_totals += tl.sum(cw, 1)
            class_dots += tl.sum(cw * (z - pivot), 1)

    peak, others = merge_lanes(peaks, sums, None)
    if predicted is not None:  # the first of equals, as in PyTorch
        best = tl.min(tl.where(peaks == peak, bests, VOCABULARY))
        best = tl.where(picked == peak, tl.minimum(best, label), best)
        tl.store(predicted + token, tl.where(picked > peak, label, best))
    shift = tl.maximum(peak, picked)
    class_total = tl.sum(class_totals)
    class_dot = tl.sum(class_dots) - class_total * (shift - pivot)
    soft, hard, flat = finish_row(
        terms + 3 * token, weights + 3 * token, picked, shift, others * exp(peak - shift),
        class_total, class_dot if SMOOTH else None, BY_PROBABILITY,
    )  # fmt: skip
    tl.store(slopes + 4 * token, shift)
    tl.store(slopes + 4 * token + 1, soft)
    tl.store(slopes + 4 * token + 2, hard)
    tl.store(slopes + 4 * token + 3, flat)


@triton.jit
def label_gradient(z: tl.tensor, cols: tl.tensor, label: tl.tensor, slopes: tl.tensor) -> tl.tensor:
    """The gradient with respect to z, without the flat part that smoothing adds."""
    return tl.where(cols == label, tl.load(slopes + 2), tl.load(slopes + 1) * exp(z - tl.load(slopes)))


@triton.jit(do_not_specialize_on_alignment=["labels"])
def _gradient(
    logits: tl.tensor,
    transform: tl.tensor,
    class_weight: tl.tensor,
    labels: tl.tensor,
    slopes: tl.tensor,
    out: tl.tensor,
    tilts: tl.tensor,
    SMOOTH: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, cols = row_and_columns(tl.program_id(0), VOCABULARY, BLOCK, tl.int32)
    label = tl.load(labels + token).to(tl.int32)
    if label < 0:
        tl.store(row_start(out, token) + cols, 0.0, cols < VOCABULARY)
        return
    z, slope = load_logits(row_start(logits, token), cols, transform, VOCABULARY)
    dz = label_gradient(z, cols, label, slopes + 4 * token)
    if tilts is not None:
        d = z - tl.load(slopes + 4 * token)
        dz += tl.load(tilts + token) * times_exp(d, exp(d))
    if SMOOTH:
        dz -= tl.load(slopes + 4 * token + 3) * _class_weights(class_weight, cols, VOCABULARY)
    tl.store(row_start(out, token) + cols, dz * slope, cols < VOCABULARY)


def statistics(logits: Tensor, transform: LogitTransform, tokens: Tokens, o: Options) -> None:
    vocabulary = logits.shape[-1]
    lanes, num_warps = walk(vocabulary)
    launch(
        _statistics, (len(tokens.labels),),
        as_long_rows(logits), tuple(transform), o.class_weight, *tokens,
        o.smooth, o.by_probability, o.holes, vocabulary, lanes, num_warps=num_warps,
    )  # fmt: skip


def gradient(
    logits: Tensor,
    transform: LogitTransform,
    labels: Tensor,
    slopes: Tensor,
    o: Options,
    out: Tensor,
    tilts: Tensor | None = None,
) -> None:
    vocabulary = logits.shape[-1]
    block = min(2048, power_of_two(vocabulary))
    launch(
        _gradient, (len(labels) * cdiv(vocabulary, block),),
        as_long_rows(logits), tuple(transform), o.class_weight, labels, slopes, as_long_rows(out), tilts,
        o.smooth, vocabulary, block, num_warps=warps(block, 16),
    )  # fmt: skip
