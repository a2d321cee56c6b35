"""The one module that uses private APIs of TRL.

`tests/models/test_private_apis_of_libraries.py` fails when one goes away.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any, NamedTuple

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


def running_trainer() -> str | None:
    """The class of the TRL trainer that is computing its loss in this thread, if one is."""
    frame = sys._getframe() if "trl" in sys.modules else None
    while frame is not None:
        if frame.f_code.co_name == "compute_loss" and frame.f_globals.get("__name__", "").startswith("trl."):
            return type(frame.f_locals["self"]).__name__
        frame = frame.f_back
    return None
