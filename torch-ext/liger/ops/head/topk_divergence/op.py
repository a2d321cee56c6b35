"""`linear_topk_kl_div`: the registered op and the public function. `buckets.py` has the mathematics."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....core import checks
from ....core.dispatch import backend
from ....core.registry import op
from ....core.tensors import wide_dtype
from ...divergence.op import REDUCTIONS
from ...logits.labels import classify_labels, counted_rows, flat_ids, flat_labels, row_factors
from ...logits.reference import LogitTransform
from ...loss import differentiate
from .. import arguments, chunks
from ..arguments import LogitOperands, MemorySettings, Scaling
from ..products import Chunk
from ..schedule import ChunkSchedule
from . import buckets


class TopKSettings(NamedTuple):
    ignore_index: int
    reduction: str
    rest: str  # "ignore", "renormalize" or "tail": see `buckets.distil`
    skip_ignored: bool | None


def _fake(x: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    losses = x.new_empty(x.shape[0], dtype=wide_dtype(x.dtype))
    return losses, *chunks.gradients_like((x, *rest[:4]), rest[-4])


@op("linear_topk_kl_div", _fake)
def _op(
    x: Tensor, weight: Tensor, bias: Tensor | None, low_x: Tensor | None, low_weight: Tensor | None,
    ids: Tensor, teacher_logp: Tensor, labels: Tensor | None, upstream: Tensor | None, needs: list[bool],
    memory: MemorySettings, scaling: Scaling, s: TopKSettings,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    """Each token's share of the loss, and then the five `HeadGradients`."""
    vocabulary, wide, transform = len(weight), wide_dtype(x.dtype), LogitTransform.of(bias, *scaling)
    ids = torch.where(counted_rows(labels, s.ignore_index, x)[:, None], ids, s.ignore_index)
    ids, present, invalid = classify_labels(ids, vocabulary, s.ignore_index, "ids")
    ids = ids.masked_fill_(~present, vocabulary).contiguous()

    size = chunks.tokens_per_chunk(
        len(x), [weight], backend("cross_entropy", weight).WORKING_BYTES, memory.scratch_bytes
    )
    skip = bool(s.skip_ignored) if labels is None else chunks.skips_ignored(s.skip_ignored, weight)
    schedule = ChunkSchedule.of(present.any(1), size, skip)
    factors = row_factors(schedule.counted, ids.shape[1], s.reduction, wide)
    factors = factors.masked_fill_(schedule.reorder(invalid.any(1)), math.nan)
    weights = factors if upstream is None else factors * schedule.reorder(upstream)
    losses = torch.empty_like(factors)

    def step(chunk: Chunk, scratch: Tensor) -> None:
        rows = chunk.rows
        logp = schedule.reorder(teacher_logp, rows).to(wide)
        entries = buckets.TeacherEntries.of(schedule.reorder(ids, rows), logp, vocabulary)
        losses[rows] = buckets.distil(
            chunk.compute_logits(scratch), transform, entries, schedule.counted[rows], s.rest,
            weights[rows] if any(needs) else None,
        )  # fmt: skip

    head, scratch = LogitOperands(x, weight, bias, low_x, low_weight), chunks.logits_buffer(weight, size)
    grads = chunks.run(head, needs, schedule, step, scratch, memory.accumulate_fp32)
    return schedule.restore_order(torch.where(schedule.counted, losses * factors, 0)), *grads


def linear_topk_kl_div(
    x: Tensor,
    weight: Tensor,
    ids: Tensor,
    teacher_logp: Tensor,
    *,
    labels: Tensor | None = None,
    renormalize: bool = False,
    tail: bool = False,
    reduction: str = "batchmean",
    bias: Tensor | None = None,
    low_rank: tuple[Tensor, Tensor] | None = None,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    scratch_bytes: int | None = None,
    accum_dtype: torch.dtype | None = None,
    skip_ignored: bool | None = None,
) -> Tensor:
    """KL(teacher ‖ student) from the teacher's log-probabilities at `ids`, both (..., k), in three GEMMs.

    A token's loss is Σ exp(teacher_logp) * (teacher_logp - log_probs_at(x, weight, ids)) over its k entries.
    With `renormalize`, both sides are first scaled to sum to 1 over the ids. With `tail`, all other classes
    together count as one more. Under either, an id that repeats counts once, with its first entry.

    An id that equals `ignore_index` is padding. A token is ignored if its label is `ignore_index`, or if it
    has only padding. `temperature` divides the student's logits alone. The other options are those of
    `linear_kl_div` and `linear_cross_entropy`.
    """
    checks.one_of("reduction", reduction, REDUCTIONS)
    if renormalize and tail:
        raise ValueError("renormalize and tail are both True, expected one: renormalising leaves no tail")
    rest = "renormalize" if renormalize else "tail" if tail else "ignore"
    s = TopKSettings(
        checks.integer("ignore_index", ignore_index),
        reduction,
        rest,
        arguments.checked_skip_ignored(skip_ignored),
    )
    scaling = Scaling(logit_scale, softcap).checked("", checks.positive("temperature", temperature))
    settings = MemorySettings.of(scratch_bytes, accum_dtype), scaling, s

    head, token_ids = arguments.flat_operands(x, weight, bias, low_rank), flat_ids(ids, x)
    checks.floating("teacher_logp", teacher_logp, ("x", x))
    checks.shape("teacher_logp", teacher_logp, ids.shape, "the shape of ids")
    if teacher_logp.requires_grad:
        raise RuntimeError("teacher_logp requires a gradient, but the teacher is frozen: detach it")
    labels = None if labels is None else flat_labels("labels", labels, "x", x)
    plan = arguments.loss_plan("linear_topk_kl_div", _op, settings, head, reduction)
    loss = differentiate(plan, None, *head, token_ids, arguments.flatten_tokens(teacher_logp), labels)[0]
    return loss.reshape(x.shape[:-1]) if loss.dim() else loss
