"""What `apply(trainer)` does to a transformers or TRL trainer itself, besides patching its models.

It adds a callback (`callback.py`), overrides a few methods on the instance (`overrides.py`), and routes a TRL
trainer's fused head to ours (`../trl.py`). `detach` undoes all of that.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from .. import head, trl
from . import callback, overrides

#: The attributes in which transformers' and TRL's trainers keep models, alone or in a list or a dictionary.
_MODEL_ATTRIBUTES = ("model", "ref_model", "teacher_model", "teacher_models", "reward_funcs")


def is_trainer(value: object) -> bool:
    """Whether `value` is a transformers `Trainer`. This does not import transformers."""
    loaded = sys.modules.get("transformers.trainer")
    return loaded is not None and isinstance(value, loaded.Trainer)


def models_of(trainer: Any) -> list[nn.Module]:
    """The trainer's models, each once. The one that is trained comes first."""
    found: list[Any] = []
    for held in (vars(trainer).get(name) for name in _MODEL_ATTRIBUTES):
        found += held.values() if isinstance(held, Mapping) else held if isinstance(held, list) else [held]
    return list(dict.fromkeys(model for model in found if isinstance(model, nn.Module)))


def replace_trl_head(trainer: Any) -> str | None:
    """Route a TRL trainer's fused head to ours. Returns why its models' heads must stay unfused, or None."""
    if not any(cls.__module__.startswith("trl.") for cls in type(trainer).__mro__):
        return None
    try:
        trl.attach(trainer)
    except RuntimeError:
        # A TRL without that head reads the logits in each step, for its loss or its metrics, so fusing the
        # model's own loss would be wasted. With `use_liger_kernel` it does not read them.
        if getattr(trainer.args, "use_liger_kernel", False):
            return None
        reason = f"TRL {sys.modules['trl'].__version__} has no fused head that ours can replace"
        if any(head.is_candidate(module) for module in trainer.model.modules()):
            warnings.warn(f"liger leaves the head to TRL: {reason}", stacklevel=3)
        return reason
    return None


def attach(trainer: Any, apply_to_new_model: Callable[[nn.Module], object]) -> None:
    """Add our callback and overrides to the trainer. Call it before its models are patched.

    `apply_to_new_model` gets each model that the trainer's `model_init` builds from now on.
    """
    trainer.add_callback(callback.new_callback(models_of(trainer)[1:]))
    overrides.install(trainer, apply_to_new_model)


def is_attached(trainer: Any) -> bool:
    """Whether `apply(trainer)` is in effect."""
    return any(isinstance(each, callback.callback_class()) for each in trainer.callback_handler.callbacks)


def detach(trainer: Any) -> None:
    """Undo what `apply` has done to the trainer itself. Its models stay patched."""
    if trainer.pop_callback(callback.callback_class()) is not None:
        trl.detach(trainer)
        head.prepare_trainer_loss(trainer, False)
        overrides.remove(trainer)
