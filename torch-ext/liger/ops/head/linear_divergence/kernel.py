"""A divergence between a student's row of logits and a teacher's, and its gradient in place.

The mathematics is in the reference. A program takes one row. It reads both sides for their
normalisers, again for Σ u where that is not known beforehand, and once more for the gradient.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ....core.kernels.elementary import exp_of_any_size, fast_suffices
from ....core.kernels.launch import as_rows, launch
from ...cross_entropy.kernel import label_gradient
from ...divergence.kernel import constants, pointwise
from ...divergence.reference import Measure
from ...logits.kernel import add_to_lanes, columns, load_logits, merge_lanes, start_lanes, tempered, walk
from .reference import Side, Tokens

#: Bytes that a pair of logits takes beside its slots in the scratch buffers.
WORKING_BYTES = 0


@triton.jit
def _compare(
    s: tl.tensor,
    t: tl.tensor,
    mask: tl.tensor,
    normalisers: tl.tensor,
    inv_temperature: tl.tensor,
    numbers: tl.tensor,
    KIND: tl.constexpr,
    FAST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each element's loss, u = its derivative with respect to log q, and q."""
    s_peak, s_log_sum, t_peak, t_log_sum = normalisers
    log_q = (
        tempered(s - s_peak, inv_temperature) - s_log_sum
    )  # a large peak would round the sum's digits away
    if KIND != "kl":
        t = tempered(t - t_peak, inv_temperature) - t_log_sum
    loss, u, _ = pointwise(log_q, t, numbers, KIND, FAST)
    if KIND == "reverse_log_kl":  # u = loss + q, and that q would cancel in u - q Σ u
        u = loss
    return tl.where(mask, loss, 0.0), tl.where(mask, u, 0.0), exp_of_any_size(log_q, FAST)


@triton.jit(do_not_specialize_on_alignment=["labels", "weights", "losses"])
def _distil(
    student: tl.tensor,
    s_finish: tl.tensor,
    teacher: tl.tensor,
    t_finish: tl.tensor,
    labels: tl.tensor,
    weights: tl.tensor,
    slopes: tl.tensor,
    losses: tl.tensor,
    student_stride: tl.tensor,
    teacher_stride: tl.tensor,
    inv_temperature: tl.tensor,
    numbers: tl.tensor,
    KIND: tl.constexpr,
    GRADIENT: tl.constexpr,
    FAST: tl.constexpr,
    STUDENT: tl.constexpr,
    VOCABULARY: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """For "kl" the teacher's row holds probabilities."""
    token = tl.program_id(0).to(tl.int64)
    student += token * student_stride
    teacher += token * teacher_stride
    label = tl.load(labels + token).to(tl.int32)

    s_peaks, s_sums = start_lanes(LANES)
    t_peaks, t_sums = start_lanes(LANES)
    terms = tl.zeros((LANES,), tl.float32)
    for start in range(0, VOCABULARY, 8 * LANES):
        cols = columns(start, LANES, VOCABULARY)
        s, _s = load_logits(student, cols, s_finish, STUDENT)
        t, _t = load_logits(teacher, cols, t_finish, VOCABULARY)
        if KIND == "cosine":
            s_sums += tl.sum(s * s, 1)
            t_sums += tl.sum(t * t, 1)
            terms += tl.sum(s * t, 1)
        else:
            s_peaks, s_sums = add_to_lanes(s_peaks, s_sums, s, cols < VOCABULARY, inv_temperature)
            if KIND == "kl":
                t_sums += tl.sum(t, 1)
            else:
                t_peaks, t_sums = add_to_lanes(t_peaks, t_sums, t, cols < VOCABULARY, inv_temperature)

    # With either forward KL, Σ u is minus the teacher's mass, and the loss can wait for the last pass.
    KNOWN: tl.constexpr = KIND == "kl" or KIND == "log_kl"
    if KIND == "cosine":
        s_scale = tl.rsqrt(tl.maximum(tl.sum(s_sums), 1e-24))
        t_scale = tl.rsqrt(tl.maximum(tl.sum(t_sums), 1e-24))
        cosine = tl.sum(terms) * s_scale * t_scale
    else:
        s_peak, s_sum = merge_lanes(s_peaks, s_sums, inv_temperature)
        t_peak, t_sum = merge_lanes(t_peaks, t_sums, inv_temperature)
        normalisers = (s_peak, tl.log(s_sum), t_peak, tl.log(t_sum))
        u_sum = -t_sum if KIND == "kl" else -1.0
        if not KNOWN:
            us = tl.zeros((LANES,), tl.float32)
            for start in range(0, VOCABULARY, 8 * LANES):
                cols = columns(start, LANES, VOCABULARY)
                s, _s = load_logits(student, cols, s_finish, STUDENT)
                t, _t = load_logits(teacher, cols, t_finish, VOCABULARY)
                loss, u, _q = _compare(
                    s, t, cols < VOCABULARY, normalisers, inv_temperature, numbers, KIND, FAST
                )
                terms += tl.sum(loss, 1)
                us += tl.sum(u, 1)
            u_sum = tl.sum(us)

    if GRADIENT or KNOWN:
        weight = tl.load(weights + token)
        for start in range(0, VOCABULARY, 8 * LANES):
            cols = columns(start, LANES, VOCABULARY)
            s, slope = load_logits(student, cols, s_finish, STUDENT)
            t, _t = load_logits(teacher, cols, t_finish, VOCABULARY)
            if KIND == "cosine":
                dz = weight * s_scale * (cosine * s_scale * s - t_scale * t)
            else:
                loss, u, q = _compare(
                    s, t, cols < VOCABULARY, normalisers, inv_temperature, numbers, KIND, FAST
                )
                dz = tempered(weight, inv_temperature) * (u - q * u_sum)
                if KNOWN:
                    terms += tl.sum(loss, 1)
            if GRADIENT:
                if slopes is not None:
                    dz += label_gradient(s, cols, label, slopes + 4 * token)
                tl.store(student + cols, tl.where(label < 0, 0.0, dz * slope), cols < STUDENT)
    tl.store(losses + token, 1 - cosine if KIND == "cosine" else tl.sum(terms))


def distil(
    student: Side, teacher: Side, tokens: Tokens, measure: Measure, temperature: float, gradient: bool
) -> None:
    s = student.logits
    t, teacher_stride = as_rows(teacher.logits)
    lanes, num_warps = walk(t.shape[1])
    launch(
        _distil, (len(s),),
        s, tuple(student.transform), t, tuple(teacher.transform), *tokens, s.stride(0), teacher_stride,
        None if temperature == 1 else 1 / temperature, constants(measure), measure.kind, gradient,
        fast_suffices(s), s.shape[1], t.shape[1], lanes, num_warps=num_warps,
    )  # fmt: skip
