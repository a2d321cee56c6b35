"""Each token's log-probability, entropy and the like, through the head.

A token's incoming gradient is not known in forward. So forward can prepare only the gradient of the
log-probabilities, for a weight of 1, and backward scales that by row. For any other gradient,
backward computes the logits again.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..reference import wide_dtype
from ..reference.cross_entropy import Options
from ..reference.logits import Finish
from ..reference.token_stats import Moments
from . import checks, cross_entropy
from .dispatch import backend, define, distinct, first_derivative_only, tracks
from .head import arguments, chunks, statistics
from .head.statistics import Upstream
from .labels import classes_per_token, flat_labels
from .linear_cross_entropy import epilogue_for
from .loss import can_be_early


class TokenStats(NamedTuple):
    """One value for each token, and 0 for an ignored one. A statistic that was not asked for is None."""

    logp: Tensor
    lse: Tensor | None
    entropy: Tensor | None
    mean_logit: Tensor | None
    is_top1: Tensor | None


class _Settings(NamedTuple):
    scratch_bytes: int
    accumulate_wide: bool
    ignore_index: int
    logit_scale: float
    softcap: float | None


_TENSORS = "Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? score_ids"
_SETTINGS = "int scratch_bytes, bool accumulate_wide, int ignore_index, float logit_scale, float? softcap"


def _chunk(x: Tensor, weight: Tensor, s: _Settings) -> int:
    working = backend("token_stats", weight).WORKING_BYTES
    return chunks.tokens_per_chunk(len(x), [weight], working, s.scratch_bytes)


def _start(x: Tensor, weight: Tensor, target: Tensor, s: _Settings, predict: bool) -> tuple[Any, Tensor]:
    settings = cross_entropy.Settings(s.ignore_index, "sum", predict=predict)
    tokens = cross_entropy.prepare_tokens(target, None, len(weight), x.dtype, settings)
    return tokens, tokens.weights.new_empty((len(x), 5))


def _stray(ids: Tensor, counted: Tensor, vocabulary: int) -> Tensor:
    stray = (ids >= vocabulary) & counted[:, None]
    if ids.is_cpu and stray.any():
        raise ValueError(f"score_ids holds {ids[stray][0].item()}, expected a class under {vocabulary}")
    return stray


def _run_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, score_ids: Tensor | None,
    wanted: list[bool], prepare: str, *settings: Any,
) -> tuple[Any, ...]:  # fmt: skip
    """The statistics, the scores, "dx" or "dlogits" and their factors, by `prepare`, and a summary."""
    s = _Settings(*settings)
    finish, size = Finish.of(bias, s.logit_scale, s.softcap), _chunk(x, weight, s)
    fused = epilogue_for(weight, Options()) if score_ids is None else None
    tokens, moments = _start(x, weight, target, s, predict=wanted[3] and fused is None)
    counted, factors = tokens.labels >= 0, torch.ones_like(tokens.weights[:, 0])
    ids: Any = None if score_ids is None else score_ids.clamp(0, len(weight) - 1)
    scores: Any = None if score_ids is None else moments.new_empty(score_ids.shape)

    def step(rows: slice, chunk: Tensor, scratch: Tensor) -> Tensor | None:
        some, sums = chunks.rows_of(tokens, rows), Moments(moments[rows], *wanted[1:3])
        if fused is not None:
            out = scratch if prepare else None
            factors[rows] = fused.from_hidden(
                chunk, weight, finish, some, Options(), out, sums if any(wanted) else None
            )
            return factors[rows]
        statistics.measure(torch.mm(chunk, weight.T, out=scratch), finish, some, sums)
        if ids is not None:
            scores[rows] = statistics.picked(scratch, finish, ids[rows], sums.values)[0]
        if prepare:
            backend("cross_entropy", scratch).gradient(
                scratch, finish, some.labels, some.slopes, Options(), scratch
            )
        return None

    scratch = chunks.logits_buffer(weight, size, needed=fused is None or bool(prepare))
    dx = chunks.run((x, weight, bias), [prepare == "dx", False, False], counted, step, scratch, False)[0]

    shift, total, tilted, summed, top1 = moments.unbind(1)
    extras = (
        lambda: shift + total.log(),
        lambda: (total.log() - tilted / total).clamp(min=0),
        lambda: summed / len(weight),
    )
    floats = [torch.where(counted, extra(), 0) if want else None for want, extra in zip(wanted, extras)]
    if score_ids is not None:
        scores = torch.where(counted[:, None] & (score_ids >= 0), scores - total.log()[:, None], 0)
        scores.masked_fill_(_stray(score_ids, counted, len(weight)), math.nan)
    logp = torch.where(counted, -tokens.terms[:, 0].clamp(min=0) * tokens.weights[:, 0], 0)
    sums = (shift, total, tilted if wanted[1] else torch.zeros_like(total))
    summary = torch.stack((*sums, -logp), 1) if any(wanted[:3]) else None
    kept = (scratch, factors) if prepare == "dlogits" else (dx, None)
    return logp, *floats, counted & (top1 == 1) if wanted[3] else None, scores, *kept, summary


def _fake_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, score_ids: Tensor | None,
    wanted: list[bool], prepare: str, *settings: Any,
) -> tuple[Any, ...]:  # fmt: skip
    def floats(like: Tensor | None, want: bool = True) -> Tensor | None:
        return like.new_empty(like.shape, dtype=wide_dtype(x.dtype)) if want and like is not None else None

    top1 = target.new_empty(target.shape, dtype=torch.bool) if wanted[3] else None
    kept = {"dx": lambda: x.new_empty(x.shape), "dlogits": lambda: chunks.logits_buffer(weight, x.shape[0])}
    outputs = (floats(target, want) for want in (True, *wanted[:3]))
    return (
        *outputs,
        top1,
        floats(score_ids),
        kept[prepare]() if prepare else None,
        floats(target, prepare == "dlogits"),
        x.new_empty((x.shape[0], 4), dtype=wide_dtype(x.dtype)) if any(wanted[:3]) else None,
    )


def _run_backward(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, score_ids: Tensor | None,
    dlogits: Tensor | None, factors: Tensor | None, summary: Tensor | None, upstream: list[Tensor | None],
    needs: list[bool], *settings: Any,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    s, g = _Settings(*settings), Upstream(*upstream)
    finish = Finish.of(bias, s.logit_scale, s.softcap)
    tokens, moments = _start(x, weight, target, s, predict=False)
    fused = epilogue_for(weight, Options()) if score_ids is None else None
    slopes = None
    if fused is not None and summary is not None and not g.logp_alone():
        slopes = statistics.slopes_from(summary, tokens.labels >= 0, g, len(weight))
    ids = None if score_ids is None else score_ids.clamp(0, len(weight) - 1)

    def step(rows: slice, chunk: Tensor, scratch: Tensor) -> Tensor | None:
        some, own = chunks.rows_of(tokens, rows), chunks.rows_of(g, rows)
        if factors is not None:
            return -own.logp * factors[rows]
        if fused is not None and slopes is not None:
            return fused.from_slopes(chunk, weight, finish, some.labels, slopes[rows], scratch)
        if fused is not None and g.logp_alone():
            weighted = some._replace(weights=some.weights * -own.logp[:, None])
            return fused.from_hidden(chunk, weight, finish, weighted, Options(), scratch)
        sums = Moments(moments[rows], g.entropy is not None, False)
        statistics.measure(torch.mm(chunk, weight.T, out=scratch), finish, some, sums)
        statistics.differentiate(scratch, finish, some, sums.values, None if ids is None else ids[rows], own)
        return None

    scratch = chunks.logits_buffer(weight, _chunk(x, weight, s)) if dlogits is None else dlogits
    return chunks.run((x, weight, bias), needs, tokens.labels >= 0, step, scratch, s.accumulate_wide)


_forward = define(
    "token_stats_forward",
    f"({_TENSORS}, bool[] wanted, str prepare, {_SETTINGS}) -> (Tensor{', Tensor?' * 8})",
    _run_forward,
    _fake_forward,
)
_backward = define(
    "token_stats_backward",
    f"({_TENSORS}, Tensor? dlogits, Tensor? factors, Tensor? summary, Tensor?[] upstream, bool[] needs,"
    f" {_SETTINGS}) -> (Tensor?, Tensor?, Tensor?)",
    _run_backward,
    lambda *args: chunks.gradients_like(args[:3], args[9]),
)


class _Plan(NamedTuple):
    wanted: tuple[bool, ...]
    differentiable: bool  # whether anything but the log-probabilities and the scores is
    prepare: str
    needs: tuple[bool, ...]
    settings: _Settings


class _TokenStats(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, *tensors: Tensor | None) -> Any:
        *outputs, kept, factors, summary = _forward(*tensors, list(plan.wanted), plan.prepare, *plan.settings)
        ctx.save_for_backward(*tensors, kept, factors, summary)
        ctx.plan = plan
        if not torch.compiler.is_compiling():  # the compiler always sends zeros
            ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        first_derivative_only("token_stats")
        plan, (*tensors, kept, factors, summary) = ctx.plan, ctx.saved_tensors
        counted, ids = tensors[3] != plan.settings.ignore_index, tensors[4]
        live = [counted, *(counted if plan.differentiable and want else None for want in plan.wanted[:3])]
        live.append(None if ids is None else counted[:, None] & (ids >= 0))
        g = Upstream(
            *[
                None if on is None or t is None else torch.where(on, t, 0)
                for on, t in zip(live, (*incoming[:4], incoming[5]))
            ]
        )
        if g.logp is not None and g.logp_alone() and plan.prepare == "dx":
            grads = ((kept * -g.logp[:, None]).to(kept.dtype), None, None)
        else:
            prepared = (kept, factors) if g.logp_alone() else (None, None)
            grads = _backward(*tensors, *prepared, summary, list(g), list(plan.needs), *plan.settings)
        return None, *grads, None, None


def _what_to_prepare(
    operands: arguments.Operands, needs: tuple[bool, ...], others: bool, s: _Settings
) -> str:
    """A frozen head's dX takes one GEMM now, or two later. Logits that fit the budget are kept.

    Not if `others` may get gradients: backward would then compute the logits again, beside the kept ones.
    """
    x, weight, _ = operands
    compiling = torch.compiler.is_compiling()
    if not any(needs) or not can_be_early(operands) or (compiling and others):
        return ""
    if not any(needs[1:]):
        return "dx"
    return "dlogits" if not (compiling or others) and _chunk(x, weight, s) == len(x) else ""


def evaluate(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    stats: Collection[str] = (),
    *,
    differentiable: bool = False,
    score_ids: Tensor | None = None,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    scratch_bytes: int | None = None,
    accum_dtype: torch.dtype | None = None,
) -> tuple[TokenStats, Any]:
    """`token_stats`, and the log-probabilities of the classes `score_ids`, (..., k): 0 at a negative id.

    Unless `differentiable`, only the log-probabilities have a gradient.
    """
    for name in stats:
        checks.one_of("an entry of stats", name, TokenStats._fields)
    temperature = checks.positive("temperature", temperature)
    s = _Settings(
        *arguments.memory(scratch_bytes, accum_dtype, chunks.DEFAULT_SCRATCH_BYTES),
        checks.integer("ignore_index", ignore_index),
        checks.number("logit_scale", logit_scale) / temperature,
        None if softcap is None else checks.positive("softcap", softcap) / temperature,
    )
    x, weight, bias = arguments.linear_operands(x, weight, bias)
    target, leading = flat_labels("target", target, "x", x), x.shape[:-1]
    if score_ids is not None:
        score_ids = arguments.flat(classes_per_token("score_ids", score_ids, x))

    operands = (arguments.flat(x), weight, bias)
    wanted, needs = tuple(name in stats for name in TokenStats._fields[1:]), tuple(map(tracks, operands))
    others = differentiable and any(wanted[:3])
    prepare = "" if score_ids is not None else _what_to_prepare(operands, needs, others, s)
    plan = _Plan(wanted, differentiable, prepare, needs, s)
    outputs = list(_TokenStats.apply(plan, *distinct(*operands, target, score_ids)))
    if not differentiable:  # after a None, the compiler's `mark_non_differentiable` marks the wrong output
        outputs[1:4] = [None if y is None else y.detach() for y in outputs[1:4]]
    *found, scores = (None if y is None else y.reshape((*leading, *y.shape[1:])) for y in outputs)
    return TokenStats(*found), scores  # type: ignore[arg-type]


def token_stats(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    stats: Collection[str] = TokenStats._fields,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    scratch_bytes: int | None = None,
    accum_dtype: torch.dtype | None = None,
) -> TokenStats:
    """Statistics of each token's logits, `x @ weight.T + bias`, without ever holding those.

    The logits are scaled, capped, and then divided by `temperature`. `stats` names the fields that are
    wanted beside `logp`, the log-probability of `target`. All but `is_top1` are differentiable. `logp`
    has the same bits with and without gradients, so an on-policy ratio is exactly 1.
    """
    return evaluate(
        x, weight, target, (stats,) if isinstance(stats, str) else stats, differentiable=True,
        bias=bias, temperature=temperature, logit_scale=logit_scale, softcap=softcap,
        ignore_index=ignore_index, scratch_bytes=scratch_bytes, accum_dtype=accum_dtype,
    )[0]  # fmt: skip
