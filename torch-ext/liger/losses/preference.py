"""The preference objectives. Each takes one number for each sequence, and gives one loss for each pair."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..core import checks


def logistic(margin: Tensor, flipped: float = 0.0) -> Tensor:
    """Bradley and Terry's negative log-likelihood, if that share of the labels is the wrong way round."""
    return -(1 - flipped) * logsigmoid(margin) - flipped * logsigmoid(-margin)


class Dpo(NamedTuple):
    loss_type: str
    beta: float
    label_smoothing: float
    discopop_tau: float

    def check(self) -> None:
        checks.one_of("loss_type", self.loss_type, tuple(_DPO))
        checks.positive("beta", self.beta)
        checks.positive("discopop_tau", self.discopop_tau)
        noise = checks.number("label_smoothing", self.label_smoothing, 0, 1)
        if self.loss_type == "exo_pair" and not 0 < noise < 1:
            raise ValueError(
                f"label_smoothing is {noise}, expected one between 0 and 1 for exo_pair: try 1e-3"
            )
        if self.loss_type == "robust" and noise >= 0.5:
            raise ValueError(f"label_smoothing is {noise}, expected less than 0.5 for robust")


def _exo(margin: Tensor, noise: float) -> Tensor:
    """KL(the policy's preference ‖ the smoothed label)."""
    win, lose = logsigmoid(margin), logsigmoid(-margin)
    return win.exp() * (win - math.log1p(-noise)) + lose.exp() * (lose - math.log(noise))


def _robust(margin: Tensor, noise: float) -> Tensor:
    """Its expectation, under labels flipped at that rate, is the loss on the clean labels."""
    return ((1 - noise) * logistic(margin) - noise * logistic(-margin)) / (1 - 2 * noise)


def _discopop(margin: Tensor, tau: float) -> Tensor:
    gate = margin / tau
    # As one exponential, the second term is 0 where its factors would be 0 and infinity.
    return torch.sigmoid(-gate) * logistic(margin) + (logsigmoid(gate) - margin).exp()


# w and r are the rewards of the chosen and of the rejected sequence: β log(policy / reference).
_DPO: dict[str, Callable[[Tensor, Tensor, Dpo], Tensor]] = {
    "sigmoid": lambda w, r, o: logistic(w - r),
    "hinge": lambda w, r, o: (1 - (w - r)).relu(),
    "ipo": lambda w, r, o: ((w - r - 0.5) / o.beta).square(),
    "exo_pair": lambda w, r, o: _exo(w - r, o.label_smoothing),
    "nca_pair": lambda w, r, o: logistic(w) + (logistic(-w) + logistic(-r)) / 2,
    "robust": lambda w, r, o: _robust(w - r, o.label_smoothing),
    "bco_pair": lambda w, r, o: logistic(w) + logistic(-r),
    "sppo_hard": lambda w, r, o: ((w - 0.5) / o.beta).square() + ((r + 0.5) / o.beta).square(),
    "apo_zero": lambda w, r, o: torch.sigmoid(-w) + torch.sigmoid(r),
    "apo_down": lambda w, r, o: torch.sigmoid(w) + torch.sigmoid(r - w),
    "discopop": lambda w, r, o: _discopop(w - r, o.discopop_tau),
}


def dpo(chosen_rewards: Tensor, rejected_rewards: Tensor, o: Dpo) -> Tensor:
    return _DPO[o.loss_type](chosen_rewards, rejected_rewards, o)


def log_odds(logp: Tensor) -> Tensor:
    """ORPO's log(p / (1 - p)). A certain sequence gets large odds, not infinite ones."""
    return logp - (-torch.expm1(logp.clamp(max=-1e-20))).log()


def kto(rewards: Tensor, desirable: Tensor, reference_point: Tensor | float) -> Tensor:
    """One loss for each sequence: 1 - the value of its gain, or of its loss, against the reference point."""
    gain = rewards - reference_point
    return torch.sigmoid(torch.where(desirable, -gain, gain))
