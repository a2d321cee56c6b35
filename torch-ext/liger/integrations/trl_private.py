"""The one module that uses private APIs of TRL.

`tests/models/test_private_apis_of_libraries.py` fails when one goes away.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any, NamedTuple

import torch

from ..core.modules import is_defined_in


class Seam(NamedTuple):
    """The name by which TRL reaches one of its heads."""

    module: str
    name: str  # of the `autograd.Function`
    caller: str  # the function that asks the model for its head, just before


LOG_PROBS = Seam("trl.trainer.utils", "_ChunkedLogProbFunction", "_fused_forward")
DIVERGENCE = Seam("trl.trainer.distillation_trainer", "ChunkedDivergenceFunction", "_compute_loss")

#: The keyword with which a trainer asks its `forward` for that head.
CALLS_OWN_HEAD = "fused_lm_head"


def is_fused_forward(function: Any) -> bool:
    """Whether this is the `forward` that TRL's trainers give a model, which never calls its loss."""
    return is_defined_in(function, LOG_PROBS.module, LOG_PROBS.caller)


def seam_of(frame: FrameType) -> Seam | None:
    """The head that this frame is about to call."""
    for seam in (LOG_PROBS, DIVERGENCE):
        # After a graph break, Dynamo continues a function under a longer name.
        if frame.f_globals.get("__name__") == seam.module and seam.caller in frame.f_code.co_name:
            return seam
    return None


def is_distilling(frame: FrameType) -> bool:
    """Whether this frame calls a decoder for the hidden states that predict a completion."""
    return (
        frame.f_code.co_name == "_get_last_hidden_state" and frame.f_globals["__name__"] == DIVERGENCE.module
    )


def _computing_loss() -> FrameType | None:
    """The innermost `compute_loss` of TRL's that runs in this thread."""
    frame = sys._getframe() if "trl" in sys.modules else None
    while frame is not None:
        if frame.f_code.co_name == "compute_loss" and frame.f_globals.get("__name__", "").startswith("trl."):
            return frame
        frame = frame.f_back
    return None


def running_trainer() -> str | None:
    """The class of the TRL trainer that is computing its loss in this thread, if one is."""
    frame = _computing_loss()
    return None if frame is None else type(frame.f_locals["self"]).__name__


def weighs_tokens_alike(device: torch.device) -> bool:
    """Whether the running trainer's loss is a multiple of the sum of the log-probabilities that it asks for.

    On a device without Triton, TRL asks for those of the masked tokens too, and gives them a weight of 0.
    """
    frame = _computing_loss()
    if frame is None or frame.f_globals["__name__"] != "trl.trainer.sft_trainer":
        return False
    drops_masked = getattr(sys.modules[LOG_PROBS.module], "_use_triton", None)
    return (
        frame.f_locals["self"].args.loss_type == "nll" and drops_masked is not None and drops_masked(device)
    )
