"""Cross entropy with the total variation distance, in Triton. `reference.py` has the mathematics."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.elementary import exp, log_ratio
from ...core.kernels.launch import cdiv, launch, power_of_two, strided_rows, warps
from ...core.kernels.tiles import row_and_columns, row_start
from ..logits.kernel import block_columns, init_lanes, lanes_and_warps, reduce_lanes, update_lanes


@triton.jit
def _sign(x: tl.tensor) -> tl.tensor:
    """-1, 0 or 1. A NaN propagates."""
    return tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, x))


@triton.jit
def _probabilities(
    student: tl.tensor, teacher: tl.tensor, cols: tl.tensor, normalisers: tl.tensor,
    VOCABULARY: tl.constexpr, EVICT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """q, q - p and sign(q - p) for a block, all 0 past the row's end. `normalisers` is `summary[:4]`."""
    s = tl.load(student + cols, cols < VOCABULARY, other=0.0, eviction_policy=EVICT).to(tl.float32)
    t = tl.load(teacher + cols, cols < VOCABULARY, other=0.0, eviction_policy=EVICT).to(tl.float32)
    q = tl.where(cols < VOCABULARY, exp(s - normalisers[0] - normalisers[1]), 0.0)
    gap = q - tl.where(cols < VOCABULARY, exp(t - normalisers[2] - normalisers[3]), 0.0)
    return q, gap, _sign(gap)


@triton.jit
def _dominance_threshold(log_sum: tl.tensor) -> tl.tensor:
    """The q above which a class counts as dominant: 0.5 if the largest q is over 0.77, else an impossible 2.

    No q is ever near the threshold, so forward and backward pick the same class however they round.
    """
    return tl.where(log_sum < 0.25, 0.5, 2.0)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["labels"])
def _losses(
    students: tl.tensor,
    teachers: tl.tensor,
    labels: tl.tensor,
    losses: tl.tensor,
    summary: tl.tensor,
    tokens: tl.tensor,
    VOCABULARY: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """losses = (-log q[label], Σ |q - p| / 2), and the token's summary. A program takes one token.

    Reads both rows twice: first for their normalisers, and then backwards, because their ends are still in
    L2. The second read uses `evict_first`, which makes room in L2 for other rows.
    """
    token = tl.program_id(0).to(tl.int64)
    student, teacher = row_start(students, token), row_start(teachers, token)
    s_maxima, s_sums = init_lanes(LANES)
    t_maxima, t_sums = init_lanes(LANES)
    for start in range(0, VOCABULARY, 8 * LANES):
        cols = block_columns(start, LANES, VOCABULARY)
        s = tl.load(student + cols, cols < VOCABULARY, other=0.0).to(tl.float32)
        t = tl.load(teacher + cols, cols < VOCABULARY, other=0.0).to(tl.float32)
        s_maxima, s_sums = update_lanes(s_maxima, s_sums, s, cols < VOCABULARY, None)
        t_maxima, t_sums = update_lanes(t_maxima, t_sums, t, cols < VOCABULARY, None)
    s_max, s_sum = reduce_lanes(s_maxima, s_sums, None)
    t_max, t_sum = reduce_lanes(t_maxima, t_sums, None)
    normalisers = (s_max, tl.log(s_sum), t_max, tl.log(t_sum))

    distances, signed_masses = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32)
    other_masses, other_gaps = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32)
    blocks: tl.constexpr = (VOCABULARY + 8 * LANES - 1) // (8 * LANES)
    for block in range(blocks):
        cols = block_columns((blocks - 1 - block) * (8 * LANES), LANES, VOCABULARY)
        q, gap, sign = _probabilities(student, teacher, cols, normalisers, VOCABULARY, "evict_first")
        distances += tl.sum(tl.abs(gap), 1)
        dominant = q > _dominance_threshold(normalisers[1])  # the other sums leave it out
        q = tl.where(dominant, 0.0, q)
        other_masses += tl.sum(q, 1)
        other_gaps += tl.sum(tl.where(dominant, 0.0, gap), 1)
        signed_masses += tl.sum(sign * q, 1)
    picked = tl.load(student + tl.maximum(tl.load(labels + token), 0)).to(tl.float32)
    other_mass, has_dominant = tl.sum(other_masses), _dominance_threshold(normalisers[1]) < 1
    # With a dominant class the log of the sum is -log(1 - other_mass), which keeps a loss below 1e-7.
    log_sum = tl.where(has_dominant, log_ratio(other_mass, 2 - other_mass, normalisers[1]), normalisers[1])
    tl.store(losses + token, s_max - picked + log_sum)
    tl.store(losses + tokens + token, 0.5 * tl.sum(distances))
    for i in tl.static_range(4):
        tl.store(summary + 7 * token + i, normalisers[i])
    signed_mass, dominant_sign = tl.sum(signed_masses), _sign(-tl.sum(other_gaps))
    centred = dominant_sign * other_mass - signed_mass
    signed_mass += tl.where(has_dominant, dominant_sign * (1 - other_mass), 0.0)
    tl.store(summary + 7 * token + 4, signed_mass)
    tl.store(summary + 7 * token + 5, other_mass)
    tl.store(summary + 7 * token + 6, centred)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["labels"])
def _student_gradient(
    students: tl.tensor,
    teachers: tl.tensor,
    labels: tl.tensor,
    summary: tl.tensor,
    upstream: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """dz = ce_weight * (q - [label]) + tvd_weight * q * (σ - Σ σ q), with the weights from `upstream`.

    Reads both sides' logits once and writes the gradient once. A program takes one block of a row.
    """
    token, cols = row_and_columns(tl.program_id(0), VOCABULARY, BLOCK, tl.int32)
    summary += 7 * token
    normalisers = (tl.load(summary), tl.load(summary + 1), tl.load(summary + 2), tl.load(summary + 3))
    q, _, sign = _probabilities(
        row_start(students, token), row_start(teachers, token), cols, normalisers, VOCABULARY, ""
    )
    label = tl.load(labels + token).to(tl.int32)
    ce_weight, tvd_weight = tl.load(upstream + token), 0.5 * tl.load(upstream + tokens + token)
    dominant = q > _dominance_threshold(normalisers[1])
    q_minus_one = tl.where(dominant, -tl.load(summary + 5), q - 1)
    centred = tl.where(dominant, tl.load(summary + 6), sign - tl.load(summary + 4))
    dz = ce_weight * tl.where(cols == label, q_minus_one, q) + tvd_weight * q * centred
    tl.store(out + token * VOCABULARY + cols, tl.where(label < 0, 0.0, dz), cols < VOCABULARY)


def forward(student: Tensor, teacher: Tensor, labels: Tensor, losses: Tensor, summary: Tensor) -> None:
    # With more lanes fewer rows are in flight, so more of each stays in L2. More than these would spill.
    lanes, num_warps = lanes_and_warps(student.shape[-1], 1024)
    launch(
        _losses, (len(labels),),
        strided_rows(student), strided_rows(teacher), labels, losses, summary, len(labels),
        student.shape[-1], lanes, num_warps=num_warps,
    )  # fmt: skip


def backward(
    student: Tensor, teacher: Tensor, labels: Tensor, summary: Tensor, upstream: Tensor, out: Tensor
) -> None:
    vocabulary = student.shape[-1]
    block = min(2048, power_of_two(vocabulary))
    launch(
        _student_gradient, (len(labels) * cdiv(vocabulary, block),),
        strided_rows(student), strided_rows(teacher), labels, summary, upstream.contiguous(), out,
        len(labels), vocabulary, block, num_warps=warps(block, 8),
    )  # fmt: skip
