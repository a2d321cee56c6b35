"""The preference objectives, from one reward or log-probability for each sequence to the unreduced losses."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..core import checks


def logistic(margin: Tensor, smoothing: float = 0.0) -> Tensor:
    """The Bradley-Terry loss, -log sigmoid(margin). `smoothing` is the chance that a label is flipped."""
    return -(1 - smoothing) * logsigmoid(margin) - smoothing * logsigmoid(-margin)


class DpoSettings(NamedTuple):
    """The hyperparameters, under the names of the arguments of `nn.LigerFusedLinearDPOLoss`."""

    loss_type: str
    beta: float
    label_smoothing: float
    discopop_tau: float

    def check(self) -> None:
        checks.one_of("loss_type", self.loss_type, tuple(_DPO_LOSSES))
        checks.positive("beta", self.beta)
        checks.positive("discopop_tau", self.discopop_tau)
        smoothing = checks.number("label_smoothing", self.label_smoothing, 0, 1)
        if self.loss_type == "exo_pair" and not 0 < smoothing < 1:
            raise ValueError(
                f"label_smoothing is {smoothing}, expected one between 0 and 1 for exo_pair: try 1e-3"
            )
        if self.loss_type == "robust" and smoothing >= 0.5:
            raise ValueError(f"label_smoothing is {smoothing}, expected less than 0.5 for robust")


def _exo(margin: Tensor, smoothing: float) -> Tensor:
    """EXO: KL(the policy's preference ‖ the smoothed label)."""
    win, lose = logsigmoid(margin), logsigmoid(-margin)
    return win.exp() * (win - math.log1p(-smoothing)) + lose.exp() * (lose - math.log(smoothing))


def _robust(margin: Tensor, smoothing: float) -> Tensor:
    """Robust DPO: an unbiased estimate of the loss on clean labels, if labels are flipped at that rate."""
    return ((1 - smoothing) * logistic(margin) - smoothing * logistic(-margin)) / (1 - 2 * smoothing)


def _discopop(margin: Tensor, tau: float) -> Tensor:
    """DiscoPOP: the logistic and the exponential loss, blended by sigmoid(margin / tau)."""
    gate = margin / tau
    # The second term is sigmoid(gate) * exp(-margin). As one exponential it cannot become 0 * inf.
    return torch.sigmoid(-gate) * logistic(margin) + (logsigmoid(gate) - margin).exp()


#: Each pair's loss by `loss_type`. w and r are the rewards of the chosen (winning) and of the rejected
#: sequence, β log(policy / reference), and s is the settings.
_DPO_LOSSES: dict[str, Callable[[Tensor, Tensor, DpoSettings], Tensor]] = {
    "sigmoid": lambda w, r, s: logistic(w - r),
    "hinge": lambda w, r, s: (1 - (w - r)).relu(),
    "ipo": lambda w, r, s: ((w - r - 0.5) / s.beta).square(),
    "exo_pair": lambda w, r, s: _exo(w - r, s.label_smoothing),
    "nca_pair": lambda w, r, s: logistic(w) + (logistic(-w) + logistic(-r)) / 2,
    "robust": lambda w, r, s: _robust(w - r, s.label_smoothing),
    "bco_pair": lambda w, r, s: logistic(w) + logistic(-r),
    "sppo_hard": lambda w, r, s: ((w - 0.5) / s.beta).square() + ((r + 0.5) / s.beta).square(),
    "apo_zero": lambda w, r, s: torch.sigmoid(-w) + torch.sigmoid(r),
    "apo_down": lambda w, r, s: torch.sigmoid(w) + torch.sigmoid(r - w),
    "discopop": lambda w, r, s: _discopop(w - r, s.discopop_tau),
}


def dpo(chosen_rewards: Tensor, rejected_rewards: Tensor, settings: DpoSettings) -> Tensor:
    """One loss for each pair."""
    return _DPO_LOSSES[settings.loss_type](chosen_rewards, rejected_rewards, settings)


def log_odds(logp: Tensor) -> Tensor:
    """ORPO's log(p / (1 - p)). The clamp keeps it finite for a sequence with p = 1."""
    return logp - (-torch.expm1(logp.clamp(max=-1e-20))).log()


def kto(rewards: Tensor, desirable: Tensor, reference_point: Tensor | float) -> Tensor:
    """One loss for each sequence: 1 - sigmoid(reward - reference point), mirrored unless `desirable`."""
    gain = rewards - reference_point
    return torch.sigmoid(torch.where(desirable, -gain, gain))
