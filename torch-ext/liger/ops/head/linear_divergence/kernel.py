"""A divergence between a student's row of logits and a teacher's, and its gradient in place.

The mathematics is in the reference. A program takes one row. It reads both sides for their
normalisers, again for Σ u where that is not known beforehand, and once more for the gradient.
EXACT avoids the reference's two cancellations, for more arithmetic and no more memory traffic.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ....core.kernels.elementary import exp, exp_of_any_size, fast_suffices, log_ratio, tanh
from ....core.kernels.launch import as_rows, launch
from ...cross_entropy.kernel import label_gradient
from ...divergence.kernel import at_least, constants, jensen_shannon, needs_exact, pointwise
from ...divergence.reference import Measure
from ...logits.kernel import add_to_lanes, columns, load_logits, merge_lanes, start_lanes, tempered, walk
from .reference import Side, Tokens

#: Bytes that a pair of logits takes beside its slots in the scratch buffers.
WORKING_BYTES = 0


@triton.jit
def _logit_gap(s: tl.tensor, t: tl.tensor, inv_temperature: tl.tensor) -> tl.tensor:
    """Exactly 0 for equal logits: also at -inf, and if the compiler fuses a scale into the subtraction."""
    return tl.where(s == t, 0.0, tempered(s - t, inv_temperature))


@triton.jit
def _add_differences(
    differences: tl.tensor,
    s: tl.tensor,
    t: tl.tensor,
    mask: tl.tensor,
    old_peaks: tl.tensor,
    peaks: tl.tensor,
    inv_temperature: tl.tensor,
) -> tl.tensor:
    """Each lane's Σ (exp(s) - exp(t)), scaled as its Σ exp(t) is. It overflows only where s is far from t."""
    both = exp(tempered(s - peaks[:, None], inv_temperature))
    both += exp(tempered(t - peaks[:, None], inv_temperature))
    added = tl.where(mask, both * tanh(0.5 * _logit_gap(s, t, inv_temperature)), 0.0)
    return differences * exp(tempered(old_peaks - peaks, inv_temperature)) + tl.sum(added, 1)


@triton.jit
def _compare_exactly(
    log_q: tl.tensor,
    log_p: tl.tensor,
    gap: tl.tensor,
    numbers: tl.tensor,
    KIND: tl.constexpr,
    FAST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each element's loss and u, with the relative precision of gap = log q - log p."""
    q, p = exp_of_any_size(log_q, FAST), exp_of_any_size(log_p, FAST)
    gap = tl.where(q + p == 0, 0.0, gap)
    difference = (q + p) * tanh(0.5 * gap)  # q - p
    if KIND == "log_kl":
        loss, u = difference - tl.where(p == 0, 0.0, p * gap), difference
    elif KIND == "reverse_log_kl":
        u = tl.where(q == 0, 0.0, q * gap)
        loss = u - difference
    else:
        gap = tl.where(gap > 1e30, 1e30, at_least(gap, -1e30))
        loss, u, _ = jensen_shannon(tl.maximum(log_q, log_p), gap, numbers, FAST, True)
    return loss, u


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
    EXACT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each element's loss, u = its derivative with respect to log q, and q."""
    s_peak, s_log_sum, t_peak, t_log_sum, lse_gap = normalisers
    # The peak goes first: a large one would round the sum's digits away.
    log_q = tempered(s - s_peak, inv_temperature) - s_log_sum
    if KIND == "kl":
        loss, u, _ = pointwise(log_q, t, numbers, KIND, FAST, False)
    else:
        log_p = tempered(t - t_peak, inv_temperature) - t_log_sum
        if EXACT:
            gap = tl.where(tl.abs(lse_gap) < 0.25, _logit_gap(s, t, inv_temperature) - lse_gap, log_q - log_p)
            loss, u = _compare_exactly(log_q, log_p, gap, numbers, KIND, FAST)
        else:
            loss, u, _ = pointwise(log_q, log_p, numbers, KIND, FAST, False)
            if KIND == "reverse_log_kl":  # u = loss + q, and that q would cancel in u - q Σ u
                u = loss
    return tl.where(mask, loss, 0.0), tl.where(mask, u, 0.0), exp_of_any_size(log_q, FAST)


@triton.jit
def _store_gradient(
    student: tl.tensor, cols: tl.tensor, mask: tl.tensor, dz: tl.tensor, s: tl.tensor, slope: tl.tensor,
    label: tl.tensor, slopes: tl.tensor, token: tl.tensor,
) -> None:  # fmt: skip
    """The divergence's `dz` and the gradient of the labels' cross entropy, in the place of the logits."""
    if slopes is not None:
        dz += label_gradient(s, cols, label, slopes + 4 * token)
    tl.store(student + cols, dz * slope, mask)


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
    EXACT: tl.constexpr,
    STUDENT: tl.constexpr,
    VOCABULARY: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """For "kl" the teacher's row holds probabilities."""
    token = tl.program_id(0).to(tl.int64)
    student += token * student_stride
    teacher += token * teacher_stride
    label = tl.load(labels + token).to(tl.int32)
    if label < 0:
        if GRADIENT:
            for first in range(0, STUDENT, 8 * LANES):
                ignored = columns(first, LANES, VOCABULARY)
                tl.store(student + ignored, 0.0, ignored < STUDENT)
        return

    s_peaks, s_sums = start_lanes(LANES)
    t_peaks, t_sums = start_lanes(LANES)
    terms, differences = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32)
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
                tops, t_sums = add_to_lanes(t_peaks, t_sums, t, cols < VOCABULARY, inv_temperature)
                if EXACT:
                    differences = _add_differences(
                        differences, s, t, cols < VOCABULARY, t_peaks, tops, inv_temperature
                    )
                t_peaks = tops

    # With either forward KL, Σ u follows from the teacher's mass, and the loss can wait for the last pass.
    KNOWN: tl.constexpr = KIND == "kl" or KIND == "log_kl"
    if KIND == "cosine":
        s_scale = tl.rsqrt(tl.maximum(tl.sum(s_sums), 1e-24))
        t_scale = tl.rsqrt(tl.maximum(tl.sum(t_sums), 1e-24))
        cosine = tl.sum(terms) * s_scale * t_scale
    else:
        s_peak, s_sum = merge_lanes(s_peaks, s_sums, inv_temperature)
        t_peak, t_sum = merge_lanes(t_peaks, t_sums, inv_temperature)
        lse_gap = 1.0  # the student's log-sum-exp less the teacher's, or 1 unless that is small
        if EXACT:
            _peak, difference = merge_lanes(t_peaks, differences, inv_temperature)
            lse_gap = log_ratio(difference, 2 * t_sum + difference, 1.0)
        normalisers = (s_peak, tl.log(s_sum), t_peak, tl.log(t_sum), lse_gap)
        u_sum = -t_sum if KIND == "kl" else 0.0 if EXACT else -1.0
        if not KNOWN:
            us = tl.zeros((LANES,), tl.float32)
            for start in range(0, VOCABULARY, 8 * LANES):
                cols = columns(start, LANES, VOCABULARY)
                s, _s = load_logits(student, cols, s_finish, STUDENT)
                t, _t = load_logits(teacher, cols, t_finish, VOCABULARY)
                loss, u, _q = _compare(
                    s, t, cols < VOCABULARY, normalisers, inv_temperature, numbers, KIND, FAST, EXACT
                )
                terms += tl.sum(loss, 1)
                us += tl.sum(u, 1)
            u_sum = tl.sum(us)

    # As in the reference's `balanced`, a dominant class waits until the others' gradients are summed.
    BALANCE: tl.constexpr = GRADIENT and EXACT and KIND != "cosine"
    if GRADIENT or KNOWN:
        weight = tl.load(weights + token)
        others, dominants = tl.zeros((LANES,), tl.float32), tl.full((LANES,), VOCABULARY, tl.int32)
        for start in range(0, VOCABULARY, 8 * LANES):
            cols = columns(start, LANES, VOCABULARY)
            s, slope = load_logits(student, cols, s_finish, STUDENT)
            t, _t = load_logits(teacher, cols, t_finish, VOCABULARY)
            if KIND == "cosine":
                dz = weight * s_scale * (cosine * s_scale * s - t_scale * t)
            else:
                loss, u, q = _compare(
                    s, t, cols < VOCABULARY, normalisers, inv_temperature, numbers, KIND, FAST, EXACT
                )
                dz = tempered(weight, inv_temperature) * (u - q * u_sum)
                if KNOWN:
                    terms += tl.sum(loss, 1)
            now = cols < STUDENT
            if BALANCE:
                dominant = (cols < VOCABULARY) & (q > 0.75)
                others += tl.sum(tl.where(dominant | (cols >= VOCABULARY), 0.0, dz), 1)
                dominants = tl.minimum(dominants, tl.min(tl.where(dominant, cols, VOCABULARY), 1))
                now = now & ~dominant
            if GRADIENT:
                _store_gradient(student, cols, now, dz, s, slope, label, slopes, token)
        if BALANCE:
            col = tl.min(dominants)
            logit, its_slope = load_logits(student, col, s_finish, STUDENT)
            _store_gradient(
                student, col, col < STUDENT, -tl.sum(others), logit, its_slope, label, slopes, token
            )

    row_loss = 1 - cosine if KIND == "cosine" else tl.sum(terms)
    if KIND != "cosine" and KIND != "kl":  # given probabilities need not sum to 1
        row_loss = at_least(row_loss, 0.0)
    tl.store(losses + token, row_loss)


def distil(
    student: Side,
    teacher: Side,
    tokens: Tokens,
    measure: Measure,
    temperature: float,
    gradient: bool,
    dtype: torch.dtype,
) -> None:
    s = student.logits
    t, teacher_stride = as_rows(teacher.logits)
    exact = needs_exact(measure, dtype)
    lanes, num_warps = walk(t.shape[1], 512 if exact else 1024)  # fewer warps leave each more registers
    launch(
        _distil, (len(s),),
        s, tuple(student.transform), t, tuple(teacher.transform), *tokens, s.stride(0), teacher_stride,
        None if temperature == 1 else 1 / temperature, constants(measure), measure.kind, gradient,
        fast_suffices(s), exact, s.shape[1], t.shape[1], lanes, num_warps=num_warps,
    )  # fmt: skip
