"""Each token's log-probability, entropy and the like, through the head.

A token's incoming gradient is not known in forward. So forward can prepare only gradients of the
log-probabilities, for a weight of 1 on each. Backward scales dX or dlogits by row, and dW if all tokens turn
out to have the same weight. For any other gradient, backward computes the logits again.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....core import checks
from ....core.autograd import distinct, first_derivative_only, needs_grad
from ...logits.labels import classes_per_token, flat_ids, flat_labels
from ...loss import can_be_early
from .. import arguments
from ..arguments import Linear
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
    prepare: str  # "dlogits", "gradients", or "" for nothing
    needs: tuple[bool, ...]
    settings: TokenStatsSettings

    def forward(self, tensors: Any) -> Any:
        early = [need and self.prepare == "gradients" for need in self.needs]
        return passes.forward(*tensors, self.wanted, self.prepare == "dlogits", early, self.settings)


def _sums(found: passes.Found) -> tuple[Any, ...] | None:
    return None if found.dweight is None else (found.dweight, found.dbias, found.dlow_weight)


class _TokenStats(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _TokenStatsPlan, *tensors: Tensor | None) -> Any:
        found = plan.forward(tensors)
        ctx.save_for_backward(*tensors, found.summary, found.dlogits, found.factors, found.dx, found.dlow_x)
        ctx.plan, ctx.sums = plan, _sums(found)
        if not torch.compiler.is_compiling():  # the compiler always sends zeros
            ctx.set_materialize_grads(False)
        return tuple(found[:6])

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        first_derivative_only("log_probs_at" if ctx.plan.settings.ids_alone else "token_stats")
        plan, (*tensors, summary, dlogits, factors, dx, dlow_x) = ctx.plan, ctx.saved_tensors
        counted = tensors[5] != plan.settings.ignore_index
        live = (True, *(plan.differentiable and want for want in plan.wanted[:3]))
        masked = [
            torch.where(counted, t, 0) if on and t is not None else None for on, t in zip(live, incoming)
        ]
        g = Upstream(*masked, scores=None if tensors[6] is None else incoming[5])  # type: ignore[misc]
        sums = ctx.sums if g.logp_alone() else None
        if ctx.sums is not None:  # they are scaled in place and given away, or else freed
            ctx.sums = None
        if g.logp is None or not g.logp_alone() or plan.prepare != "gradients":
            kept = (dlogits, factors) if g.logp_alone() else (None, None)
            grads = passes.backward(*tensors, *kept, summary, g, list(plan.needs), plan.settings)
            return None, *grads, None, None
        if plan.needs[1]:
            sums = sums or _sums(plan.forward(tensors))  # a second backward repeats the first one's bits
            passes.settle(*sums, *tensors[:6], g.logp, plan.settings)  # type: ignore[misc]
        dx, dlow_x = (None if t is None else (t * -g.logp[:, None]).to(t.dtype) for t in (dx, dlow_x))
        dweight, dbias, dlow_weight = sums or (None, None, None)
        return None, dx, dweight, dbias, dlow_x, dlow_weight, None, None


def _what_to_prepare(
    head: Linear, needs: tuple[bool, ...], others: bool, uniform: bool, s: TokenStatsSettings
) -> str:
    """A frozen head's dX takes one GEMM now, or two later. Logits that fit the budget are kept.

    Not if `others` may get gradients: backward would then compute the logits again, beside the kept ones.
    A trained head's dW is formed now only if the incoming gradient is expected to be `uniform`.
    """
    compiling = torch.compiler.is_compiling()
    if not any(needs) or not can_be_early(head) or (compiling and others):
        return ""
    if not arguments.needs_sums(needs):
        return "gradients"
    if compiling or (others and not uniform):  # compiled code could not scale dW in place
        return ""
    if passes.chunk_size(head.x, head.weight, s) == len(head.x):
        return "dlogits"
    return "gradients" if uniform and needs[1] else ""


def _settings(
    temperature: float, scaling: arguments.Scaling, memory: arguments.Memory, ignore_index: int,
    skip_ignored: bool | None, ids_alone: bool = False,
) -> TokenStatsSettings:  # fmt: skip
    scaling = scaling.checked("", checks.positive("temperature", temperature))
    ignore_index = checks.integer("ignore_index", ignore_index)
    return TokenStatsSettings(*memory, *scaling, ignore_index, arguments.skipping(skip_ignored), ids_alone)


def evaluate(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    stats: Collection[str] = (),
    *,
    differentiable: bool = False,
    uniform: bool = False,
    score_ids: Tensor | None = None,
    bias: Tensor | None = None,
    low_rank: tuple[Tensor, Tensor] | None = None,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    scratch_bytes: int | None = None,
    accum_dtype: torch.dtype | None = None,
    skip_ignored: bool | None = None,
) -> tuple[TokenStats, Any]:
    """`token_stats`, and the log-probabilities of the classes `score_ids`, (..., k): 0 at a negative id.

    Unless `differentiable`, only the log-probabilities have a gradient. `uniform` says that the loss is
    likely to be a multiple of Σ logp. A trained head then takes three GEMMs instead of four. Any other loss
    still gets its gradients, for five or six.
    """
    for name in stats:
        checks.one_of("an entry of stats", name, TokenStats._fields)
    scaling, memory = arguments.Scaling(logit_scale, softcap), arguments.Memory.of(scratch_bytes, accum_dtype)
    s = _settings(temperature, scaling, memory, ignore_index, skip_ignored)
    head = arguments.linear(x, weight, bias, low_rank)
    target, leading = flat_labels("target", target, "x", x), x.shape[:-1]
    if score_ids is not None:
        score_ids = arguments.flat(classes_per_token("score_ids", score_ids, x))

    wanted, needs = Wanted(*[name in stats for name in TokenStats._fields[1:]]), tuple(map(needs_grad, head))
    others = differentiable and any(wanted[:3])
    prepare = "" if score_ids is not None else _what_to_prepare(head, needs, others, uniform, s)
    plan = _TokenStatsPlan(wanted, differentiable, prepare, needs, s)
    outputs = list(_TokenStats.apply(plan, *distinct(*head, target, score_ids)))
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
    low_rank: tuple[Tensor, Tensor] | None = None,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    scratch_bytes: int | None = None,
    accum_dtype: torch.dtype | None = None,
    skip_ignored: bool | None = None,
) -> TokenStats:
    """Statistics of each token's logits, `x @ weight.T + bias`, without ever holding those.

    The logits are scaled, capped, and then divided by `temperature`. `stats` names the fields that are
    wanted beside `logp`, the log-probability of `target`. All but `is_top1` are differentiable. `logp`
    has the same bits with and without gradients, so an on-policy ratio is exactly 1. `low_rank` and
    `skip_ignored` are those of `linear_cross_entropy`.
    """
    return evaluate(
        x, weight, target, (stats,) if isinstance(stats, str) else stats, differentiable=True,
        bias=bias, low_rank=low_rank, temperature=temperature, logit_scale=logit_scale, softcap=softcap,
        ignore_index=ignore_index, scratch_bytes=scratch_bytes, accum_dtype=accum_dtype,
        skip_ignored=skip_ignored,
    )[0]  # fmt: skip


def log_probs_at(
    x: Tensor,
    weight: Tensor,
    ids: Tensor,
    *,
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
    """Each token's log-probabilities at the classes `ids`, (..., k), without ever holding the logits.

    Ids may repeat. One that equals `ignore_index` gives 0 and has no gradient, and a token that has only
    those is ignored. The other options are those of `token_stats`.
    """
    scaling, memory = arguments.Scaling(logit_scale, softcap), arguments.Memory.of(scratch_bytes, accum_dtype)
    s = _settings(temperature, scaling, memory, ignore_index, skip_ignored, ids_alone=True)
    head, flat = arguments.linear(x, weight, bias, low_rank), flat_ids(ids, x)
    any_id = flat.gather(1, (flat != ignore_index).int().argmax(1, keepdim=True))[:, 0]
    plan = _TokenStatsPlan(Wanted(False, False, False, False), False, "", tuple(map(needs_grad, head)), s)
    return _TokenStats.apply(plan, *distinct(*head, any_id, flat))[5].reshape(ids.shape)
