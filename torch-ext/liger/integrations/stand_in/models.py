"""liger-kernel's `monkey_patch`: the functions that frameworks and `Trainer` call to patch a model."""

from __future__ import annotations

import functools
import inspect
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from ...nn.functional import liger_fused_linear_cross_entropy
from .. import entry_points, head, trainers
from ..accelerate_private import outside_autocast
from ..apply import apply
from ..head.state import FUSED, state_of
from ..head.under_trl import has_trls_forward
from .absent import PACKAGE
from .causal_loss import fused_loss

#: Those that liger-kernel patches. We serve every family, but only here does it change what a model returns.
FAMILIES = (
    "deepseek_v2 deepseek_v3 deepseek_v4 exaone4 falcon_h1 gemma gemma2 gemma3 gemma3_text gemma4 "
    "gemma4_text glm4 glm4v glm4v_moe gpt_oss granite hunyuan_v1_dense hunyuan_v1_moe internvl llama llama4 "
    "llava ministral mistral mixtral mllama muse_glimmer nemotron olmo2 olmo3 paligemma phi3 pixtral qwen2 "
    "qwen2_5_vl qwen2_vl qwen3 qwen3_5 qwen3_5_moe qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe smollm3 smolvlm"
).split()

_served_here: weakref.WeakSet[Any] = weakref.WeakSet()  # trainers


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

    to_family.__module__ = f"{PACKAGE}.transformers"  # where pickle finds it
    return to_family


@functools.cache
def function_named(name: str) -> Callable[..., Any]:
    """`apply_liger_kernel_to_<family>`."""
    return _guarded(entry_points.entry_point(name))


def function_for(model_type: str) -> Callable[..., Any]:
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

    return _EveryModelType({model_type: function_for(model_type) for model_type in CONFIG_MAPPING})


def _known(config: dict[str, Any]) -> dict[str, Any]:
    """liger-kernel drops the keywords that it does not know, so a working script may have some."""
    if unknown := sorted(config.keys() - set(entry_points.SWITCHES)):
        warnings.warn(f"liger has no switch named {', '.join(unknown)}, and ignores it", stacklevel=3)
    return {name: value for name, value in config.items() if name not in unknown}


def _call_registered(model_type: Any, config: dict[str, Any], **model: nn.Module) -> bool:
    """Call the function that someone has put into the table for this model type, if there is one."""
    function = functions_by_model_type().get(model_type)
    if function is None or function is function_for(model_type):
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


def _skip_logits(model: Any) -> None:
    """Where liger-kernel returns no logits in training, callers such as ms-swift read any that they find."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    state = state_of(model)
    if state is not None and entry_points.family_among(FAMILIES, model.config.model_type):
        state.skips_logits = True


def _apply_anew(target: Any, model: nn.Module, config: dict[str, Any]) -> None:
    if entry_points.is_applied_by_user(model):
        warnings.warn(
            "liger-kernel's way in replaces the switches of your earlier liger.apply. Put them into "
            "liger_kernel_config, or call only liger.apply(trainer) and leave liger_kernel_config unset.",
            stacklevel=3,
        )
    apply(target, **entry_points.switches_of(config))
    entry_points.remember(model)


def _apply_to_trainer(trainer: Any, model: nn.Module, config: dict[str, Any]) -> None:
    under_trl = has_trls_forward(model)
    if under_trl:  # TRL switches liger-kernel's head off to protect its own, under which ours runs
        config = {name: value for name, value in config.items() if name != FUSED}
    if trainer.model_init is not None and trainer in _served_here:  # it has applied our switches by itself
        entry_points.remember(model)
    with outside_autocast(trainer.model, trainer.accelerator):  # an `evaluate` may have wrapped it
        # Without a config, the switches of the user's own `apply(trainer)` stand.
        if config or not trainers.is_served(trainer):
            _apply_anew(trainer, model, config)
            _served_here.add(trainer)
        head.serve_loss_keywords(trainer.model)
        if not under_trl and not entry_points.is_applied_by_user(model):
            _skip_logits(model)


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
    _apply_anew(model, model, config)
    head.serve_loss_keywords(model)
    _skip_logits(model)
    if is_being_built:  # transformers 4 calls this before the trainer has its models and its callbacks
        _when_training_starts(trainer, lambda: _apply_to_trainer(trainer, model, config))
