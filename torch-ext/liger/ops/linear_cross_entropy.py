"""The head with cross entropy."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..reference.cross_entropy import Options
from ..reference.logits import Finish
from . import checks, sharding
from .cross_entropy import (
    SETTINGS_SCHEMA,
    Result,
    Settings,
    collect,
    collected_like,
    gradient,
    prepare_tokens,
    statistics,
    token_arguments,
)
from .dispatch import backend, define, runs_kernels
from .head import arguments, chunks
from .loss import differentiate


def epilogue_for(weight: Tensor, o: Options) -> Any:
    """The kernels whose GEMM does the loss's work in its epilogue, or None if they do not serve this head."""
    kernels = backend("linear_cross_entropy", weight) if runs_kernels(weight) else None
    return kernels if kernels is not None and kernels.supports(weight, o) else None


def _run(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    token_weight: Tensor | None,
    needs: list[bool],
    scratch_bytes: int,
    accumulate_wide: bool,
    skip_ignored: bool | None,
    *settings: Any,
) -> tuple[Any, ...]:
    s = Settings(*settings)
    part = s.part()
    widest = weight if part is None else weight[:1].expand(part.most, -1)  # all ranks cut the same chunks
    size = chunks.tokens_per_chunk(
        len(x), [widest], backend("cross_entropy", weight).WORKING_BYTES, scratch_bytes
    )
    finish, o = Finish.of(bias, s.logit_scale, s.softcap), s.options(class_weight)
    fused = epilogue_for(weight, o) if part is None and not s.predict else None
    skips = fused is not None if skip_ignored is None else skip_ignored
    skipping = chunks.Skipping.of(target != s.ignore_index, size) if skips else None
    if skipping is not None:
        target, token_weight = (None if t is None else t[skipping.order] for t in (target, token_weight))  # type: ignore[assignment]
    tokens = prepare_tokens(target, class_weight, len(weight), x.dtype, s)
    weighted = (
        tokens if token_weight is None else tokens._replace(weights=tokens.weights * token_weight[:, None])
    )

    def step(rows: slice, chunk: Tensor, scratch: Tensor) -> Tensor | None:
        some = chunks.rows_of(weighted, rows)
        groups = None if skipping is None else skipping.groups(rows)
        if fused is not None:
            out, used = scratch if any(needs) else None, None if groups is None else groups.used
            return fused.from_hidden(chunk, weight, finish, some, o, out, used=used)
        if groups is None:
            torch.mm(chunk, weight.T, out=scratch)
        else:
            backend("ragged", weight).multiply(chunk, weight.T[None], groups, scratch[None])
        labels = statistics(scratch, finish, some, class_weight, s)
        if any(needs):
            gradient(scratch, finish, labels, some.slopes, class_weight, s, scratch)
        return None

    scratch = chunks.logits_buffer(weight, size, needed=fused is None or any(needs))
    grads = chunks.run((x, weight, bias), needs, tokens.labels >= 0, step, scratch, accumulate_wide, skipping)
    return *(collect(tokens) if skipping is None else map(skipping.restored, collect(tokens))), *grads


def _fake(x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, *rest: Any) -> tuple[Any, ...]:
    _, _, needs, _, _, _, *settings = rest
    return *collected_like(target, x.dtype, Settings(*settings)), *chunks.gradients_like(
        (x, weight, bias), needs
    )


_op = define(
    "linear_cross_entropy",
    "(Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weight, Tensor? token_weight,"
    f" bool[] needs, int scratch_bytes, bool accumulate_wide, bool? skip_ignored, {SETTINGS_SCHEMA})"
    " -> (Tensor, Tensor, Tensor?, Tensor?, Tensor?, Tensor?)",
    _run,
    _fake,
)


def evaluate(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    class_weight: Tensor | None,
    token_weight: Tensor | None,
    s: Settings,
    scratch_bytes: int | None,
    accum_dtype: torch.dtype | None,
    skip_ignored: bool | None = None,
) -> Result:
    """`linear_cross_entropy`, with what it finds out about each token on the way."""
    s = s.checked()
    memory = arguments.memory(scratch_bytes, accum_dtype, chunks.DEFAULT_SCRATCH_BYTES)
    if sharding.is_dtensor(weight):
        vocabulary = weight.shape[0]
        x, weight, bias, group = sharding.split_head(x, weight, bias)
        s = s._replace(group=group, split_vocabulary=vocabulary)
    x, weight, bias = arguments.linear_operands(x, weight, bias)
    target, class_weight, token_weight = token_arguments(
        "x", x, weight.shape[0], target, class_weight, token_weight, s
    )
    checks.one_of("skip_ignored", skip_ignored, (None, True, False))
    skip_ignored = None if skip_ignored is None else bool(skip_ignored)
    operands = (arguments.flat(x), weight, bias)
    plan = arguments.plan("linear_cross_entropy", _op, (*memory, skip_ignored, *s), operands, s.reduction)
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
    `scratch_bytes` of logits exist at a time, 640 MiB by default. `accum_dtype=torch.float32`
    sums the weight's gradient in fp32 even over few chunks. With `skip_ignored`, ignored tokens
    take no part in the GEMMs: by default on Hopper in bf16, where that is known to cost little.
    """
    s = Settings(ignore_index, reduction, label_smoothing, z_loss, logit_scale, softcap)
    return evaluate(
        x, weight, target, bias, class_weight, token_weight, s, scratch_bytes, accum_dtype, skip_ignored
    ).loss
