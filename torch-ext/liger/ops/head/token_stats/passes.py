"""The two ops under `token_stats`: its passes over the tokens, forward and backward."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....core.dispatch import backend
from ....core.registry import op
from ....core.tensors import Maybe, wide_dtype
from ...cross_entropy import terms
from ...cross_entropy.reference import Options
from ...logits.reference import LogitTransform
from .. import chunks
from . import statistics
from .reference import Moments
from .statistics import Upstream


class TokenStatsSettings(NamedTuple):
    scratch_bytes: int
    accumulate_wide: bool
    logit_scale: float
    softcap: float | None
    ignore_index: int


class Wanted(NamedTuple):
    lse: bool
    entropy: bool
    mean_logit: bool
    is_top1: bool


class Found(NamedTuple):
    logp: Tensor
    lse: Maybe
    entropy: Maybe
    mean_logit: Maybe
    is_top1: Maybe
    scores: Maybe
    prepared: Maybe  # "dx" or "dlogits" for a weight of 1 on each token's loss, if `prepare` names one
    factors: Maybe  # of the rows of those dlogits
    summary: Maybe  # what `statistics.slopes_from` takes


def chunk_size(x: Tensor, weight: Tensor, s: TokenStatsSettings) -> int:
    working = backend("head.token_stats", weight).WORKING_BYTES
    return chunks.tokens_per_chunk(len(x), [weight], working, s.scratch_bytes)


def _start(
    x: Tensor, weight: Tensor, target: Tensor, s: TokenStatsSettings, predict: bool
) -> tuple[Any, Tensor]:
    settings = terms.CrossEntropySettings(s.ignore_index, "sum", predict=predict)
    tokens = terms.prepare_tokens(target, None, len(weight), x.dtype, settings)
    return tokens, tokens.weights.new_empty((len(x), 5))


def _stray(ids: Tensor, counted: Tensor, vocabulary: int) -> Tensor:
    stray = (ids >= vocabulary) & counted[:, None]
    if ids.is_cpu and stray.any():
        raise ValueError(f"score_ids holds {ids[stray][0].item()}, expected a class under {vocabulary}")
    return stray


def _fake_forward(
    x: Tensor,
    weight: Tensor,
    bias: Maybe,
    target: Tensor,
    score_ids: Maybe,
    wanted: Wanted,
    prepare: str,
    s: TokenStatsSettings,
) -> Found:
    def floats(like: Maybe, want: bool = True) -> Any:
        return like.new_empty(like.shape, dtype=wide_dtype(x.dtype)) if want and like is not None else None

    logp, lse, entropy, mean = (floats(target, want) for want in (True, *wanted[:3]))
    top1 = target.new_empty(target.shape, dtype=torch.bool) if wanted.is_top1 else None
    factors = floats(target, prepare == "dlogits")
    dx = x.new_empty(x.shape) if prepare == "dx" else None
    prepared = dx if factors is None else chunks.logits_buffer(weight, x.shape[0])
    summary = logp.new_empty((x.shape[0], 4)) if any(wanted[:3]) else None
    return Found(logp, lse, entropy, mean, top1, floats(score_ids), prepared, factors, summary)


@op("token_stats_forward", _fake_forward)
def forward(
    x: Tensor,
    weight: Tensor,
    bias: Maybe,
    target: Tensor,
    score_ids: Maybe,
    wanted: Wanted,
    prepare: str,
    s: TokenStatsSettings,
) -> Found:
    transform, size = LogitTransform.of(bias, s.logit_scale, s.softcap), chunk_size(x, weight, s)
    fused = chunks.epilogue_for(weight, Options()) if score_ids is None else None
    tokens, moments = _start(x, weight, target, s, predict=wanted.is_top1 and fused is None)
    counted, factors = tokens.labels >= 0, torch.ones_like(tokens.weights[:, 0])
    ids: Any = None if score_ids is None else score_ids.clamp(0, len(weight) - 1)
    scores: Any = None if score_ids is None else moments.new_empty(score_ids.shape)

    def step(rows: slice, chunk: Tensor, scratch: Tensor) -> Tensor | None:
        some, sums = chunks.rows_of(tokens, rows), Moments(moments[rows], wanted.entropy, wanted.mean_logit)
        if fused is not None:
            out = scratch if prepare else None
            factors[rows] = fused.from_hidden(
                chunk, weight, transform, some, Options(), out, sums if any(wanted) else None
            )
            return factors[rows]
        statistics.measure(torch.mm(chunk, weight.T, out=scratch), transform, some, sums)
        if ids is not None:
            scores[rows] = statistics.picked(scratch, transform, ids[rows], sums.values)[0]
        if prepare:
            backend("cross_entropy", scratch).gradient(
                scratch, transform, some.labels, some.slopes, Options(), scratch
            )
        return None

    scratch = chunks.logits_buffer(weight, size, needed=fused is None or bool(prepare))
    dx = chunks.run((x, weight, bias), [prepare == "dx", False, False], counted, step, scratch, False)[0]

    shift, total, tilted, summed, top1 = moments.unbind(1)
    lse = torch.where(counted, shift + total.log(), 0) if wanted.lse else None
    entropy = torch.where(counted, (total.log() - tilted / total).clamp(min=0), 0) if wanted.entropy else None
    mean = torch.where(counted, summed / len(weight), 0) if wanted.mean_logit else None
    is_top1 = counted & (top1 == 1) if wanted.is_top1 else None
    if score_ids is not None:
        scores = torch.where(counted[:, None] & (score_ids >= 0), scores - total.log()[:, None], 0)
        scores.masked_fill_(_stray(score_ids, counted, len(weight)), math.nan)
    logp = torch.where(counted, -tokens.terms[:, 0].clamp(min=0) * tokens.weights[:, 0], 0)
    sums = (shift, total, tilted if wanted.entropy else torch.zeros_like(total))
    summary = torch.stack((*sums, -logp), 1) if any(wanted[:3]) else None
    prepared, kept_factors = (scratch, factors) if prepare == "dlogits" else (dx, None)
    return Found(logp, lse, entropy, mean, is_top1, scores, prepared, kept_factors, summary)


@op("token_stats_backward", lambda *args: chunks.gradients_like(args[:3], args[-2]))
def backward(
    x: Tensor, weight: Tensor, bias: Maybe, target: Tensor, score_ids: Maybe,
    dlogits: Maybe, factors: Maybe, summary: Maybe, g: Upstream, needs: list[bool], s: TokenStatsSettings,
) -> chunks.Gradients:  # fmt: skip
    transform = LogitTransform.of(bias, s.logit_scale, s.softcap)
    tokens, moments = _start(x, weight, target, s, predict=False)
    fused = chunks.epilogue_for(weight, Options()) if score_ids is None else None
    slopes = None
    if fused is not None and summary is not None and not g.logp_alone():
        slopes = statistics.slopes_from(summary, tokens.labels >= 0, g, len(weight))
    ids = None if score_ids is None else score_ids.clamp(0, len(weight) - 1)

    def step(rows: slice, chunk: Tensor, scratch: Tensor) -> Tensor | None:
        some, own = chunks.rows_of(tokens, rows), chunks.rows_of(g, rows)
        if factors is not None:
            return -own.logp * factors[rows]
        if fused is not None and slopes is not None:
            return fused.from_slopes(chunk, weight, transform, some.labels, slopes[rows], scratch)
        if fused is not None and g.logp_alone():
            weighted = some._replace(weights=some.weights * -own.logp[:, None])
            return fused.from_hidden(chunk, weight, transform, weighted, Options(), scratch)
        sums = Moments(moments[rows], g.entropy is not None, False)
        statistics.measure(torch.mm(chunk, weight.T, out=scratch), transform, some, sums)
        statistics.differentiate(
            scratch, transform, some, sums.values, None if ids is None else ids[rows], own
        )
        return None

    scratch = chunks.logits_buffer(weight, chunk_size(x, weight, s)) if dlogits is None else dlogits
    return chunks.run((x, weight, bias), needs, tokens.labels >= 0, step, scratch, s.accumulate_wide)
