"""Distillation through the LM head: a divergence between a student's logits and a frozen teacher's.

The *soft* loss is that divergence. The *hard* loss, if there is one, is the cross entropy on the labels.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....core import checks
from ....core.dispatch import backend
from ....core.registry import op
from ....core.tensors import wide_dtype
from ...cross_entropy import terms
from ...cross_entropy.reference import TermOptions
from ...divergence.op import REDUCTIONS
from ...divergence.reference import DivergenceSpec
from ...logits.labels import counted_rows, flat_labels, row_factors
from ...logits.reference import LogitTransform
from ...loss import differentiate
from .. import arguments, chunks
from ..arguments import LogitOperands, MemorySettings, Scaling
from ..products import Chunk
from ..schedule import ChunkSchedule
from .reference import DistillationBuffers, SideLogits


class DistillationHead(NamedTuple):
    """The student's or the teacher's head. A teacher whose `weight` is None has its probabilities in `x`."""

    x: Tensor
    weight: Any  # a tensor, or for a teacher None
    bias: Tensor | None = None
    scaling: Scaling = Scaling()


class DistillationSettings(NamedTuple):
    ignore_index: int
    reduction: str
    temperature: float
    soft_weight: float = 1.0
    hard_weight: float | None = None  # None if no hard loss is wanted
    fp32_logits: bool = False
    skip_ignored: bool | None = None


def _fake(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor | None, ...]:
    losses = (x.new_empty(x.shape[0], dtype=wide_dtype(x.dtype)) for _ in range(3))
    return *losses, *chunks.gradients_like((x, weight, bias), rest[5])[:3]


@op("linear_divergence", _fake)
def _op(
    x: Tensor, weight: Tensor, bias: Tensor | None, teacher_x: Tensor, teacher_weight: Tensor | None,
    teacher_bias: Tensor | None, labels: Tensor | None, upstream: Tensor | None, needs: list[bool],
    memory: MemorySettings, scaling: Scaling, teacher_scaling: Scaling, measure: DivergenceSpec,
    s: DistillationSettings,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    """Each token's weighted sum of the two losses, its soft loss and its hard loss; then dX, dW and dbias."""
    transform = LogitTransform.of(bias, *scaling)
    teacher_transform = LogitTransform.of(teacher_bias, *teacher_scaling)
    kernel, cross_entropy = backend("head.linear_divergence", weight), backend("cross_entropy", weight)
    heads = [weight] if teacher_weight is None else [weight, teacher_weight]
    # The student's gradient overwrites its logits. If those are in fp32, it is then copied to a separate
    # scratch buffer, because the GEMMs need it in the head's dtype.
    dtypes = [wide_dtype(w.dtype) if s.fp32_logits else w.dtype for w in heads]
    separate_scratch = dtypes[0] != weight.dtype
    extra_bytes = (
        sum(dtype.itemsize - w.itemsize for dtype, w in zip(dtypes, heads))
        + separate_scratch * weight.itemsize
    )
    size = chunks.tokens_per_chunk(len(x), heads, kernel.WORKING_BYTES + extra_bytes, memory.scratch_bytes)
    buffers = [chunks.logits_buffer(w, size, dtype=dtype) for dtype, w in zip(dtypes, heads)]

    # Given probabilities are never skipped: reordering them would take a copy of the size of the logits.
    skip = labels is not None and teacher_weight is not None and chunks.skips_ignored(s.skip_ignored, weight)
    schedule = ChunkSchedule.of(counted_rows(labels, s.ignore_index, x), size, skip)
    counted, labels = schedule.counted, schedule.reorder(labels)
    factors = row_factors(counted, len(weight), s.reduction, wide_dtype(x.dtype))
    token_weights = factors if upstream is None else factors * schedule.reorder(upstream)
    tokens = DistillationBuffers(
        counted.long() - 1, s.soft_weight * token_weights, None, torch.empty_like(factors)
    )
    hard = None
    if s.hard_weight is not None and labels is not None:
        hard = terms.prepare_tokens(
            labels, None, len(weight), x.dtype, terms.CrossEntropySettings(s.ignore_index, "sum")
        )
        weighted = hard._replace(weights=hard.weights * (s.hard_weight * token_weights[:, None]))
        tokens = tokens._replace(labels=hard.labels, coefs=hard.coefs)

    def step(chunk: Chunk, scratch: Tensor) -> None:
        rows, logits = chunk.rows, chunk.compute_logits(buffers[0][: len(scratch)])
        if hard is not None:
            cross_entropy.statistics(logits, transform, chunks.slice_tokens(weighted, rows), TermOptions())
        teacher_logits = schedule.reorder(teacher_x, rows)
        if teacher_weight is not None:
            teacher_logits = Chunk(rows, chunk.groups, teacher_logits, teacher_weight).compute_logits(
                buffers[1][: len(scratch)]
            )
        sides = SideLogits(logits, transform), SideLogits(teacher_logits, teacher_transform)
        kernel.distil(*sides, chunks.slice_tokens(tokens, rows), measure, s.temperature, any(needs))
        if separate_scratch and any(needs):
            scratch.copy_(logits)

    scratch = chunks.logits_buffer(weight, size, any(needs)) if separate_scratch else buffers[0]
    grads = chunks.run(
        LogitOperands(x, weight, bias),
        (*needs, False, False),
        schedule,
        step,
        scratch,
        memory.accumulate_fp32,
    )
    soft_losses = torch.where(counted, tokens.losses * factors, 0)
    hard_losses = torch.zeros_like(factors) if hard is None else terms.collect(hard)[0] * factors
    soft_losses, hard_losses = map(schedule.restore_order, (soft_losses, hard_losses))
    losses = s.soft_weight * soft_losses + (s.hard_weight or 0) * hard_losses
    return losses, soft_losses, hard_losses, *grads[:3]


def _teacher_operands(
    teacher: DistillationHead, x: Tensor, vocabulary: int, may_be_wider: bool
) -> tuple[Tensor | None, ...]:
    """Checks the teacher against the student. Returns the op's `teacher_x`, weight and bias."""
    if teacher.weight is None:
        checks.floating("target", teacher.x, ("x", x))
        checks.shape("target", teacher.x, (*x.shape[:-1], vocabulary), "a probability for each logit")
        return arguments.flatten_tokens(teacher.x), None, None
    teacher_x, weight, bias = arguments.linear_operands(*teacher[:3], "teacher_")
    checks.floating("teacher_x", teacher_x, ("x", x))
    checks.shape("teacher_x", teacher_x, (*x.shape[:-1], teacher_x.shape[-1]), "the leading dimensions of x")
    if weight.shape[0] < vocabulary or (weight.shape[0] > vocabulary and not may_be_wider):
        raise ValueError(
            f"teacher_weight has {weight.shape[0]} rows but weight has {vocabulary}; "
            "if the extra rows are only padding, slice them off"
        )
    for name, tensor in zip(("teacher_x", "teacher_weight", "teacher_bias"), teacher):
        if isinstance(tensor, Tensor) and tensor.requires_grad:
            raise RuntimeError(f"{name} requires a gradient, but the teacher is frozen: detach it")
    return arguments.flatten_tokens(teacher_x), weight, bias


def evaluate(
    name: str,
    student: DistillationHead,
    teacher: DistillationHead,
    labels: Tensor | None,
    measure: DivergenceSpec,
    s: DistillationSettings,
    memory: MemorySettings,
    teacher_may_be_wider: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, and then each token's share of the soft and of the hard loss, before their weights.

    `name` is the public function's, for error messages.
    """
    checks.one_of("reduction", s.reduction, REDUCTIONS)
    checks.integer("ignore_index", s.ignore_index)
    temperature = checks.positive("temperature", s.temperature)
    s = s._replace(temperature=temperature, skip_ignored=arguments.checked_skip_ignored(s.skip_ignored))
    settings = (memory, student.scaling.checked(), teacher.scaling.checked("teacher_"), measure, s)

    x, weight, bias = arguments.linear_operands(*student[:3])
    teacher_operands = _teacher_operands(teacher, x, weight.shape[0], teacher_may_be_wider)
    labels = None if labels is None else flat_labels("labels", labels, "x", x)
    operands = (arguments.flatten_tokens(x), weight, bias)
    plan = arguments.loss_plan(name, _op, settings, operands, s.reduction)
    loss, soft, hard = differentiate(plan, None, *operands, *teacher_operands, labels)
    return loss.reshape(x.shape[:-1]) if loss.dim() else loss, soft, hard


def linear_jsd(
    x: Tensor,
    weight: Tensor,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    *,
    labels: Tensor | None = None,
    temperature: float = 1.0,
    beta: float = 0.5,
    reduction: str = "batchmean",
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_bias: Tensor | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    ignore_index: int = -100,
    scratch_bytes: int | None = None,
    accum_dtype: torch.dtype | None = None,
    fp32_logits: bool = False,
    skip_ignored: bool | None = None,
) -> Tensor:
    """`jsd` between the softmaxes of two heads' logits, without ever holding those logits.

    Each side's logits get its bias, scale and softcap, and are then divided by `temperature`; the
    loss is not multiplied by its square. The teacher is frozen, and may have another hidden size
    and dtype. "none" gives one loss for each token. `scratch_bytes` bounds both sides' logits
    together, at 1,280 MiB by default. `fp32_logits` spares 16-bit heads the rounding of their logits,
    which hides the difference from a teacher that is close. `skip_ignored` is that of `linear_cross_entropy`.
    """
    checks.floating("teacher_weight", teacher_weight)
    student = DistillationHead(x, weight, bias, Scaling(logit_scale, softcap))
    teacher = DistillationHead(
        teacher_x, teacher_weight, teacher_bias, Scaling(teacher_logit_scale, teacher_softcap)
    )
    measure = DivergenceSpec.jsd(checks.number("beta", beta, 0, 1))
    s = DistillationSettings(
        ignore_index, reduction, temperature, fp32_logits=bool(fp32_logits), skip_ignored=skip_ignored
    )
    name = "linear_jsd" if measure.kind == "jsd" else "linear_kl_div"
    return evaluate(
        name, student, teacher, labels, measure, s, MemorySettings.of(scratch_bytes, accum_dtype, 2)
    )[0]


def linear_kl_div(
    x: Tensor,
    weight: Tensor,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    *,
    labels: Tensor | None = None,
    temperature: float = 1.0,
    reverse: bool = False,
    reduction: str = "batchmean",
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_bias: Tensor | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    ignore_index: int = -100,
    scratch_bytes: int | None = None,
    accum_dtype: torch.dtype | None = None,
    fp32_logits: bool = False,
    skip_ignored: bool | None = None,
) -> Tensor:
    """KL(teacher ‖ student) through two heads, or with `reverse` KL(student ‖ teacher).

    These are the two ends of `linear_jsd`, whose options it takes.
    """
    return linear_jsd(
        x, weight, teacher_x, teacher_weight,
        labels=labels, temperature=temperature, beta=1.0 if reverse else 0.0, reduction=reduction,
        bias=bias, logit_scale=logit_scale, softcap=softcap,
        teacher_bias=teacher_bias, teacher_logit_scale=teacher_logit_scale, teacher_softcap=teacher_softcap,
        ignore_index=ignore_index, scratch_bytes=scratch_bytes, accum_dtype=accum_dtype,
        fp32_logits=fp32_logits, skip_ignored=skip_ignored,
    )  # fmt: skip


def fused_kl_div_loss(
    x: Tensor,
    target_x: Tensor,
    weight: Tensor,
    target_weight: Tensor,
    reduction: str = "batchmean",
    accumulate_grad_in_fp32: bool = True,
) -> Tensor:
    """`linear_kl_div` under flash-linear-attention's signature. The `target_` pair is the teacher."""
    accum_dtype = torch.float32 if accumulate_grad_in_fp32 else None
    return linear_kl_div(x, weight, target_x, target_weight, reduction=reduction, accum_dtype=accum_dtype)
