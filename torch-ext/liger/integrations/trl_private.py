"""The one module that uses private APIs of TRL.

`tests/models/test_private_apis_of_libraries.py` fails when one goes away.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import NamedTuple

import torch

from ..core.modules import is_defined_in


class PatchPoint(NamedTuple):
    """The global name through which TRL calls one of its fused heads."""

    module: str
    name: str  # of the `autograd.Function`
    caller: str  # the function that calls it, just after `model.get_output_embeddings()`


LOG_PROBS = PatchPoint("trl.trainer.utils", "_ChunkedLogProbFunction", "_fused_forward")
DIVERGENCE = PatchPoint("trl.trainer.distillation_trainer", "ChunkedDivergenceFunction", "_compute_loss")

#: The keyword with which a trainer tells the `forward` that TRL installs to run the fused head.
CALLS_OWN_HEAD = "fused_lm_head"


def is_fused_forward(function: object) -> bool:
    """Whether this is the `forward` that TRL's trainers give a model, which never calls its loss."""
    return is_defined_in(function, LOG_PROBS.module, LOG_PROBS.caller)


def patch_point_of(frame: FrameType) -> PatchPoint | None:
    """The fused head that the function running in `frame` calls, or None if it is not one of TRL's two."""
    for patch_point in (LOG_PROBS, DIVERGENCE):
        # After a graph break, Dynamo continues a function under a longer name.
        if (
            frame.f_globals.get("__name__") == patch_point.module
            and patch_point.caller in frame.f_code.co_name
        ):
            return patch_point
    return None


def is_distilling(frame: FrameType) -> bool:
    """Whether `frame` is where the distillation trainer calls a decoder for a completion's hidden states."""
    return (
        frame.f_code.co_name == "_get_last_hidden_state" and frame.f_globals["__name__"] == DIVERGENCE.module
    )


def _compute_loss_frame() -> FrameType | None:
    """The innermost frame of a TRL trainer's `compute_loss` in this thread, if there is one."""
    frame = sys._getframe() if "trl" in sys.modules else None
    while frame is not None:
        if frame.f_code.co_name == "compute_loss" and frame.f_globals.get("__name__", "").startswith("trl."):
            return frame
        frame = frame.f_back
    return None


def running_trainer() -> str | None:
    """The class name of the TRL trainer that is computing its loss in this thread, if there is one."""
    frame = _compute_loss_frame()
    return None if frame is None else type(frame.f_locals["self"]).__name__


def weighs_tokens_alike(device: torch.device) -> bool:
    """Whether the running trainer's loss gives the same weight to each log-probability that it asks for.

    That holds for SFT's plain NLL. But on a device without Triton, TRL asks for those of the masked tokens
    too, and gives them a weight of 0.
    """
    frame = _compute_loss_frame()
    if frame is None or frame.f_globals["__name__"] != "trl.trainer.sft_trainer":
        return False
    drops_masked = getattr(sys.modules[LOG_PROBS.module], "_use_triton", None)
    return (
        frame.f_locals["self"].args.loss_type == "nll" and drops_masked is not None and drops_masked(device)
    )
