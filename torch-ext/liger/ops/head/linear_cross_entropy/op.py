"""The head with cross entropy."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ....core import checks, sharding
from ....core.dispatch import backend
from ....core.registry import op
from ....core.tensors import Maybe
from ...cross_entropy import terms
from ...cross_entropy.terms import CrossEntropySettings, Result
from ...gemm.dispatch import ragged_backend
from ...logits.reference import LogitTransform
from ...loss import differentiate
from .. import arguments, chunks
from ..arguments import Memory


def _fake(x: Tensor, weight: Tensor, bias: Maybe, target: Tensor, *rest: Any) -> Any:
    _, _, needs, _, _, s = rest
    return *terms.collected_like(target, x.dtype, s), *chunks.gradients_like((x, weight, bias), needs)


@op("linear_cross_entropy", _fake)
def _op(
    x: Tensor, weight: Tensor, bias: Maybe, target: Tensor, class_weight: Maybe, token_weight: Maybe,
    needs: list[bool], memory: Memory, skip_ignored: bool | None, s: CrossEntropySettings,
) -> tuple[Tensor, Tensor, Maybe, Maybe, Maybe, Maybe]:  # fmt: skip
    """What `terms.collect` gives, and the three gradients."""
    part = s.part()
    widest = weight if part is None else weight[:1].expand(part.most, -1)  # all ranks cut the same chunks
    working = backend("cross_entropy", weight).WORKING_BYTES
    size = chunks.tokens_per_chunk(len(x), [widest], working, memory.scratch_bytes)
    transform, o = LogitTransform.of(bias, s.logit_scale, s.softcap), s.options(class_weight)
    fused = chunks.epilogue_for(weight, o) if part is None and not s.predict else None
    skips = fused is not None if skip_ignored is None else skip_ignored
    skipping = chunks.Skipping.of(target != s.ignore_index, size) if skips else None
    if skipping is not None:
        target, token_weight = (None if t is None else t[skipping.order] for t in (target, token_weight))  # type: ignore[assignment]
    tokens = terms.prepare_tokens(target, class_weight, len(weight), x.dtype, s)
    weighted = (
        tokens if token_weight is None else tokens._replace(weights=tokens.weights * token_weight[:, None])
    )

    def step(rows: slice, chunk: Tensor, scratch: Tensor) -> Tensor | None:
        some = chunks.rows_of(weighted, rows)
        groups = None if skipping is None else skipping.groups(rows)
        if fused is not None:
            out, used = scratch if any(needs) else None, None if groups is None else groups.used
            return fused.from_hidden(chunk, weight, transform, some, o, out, used=used)
        if groups is None:
            torch.mm(chunk, weight.T, out=scratch)
        else:
            ragged_backend(weight).multiply(chunk, weight.T[None], groups, scratch[None])
        labels = terms.statistics(scratch, transform, some, class_weight, s)
        if any(needs):
            terms.gradient(scratch, transform, labels, some.slopes, class_weight, s, scratch)
        return None

    scratch = chunks.logits_buffer(weight, size, needed=fused is None or any(needs))
    counted = tokens.labels >= 0
    grads = chunks.run((x, weight, bias), needs, counted, step, scratch, memory.accumulate_wide, skipping)
    found: Any = terms.collect(tokens)
    if skipping is not None:
        found = map(skipping.restored, found)
    losses, z_losses, predicted = found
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
) -> Result:
    """`linear_cross_entropy`, with what it finds out about each token on the way."""
    s = s.checked()
    # A frozen weight has no dW for each chunk to rewrite, so small chunks cost little.
    if scratch_bytes is None and not getattr(weight, "requires_grad", True):
        scratch_bytes = arguments.DEFAULT_SCRATCH_BYTES // 2
    memory = Memory.of(scratch_bytes, accum_dtype)
    if sharding.is_dtensor(weight):
        vocabulary = weight.shape[0]
        x, weight, bias, group = sharding.split_head(x, weight, bias)
        s = s._replace(group=group, split_vocabulary=vocabulary)
    x, weight, bias = arguments.linear_operands(x, weight, bias)
    target, class_weight, token_weight = terms.token_arguments(
        "x", x, weight.shape[0], target, class_weight, token_weight, s
    )
    checks.one_of("skip_ignored", skip_ignored, (None, True, False))
    skip_ignored = None if skip_ignored is None else bool(skip_ignored)
    operands = (arguments.flat(x), weight, bias)
    plan = arguments.plan("linear_cross_entropy", _op, (memory, skip_ignored, s), operands, s.reduction)
    return Result(*differentiate(plan, token_weight, *operands, target, class_weight)).shaped(x.shape[:-1])


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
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
    """
    s = CrossEntropySettings(ignore_index, reduction, label_smoothing, z_loss, logit_scale, softcap)
    return evaluate(
        x, weight, target, bias, class_weight, token_weight, s, scratch_bytes, accum_dtype, skip_ignored
    ).loss
