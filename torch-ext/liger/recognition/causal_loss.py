"""Recognises transformers' causal language-model loss."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import nn

from . import probe


def recognise(module: nn.Module) -> bool | str:
    """There is one such loss, so its recipe is just `True`."""
    return probe.isolated(lambda generator: _probe(probe.specimen(module), generator))


def _probe(twin: nn.Module, generator: torch.Generator) -> bool | str:
    logits = (10 * probe.noise(generator, 2, 4, 11)).requires_grad_()
    labels = torch.tensor([[3, 1, -100, 7], [0, 10, 4, 4]], device="cpu")
    for items, divisor in ((None, 5), (torch.tensor(9, device="cpu"), 9)):
        theirs = twin.forward(logits, labels, 11, items)
        ours = F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="sum") / divisor
        if not probe.agree(
            probe.behaviour([theirs[None]], [logits]), probe.behaviour([ours[None]], [logits])
        ):
            return "it computes something other than the shifted cross entropy"
    return True
