"""Looks for code of the user's that may read a model's outputs at padded positions.

Under a trainer, `unpad` is on by default, so it must not change anything that such code sees. The losses and
metrics of transformers and TRL are known to skip the padding.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable
from typing import Any

from torch import nn

from ...core.torch_private import children_of, hooks_of

#: Packages whose code only passes a model's outputs on, or reads only labelled positions. The last is ours.
_LIBRARIES = frozenset((
    *sys.stdlib_module_names, "torch", "transformers", "transformers_modules", "trl", "peft", "accelerate",
    "deepspeed", __name__.split(".")[0],
))  # fmt: skip
#: A trainer method with one of these in its name may see logits or hidden states.
_LOSS_WORDS = ("loss", "training_step", "prediction_step", "logps", "forward", "hidden_state")


def why_outputs_leave_trainer() -> str | None:
    """A reason if the call stack shows that this call's outputs reach more than a stock trainer's loss.

    They may go to a model that wraps the library's, to a callback, or to the user after training.
    """
    frame, in_trainer = inspect.currentframe(), False
    while frame is not None:
        python_module, name = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        package = python_module.partition(".")[0]
        if package in ("transformers", "trl") and "trainer" in python_module:
            in_trainer = True
            if name == "prediction_step" and not frame.f_locals.get("prediction_loss_only"):
                return "the trainer hands out its logits, to compute_metrics or from predict"
        elif not in_trainer and package not in _LIBRARIES:
            return f"its outputs go to {python_module}.{name}, which may read any position"
        frame = frame.f_back
    return None


def why_hooks_read_padding(models: Iterable[nn.Module | None], layers: Iterable[nn.Module]) -> str | None:
    """A reason if the user has a forward hook on one of the `layers` or `models`, or a model's child."""
    outer = [m for model in models if model is not None for m in (model, *children_of(model).values())]
    for module in (*outer, *layers):
        if module is not None and not isinstance(
            module, nn.Embedding
        ):  # unpadding does not change its result
            for hook in (hook for hooks in hooks_of(module)[:2] for hook in hooks.values()):
                python_module = str(getattr(getattr(hook, "func", hook), "__module__", None))
                if python_module.partition(".")[0] not in _LIBRARIES:
                    return f"a hook from {python_module} on its {type(module).__name__} may read any position"
    return None


def why_trainer_reads_padding(trainer: Any, training: bool) -> str | None:
    """A reason if the trainer has a loss, a metric or a step of the user's, which gets the logits."""
    if trainer is None:  # the model has outlived its trainer
        return None
    for name in ("compute_loss_func", *(() if training else ("compute_metrics",))):
        if getattr(trainer, name, None) is not None:
            return f"the trainer's {name} may read any position"
    user_classes = [
        cls for cls in type(trainer).__mro__ if cls.__module__.split(".")[0] not in ("transformers", "trl")
    ]
    for owner in (trainer, *user_classes):
        for name, value in vars(owner).items():
            if hasattr(type(trainer), name) and callable(value) and any(word in name for word in _LOSS_WORDS):
                return f"the trainer has a {name} of its own, which may read any position"
    return None
