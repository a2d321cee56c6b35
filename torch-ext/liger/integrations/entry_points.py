"""liger-kernel's ways in, by its names. They all come down to `apply`."""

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

#: A family -> the switches for its models that are yet to be built.
_awaited: dict[str, dict[str, Any]] = {}
_decided_here: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


def _family(model_type: str) -> list[str]:
    """The names that cover a model type, the most exact first: gemma3_text is also of gemma3."""
    name = model_type.replace("-", "_")
    return [name, re.sub("_text(_model)?$", "", name)]


def family_among(families: Container[str], model_type: str) -> str | None:
    return next((name for name in _family(model_type) if name in families), None)


def _decisions(model: nn.Module) -> dict[nn.Module, Any]:
    """Each `apply` makes these anew."""
    return {m: vars(m)[DECIDED] for m in model.modules() if DECIDED in vars(m) and is_applied(m)}


def remember(model: nn.Module) -> None:
    """That one of liger-kernel's ways in has just called `apply`."""
    _decided_here.update(_decisions(model))


def is_applied_by_user(model: nn.Module) -> bool:
    decisions = _decisions(model)
    return bool(decisions) and not any(_decided_here.get(m) is made for m, made in decisions.items())


def _apply(model: nn.Module, switches: dict[str, Any]) -> Report:
    """As in liger-kernel, the model's calls may also carry options for the loss."""
    report = apply(model, **switches)
    remember(model)
    head.serve_loss_keywords(model)
    return report


@functools.cache
def _watch_new_models() -> None:
    """Every transformers model calls `post_init` when its modules exist, before it gets its weights."""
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
    """None stands for a switch's default. As in liger-kernel, `swiglu=False` leaves the experts too."""
    switches = {name: value for name, value in given.items() if value is not None or name not in SWITCHES}
    return {"experts": switches.get("swiglu", True), **switches}


def _signature(family: str) -> inspect.Signature:
    """Only liger-kernel's switches. The others of `apply` are taken as keywords all the same.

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

    if not any(family in _family(model_type) for model_type in CONFIG_MAPPING):
        raise ValueError(
            f"transformers has no model type {family!r}. Pass the model, or call liger.apply on it."
        )


def _await(family: str, switches: dict[str, Any]) -> None:
    apply(nn.Module(), **switches)  # a bad switch is refused here, not inside `from_pretrained`
    _awaited[family] = switches
    _watch_new_models()


def entry_point(name: str) -> Callable[..., Report | None]:
    """`apply_liger_kernel_to_<family>`, for any family: the package's `__getattr__`."""
    if not name.startswith(PREFIX):
        raise AttributeError(f"liger has no attribute {name!r}")
    return function_for(name[len(PREFIX) :])


def function_for(family: str, remote_code: bool = False) -> Callable[..., Report | None]:
    """With `remote_code`, transformers need not know the family."""

    def to_family(*, model: nn.Module | None = None, **switches: Any) -> Report | None:
        """`apply(model, **switches)`; without a model, for each of this family that is built from now on.

        A switch that is None has its default.
        As in liger-kernel, `swiglu=False` leaves the experts too, and a call of the model may carry
        `label_smoothing`, `lse_square_scale`, `use_token_scaling`, `ce_weight`, or `shift_labels` alone.
        """
        switches = switches_of(switches)
        if model is not None:
            return _apply(model, switches)
        if not remote_code:
            _check_family(family)
        _await(family, switches)
        return None

    to_family.__name__ = to_family.__qualname__ = PREFIX + family
    vars(to_family)["__signature__"] = _signature(family)
    return to_family


def is_transformers_available() -> bool:
    return importlib.util.find_spec("transformers") is not None


def _built(method: str, *args: Any, **kwargs: Any) -> Any:
    from transformers import AutoModelForCausalLM

    switches = switches_of({name: kwargs.pop(name) for name in SWITCHES if name in kwargs})
    apply(nn.Module(), **switches)  # before the download
    model = getattr(AutoModelForCausalLM, method)(*args, **kwargs)
    _apply(model, switches)
    return model


class AutoLigerKernelForCausalLM:
    """`AutoModelForCausalLM`, followed by `apply` with those keywords that are its switches."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *model_args: Any, **kwargs: Any) -> Any:
        return _built("from_pretrained", pretrained_model_name_or_path, *model_args, **kwargs)

    @classmethod
    def from_config(cls, config: Any, **kwargs: Any) -> Any:
        return _built("from_config", config, **kwargs)
