"""The step of distillation in Triton. `reference.py` has the mathematics, and defines q, p and u.

s and t are the student's and the teacher's transformed logits. EXACT avoids the two cancellations that the
reference describes, at the price of more arithmetic but no more memory traffic.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ....core.kernels.elementary import accurate_exp, allows_fast_math, exp, log_ratio, tanh
from ....core.kernels.launch import as_rows, launch
from ...cross_entropy.kernel import label_gradient
from ...divergence.kernel import clamp_min, jensen_shannon, kernel_parameters, needs_exact, pointwise
from ...divergence.reference import DivergenceSpec
from ...logits.kernel import (
    block_columns,
    init_lanes,
    lanes_and_warps,
    load_logits,
    reduce_lanes,
    tempered,
    update_lanes,
)
from .reference import DistillationBuffers, SideLogits

#: Temporary bytes for each pair of logits, which the head counts against its budget.
WORKING_BYTES = 0


@triton.jit
def _logit_gap(s: tl.tensor, t: tl.tensor, inv_temperature: tl.tensor) -> tl.tensor:
    """(s - t) / temperature.

    It is exactly 0 for equal logits, even at -inf, and even if the compiler fuses a scale into the
    subtraction.
    """
    return tl.where(s == t, 0.0, tempered(s - t, inv_temperature))


@triton.jit
def _add_differences(
    differences: tl.tensor,
    s: tl.tensor,
    t: tl.tensor,
    mask: tl.tensor,
    old_maxima: tl.tensor,
    maxima: tl.tensor,
    inv_temperature: tl.tensor,
) -> tl.tensor:
    """Updates each lane's Σ (exp(s) - exp(t)), which is shifted by the teacher's running maximum.

    exp(s) - exp(t) = (exp(s) + exp(t)) tanh((s - t) / 2) does not cancel. It overflows only if s is far above
    t, and the sum is not used then.
    """
    both = exp(tempered(s - maxima[:, None], inv_temperature))
    both += exp(tempered(t - maxima[:, None], inv_temperature))
    added = tl.where(mask, both * tanh(0.5 * _logit_gap(s, t, inv_temperature)), 0.0)
    return differences * exp(tempered(old_maxima - maxima, inv_temperature)) + tl.sum(added, 1)


@triton.jit
def _compare_exactly(
    log_q: tl.tensor,
    log_p: tl.tensor,
    gap: tl.tensor,
    parameters: tl.tensor,
    KIND: tl.constexpr,
    FAST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each element's loss and u, to the relative precision of gap = log q - log p."""
    q, p = accurate_exp(log_q, FAST), accurate_exp(log_p, FAST)
    gap = tl.where(q + p == 0, 0.0, gap)
    difference = (q + p) * tanh(0.5 * gap)  # q - p
    if KIND == "log_kl":
        loss, u = difference - tl.where(p == 0, 0.0, p * gap), difference
    elif KIND == "reverse_log_kl":
        u = tl.where(q == 0, 0.0, q * gap)
        loss = u - difference
    else:
        gap = tl.where(gap > 1e30, 1e30, clamp_min(gap, -1e30))
        loss, u, _ = jensen_shannon(tl.maximum(log_q, log_p), gap, parameters, FAST, True)
    return loss, u


@triton.jit
def _compare(
    s: tl.tensor,
    t: tl.tensor,
    mask: tl.tensor,
    normalisers: tl.tensor,
    inv_temperature: tl.tensor,
    parameters: tl.tensor,
    KIND: tl.constexpr,
    FAST: tl.constexpr,
    EXACT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each element's loss, u and q. `normalisers` holds the row's statistics from the first pass."""
    s_max, s_log_sum, t_max, t_log_sum, lse_gap = normalisers
    # The maximum is subtracted first: adding log_sum to a large maximum would round its digits away.
    log_q = tempered(s - s_max, inv_temperature) - s_log_sum
    if KIND == "kl":
        loss, u, _ = pointwise(log_q, t, parameters, KIND, FAST, False)
    else:
        log_p = tempered(t - t_max, inv_temperature) - t_log_sum
        if EXACT:
            gap = tl.where(tl.abs(lse_gap) < 0.25, _logit_gap(s, t, inv_temperature) - lse_gap, log_q - log_p)
            loss, u = _compare_exactly(log_q, log_p, gap, parameters, KIND, FAST)
        else:
            loss, u, _ = pointwise(log_q, log_p, parameters, KIND, FAST, False)
            if KIND == "reverse_log_kl":  # u = loss + q, and that q would cancel in u - q Σ u
                u = loss
    return tl.where(mask, loss, 0.0), tl.where(mask, u, 0.0), accurate_exp(log_q, FAST)


@triton.jit
def _store_gradient(
    student: tl.tensor, cols: tl.tensor, mask: tl.tensor, dz: tl.tensor, s: tl.tensor, slope: tl.tensor,
    label: tl.tensor, coefs: tl.tensor, token: tl.tensor,
) -> None:  # fmt: skip
    """Overwrites the student's logits with the divergence's `dz`, plus that of the labels' cross entropy."""
    if coefs is not None:
        dz += label_gradient(s, cols, label, coefs + 4 * token)
    tl.store(student + cols, dz * slope, mask)


@triton.jit(do_not_specialize_on_alignment=["labels", "weights", "losses"])
def _distil(
    student: tl.tensor,
    s_transform: tl.tensor,
    teacher: tl.tensor,
    t_transform: tl.tensor,
    labels: tl.tensor,
    weights: tl.tensor,
    coefs: tl.tensor,
    losses: tl.tensor,
    student_stride: tl.tensor,
    teacher_stride: tl.tensor,
    inv_temperature: tl.tensor,
    parameters: tl.tensor,
    KIND: tl.constexpr,
    GRADIENT: tl.constexpr,
    FAST: tl.constexpr,
    EXACT: tl.constexpr,
    STUDENT_VOCABULARY: tl.constexpr,
    VOCABULARY: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """loss = Σ pointwise(log q, log p), and dz = weight * (u - q Σ u) / temperature. A program takes one row.

    Reads both rows up to three times: for their normalisers, for Σ u unless that is known in advance, and for
    the gradient, which it writes over the student's logits. For "kl" the teacher's row holds probabilities.
    """
    token = tl.program_id(0).to(tl.int64)
    student += token * student_stride
    teacher += token * teacher_stride
    label = tl.load(labels + token).to(tl.int32)
    if label < 0:
        if GRADIENT:
            for first in range(0, STUDENT_VOCABULARY, 8 * LANES):
                ignored = block_columns(first, LANES, VOCABULARY)
                tl.store(student + ignored, 0.0, ignored < STUDENT_VOCABULARY)
        return

    s_maxima, s_sums = init_lanes(LANES)
    t_maxima, t_sums = init_lanes(LANES)
    terms, differences = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32)
    for start in range(0, VOCABULARY, 8 * LANES):
        cols = block_columns(start, LANES, VOCABULARY)
        s, _s = load_logits(student, cols, s_transform, STUDENT_VOCABULARY)
        t, _t = load_logits(teacher, cols, t_transform, VOCABULARY)
        if KIND == "cosine":
            s_sums += tl.sum(s * s, 1)
            t_sums += tl.sum(t * t, 1)
            terms += tl.sum(s * t, 1)
        else:
            s_maxima, s_sums = update_lanes(s_maxima, s_sums, s, cols < VOCABULARY, inv_temperature)
            if KIND == "kl":
                t_sums += tl.sum(t, 1)
            else:
                new_maxima, t_sums = update_lanes(t_maxima, t_sums, t, cols < VOCABULARY, inv_temperature)
                if EXACT:
                    differences = _add_differences(
                        differences, s, t, cols < VOCABULARY, t_maxima, new_maxima, inv_temperature
                    )
                t_maxima = new_maxima

    # For a forward KL, Σ u follows from the teacher's total mass, so the middle pass is skipped and the last
    # one sums the loss.
    U_SUM_IS_KNOWN: tl.constexpr = KIND == "kl" or KIND == "log_kl"
    if KIND == "cosine":
        s_scale = tl.rsqrt(tl.maximum(tl.sum(s_sums), 1e-24))
        t_scale = tl.rsqrt(tl.maximum(tl.sum(t_sums), 1e-24))
        cosine = tl.sum(terms) * s_scale * t_scale
    else:
        s_max, s_sum = reduce_lanes(s_maxima, s_sums, inv_temperature)
        t_max, t_sum = reduce_lanes(t_maxima, t_sums, inv_temperature)
        # The student's log-sum-exp minus the teacher's, if that is small; 1 means that it is not.
        lse_gap = 1.0
        if EXACT:
            _max, difference = reduce_lanes(t_maxima, differences, inv_temperature)
            lse_gap = log_ratio(difference, 2 * t_sum + difference, 1.0)
        normalisers = (s_max, tl.log(s_sum), t_max, tl.log(t_sum), lse_gap)
        u_sum = -t_sum if KIND == "kl" else 0.0 if EXACT else -1.0
        if not U_SUM_IS_KNOWN:
            u_sums = tl.zeros((LANES,), tl.float32)
            for start in range(0, VOCABULARY, 8 * LANES):
                cols = block_columns(start, LANES, VOCABULARY)
                s, _s = load_logits(student, cols, s_transform, STUDENT_VOCABULARY)
                t, _t = load_logits(teacher, cols, t_transform, VOCABULARY)
                loss, u, _q = _compare(
                    s, t, cols < VOCABULARY, normalisers, inv_temperature, parameters, KIND, FAST, EXACT
                )
                terms += tl.sum(loss, 1)
                u_sums += tl.sum(u, 1)
            u_sum = tl.sum(u_sums)

    # As in `fix_dominant_class`, a dominant class's gradient is stored last, as minus the sum of the others'.
    BALANCE: tl.constexpr = GRADIENT and EXACT and KIND != "cosine"
    if GRADIENT or U_SUM_IS_KNOWN:
        weight = tl.load(weights + token)
        other_grads, dominant_cols = tl.zeros((LANES,), tl.float32), tl.full((LANES,), VOCABULARY, tl.int32)
        for start in range(0, VOCABULARY, 8 * LANES):
            cols = block_columns(start, LANES, VOCABULARY)
            s, slope = load_logits(student, cols, s_transform, STUDENT_VOCABULARY)
            t, _t = load_logits(teacher, cols, t_transform, VOCABULARY)
            if KIND == "cosine":
                dz = weight * s_scale * (cosine * s_scale * s - t_scale * t)
            else:
                loss, u, q = _compare(
                    s, t, cols < VOCABULARY, normalisers, inv_temperature, parameters, KIND, FAST, EXACT
                )
                dz = tempered(weight, inv_temperature) * (u - q * u_sum)
                if U_SUM_IS_KNOWN:
                    terms += tl.sum(loss, 1)
            store_mask = cols < STUDENT_VOCABULARY
            if BALANCE:
                dominant = (cols < VOCABULARY) & (q > 0.75)
                other_grads += tl.sum(tl.where(dominant | (cols >= VOCABULARY), 0.0, dz), 1)
                dominant_cols = tl.minimum(dominant_cols, tl.min(tl.where(dominant, cols, VOCABULARY), 1))
                store_mask = store_mask & ~dominant
            if GRADIENT:
                _store_gradient(student, cols, store_mask, dz, s, slope, label, coefs, token)
        if BALANCE:
            col = tl.min(dominant_cols)
            logit, col_slope = load_logits(student, col, s_transform, STUDENT_VOCABULARY)
            _store_gradient(
                student,
                col,
                col < STUDENT_VOCABULARY,
                -tl.sum(other_grads),
                logit,
                col_slope,
                label,
                coefs,
                token,
            )

    row_loss = 1 - cosine if KIND == "cosine" else tl.sum(terms)
    if KIND != "cosine" and KIND != "kl":  # "kl" may be negative: the given probabilities need not sum to 1
        row_loss = clamp_min(row_loss, 0.0)
    tl.store(losses + token, row_loss)


def distil(
    student: SideLogits,
    teacher: SideLogits,
    tokens: DistillationBuffers,
    measure: DivergenceSpec,
    temperature: float,
    gradient: bool,
) -> None:
    s = student.logits
    t, teacher_stride = as_rows(teacher.logits)
    exact = needs_exact(measure, s.dtype)
    # Fewer warps leave each thread more registers.
    lanes, num_warps = lanes_and_warps(t.shape[1], 512 if exact else 1024)
    launch(
        _distil, (len(s),),
        s, tuple(student.transform), t, tuple(teacher.transform), *tokens, s.stride(0), teacher_stride,
        None if temperature == 1 else 1 / temperature, kernel_parameters(measure), measure.kind, gradient,
        allows_fast_math(s), exact, s.shape[1], t.shape[1], lanes, num_warps=num_warps,
    )  # fmt: skip
