"""`linear_cross_entropy`: the registered op, its step for each chunk, and the public function.

On Hopper in bf16 the step is `kernel.py`, which works in the GEMM's epilogue. Otherwise it writes the chunk's
logits, and runs the kernels of `ops/cross_entropy/` on them in place.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ....core import sharding
from ....core.dispatch import backend
from ....core.registry import op
from ...cross_entropy import terms
from ...cross_entropy.terms import CrossEntropyResult, CrossEntropySettings
from ...logits.reference import LogitTransform
from ...loss import differentiate
from .. import arguments, chunks
from ..arguments import LogitOperands, MemorySettings
from ..products import Chunk
from ..schedule import ChunkSchedule


def _fake(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    low_x: Tensor | None,
    low_weight: Tensor | None,
    *rest: Any,
) -> tuple[Tensor | None, ...]:
    target, _, _, needs, _, _, s = rest
    grads = chunks.gradients_like((x, weight, bias, low_x, low_weight), needs)
    return *terms.collected_like(target, x.dtype, s), *grads


@op("linear_cross_entropy", _fake)
def _op(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    low_x: Tensor | None,
    low_weight: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    token_weight: Tensor | None,
    needs: list[bool],
    memory: MemorySettings,
    skip_ignored: bool | None,
    s: CrossEntropySettings,
) -> tuple[
    Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None
]:
    """The three outputs of `terms.collect`, and then the five `HeadGradients`."""
    shard = s.shard()
    # Every rank must use the same chunk size, so it is computed for a full shard.
    widest = weight if shard is None else weight[:1].expand(shard.full_size, -1)
    working_bytes = backend("cross_entropy", weight).WORKING_BYTES
    size = chunks.tokens_per_chunk(len(x), [widest], working_bytes, memory.scratch_bytes)
    transform, options = LogitTransform.of(bias, s.logit_scale, s.softcap), s.options(class_weight)
    fused = chunks.epilogue_for(weight, options) if shard is None and not s.predict else None
    skip = fused is not None if skip_ignored is None else skip_ignored
    schedule = ChunkSchedule.of(target != s.ignore_index, size, skip, in_lockstep=shard is not None)
    tokens = weighted = terms.prepare_tokens(schedule.reorder(target), class_weight, len(weight), x.dtype, s)
    if token_weight is not None:
        weighted = tokens._replace(weights=tokens.weights * schedule.reorder(token_weight)[:, None])

    def step(chunk: Chunk, scratch: Tensor) -> Tensor | None:
        chunk_tokens = chunks.slice_tokens(weighted, chunk.rows)
        if fused is not None:
            return fused.loss_and_gradient(
                chunk, transform, chunk_tokens, options, scratch if any(needs) else None
            )
        labels = terms.statistics(chunk.compute_logits(scratch), transform, chunk_tokens, class_weight, s)
        if any(needs):
            terms.gradient(scratch, transform, labels, chunk_tokens.coefs, class_weight, s, scratch)
        return None

    scratch = chunks.logits_buffer(weight, size, needed=fused is None or any(needs))
    head = LogitOperands(x, weight, bias, low_x, low_weight)
    grads = chunks.run(head, needs, schedule, step, scratch, memory.accumulate_fp32)
    losses, z_losses, predicted = terms.collect(tokens)
    losses, z_losses = schedule.restore_order(losses), schedule.restore_order(z_losses)
    return losses, z_losses, schedule.restore_order(predicted), *grads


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
) -> CrossEntropyResult:
    """`linear_cross_entropy`, together with each token's z-loss and argmax."""
    s = s.checked()
    # A frozen weight has no dW for each chunk to rewrite, so small chunks cost little.
    if scratch_bytes is None and not getattr(weight, "requires_grad", True):
        scratch_bytes = arguments.DEFAULT_SCRATCH_BYTES // 2
    memory = MemorySettings.of(scratch_bytes, accum_dtype)
    if sharding.is_dtensor(weight):
        if low_rank is not None:
            raise TypeError(
                f"weight is a DTensor with placements {weight.placements}, "  # type: ignore[attr-defined]
                "expected a local tensor beside low_rank"
            )
        vocabulary = weight.shape[0]
        x, weight, bias, group = sharding.local_head_shards(x, weight, bias)
        s = s._replace(group=group, split_vocabulary=vocabulary)
    head = arguments.flat_operands(x, weight, bias, low_rank)
    target, class_weight, token_weight = terms.token_arguments(
        "x", x, weight.shape[0], target, class_weight, token_weight, s
    )
    settings = memory, arguments.checked_skip_ignored(skip_ignored), s
    plan = arguments.loss_plan("linear_cross_entropy", _op, settings, head, s.reduction)
    return CrossEntropyResult(*differentiate(plan, token_weight, *head, target, class_weight)).shaped(
        x.shape[:-1]
    )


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
