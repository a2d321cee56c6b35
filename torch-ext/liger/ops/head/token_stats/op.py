"""Each token's log-probability, entropy and the like, through the head.

A token's incoming gradient is not known in forward. So forward can prepare only the gradient of the
log-probabilities, for a weight of 1, and backward scales that by row. For any other gradient,
backward computes the logits again.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....core import checks
from ....core.autograd import distinct, first_derivative_only, needs_grad
from ...logits.labels import classes_per_token, flat_labels
from ...loss import can_be_early
from .. import arguments
from . import passes
from .passes import TokenStatsSettings, Wanted
from .statistics import Upstream


class TokenStats(NamedTuple):
    """One value for each token, and 0 for an ignored one. A statistic that was not asked for is None."""

    logp: Tensor
    lse: Tensor | None
    entropy: Tensor | None
    mean_logit: Tensor | None
    is_top1: Tensor | None


class _TokenStatsPlan(NamedTuple):
    wanted: Wanted
    differentiable: bool  # whether anything but the log-probabilities and the scores is
    prepare: str
    needs: tuple[bool, ...]
    settings: TokenStatsSettings


class _TokenStats(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _TokenStatsPlan, *tensors: Tensor | None) -> Any:
        *outputs, kept, factors, summary = passes.forward(*tensors, plan.wanted, plan.prepare, plan.settings)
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
            grads = passes.backward(*tensors, *prepared, summary, g, list(plan.needs), plan.settings)
        return None, *grads, None, None


def _what_to_prepare(
    operands: arguments.Operands, needs: tuple[bool, ...], others: bool, s: TokenStatsSettings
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
    return "dlogits" if not (compiling or others) and passes.chunk_size(x, weight, s) == len(x) else ""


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
    scaling = arguments.Scaling(logit_scale, softcap).checked("", checks.positive("temperature", temperature))
    memory = arguments.Memory.of(scratch_bytes, accum_dtype)
    s = TokenStatsSettings(*memory, *scaling, checks.integer("ignore_index", ignore_index))
    x, weight, bias = arguments.linear_operands(x, weight, bias)
    target, leading = flat_labels("target", target, "x", x), x.shape[:-1]
    if score_ids is not None:
        score_ids = arguments.flat(classes_per_token("score_ids", score_ids, x))

    operands = (arguments.flat(x), weight, bias)
    wanted, needs = (
        Wanted(*[name in stats for name in TokenStats._fields[1:]]),
        tuple(map(needs_grad, operands)),
    )
    others = differentiable and any(wanted[:3])
    prepare = "" if score_ids is not None else _what_to_prepare(operands, needs, others, s)
    plan = _TokenStatsPlan(wanted, differentiable, prepare, needs, s)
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
