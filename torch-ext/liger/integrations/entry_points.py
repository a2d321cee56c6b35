"""liger-kernel's entry points, `apply_liger_kernel_to_<family>` and `AutoLigerKernelForCausalLM`.

All of them call `apply`. A *family* is a transformers model type with underscores, such as "qwen3_moe".
"""

from __future__ import annotations

import functools
import importlib.util
import inspect
import re
import weakref
from collections.abc import Callable, Container
from typing import Any

from torch import nn

from . import head
from .apply import apply, is_applied
from .report import DECIDED, Report

PREFIX = "apply_liger_kernel_to_"
SWITCHES = tuple(inspect.signature(apply).parameters)[1:]

#: For each model family, the switches to apply to its models that are built from now on.
_awaited: dict[str, dict[str, Any]] = {}
#: For each module, the record of decisions that an entry point's `apply` left on it.
_decided_by_entry_point: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


def _family_names(model_type: str) -> list[str]:
    """The families that cover a model type, the most exact first: gemma3_text also belongs to gemma3."""
    name = model_type.replace("-", "_")
    return [name, re.sub("_text(_model)?$", "", name)]


def family_among(families: Container[str], model_type: str) -> str | None:
    """The most exact of `families` that covers this model type, or None."""
    return next((name for name in _family_names(model_type) if name in families), None)


def _decisions(model: nn.Module) -> dict[nn.Module, Any]:
    """Each module's record of decisions. Every `apply` makes new ones, so identity tells calls apart."""
    return {m: vars(m)[DECIDED] for m in model.modules() if DECIDED in vars(m) and is_applied(m)}


def mark_applied_by_entry_point(model: nn.Module) -> None:
    """Note that the model's latest `apply` came from one of liger-kernel's entry points."""
    _decided_by_entry_point.update(_decisions(model))


def is_applied_by_user(model: nn.Module) -> bool:
    """Whether the model's latest `apply` was the user's own call, whose switches should not be lost."""
    decisions = _decisions(model)
    return bool(decisions) and not any(
        _decided_by_entry_point.get(m) is made for m, made in decisions.items()
    )


def _apply(model: nn.Module, switches: dict[str, Any]) -> Report:
    """`apply`, after which the model's calls may also carry options for the loss, as in liger-kernel."""
    report = apply(model, **switches)
    mark_applied_by_entry_point(model)
    head.enable_loss_keywords(model)
    return report


@functools.cache
def _patch_post_init() -> None:
    """Monkeypatch `PreTrainedModel.post_init`, once for the process, to apply the awaited switches.

    Every transformers model calls it when its modules exist, and before its weights are loaded.
    """
    from transformers import PreTrainedModel

    stock = PreTrainedModel.post_init

    @functools.wraps(stock)
    def post_init(model: Any) -> None:
        stock(model)
        family = family_among(_awaited, model.config.model_type)
        if family is not None:
            _apply(model, _awaited[family])

    PreTrainedModel.post_init = post_init


def switches_of(given: dict[str, Any]) -> dict[str, Any]:
    """Translate liger-kernel's keywords: None means the default, and `swiglu` also governs the experts."""
    switches = {name: value for name, value in given.items() if value is not None or name not in SWITCHES}
    return {"experts": switches.get("swiglu", True), **switches}


def _signature(family: str) -> inspect.Signature:
    """The signature that a family's function shows: only liger-kernel's switches, and only one GLU.

    The function accepts the other switches of `apply` all the same. But frameworks inspect the signature:
    Axolotl gives its one setting to the first GLU that it sees, and LLaMA-Factory passes False for each
    parameter that its user did not list.
    """
    glu = "geglu" if "gemma" in family else "relu_squared" if family == "nemotron" else "swiglu"
    names = ("rope", "cross_entropy", "fused_linear_cross_entropy", "rms_norm", "layer_norm", glu)
    switches = inspect.signature(apply).parameters
    model = inspect.Parameter("model", inspect.Parameter.KEYWORD_ONLY, default=None)
    return inspect.Signature([*(switches[name] for name in names), model])


def _check_family(family: str) -> None:
    from transformers import CONFIG_MAPPING

    if not any(family in _family_names(model_type) for model_type in CONFIG_MAPPING):
        raise ValueError(
            f"transformers has no model type {family!r}. Pass the model, or call liger.apply on it."
        )


def _apply_to_future_models(family: str, switches: dict[str, Any]) -> None:
    apply(nn.Module(), **switches)  # refuse a bad switch now, and not later inside `from_pretrained`
    _awaited[family] = switches
    _patch_post_init()


def entry_point(name: str) -> Callable[..., Report | None]:
    """The package's `__getattr__`, which makes `apply_liger_kernel_to_<family>` for any family."""
    if not name.startswith(PREFIX):
        raise AttributeError(f"liger has no attribute {name!r}")
    return function_for(name[len(PREFIX) :])


def function_for(family: str, remote_code: bool = False) -> Callable[..., Report | None]:
    """Make `apply_liger_kernel_to_<family>`. With `remote_code`, transformers need not know the family."""

    def apply_to_family(*, model: nn.Module | None = None, **switches: Any) -> Report | None:
        """`apply(model, **switches)`. Without a model, do so for each later model of this family.

        A switch that is None has its default. As in liger-kernel, `swiglu=False` leaves the experts too, and
        a call of the model may carry `label_smoothing`, `lse_square_scale`, `use_token_scaling`, `ce_weight`,
        or `shift_labels` without `labels`.
        """
        switches = switches_of(switches)
        if model is not None:
            return _apply(model, switches)
        if not remote_code:
            _check_family(family)
        _apply_to_future_models(family, switches)
        return None

    apply_to_family.__name__ = apply_to_family.__qualname__ = PREFIX + family
    vars(apply_to_family)["__signature__"] = _signature(family)
    return apply_to_family


def is_transformers_available() -> bool:
    return importlib.util.find_spec("transformers") is not None


def _build_and_apply(method: str, *args: Any, **kwargs: Any) -> Any:
    """Call `AutoModelForCausalLM`'s `method` with the keywords that are not switches, and then `apply`."""
    from transformers import AutoModelForCausalLM

    switches = switches_of({name: kwargs.pop(name) for name in SWITCHES if name in kwargs})
    apply(nn.Module(), **switches)  # refuse a bad switch before the download
    model = getattr(AutoModelForCausalLM, method)(*args, **kwargs)
    _apply(model, switches)
    return model


class AutoLigerKernelForCausalLM:
    """`AutoModelForCausalLM`, followed by `apply` with those keywords that are its switches."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *model_args: Any, **kwargs: Any) -> Any:
        return _build_and_apply("from_pretrained", pretrained_model_name_or_path, *model_args, **kwargs)

    @classmethod
    def from_config(cls, config: Any, **kwargs: Any) -> Any:
        return _build_and_apply("from_config", config, **kwargs)
