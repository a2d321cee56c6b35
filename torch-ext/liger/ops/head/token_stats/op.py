"""`token_stats` and `log_probs_at`: the public functions and their autograd function.

Unlike a reduced loss, these return a value for each token, so forward does not know each token's upstream
gradient. It can only precompute gradients of -Σ logp, for backward to rescale:

    precomputed   when                                      backward
    dX            the head is frozen                        scales its rows
    dlogits       all tokens fit one chunk                  scales their rows, and runs the GEMMs
    dX and dW     the upstream is expected to be uniform    scales both; recomputes dW if it was not

If any other statistic gets a gradient, or nothing was precomputed, backward recomputes the logits.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....core import checks
from ....core.autograd import first_derivative_only, function_inputs, needs_grad
from ...logits.labels import classes_per_token, flat_ids, flat_labels
from ...loss import can_differentiate_in_forward
from .. import arguments
from ..arguments import LogitOperands
from . import passes
from .passes import TokenStatsSettings, WantedStats
from .statistics import UpstreamGradients


class TokenStats(NamedTuple):
    """One value for each token, and 0 for an ignored one. A statistic that was not asked for is None."""

    logp: Tensor
    lse: Tensor | None
    entropy: Tensor | None
    mean_logit: Tensor | None
    is_top1: Tensor | None


class _TokenStatsPlan(NamedTuple):
    wanted: WantedStats
    differentiable: bool  # whether statistics besides the log-probabilities and the scores have gradients
    precompute: str  # "dlogits", "gradients", or "" for nothing
    needs: tuple[bool, ...]
    settings: TokenStatsSettings

    def forward(self, tensors: Sequence[Tensor | None]) -> passes.ForwardOutputs:
        in_forward = [need and self.precompute == "gradients" for need in self.needs]
        return passes.forward(*tensors, self.wanted, self.precompute == "dlogits", in_forward, self.settings)


def _parameter_gradients(outputs: passes.ForwardOutputs) -> tuple[Tensor | None, ...] | None:
    """dW, dbias and dB, if forward has precomputed them."""
    return None if outputs.dweight is None else (outputs.dweight, outputs.dbias, outputs.dlow_weight)


class _TokenStatsFunction(torch.autograd.Function):
    """Its `tensors` are the five `LogitOperands`, the target, and the ids to score or None."""

    @staticmethod
    def forward(ctx: Any, plan: _TokenStatsPlan, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        outputs = plan.forward(tensors)
        ctx.save_for_backward(
            *tensors, outputs.summary, outputs.dlogits, outputs.factors, outputs.dx, outputs.dlow_x
        )
        ctx.plan, ctx.parameter_grads = plan, _parameter_gradients(outputs)
        if not torch.compiler.is_compiling():  # compiled code always materialises zeros
            ctx.set_materialize_grads(False)
        return tuple(outputs[:6])

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        first_derivative_only("log_probs_at" if ctx.plan.settings.only_ids else "token_stats")
        plan, (*tensors, summary, dlogits, factors, dx, dlow_x) = ctx.plan, ctx.saved_tensors
        target, score_ids = tensors[5:]
        counted = target != plan.settings.ignore_index
        has_gradient = (True, *(plan.differentiable and want for want in plan.wanted[:3]))
        masked = [
            torch.where(counted, t, 0) if on and t is not None else None
            for on, t in zip(has_gradient, incoming)
        ]
        g = UpstreamGradients(*masked, scores=None if score_ids is None else incoming[5])  # type: ignore[misc]
        parameter_grads = ctx.parameter_grads if g.only_logp() else None
        # From here on they are either scaled in place and handed to autograd, or freed.
        if ctx.parameter_grads is not None:
            ctx.parameter_grads = None
        if g.logp is None or not g.only_logp() or plan.precompute != "gradients":
            kept = (dlogits, factors) if g.only_logp() else (None, None)
            grads = passes.backward(*tensors, *kept, summary, g, list(plan.needs), plan.settings)
            return None, *grads, None, None
        if plan.needs[1]:
            # A second backward (`retain_graph`) recomputes them as forward did, for the same bits.
            parameter_grads = parameter_grads or _parameter_gradients(plan.forward(tensors))
            passes.rescale_or_recompute(*parameter_grads, *tensors[:6], g.logp, plan.settings)  # type: ignore[misc]
        dx, dlow_x = (None if t is None else (t * -g.logp[:, None]).to(t.dtype) for t in (dx, dlow_x))
        dweight, dbias, dlow_weight = parameter_grads or (None, None, None)
        return None, dx, dweight, dbias, dlow_x, dlow_weight, None, None


def _what_to_precompute(
    head: LogitOperands, needs: tuple[bool, ...], other_gradients: bool, uniform: bool, s: TokenStatsSettings
) -> str:
    """Returns "gradients", "dlogits" or "": see the module's docstring.

    A frozen head's dX takes one GEMM now, or two in backward. dlogits that fit the budget are kept, but not
    if `other_gradients` than logp's may arrive: backward would then recompute the logits next to the kept
    ones. A trained head's dW is computed now only if the upstream gradient is expected to be `uniform`.
    """
    compiling = torch.compiler.is_compiling()
    if not any(needs) or not can_differentiate_in_forward(head) or (compiling and other_gradients):
        return ""
    if not arguments.needs_parameter_gradients(needs):
        return "gradients"
    if compiling or (other_gradients and not uniform):  # compiled code could not scale dW in place
        return ""
    if passes.chunk_size(head.x, head.weight, s) == len(head.x):
        return "dlogits"
    return "gradients" if uniform and needs[1] else ""


def _settings(
    temperature: float, scaling: arguments.Scaling, memory: arguments.MemorySettings, ignore_index: int,
    skip_ignored: bool | None, only_ids: bool = False,
) -> TokenStatsSettings:  # fmt: skip
    scaling = scaling.checked("", checks.positive("temperature", temperature))
    ignore_index = checks.integer("ignore_index", ignore_index)
    return TokenStatsSettings(
        *memory, *scaling, ignore_index, arguments.checked_skip_ignored(skip_ignored), only_ids
    )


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
    """`token_stats`, and the log-probabilities of the classes `score_ids`, (..., k), with 0 at a negative id.

    Unless `differentiable`, only the log-probabilities have a gradient. `uniform` is a hint that the loss is
    probably a multiple of Σ logp; a trained head then takes three GEMMs instead of four. If the hint is wrong
    the gradients are still right, but take five or six.
    """
    for name in stats:
        checks.one_of("an entry of stats", name, TokenStats._fields)
    scaling, memory = (
        arguments.Scaling(logit_scale, softcap),
        arguments.MemorySettings.of(scratch_bytes, accum_dtype),
    )
    s = _settings(temperature, scaling, memory, ignore_index, skip_ignored)
    head = arguments.flat_operands(x, weight, bias, low_rank)
    target, leading = flat_labels("target", target, "x", x), x.shape[:-1]
    if score_ids is not None:
        score_ids = arguments.flatten_tokens(classes_per_token("score_ids", score_ids, x))

    wanted, needs = (
        WantedStats(*[name in stats for name in TokenStats._fields[1:]]),
        tuple(map(needs_grad, head)),
    )
    other_gradients = differentiable and any(wanted[:3])
    precompute = (
        "" if score_ids is not None else _what_to_precompute(head, needs, other_gradients, uniform, s)
    )
    plan = _TokenStatsPlan(wanted, differentiable, precompute, needs, s)
    outputs = list(_TokenStatsFunction.apply(plan, *function_inputs(*head, target, score_ids)))
    if not differentiable:  # after a None, the compiler's `mark_non_differentiable` marks the wrong output
        outputs[1:4] = [None if y is None else y.detach() for y in outputs[1:4]]
    *values, scores = (None if y is None else y.reshape((*leading, *y.shape[1:])) for y in outputs)
    return TokenStats(*values), scores  # type: ignore[arg-type]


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
    scaling, memory = (
        arguments.Scaling(logit_scale, softcap),
        arguments.MemorySettings.of(scratch_bytes, accum_dtype),
    )
    s = _settings(temperature, scaling, memory, ignore_index, skip_ignored, only_ids=True)
    head, token_ids = arguments.flat_operands(x, weight, bias, low_rank), flat_ids(ids, x)
    any_id = token_ids.gather(1, (token_ids != ignore_index).int().argmax(1, keepdim=True))[:, 0]
    plan = _TokenStatsPlan(
        WantedStats(False, False, False, False), False, "", tuple(map(needs_grad, head)), s
    )
    return _TokenStatsFunction.apply(plan, *function_inputs(*head, any_id, token_ids))[5].reshape(ids.shape)
