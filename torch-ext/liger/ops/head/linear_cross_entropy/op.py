"""The head with cross entropy."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ....core import sharding
from ....core.dispatch import backend
from ....core.registry import op
from ....core.tensors import Maybe
from ...cross_entropy import terms
from ...cross_entropy.terms import CrossEntropySettings, Result
from ...logits.reference import LogitTransform
from ...loss import differentiate
from .. import arguments, chunks
from ..arguments import Linear, Memory
from ..products import Chunk


def _fake(x: Tensor, weight: Tensor, bias: Maybe, low_x: Maybe, low_weight: Maybe, *rest: Any) -> Any:
    target, _, _, needs, _, _, s = rest
    grads = chunks.gradients_like((x, weight, bias, low_x, low_weight), needs)
    return *terms.collected_like(target, x.dtype, s), *grads


@op("linear_cross_entropy", _fake)
def _op(
    x: Tensor, weight: Tensor, bias: Maybe, low_x: Maybe, low_weight: Maybe,
    target: Tensor, class_weight: Maybe, token_weight: Maybe,
    needs: list[bool], memory: Memory, skip_ignored: bool | None, s: CrossEntropySettings,
) -> tuple[Tensor, Tensor, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe]:  # fmt: skip
    """What `terms.collect` gives, and the five gradients."""
    part = s.part()
    widest = weight if part is None else weight[:1].expand(part.most, -1)  # all ranks cut the same chunks
    working = backend("cross_entropy", weight).WORKING_BYTES
    size = chunks.tokens_per_chunk(len(x), [widest], working, memory.scratch_bytes)
    transform, o = LogitTransform.of(bias, s.logit_scale, s.softcap), s.options(class_weight)
    fused = chunks.epilogue_for(weight, o) if part is None and not s.predict else None
    skips = fused is not None if skip_ignored is None else skip_ignored
    schedule = chunks.Schedule.of(target != s.ignore_index, size, skips, in_lockstep=part is not None)
    tokens = weighted = terms.prepare_tokens(schedule.arranged(target), class_weight, len(weight), x.dtype, s)
    if token_weight is not None:
        weighted = tokens._replace(weights=tokens.weights * schedule.arranged(token_weight)[:, None])

    def step(chunk: Chunk, scratch: Tensor) -> Tensor | None:
        some = chunks.rows_of(weighted, chunk.rows)
        if fused is not None:
            return fused.from_hidden(chunk, transform, some, o, scratch if any(needs) else None)
        labels = terms.statistics(chunk.project(scratch), transform, some, class_weight, s)
        if any(needs):
            terms.gradient(scratch, transform, labels, some.slopes, class_weight, s, scratch)
        return None

    scratch = chunks.logits_buffer(weight, size, needed=fused is None or any(needs))
    head = Linear(x, weight, bias, low_x, low_weight)
    grads = chunks.run(head, needs, schedule, step, scratch, memory.accumulate_wide)
    losses, z_losses, predicted = map(schedule.restored, terms.collect(tokens))
    return losses, z_losses, predicted, *grads


def evaluate(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    class_weight: Tensor | None,
    token_weight: Tensor | None,
    s: CrossEntropySettings,
    scratch_bytes: int | None,
    accum_dtype: torch.dtype | None,
    skip_ignored: bool | None = None,
    low_rank: tuple[Tensor, Tensor] | None = None,
) -> Result:
    """`linear_cross_entropy`, with what it finds out about each token on the way."""
    s = s.checked()
    # A frozen weight has no dW for each chunk to rewrite, so small chunks cost little.
    if scratch_bytes is None and not getattr(weight, "requires_grad", True):
        scratch_bytes = arguments.DEFAULT_SCRATCH_BYTES // 2
    memory = Memory.of(scratch_bytes, accum_dtype)
    if sharding.is_dtensor(weight):
        if low_rank is not None:
            raise TypeError(
                f"weight is a DTensor with placements {weight.placements}, "  # type: ignore[attr-defined]
                "expected a local tensor beside low_rank"
            )
        vocabulary = weight.shape[0]
        x, weight, bias, group = sharding.split_head(x, weight, bias)
        s = s._replace(group=group, split_vocabulary=vocabulary)
    head = arguments.linear(x, weight, bias, low_rank)
    target, class_weight, token_weight = terms.token_arguments(
        "x", x, weight.shape[0], target, class_weight, token_weight, s
    )
    settings = memory, arguments.skipping(skip_ignored), s
    plan = arguments.plan("linear_cross_entropy", _op, settings, head, s.reduction)
    return Result(*differentiate(plan, token_weight, *head, target, class_weight)).shaped(x.shape[:-1])


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    low_rank: tuple[Tensor, Tensor] | None = None,
    class_weight: Tensor | None = None,
    token_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    scratch_bytes: int | None = None,
    accum_dtype: torch.dtype | None = None,
    skip_ignored: bool | None = None,
) -> Tensor:
    """`cross_entropy` of `x @ weight.T + bias`, without ever holding those logits.

    `x` is (..., hidden), `weight` is (vocabulary, hidden) and `target` is (...). At most
    `scratch_bytes` of logits exist at a time: by default 640 MiB, or half that for a frozen weight.
    `accum_dtype=torch.float32` sums the weight's gradient in fp32 even over few chunks. With `skip_ignored`,
    ignored tokens take no part in the GEMMs: by default on Hopper in bf16, where that costs little.

    `low_rank=(S, B)`, of shapes (..., rank) and (vocabulary, rank), adds `S @ B.T` to the logits, like LoRA.
    """
    s = CrossEntropySettings(ignore_index, reduction, label_smoothing, z_loss, logit_scale, softcap)
    memory = scratch_bytes, accum_dtype, skip_ignored
    return evaluate(x, weight, target, bias, class_weight, token_weight, s, *memory, low_rank).loss
