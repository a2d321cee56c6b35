"""The registered ops under `token_stats`: the loops over the chunks, forward and backward.

On Hopper in bf16 they work in the GEMM's epilogue, unless there are ids to score. Otherwise they write each
chunk's logits, and hand them to `statistics.py`.
"""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....core.dispatch import backend
from ....core.registry import op
from ....core.tensors import wide_dtype
from ...cross_entropy import terms
from ...cross_entropy.reference import TermOptions, TokenBuffers
from ...gemm.ragged_dispatch import syncs_with_host
from ...logits.labels import classify_labels
from ...logits.reference import LogitTransform
from .. import chunks
from ..arguments import LogitOperands
from ..products import Chunk
from ..schedule import ChunkSchedule
from . import statistics
from .reference import Moments
from .statistics import UpstreamGradients


class TokenStatsSettings(NamedTuple):
    scratch_bytes: int
    accumulate_fp32: bool
    logit_scale: float
    softcap: float | None
    ignore_index: int
    skip_ignored: bool | None
    # For `log_probs_at`: the target only marks the counted tokens, and `ignore_index` pads the ids.
    only_ids: bool


class WantedStats(NamedTuple):
    """Which statistics are wanted besides `logp`."""

    lse: bool
    entropy: bool
    mean_logit: bool
    is_top1: bool


class ForwardOutputs(NamedTuple):
    """The six results, and then what forward precomputes for backward. What was not asked for is None."""

    logp: Tensor
    lse: Tensor | None
    entropy: Tensor | None
    mean_logit: Tensor | None
    is_top1: Tensor | None
    scores: Tensor | None
    summary: Tensor | None  # (tokens, 4), in the schedule's order: shift, Σ exp(d), Σ d exp(d), -logp
    dlogits: Tensor | None  # this and the rest are gradients of -Σ logp
    factors: Tensor | None  # by which the rows of `dlogits` still have to be multiplied
    dx: Tensor | None
    dweight: Tensor | None
    dbias: Tensor | None
    dlow_x: Tensor | None
    dlow_weight: Tensor | None


def chunk_size(x: Tensor, weight: Tensor, s: TokenStatsSettings) -> int:
    working_bytes = backend("head.token_stats", weight).WORKING_BYTES
    return chunks.tokens_per_chunk(len(x), [weight], working_bytes, s.scratch_bytes)


class _ScoredIds(NamedTuple):
    """The classes to score, (tokens, k), as `classify_labels` returns them."""

    classes: Tensor  # all within the vocabulary
    wanted: Tensor  # whether an entry is not padding, and its token is counted
    invalid: Tensor

    def masked(self, values: Tensor) -> Tensor:
        """`values` with 0 for padding, and NaN for an invalid id."""
        return torch.where(self.wanted, values, 0).masked_fill_(self.invalid, math.nan)


class _PassState(NamedTuple):
    """The set-up that forward and backward share. The tokens are in the schedule's order."""

    schedule: ChunkSchedule
    transform: LogitTransform
    fused: ModuleType | None  # see `chunks.epilogue_for`
    tokens: TokenBuffers
    moments: Tensor
    ids: _ScoredIds | None

    @staticmethod
    def of(
        head: LogitOperands, target: Tensor, score_ids: Tensor | None, s: TokenStatsSettings, predict: bool
    ) -> _PassState:
        x, weight = head.x, head.weight
        skip = chunks.skips_ignored(s.skip_ignored, weight)
        schedule, ids = ChunkSchedule.of(target != s.ignore_index, chunk_size(x, weight, s), skip), None
        if score_ids is not None:
            name, padding = ("ids", s.ignore_index) if s.only_ids else ("score_ids", -1)
            ids_given = schedule.reorder(score_ids if s.only_ids else score_ids.clamp(min=padding))
            ids_given = torch.where(schedule.counted[:, None], ids_given, padding)
            ids = _ScoredIds(*classify_labels(ids_given, len(weight), padding, name))
        fused = chunks.epilogue_for(weight, TermOptions()) if ids is None else None
        settings = terms.CrossEntropySettings(s.ignore_index, "sum", predict=predict and fused is None)
        tokens = terms.prepare_tokens(schedule.reorder(target), None, len(weight), x.dtype, settings)
        transform = LogitTransform.of(head.bias, s.logit_scale, s.softcap)
        return _PassState(schedule, transform, fused, tokens, tokens.weights.new_empty((len(x), 5)), ids)

    def fill_statistics(
        self, chunk: Chunk, scratch: Tensor, moments: Moments, s: TokenStatsSettings
    ) -> TokenBuffers:
        """Computes the chunk's logits in `scratch`, and from them its tokens' statistics."""
        tokens = chunks.slice_tokens(self.tokens, chunk.rows)
        chunk.compute_logits(scratch)
        if s.only_ids and self.ids is not None:
            statistics.relabel_to_likeliest(scratch, self.transform, tokens, self.ids.classes[chunk.rows])
        statistics.fill_statistics(scratch, self.transform, tokens, moments)
        return tokens


def _fake_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, low_x: Tensor | None, low_weight: Tensor | None,
    target: Tensor, score_ids: Tensor | None, wanted: WantedStats, keep_dlogits: bool, needs: list[bool],
    s: TokenStatsSettings,
) -> ForwardOutputs:  # fmt: skip
    def new_floats(like: Tensor | None, want: bool = True) -> Any:
        return like.new_empty(like.shape, dtype=wide_dtype(x.dtype)) if want and like is not None else None

    logp, lse, entropy, mean = (new_floats(target, want) for want in (True, *wanted[:3]))
    top1 = target.new_empty(target.shape, dtype=torch.bool) if wanted.is_top1 else None
    summary = logp.new_empty((x.shape[0], 4)) if any(wanted[:3]) else None
    kept = (
        chunks.logits_buffer(weight, x.shape[0]) if keep_dlogits else None,
        new_floats(target, keep_dlogits),
    )
    grads = chunks.gradients_like((x, weight, bias, low_x, low_weight), needs)
    return ForwardOutputs(logp, lse, entropy, mean, top1, new_floats(score_ids), summary, *kept, *grads)


@op("token_stats_forward", _fake_forward)
def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, low_x: Tensor | None, low_weight: Tensor | None,
    target: Tensor, score_ids: Tensor | None, wanted: WantedStats, keep_dlogits: bool, needs: list[bool],
    s: TokenStatsSettings,
) -> ForwardOutputs:  # fmt: skip
    """The statistics, and those gradients of -Σ logp that `needs` names.

    `keep_dlogits` also returns dlogits, and requires that all tokens fit one chunk.
    """
    head, wants_dlogits = LogitOperands(x, weight, bias, low_x, low_weight), keep_dlogits or any(needs)
    schedule, transform, fused, tokens, moments, ids = state = _PassState.of(
        head, target, score_ids, s, wanted.is_top1
    )
    counted, factors = schedule.counted, torch.ones_like(tokens.weights[:, 0])
    scores: Any = None if ids is None else moments.new_empty(ids.classes.shape)

    def step(chunk: Chunk, scratch: Tensor) -> Tensor | None:
        rows, sums = chunk.rows, Moments(moments[chunk.rows], wanted.entropy, wanted.mean_logit)
        if fused is not None:
            chunk_tokens, out = chunks.slice_tokens(tokens, rows), scratch if wants_dlogits else None
            factors[rows] = fused.loss_and_gradient(
                chunk, transform, chunk_tokens, TermOptions(), out, sums if any(wanted) else None
            )
            return factors[rows]
        chunk_tokens = state.fill_statistics(chunk, scratch, sums, s)
        if ids is not None:
            scores[rows] = statistics.scores_at(
                scratch, transform, chunk_tokens, sums.values, ids.classes[rows]
            )
        if wants_dlogits:
            backend("cross_entropy", scratch).gradient(
                scratch, transform, chunk_tokens.labels, chunk_tokens.coefs, TermOptions(), scratch
            )
        return None

    scratch = chunks.logits_buffer(weight, schedule.size, needed=fused is None or wants_dlogits)
    grads = chunks.run(head, needs, schedule, step, scratch, s.accumulate_fp32)

    shift, sum_exp, sum_d_exp, sum_z, top1 = moments.unbind(1)
    lse = torch.where(counted, shift + sum_exp.log(), 0) if wanted.lse else None
    entropy = None
    if wanted.entropy:
        entropy = torch.where(counted, (sum_exp.log() - sum_d_exp / sum_exp).clamp(min=0), 0)
    mean = torch.where(counted, sum_z / len(weight), 0) if wanted.mean_logit else None
    is_top1 = counted & (top1 == 1) if wanted.is_top1 else None
    logp = torch.where(counted, -tokens.terms[:, 0].clamp(min=0) * tokens.weights[:, 0], 0)
    summary = None
    if any(wanted[:3]):
        sums = (shift, sum_exp, sum_d_exp if wanted.entropy else torch.zeros_like(sum_exp), -logp)
        # An ignored token's shift is inf, so its exponentials are 0.
        summary = torch.where(counted[:, None], torch.stack(sums, 1), math.inf)
    results = (logp, lse, entropy, mean, is_top1, None if ids is None else ids.masked(scores))
    kept = (scratch, factors) if keep_dlogits else (None, None)
    return ForwardOutputs._make([*(schedule.restore_order(t) for t in results), summary, *kept, *grads])


def _differentiate(
    head: LogitOperands, target: Tensor, score_ids: Tensor | None, dlogits: Tensor | None,
    factors: Tensor | None, summary: Tensor | None, g: UpstreamGradients, needs: list[bool],
    s: TokenStatsSettings, onto: chunks.HeadGradients | None = None,
) -> chunks.HeadGradients:  # fmt: skip
    """The backward loop. It reuses `dlogits` if forward kept them, and otherwise recomputes the logits."""
    schedule, transform, fused, tokens, moments, ids = state = _PassState.of(
        head, target, score_ids, s, False
    )
    g, coefs = UpstreamGradients(*(schedule.reorder(t) for t in g)), None
    if ids is not None and g.scores is not None:
        g = g._replace(scores=ids.masked(g.scores))
    if fused is not None and summary is not None and not g.only_logp():
        coefs = statistics.coefs_from_summary(summary, schedule.counted, g, len(head.weight))

    def step(chunk: Chunk, scratch: Tensor) -> Tensor | None:
        rows = chunk.rows
        chunk_tokens, chunk_upstream = chunks.slice_tokens(tokens, rows), chunks.slice_tokens(g, rows)
        dlogp = chunk_upstream.logp if g.only_logp() else None
        if factors is not None and dlogp is not None:  # forward kept dlogits, which only need scaling
            return -dlogp * factors[rows]
        if fused is not None and coefs is not None:
            return fused.gradient_from_coefs(chunk, transform, chunk_tokens.labels, coefs[rows], scratch)
        if fused is not None and dlogp is not None:
            weighted = chunk_tokens._replace(weights=chunk_tokens.weights * -dlogp[:, None])
            return fused.loss_and_gradient(chunk, transform, weighted, TermOptions(), scratch)
        chunk_tokens = state.fill_statistics(
            chunk, scratch, Moments(moments[rows], g.entropy is not None, False), s
        )
        classes = None if ids is None else ids.classes[rows]
        statistics.differentiate(scratch, transform, chunk_tokens, moments[rows], classes, chunk_upstream)
        return None

    scratch = chunks.logits_buffer(head.weight, schedule.size) if dlogits is None else dlogits
    return chunks.run(head, needs, schedule, step, scratch, s.accumulate_fp32, onto)


@op("token_stats_backward", lambda *args: chunks.gradients_like(args[:5], args[-2]))
def backward(
    x: Tensor, weight: Tensor, bias: Tensor | None, low_x: Tensor | None, low_weight: Tensor | None,
    target: Tensor, score_ids: Tensor | None, dlogits: Tensor | None, factors: Tensor | None,
    summary: Tensor | None, g: UpstreamGradients, needs: list[bool], s: TokenStatsSettings,
) -> chunks.HeadGradients:  # fmt: skip
    head = LogitOperands(x, weight, bias, low_x, low_weight)
    return _differentiate(head, target, score_ids, dlogits, factors, summary, g, needs, s)


@op("token_stats_rescale_or_recompute", lambda *_: None)
def rescale_or_recompute(
    dweight: Tensor, out_dbias: Tensor | None, out_dlow_weight: Tensor | None,
    x: Tensor, weight: Tensor, bias: Tensor | None, low_x: Tensor | None, low_weight: Tensor | None,
    target: Tensor, upstream: Tensor, s: TokenStatsSettings,
) -> None:  # fmt: skip
    """Turns forward's parameter gradients, which are those of -Σ logp, into those of Σ upstream * logp.

    If all counted tokens have the same `upstream`, that is a scaling in place. Otherwise the gradients are
    zeroed and recomputed. To avoid a host sync, the recomputation is always launched, on ragged GEMMs. In the
    first case it finds every token ignored, and does no work.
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
    if syncs_with_host(x) and uniform:
        return
    onto = chunks.HeadGradients(None, dweight, out_dbias, None, out_dlow_weight)
    _differentiate(
        LogitOperands(x, weight, bias, low_x, low_weight), target.masked_fill(uniform, s.ignore_index),
        None, None, None, None, UpstreamGradients(upstream), [g is not None for g in onto],
        s._replace(skip_ignored=True), onto,
    )  # fmt: skip
