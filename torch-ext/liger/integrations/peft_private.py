"""The one module that reads the private state of PEFT's layers.

PEFT has public properties for some of it, but they have several times the CPU overhead.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn


def is_disabled(layer: nn.Module) -> bool:
    return layer.__dict__["_disable_adapters"]


def active_adapters(layer: nn.Module) -> Sequence[str]:
    active = layer.__dict__["_active_adapter"]
    return (active,) if isinstance(active, str) else active


def stores_outputs_first(wrapper: nn.Module) -> bool:
    """Whether a `ParamWrapper` adds `B @ A` to each expert's weight, and not its transpose."""
    return wrapper.__dict__.get("_did_swap_in_out_features", False)


def merging_methods(wrapper: nn.Module) -> dict[str, Any]:
    """The methods by which a `ParamWrapper` merges its adapters, by name and without PEFT's decorators."""
    cls: Any = type(wrapper)
    methods = {name: getattr(cls, name, None) for name in ("get_delta_weight", "get_delta_factors")}
    methods["_activate_lora"] = getattr(cls._activate_lora, "__wrapped__", cls._activate_lora)
    return {name: method for name, method in methods.items() if method is not None}


def merging_proxies(lora_layer: Any) -> list[Any]:
    """The classes in PEFT's Python module `lora_layer` whose `forward` computes the merged weight."""
    return [
        vars(lora_layer)[name]
        for name in ("_LoraParameterProxy", "_LoraFactorsProxy")
        if name in vars(lora_layer)
    ]
