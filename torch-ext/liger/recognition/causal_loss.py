"""Recognises transformers' causal language-model loss."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import nn

from . import probe
from .guards import Guard
from .recorder import MOVES
from .verdict import verdict

_OPERATIONS = probe.ARITHMETIC | MOVES | {*"linear pad cross_entropy log_softmax nll_loss sum mean".split()}


def recognise(module: nn.Module, _: Guard | None = None) -> bool | str:
    """There is one such loss, so its recipe is just `True`."""
    return probe.confirmed(lambda trial: _probe(trial.specimen(module), trial), _OPERATIONS)


def _probe(twin: nn.Module, trial: probe.Trial) -> bool | str:
    logits = (10 * trial.noise(2, 4, 11)).requires_grad_()
    labels = torch.tensor([[3, 1, -100, 7], [0, 10, 4, 4]], device="cpu")
    for items, divisor in ((None, 5), (torch.tensor(9, device="cpu"), 9)):
        theirs = trial.run(twin, twin, [logits, labels, 11, items])
        ours = F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="sum") / divisor
        if not probe.agree(
            probe.behaviour([theirs[None]], [logits]), probe.behaviour([ours[None]], [logits])
        ):
            return "it computes something other than the shifted cross entropy"
    return True


def recipe_of(module: nn.Module) -> bool | str:
    return verdict(module, recognise)


def op_of(module: nn.Module, found: bool | str) -> str:
    return "cross_entropy"
