"""Recognises transformers' causal language-model loss: cross entropy against the labels shifted by one."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import nn

from . import probe
from .guards import Guard
from .op_monitor import VIEW_OPS
from .verdict import verdict

_OPERATIONS = (
    probe.ARITHMETIC | VIEW_OPS | {*"linear pad cross_entropy log_softmax nll_loss sum mean".split()}
)


def recognise(module: nn.Module, _: Guard | None = None) -> bool | str:
    """True, or why this is another loss. There are no constants to find, so there is no other recipe."""
    return probe.run_trials(lambda trial: _probe(trial.sandbox_copy(module), trial), _OPERATIONS)


def _probe(sandboxed: nn.Module, trial: probe.Trial) -> bool | str:
    logits = (10 * trial.noise(2, 4, 11)).requires_grad_()
    labels = torch.tensor([[3, 1, -100, 7], [0, 10, 4, 4]], device="cpu")
    for items, divisor in ((None, 5), (torch.tensor(9, device="cpu"), 9)):
        theirs = trial.run(sandboxed, sandboxed, [logits, labels, 11, items])
        ours = F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="sum") / divisor
        if not probe.agree(
            probe.outputs_and_grads([theirs[None]], [logits]), probe.outputs_and_grads([ours[None]], [logits])
        ):
            return "it computes something other than the shifted cross entropy"
    return True


def recipe_of(module: nn.Module) -> bool | str:
    return verdict(module, recognise)


def op_of(module: nn.Module, found: bool | str) -> str:
    return "cross_entropy"
