"""`liger_kernel.transformers.monkey_patch`: what frameworks and `Trainer` call to patch a model."""

from __future__ import annotations

import functools
import inspect
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from ...nn.functional import liger_fused_linear_cross_entropy
from .. import entry_points, head, trainers
from ..accelerate_private import outside_autocast
from ..apply import apply
from ..head.state import FUSED, state_of
from ..head.trl_reporting import has_trl_forward
from .absent import PACKAGE
from .causal_loss import fused_loss

#: The families that liger-kernel patches. We serve every family, but only these return no logits in training,
#: as they do under liger-kernel.
FAMILIES = (
    "deepseek_v2 deepseek_v3 deepseek_v4 exaone4 falcon_h1 gemma gemma2 gemma3 gemma3_text gemma4 "
    "gemma4_text glm4 glm4v glm4v_moe gpt_oss granite hunyuan_v1_dense hunyuan_v1_moe internvl llama llama4 "
    "llava ministral mistral mixtral mllama muse_glimmer nemotron olmo2 olmo3 paligemma phi3 pixtral qwen2 "
    "qwen2_5_vl qwen2_vl qwen3 qwen3_5 qwen3_5_moe qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe smollm3 smolvlm"
).split()

#: The trainers on which `_apply_to_trainer` has called `apply`.
_applied_by_stand_in: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _refuse_patched_loss(switches: dict[str, Any]) -> None:
    """Raise if a framework has patched liger-kernel's fused loss function.

    liger-kernel's models call that function and ours do not, so they would silently train on another loss.
    """
    if switches.get(FUSED) is not False and fused_loss() is not liger_fused_linear_cross_entropy:
        raise RuntimeError(
            "liger_kernel.transformers.functional.liger_fused_linear_cross_entropy has been replaced, as "
            "Axolotl's liger_use_token_scaling does, but liger's fused head does not call it. Pass the "
            "options in the model's call, such as use_token_scaling=True, or run with liger-kernel itself."
        )


def _refusing_patched_loss(ours: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(ours)
    def apply_to_family(**kwargs: Any) -> Any:
        _refuse_patched_loss(kwargs)
        return ours(**kwargs)

    apply_to_family.__module__ = f"{PACKAGE}.transformers"  # where pickle finds it
    return apply_to_family


@functools.cache
def function_named(name: str) -> Callable[..., Any]:
    """The function `apply_liger_kernel_to_<family>` of this name, which is the same object each time."""
    return _refusing_patched_loss(entry_points.entry_point(name))


def function_for(model_type: str) -> Callable[..., Any]:
    return function_named(entry_points.PREFIX + model_type.replace("-", "_"))


class _EveryModelType(dict[str, Callable[..., Any]]):
    """`apply` needs no code for a family, so this table has every key, even a model type of remote code."""

    def __contains__(self, model_type: object) -> bool:
        return isinstance(model_type, str)

    def __missing__(self, model_type: str) -> Callable[..., Any]:
        return _refusing_patched_loss(
            entry_points.function_for(model_type.replace("-", "_"), remote_code=True)
        )


@functools.cache
def functions_by_model_type() -> dict[str, Callable[..., Any]]:
    """`MODEL_TYPE_TO_APPLY_LIGER_FN`. It lists transformers' model types, and a framework may add its own."""
    from transformers import CONFIG_MAPPING

    return _EveryModelType({model_type: function_for(model_type) for model_type in CONFIG_MAPPING})


def _known_switches(config: dict[str, Any]) -> dict[str, Any]:
    """Drop unknown keywords, with a warning. liger-kernel ignores them, so a working script may have some."""
    if unknown := sorted(config.keys() - set(entry_points.SWITCHES)):
        warnings.warn(f"liger has no switch named {', '.join(unknown)}, and ignores it", stacklevel=3)
    return {name: value for name, value in config.items() if name not in unknown}


def _call_registered(model_type: Any, config: dict[str, Any], **model: nn.Module) -> bool:
    """If a framework has put its own function into the table for this model type, call it and return True."""
    function = functions_by_model_type().get(model_type)
    if function is None or function is function_for(model_type):
        return False
    shown = inspect.signature(function).parameters
    function(**model, **{name: value for name, value in config.items() if name in shown})
    return True


def apply_to_model_type(model_type: str, **kwargs: Any) -> None:
    """`_apply_liger_kernel`: apply liger to each model of this type that is built from now on."""
    if model_type and not _call_registered(model_type, kwargs):
        functions_by_model_type()[model_type](**_known_switches(kwargs))


class _Caller(NamedTuple):
    trainer: Any  # None if no `Trainer` is calling
    is_being_built: bool  # whether the call comes from its `__init__`, and not from `train`


def _calling_trainer() -> _Caller:
    """Find on the call stack the `Trainer` that is acting on `use_liger_kernel`."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != "transformers.trainer":
        frame = frame.f_back
    if frame is None or frame.f_code.co_name not in ("__init__", "train"):
        return _Caller(None, False)
    return _Caller(frame.f_locals["self"], frame.f_code.co_name == "__init__")


def _skip_logits_by_default(model: Any) -> None:
    """Return no logits in training where liger-kernel returns none: ms-swift reads any that it finds."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    state = state_of(model)
    if state is not None and entry_points.family_among(FAMILIES, model.config.model_type):
        state.skips_logits = True


def _apply_with_config(target: Any, model: nn.Module, config: dict[str, Any]) -> None:
    """`apply` to `target`, which is `model` or its trainer. Warns if that replaces the user's switches."""
    if entry_points.is_applied_by_user(model):
        warnings.warn(
            "liger-kernel's way in replaces the switches of your earlier liger.apply. Put them into "
            "liger_kernel_config, or call only liger.apply(trainer) and leave liger_kernel_config unset.",
            stacklevel=3,
        )
    apply(target, **entry_points.switches_of(config))
    entry_points.mark_applied_by_entry_point(model)


def _apply_to_trainer(trainer: Any, model: nn.Module, config: dict[str, Any]) -> None:
    """Serve `use_liger_kernel` as `apply(trainer)`, with `config` from `liger_kernel_config`."""
    under_trl = has_trl_forward(model)
    if under_trl:  # TRL switches liger-kernel's head off to keep its own. Ours replaces that, so it stays on.
        config = {name: value for name, value in config.items() if name != FUSED}
    if trainer.model_init is not None and trainer in _applied_by_stand_in:
        # The trainer has just built this model, and applied our earlier switches to it.
        entry_points.mark_applied_by_entry_point(model)
    with outside_autocast(trainer.model, trainer.accelerator):  # `evaluate` may have wrapped the model
        # Without a config, the switches of the user's own `apply(trainer)` stand.
        if config or not trainers.is_attached(trainer):
            _apply_with_config(trainer, model, config)
            _applied_by_stand_in.add(trainer)
        head.enable_loss_keywords(trainer.model)
        if not under_trl and not entry_points.is_applied_by_user(model):
            _skip_logits_by_default(model)


class _ApplyThenTrain:
    """Replaces `trainer.train` for one call, to apply liger first. Unlike a closure, it can be pickled."""

    def __init__(self, trainer: Any, model: nn.Module, config: dict[str, Any]) -> None:
        self.trainer, self.model, self.config = trainer, model, config

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if vars(self.trainer).get("train") is self:
            del self.trainer.train
        _apply_to_trainer(self.trainer, self.model, self.config)
        return type(self.trainer).train(self.trainer, *args, **kwargs)


def apply_to_instance(model: nn.Module, **kwargs: Any) -> None:
    """`_apply_liger_kernel_to_instance`: `apply` to the model, or to the `Trainer` that is calling."""
    if _call_registered(getattr(getattr(model, "config", None), "model_type", None), kwargs, model=model):
        return
    config = _known_switches(kwargs)
    _refuse_patched_loss(config)
    trainer, is_being_built = _calling_trainer()
    if trainer is not None and not is_being_built:
        if any(model in held.modules() for held in trainers.models_of(trainer)):
            return _apply_to_trainer(trainer, model, config)
    _apply_with_config(model, model, config)
    head.enable_loss_keywords(model)
    _skip_logits_by_default(model)
    if is_being_built:  # transformers 4 calls this before the trainer has its models and its callbacks
        trainer.train = _ApplyThenTrain(trainer, model, config)
