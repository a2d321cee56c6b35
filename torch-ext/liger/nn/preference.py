"""The preference losses, fused with the head. A paired batch holds the chosen sequences, then the rejected.

The first two arguments of each constructor are `ignore_index` and `beta`; `compiled` and `chunk_size` have no
effect. Each `forward` returns the loss and a tuple of detached metrics.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import checks
from ..losses import preference
from ..losses.completions import sequence_means
from ..ops.head.arguments import LinearOperands
from .sequences import SequenceLoss, as_constant, checked_operands, checked_token_ids

_Result = tuple[Tensor, tuple[Tensor, ...]]


def _mean(values: Tensor) -> Tensor:
    """The mean, which for an empty batch is 0 and not NaN."""
    return values.sum() / max(values.numel(), 1)


def _halves(values: Tensor) -> tuple[Tensor, Tensor]:
    """The chosen and the rejected half of a paired batch."""
    pairs = values.shape[0] // 2
    return values[:pairs], values[pairs:]


class _SequenceScores(NamedTuple):
    """One value for each sequence."""

    lengths: Tensor  # the number of tokens that are not ignored
    totals: Tensor  # the sum of their log-probabilities
    logps: Tensor  # that sum, or with `average_log_prob` their mean
    mean_logits: Tensor  # over all positions and classes, before a softcap


@dataclass(eq=False, repr=False)
class _Preference(SequenceLoss):
    """A subclass must define `average_log_prob`, as a dataclass field or as a class constant."""

    ignore_index: int = -100
    beta: float = 0.1
    temperature = 1.0

    def _check(self) -> object:
        return checks.number("beta", self.beta)

    def _per_sequence(self: Any, logp: Tensor, target: Tensor) -> Tensor:
        return (
            sequence_means(logp, target != self.ignore_index)[:, 0] if self.average_log_prob else logp.sum(1)
        )

    def _score(self, operands: LinearOperands, target: Tensor) -> _SequenceScores:
        x, weight, bias = operands
        logp, lengths = self._token_stats(operands, target)[0].logp, (target != self.ignore_index).sum(1)
        with torch.no_grad():  # the head is linear, so the mean logit is the product of the means
            wide = logp.dtype
            means = (x.sum(1, dtype=wide) * weight.mean(0, dtype=wide)).sum(1) / max(x.shape[1], 1)
            means = self.logit_scale * (means if bias is None else means + bias.mean(dtype=wide))
        return _SequenceScores(lengths, logp.sum(1), self._per_sequence(logp, target), means)


def _paired_target(name: str, target: Tensor, x: Tensor) -> Tensor:
    target = checked_token_ids(name, target, x)
    if target.shape[0] % 2:
        raise ValueError(
            f"{name} has {target.shape[0]} sequences, expected an even number: chosen, then rejected"
        )
    return target


def _mean_nll(scores: _SequenceScores, rows: slice) -> Tensor:
    """The negative log-likelihood of those sequences, averaged over their tokens."""
    return -scores.totals[rows].sum() / scores.lengths[rows].sum().clamp(min=1)


class _Paired(_Preference):
    """A loss over pairs, plus `alpha` times the chosen sequences' NLL if `compute_nll_loss`."""

    alpha: float
    compute_nll_loss: bool

    def _check(self) -> object:
        return super()._check(), checks.number("alpha", self.alpha)

    def _result(
        self,
        scores: _SequenceScores,
        losses: Tensor,
        rewards: Tensor,
        *extras: Tensor,
        nll: Tensor | None = None,
    ) -> _Result:
        """The loss from each pair's `losses`, and the metrics.

        Those are: the chosen and the rejected log-probabilities, their two mean logits, the NLL, the chosen
        and the rejected rewards, and the `extras`.
        """
        loss = _mean(losses)
        if not self.compute_nll_loss:
            nll = torch.zeros_like(loss)
        elif nll is None:
            nll = _mean_nll(scores, slice(losses.shape[0]))
        metrics = (
            *_halves(scores.logps),
            *map(_mean, _halves(scores.mean_logits)),
            nll,
            *_halves(rewards),
            *extras,
        )
        return loss + self.alpha * nll, tuple(metric.detach() for metric in metrics)


@dataclass(eq=False, repr=False)
class LigerFusedLinearDPOLoss(_Paired):
    """Direct preference optimisation, and its variants by `loss_type`.

    The reference is a frozen head, or `ref_chosen_logps` and `ref_rejected_logps`: the first two metrics
    of this module on the reference model. Only exo_pair and robust read `label_smoothing`.
    """

    alpha: float = 1.0
    compute_nll_loss: bool = False
    compiled: bool = True
    use_ref_model: bool = True
    average_log_prob: bool = False
    chunk_size: int = 1
    loss_type: str = "sigmoid"
    label_smoothing: float = 0.0
    discopop_tau: float = 0.05

    def _check(self) -> preference.DpoSettings:
        super()._check()
        settings = preference.DpoSettings(self.loss_type, self.beta, self.label_smoothing, self.discopop_tau)
        settings.check()
        return settings

    def forward(
        self,
        lin_weight: Tensor,
        _input: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
        *,
        ref_chosen_logps: Tensor | None = None,
        ref_rejected_logps: Tensor | None = None,
    ) -> _Result:
        operands = checked_operands(_input, lin_weight, bias)
        target, settings = _paired_target("target", target, _input), self._check()
        reference: Tensor | float = 0.0
        if ref_chosen_logps is not None or ref_rejected_logps is not None:
            known = {"ref_chosen_logps": ref_chosen_logps, "ref_rejected_logps": ref_rejected_logps}
            reference = torch.cat(
                [as_constant(name, t, _input, (target.shape[0] // 2,)) for name, t in known.items()]
            )
        elif self.use_ref_model:
            instead = "ref_chosen_logps and ref_rejected_logps"
            reference = self._per_sequence(
                self._reference_logp(ref_input, ref_weight, ref_bias, target, instead), target
            )
        scores = self._score(operands, target)
        rewards = compared = self.beta * (scores.logps - reference)
        if self.loss_type == "ipo" and not self.average_log_prob:  # IPO's margin is a mean over tokens
            compared = rewards / scores.lengths.clamp(min=1)
        return self._result(scores, preference.dpo(*_halves(compared), settings), rewards)


class _ReferenceFree(_Paired):
    """The logistic loss of the rewards' margin minus `gamma`, where a reward is beta * log-probability."""

    label_smoothing: float
    gamma = 0.0

    def _check(self) -> None:
        super()._check()
        checks.number("label_smoothing", self.label_smoothing, 0, 1)
        checks.number("gamma", self.gamma)

    def forward(
        self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None
    ) -> _Result:
        scores = self._score(
            checked_operands(_input, lin_weight, bias), _paired_target("target", target, _input)
        )
        rewards = self.beta * scores.logps
        margins = torch.sub(*_halves(rewards)) - self.gamma
        return self._result(scores, preference.logistic(margins, self.label_smoothing), rewards)


@dataclass(eq=False, repr=False)
class LigerFusedLinearCPOLoss(_ReferenceFree):
    """Contrastive preference optimisation: DPO without a reference, plus `alpha` times the chosen NLL."""

    alpha: float = 1.0
    label_smoothing: float = 0.0
    compute_nll_loss: bool = True
    compiled: bool = True
    average_log_prob: bool = False
    chunk_size: int = 1


@dataclass(eq=False, repr=False)
class LigerFusedLinearSimPOLoss(_ReferenceFree):
    """Simple preference optimisation: CPO on mean log-probabilities, with a target margin `gamma`."""

    alpha: float = 1.0
    label_smoothing: float = 0.0
    compute_nll_loss: bool = True
    compiled: bool = True
    gamma: float = 0.5
    chunk_size: int = 1
    average_log_prob = True


@dataclass(eq=False, repr=False)
class LigerFusedLinearORPOLoss(_Paired):
    """Odds-ratio preference optimisation. The NLL is over the chosen half of `nll_target`, if that is given.

    The last two metrics are the means of the log-sigmoid of the log odds ratio, and of that ratio.
    """

    compute_nll_loss: bool = True
    compiled: bool = True
    chunk_size: int = 1
    alpha = 1.0
    average_log_prob = True

    def forward(
        self,
        lin_weight: Tensor,
        _input: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        nll_target: Tensor | None = None,
    ) -> _Result:
        x, weight, bias = checked_operands(_input, lin_weight, bias)
        target, count, nll = _paired_target("target", target, x), x.shape[0], None
        if nll_target is not None and self.compute_nll_loss:
            # Append the chosen sequences again, with `nll_target` as their labels. A second call of the head
            # would hold a second gradient of the weight.
            target = torch.cat((target, _halves(_paired_target("nll_target", nll_target, x))[0]))
            scores = self._score(LinearOperands(torch.cat((x, _halves(x)[0])), weight, bias), target)
            nll = _mean_nll(scores, slice(count, None))
            scores = _SequenceScores(*(t[:count] for t in scores))
        else:
            scores = self._score(LinearOperands(x, weight, bias), target)
        has_tokens = torch.minimum(*_halves(scores.lengths)) > 0  # an empty sequence has no odds
        ratios = torch.where(has_tokens, torch.sub(*_halves(preference.log_odds(scores.logps))), 0)
        losses = preference.logistic(ratios) * has_tokens
        return self._result(
            scores, self.beta * losses, self.beta * scores.logps, -_mean(losses), _mean(ratios), nll=nll
        )


@dataclass(eq=False, repr=False)
class LigerFusedLinearKTOLoss(_Preference):
    """Kahneman-Tversky optimisation, on sequences that `preference_labels` marks as desirable or not.

    `kl` is the reference point. The reference model is a frozen head, or `ref_logps`, one for each sequence.
    The metrics are sums over the desirable and over the other sequences: log-probabilities, logits, rewards.
    """

    compiled: bool = True
    use_ref_model: bool = False
    average_log_prob: bool = False
    chunk_size: int = 1

    def forward(
        self,
        _input: Tensor,
        lin_weight: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        preference_labels: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
        kl: Tensor | float | None = None,
        *,
        ref_logps: Tensor | None = None,
    ) -> _Result:
        operands = checked_operands(_input, lin_weight, bias)
        target = checked_token_ids("target", target, _input)
        desirable = as_constant("preference_labels", preference_labels, _input, target.shape[:1]) > 0
        reference_point = as_constant("kl", kl, _input, (), (1,)) if isinstance(kl, Tensor) else kl or 0.0
        reference: Tensor | float = 0.0
        if ref_logps is not None:
            reference = as_constant("ref_logps", ref_logps, _input, target.shape[:1])
        elif self.use_ref_model:
            logp = self._reference_logp(ref_input, ref_weight, ref_bias, target, "ref_logps")
            reference = self._per_sequence(logp, target)
        scores = self._score(operands, target)
        rewards = self.beta * (scores.logps - reference)
        logits = scores.mean_logits * (_input.shape[1] * lin_weight.shape[0])
        sums = (
            torch.where(side, values.detach(), 0).sum()
            for values in (scores.logps, logits, rewards)
            for side in (desirable, ~desirable)
        )
        return _mean(preference.kto(rewards, desirable, self.beta * reference_point)), tuple(sums)
