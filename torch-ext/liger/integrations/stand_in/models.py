"""liger-kernel's `monkey_patch`: the functions that frameworks and `Trainer` call to patch a model."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

from ...nn.functional import liger_fused_linear_cross_entropy
from .. import entry_points, head, trainers
from ..accelerate_private import outside_autocast
from ..apply import apply
from ..head.state import FUSED
from ..head.under_trl import has_trls_forward
from .causal_loss import fused_loss


def _refuse_patched_loss(switches: dict[str, Any]) -> None:
    """liger-kernel's models call that function and ours do not, so they would train on another loss."""
    if switches.get(FUSED) is not False and fused_loss() is not liger_fused_linear_cross_entropy:
        raise RuntimeError(
            "liger_kernel.transformers.functional.liger_fused_linear_cross_entropy has been replaced, as "
            "Axolotl's liger_use_token_scaling does, but liger's fused head does not call it. Pass the "
            "options in the model's call, such as use_token_scaling=True, or run with liger-kernel itself."
        )


def _guarded(ours: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(ours)
    def to_family(**kwargs: Any) -> Any:
        _refuse_patched_loss(kwargs)
        return ours(**kwargs)

    return to_family


@functools.cache
def function_named(name: str) -> Callable[..., Any]:
    """`apply_liger_kernel_to_<family>`."""
    return _guarded(entry_points.entry_point(name))


def _function_for(model_type: str) -> Callable[..., Any]:
    return function_named(entry_points.PREFIX + model_type.replace("-", "_"))


class _EveryModelType(dict[str, Callable[..., Any]]):
    """`apply` needs no code for a family, so the table also answers for a model type of remote code."""

    def __contains__(self, model_type: object) -> bool:
        return isinstance(model_type, str)

    def __missing__(self, model_type: str) -> Callable[..., Any]:
        return _guarded(entry_points.function_for(model_type.replace("-", "_"), remote_code=True))


@functools.cache
def functions_by_model_type() -> dict[str, Callable[..., Any]]:
    """It lists the model types of transformers. A framework may add its own."""
    from transformers import CONFIG_MAPPING

    return _EveryModelType({model_type: _function_for(model_type) for model_type in CONFIG_MAPPING})


def _known(config: dict[str, Any]) -> dict[str, Any]:
    """liger-kernel drops the keywords that it does not know, so a working script may have some."""
    if unknown := sorted(config.keys() - set(entry_points.SWITCHES)):
        warnings.warn(f"liger has no switch named {', '.join(unknown)}, and ignores it", stacklevel=3)
    return {name: value for name, value in config.items() if name not in unknown}


def _call_registered(model_type: Any, config: dict[str, Any], **model: nn.Module) -> bool:
    """Call the function that someone has put into the table for this model type, if there is one."""
    function = functions_by_model_type().get(model_type)
    if function is None or function is _function_for(model_type):
        return False
    shown = inspect.signature(function).parameters
    function(**model, **{name: value for name, value in config.items() if name in shown})
    return True


def apply_to_model_type(model_type: str, **kwargs: Any) -> None:
    """For each model of this type that is built from now on."""
    if model_type and not _call_registered(model_type, kwargs):
        functions_by_model_type()[model_type](**_known(kwargs))


def _calling_trainer() -> tuple[Any, bool]:
    """The trainer that is acting on `use_liger_kernel`, or None; and whether it is still being built."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != "transformers.trainer":
        frame = frame.f_back
    if frame is None or frame.f_code.co_name not in ("__init__", "train"):
        return None, False
    return frame.f_locals["self"], frame.f_code.co_name == "__init__"


def _apply_to_trainer(trainer: Any, model: nn.Module, config: dict[str, Any]) -> None:
    under_trl = has_trls_forward(model)
    if under_trl:  # TRL switches liger-kernel's head off to protect its own, under which ours runs
        config = {name: value for name, value in config.items() if name != FUSED}
    switches = entry_points.switches_of(config)
    with outside_autocast(trainer.model, trainer.accelerator):  # an `evaluate` may have wrapped it
        # Without a config, the switches of the user's own `apply(trainer)` stand.
        if config or not trainers.is_served(trainer):
            apply(trainer, **switches)
        head.serve_loss_keywords(trainer.model, skips_logits=not under_trl)


def _when_training_starts(trainer: Any, action: Callable[[], None]) -> None:
    def train(*args: Any, **kwargs: Any) -> Any:
        if vars(trainer).get("train") is train:
            del trainer.train
        action()
        return type(trainer).train(trainer, *args, **kwargs)

    trainer.train = train


def apply_to_instance(model: nn.Module, **kwargs: Any) -> None:
    """`apply` to the model; or, when `Trainer` calls this with only its model, to that trainer."""
    if _call_registered(getattr(getattr(model, "config", None), "model_type", None), kwargs, model=model):
        return
    config = _known(kwargs)
    _refuse_patched_loss(config)
    trainer, is_being_built = _calling_trainer()
    if trainer is not None and not is_being_built:
        if any(model in held.modules() for held in trainers.models_of(trainer)):
            return _apply_to_trainer(trainer, model, config)
    apply(model, **entry_points.switches_of(config))
    head.serve_loss_keywords(model, skips_logits=True)
    if is_being_built:  # transformers 4 calls this before the trainer has its models and its callbacks
        _when_training_starts(trainer, lambda: _apply_to_trainer(trainer, model, config))
