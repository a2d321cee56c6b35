"""The ops under `token_stats`: its passes over the tokens, forward and backward."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....core.dispatch import backend
from ....core.registry import op
from ....core.tensors import Maybe, wide_dtype
from ...cross_entropy import terms
from ...cross_entropy.reference import Options, Tokens
from ...gemm.dispatch import reads_sizes_on_host
from ...logits.labels import classify_labels
from ...logits.reference import LogitTransform
from .. import chunks
from ..arguments import Linear
from ..products import Chunk
from . import statistics
from .reference import Moments
from .statistics import Upstream


class TokenStatsSettings(NamedTuple):
    scratch_bytes: int
    accumulate_wide: bool
    logit_scale: float
    softcap: float | None
    ignore_index: int
    skip_ignored: bool | None
    ids_alone: bool  # whether the target only marks the tokens that count, and `ignore_index` pads the ids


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
    summary: Maybe  # what `statistics.slopes_from` takes
    dlogits: Maybe  # this and the rest are the gradients of -Σ logp that were asked for
    factors: Maybe  # of the rows of those dlogits
    dx: Maybe
    dweight: Maybe
    dbias: Maybe
    dlow_x: Maybe
    dlow_weight: Maybe


def chunk_size(x: Tensor, weight: Tensor, s: TokenStatsSettings) -> int:
    working = backend("head.token_stats", weight).WORKING_BYTES
    return chunks.tokens_per_chunk(len(x), [weight], working, s.scratch_bytes)


class _Ids(NamedTuple):
    classes: Tensor  # all within the vocabulary
    wanted: Tensor  # whether an entry is no padding, and its token counts
    stray: Tensor

    def masked(self, values: Tensor) -> Tensor:
        return torch.where(self.wanted, values, 0).masked_fill_(self.stray, math.nan)


class _Pass(NamedTuple):
    """What both directions start from. The tokens are in the schedule's order."""

    schedule: chunks.Schedule
    transform: LogitTransform
    fused: Any
    tokens: Tokens
    moments: Tensor
    ids: _Ids | None

    @staticmethod
    def of(head: Linear, target: Tensor, score_ids: Maybe, s: TokenStatsSettings, predict: bool) -> _Pass:
        x, weight = head.x, head.weight
        skips = chunks.skips(s.skip_ignored, weight)
        schedule, ids = chunks.Schedule.of(target != s.ignore_index, chunk_size(x, weight, s), skips), None
        if score_ids is not None:
            name, padding = ("ids", s.ignore_index) if s.ids_alone else ("score_ids", -1)
            given = schedule.arranged(score_ids if s.ids_alone else score_ids.clamp(min=padding))
            given = torch.where(schedule.counted[:, None], given, padding)
            ids = _Ids(*classify_labels(given, len(weight), padding, name))
        fused = chunks.epilogue_for(weight, Options()) if ids is None else None
        settings = terms.CrossEntropySettings(s.ignore_index, "sum", predict=predict and fused is None)
        tokens = terms.prepare_tokens(schedule.arranged(target), None, len(weight), x.dtype, settings)
        transform = LogitTransform.of(head.bias, s.logit_scale, s.softcap)
        return _Pass(schedule, transform, fused, tokens, tokens.weights.new_empty((len(x), 5)), ids)

    def measure(self, chunk: Chunk, scratch: Tensor, moments: Moments, s: TokenStatsSettings) -> Tokens:
        """Leave the chunk's logits in `scratch`, and fill its tokens' statistics."""
        tokens = chunks.rows_of(self.tokens, chunk.rows)
        chunk.project(scratch)
        if s.ids_alone and self.ids is not None:
            statistics.label_the_likeliest(scratch, self.transform, tokens, self.ids.classes[chunk.rows])
        statistics.measure(scratch, self.transform, tokens, moments)
        return tokens


def _fake_forward(
    x: Tensor, weight: Tensor, bias: Maybe, low_x: Maybe, low_weight: Maybe, target: Tensor, score_ids: Maybe,
    wanted: Wanted, keep: bool, needs: list[bool], s: TokenStatsSettings,
) -> Found:  # fmt: skip
    def floats(like: Maybe, want: bool = True) -> Any:
        return like.new_empty(like.shape, dtype=wide_dtype(x.dtype)) if want and like is not None else None

    logp, lse, entropy, mean = (floats(target, want) for want in (True, *wanted[:3]))
    top1 = target.new_empty(target.shape, dtype=torch.bool) if wanted.is_top1 else None
    summary = logp.new_empty((x.shape[0], 4)) if any(wanted[:3]) else None
    kept = chunks.logits_buffer(weight, x.shape[0]) if keep else None, floats(target, keep)
    grads = chunks.gradients_like((x, weight, bias, low_x, low_weight), needs)
    return Found(logp, lse, entropy, mean, top1, floats(score_ids), summary, *kept, *grads)


@op("token_stats_forward", _fake_forward)
def forward(
    x: Tensor, weight: Tensor, bias: Maybe, low_x: Maybe, low_weight: Maybe, target: Tensor, score_ids: Maybe,
    wanted: Wanted, keep: bool, needs: list[bool], s: TokenStatsSettings,
) -> Found:  # fmt: skip
    """With `keep`, which needs all tokens in one chunk, it returns dlogits. `needs` names other gradients."""
    head, differentiates = Linear(x, weight, bias, low_x, low_weight), keep or any(needs)
    schedule, transform, fused, tokens, moments, ids = this = _Pass.of(
        head, target, score_ids, s, wanted.is_top1
    )
    counted, factors = schedule.counted, torch.ones_like(tokens.weights[:, 0])
    scores: Any = None if ids is None else moments.new_empty(ids.classes.shape)

    def step(chunk: Chunk, scratch: Tensor) -> Tensor | None:
        rows, sums = chunk.rows, Moments(moments[chunk.rows], wanted.entropy, wanted.mean_logit)
        if fused is not None:
            some, out = chunks.rows_of(tokens, rows), scratch if differentiates else None
            factors[rows] = fused.from_hidden(
                chunk, transform, some, Options(), out, sums if any(wanted) else None
            )
            return factors[rows]
        some = this.measure(chunk, scratch, sums, s)
        if ids is not None:
            scores[rows] = statistics.scores_at(scratch, transform, some, sums.values, ids.classes[rows])
        if differentiates:
            backend("cross_entropy", scratch).gradient(
                scratch, transform, some.labels, some.slopes, Options(), scratch
            )
        return None

    scratch = chunks.logits_buffer(weight, schedule.size, needed=fused is None or differentiates)
    grads = chunks.run(head, needs, schedule, step, scratch, s.accumulate_wide)

    shift, total, tilted, summed, top1 = moments.unbind(1)
    lse = torch.where(counted, shift + total.log(), 0) if wanted.lse else None
    entropy = torch.where(counted, (total.log() - tilted / total).clamp(min=0), 0) if wanted.entropy else None
    mean = torch.where(counted, summed / len(weight), 0) if wanted.mean_logit else None
    is_top1 = counted & (top1 == 1) if wanted.is_top1 else None
    logp = torch.where(counted, -tokens.terms[:, 0].clamp(min=0) * tokens.weights[:, 0], 0)
    summary = None
    if any(wanted[:3]):
        sums = (shift, total, tilted if wanted.entropy else torch.zeros_like(total), -logp)
        summary = torch.where(counted[:, None], torch.stack(sums, 1), math.inf)  # exp(z - inf) is 0
    found = map(schedule.restored, (logp, lse, entropy, mean, is_top1, ids and ids.masked(scores)))
    return Found(*found, summary, *((scratch, factors) if keep else (None, None)), *grads)  # type: ignore[call-arg]


def _differentiate(
    head: Linear, target: Tensor, score_ids: Maybe, dlogits: Maybe, factors: Maybe, summary: Maybe,
    g: Upstream, needs: list[bool], s: TokenStatsSettings, onto: chunks.Gradients | None = None,
) -> chunks.Gradients:  # fmt: skip
    schedule, transform, fused, tokens, moments, ids = this = _Pass.of(head, target, score_ids, s, False)
    g, slopes = Upstream(*map(schedule.arranged, g)), None
    if ids is not None and g.scores is not None:
        g = g._replace(scores=ids.masked(g.scores))
    if fused is not None and summary is not None and not g.logp_alone():
        slopes = statistics.slopes_from(summary, schedule.counted, g, len(head.weight))

    def step(chunk: Chunk, scratch: Tensor) -> Tensor | None:
        rows = chunk.rows
        some, own = chunks.rows_of(tokens, rows), chunks.rows_of(g, rows)
        if factors is not None:
            return -own.logp * factors[rows]
        if fused is not None and slopes is not None:
            return fused.from_slopes(chunk, transform, some.labels, slopes[rows], scratch)
        if fused is not None and g.logp_alone():
            weighted = some._replace(weights=some.weights * -own.logp[:, None])
            return fused.from_hidden(chunk, transform, weighted, Options(), scratch)
        some = this.measure(chunk, scratch, Moments(moments[rows], g.entropy is not None, False), s)
        classes = None if ids is None else ids.classes[rows]
        statistics.differentiate(scratch, transform, some, moments[rows], classes, own)
        return None

    scratch = chunks.logits_buffer(head.weight, schedule.size) if dlogits is None else dlogits
    return chunks.run(head, needs, schedule, step, scratch, s.accumulate_wide, onto)


@op("token_stats_backward", lambda *args: chunks.gradients_like(args[:5], args[-2]))
def backward(
    x: Tensor, weight: Tensor, bias: Maybe, low_x: Maybe, low_weight: Maybe, target: Tensor, score_ids: Maybe,
    dlogits: Maybe, factors: Maybe, summary: Maybe, g: Upstream, needs: list[bool], s: TokenStatsSettings,
) -> chunks.Gradients:  # fmt: skip
    head = Linear(x, weight, bias, low_x, low_weight)
    return _differentiate(head, target, score_ids, dlogits, factors, summary, g, needs, s)


@op("token_stats_settle", lambda *_: None)
def settle(
    dweight: Tensor, out_dbias: Maybe, out_dlow_weight: Maybe,
    x: Tensor, weight: Tensor, bias: Maybe, low_x: Maybe, low_weight: Maybe, target: Tensor,
    upstream: Tensor, s: TokenStatsSettings,
) -> None:  # fmt: skip
    """Turn forward's sums over the tokens, the gradients of -Σ logp, into those of Σ upstream * logp.

    If all tokens that count have the same `upstream`, that is a scaling. Otherwise the sums are cleared and
    formed again. The host does not learn which: it always launches the second pass, over ragged GEMMs, and in
    the first case that pass finds every token ignored.
    """
    if len(x) == 0:
        return
    counted = target != s.ignore_index
    first = upstream.gather(0, counted.int().argmax(0, keepdim=True))[0]
    uniform = ((upstream == first) | ~counted).all()
    factor = torch.where(uniform, -first, 0)
    for gradient in (dweight, out_dbias, out_dlow_weight):
        if gradient is not None:
            backend("scale", gradient).scale_rows(gradient, factor, gradient)
    if reads_sizes_on_host(x) and uniform:
        return
    onto = None, dweight, out_dbias, None, out_dlow_weight
    _differentiate(
        Linear(x, weight, bias, low_x, low_weight), target.masked_fill(uniform, s.ignore_index),
        None, None, None, None, Upstream(upstream), [g is not None for g in onto],
        s._replace(skip_ignored=True), onto,
    )  # fmt: skip
