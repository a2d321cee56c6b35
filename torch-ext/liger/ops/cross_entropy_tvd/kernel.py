"""Each token's cross entropy and its total variation distance from a teacher. See the reference.

Forward reads both rows for their normalisers, and again from their ends, which are still in L2. That
second read makes room there for other rows. Backward reads both once and writes the gradient.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.elementary import exp
from ...core.kernels.launch import as_long_rows, cdiv, launch, power_of_two, warps
from ...core.kernels.tiles import row_and_columns, row_start
from ..logits.kernel import add_to_lanes, columns, merge_lanes, start_lanes, walk


@triton.jit
def _sign(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, x))


@triton.jit
def _probabilities(
    student: tl.tensor, teacher: tl.tensor, cols: tl.tensor, normalisers: tl.tensor,
    VOCABULARY: tl.constexpr, EVICT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """q, q - p and the latter's sign; 0 past the row's end."""
    s = tl.load(student + cols, cols < VOCABULARY, other=0.0, eviction_policy=EVICT).to(tl.float32)
    t = tl.load(teacher + cols, cols < VOCABULARY, other=0.0, eviction_policy=EVICT).to(tl.float32)
    q = tl.where(cols < VOCABULARY, exp(s - normalisers[0] - normalisers[1]), 0.0)
    gap = q - tl.where(cols < VOCABULARY, exp(t - normalisers[2] - normalisers[3]), 0.0)
    return q, gap, _sign(gap)


@triton.jit
def _dominance(log_sum: tl.tensor) -> tl.tensor:
    """The q above which a class is dominant: 0.5 if one has over 0.77, and else out of reach.

    No q is near it, so forward and backward agree however they round.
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
    token = tl.program_id(0).to(tl.int64)
    student, teacher = row_start(students, token), row_start(teachers, token)
    s_peaks, s_sums = start_lanes(LANES)
    t_peaks, t_sums = start_lanes(LANES)
    for start in range(0, VOCABULARY, 8 * LANES):
        cols = columns(start, LANES, VOCABULARY)
        s = tl.load(student + cols, cols < VOCABULARY, other=0.0).to(tl.float32)
        t = tl.load(teacher + cols, cols < VOCABULARY, other=0.0).to(tl.float32)
        s_peaks, s_sums = add_to_lanes(s_peaks, s_sums, s, cols < VOCABULARY, None)
        t_peaks, t_sums = add_to_lanes(t_peaks, t_sums, t, cols < VOCABULARY, None)
    s_peak, s_sum = merge_lanes(s_peaks, s_sums, None)
    t_peak, t_sum = merge_lanes(t_peaks, t_sums, None)
    normalisers = (s_peak, tl.log(s_sum), t_peak, tl.log(t_sum))

    distances, leads = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32)
    rests, drifts = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32)
    EXACT: tl.constexpr = student.dtype.element_ty == tl.float32
    blocks: tl.constexpr = (VOCABULARY + 8 * LANES - 1) // (8 * LANES)
    for block in range(blocks):
        cols = columns((blocks - 1 - block) * (8 * LANES), LANES, VOCABULARY)
        q, gap, sign = _probabilities(student, teacher, cols, normalisers, VOCABULARY, "evict_first")
        distances += tl.sum(tl.abs(gap), 1)
        if EXACT:  # these sums leave out a dominant class
            dominant = q > _dominance(normalisers[1])
            q = tl.where(dominant, 0.0, q)
            rests += tl.sum(q, 1)
            drifts += tl.sum(tl.where(dominant, 0.0, gap), 1)
        leads += tl.sum(sign * q, 1)
    picked = tl.load(student + tl.maximum(tl.load(labels + token), 0)).to(tl.float32)
    tl.store(losses + token, s_peak - picked + normalisers[1])
    tl.store(losses + tokens + token, 0.5 * tl.sum(distances))
    for i in tl.static_range(4):
        tl.store(summary + 7 * token + i, normalisers[i])
    lead, rest, centred = tl.sum(leads), 0.0, 0.0
    if EXACT:
        rest, its_sign = tl.sum(rests), _sign(-tl.sum(drifts))
        centred = its_sign * rest - lead
        lead += tl.where(_dominance(normalisers[1]) < 1, its_sign * (1 - rest), 0.0)
    tl.store(summary + 7 * token + 4, lead)
    tl.store(summary + 7 * token + 5, rest)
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
    token, cols = row_and_columns(tl.program_id(0), VOCABULARY, BLOCK, tl.int32)
    summary += 7 * token
    normalisers = (tl.load(summary), tl.load(summary + 1), tl.load(summary + 2), tl.load(summary + 3))
    q, _, sign = _probabilities(
        row_start(students, token), row_start(teachers, token), cols, normalisers, VOCABULARY, ""
    )
    label = tl.load(labels + token).to(tl.int32)
    hard, soft = tl.load(upstream + token), 0.5 * tl.load(upstream + tokens + token)
    q_less_one, centred = q - 1, sign - tl.load(summary + 4)
    if out.dtype.element_ty == tl.float32:
        dominant = q > _dominance(normalisers[1])
        q_less_one = tl.where(dominant, -tl.load(summary + 5), q_less_one)
        centred = tl.where(dominant, tl.load(summary + 6), centred)
    dz = hard * tl.where(cols == label, q_less_one, q) + soft * q * centred
    tl.store(out + token * VOCABULARY + cols, tl.where(label < 0, 0.0, dz), cols < VOCABULARY)


def forward(student: Tensor, teacher: Tensor, labels: Tensor, losses: Tensor, summary: Tensor) -> None:
    # With more lanes, fewer rows run at a time and more of each stays in L2. fp32's further sums would spill.
    lanes, num_warps = walk(student.shape[-1], 4096 // student.itemsize)
    launch(
        _losses, (len(labels),),
        as_long_rows(student), as_long_rows(teacher), labels, losses, summary, len(labels),
        student.shape[-1], lanes, num_warps=num_warps,
    )  # fmt: skip


def backward(
    student: Tensor, teacher: Tensor, labels: Tensor, summary: Tensor, upstream: Tensor, out: Tensor
) -> None:
    vocabulary = student.shape[-1]
    block = min(2048, power_of_two(vocabulary))
    launch(
        _student_gradient, (len(labels) * cdiv(vocabulary, block),),
        as_long_rows(student), as_long_rows(teacher), labels, summary, upstream.contiguous(), out,
        len(labels), vocabulary, block, num_warps=warps(block, 8),
    )  # fmt: skip
