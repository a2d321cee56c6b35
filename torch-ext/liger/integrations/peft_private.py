"""The one module that reads the private state of PEFT's layers. Its properties cost several times as much."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn


def is_disabled(layer: nn.Module) -> bool:
    return layer.__dict__["_disable_adapters"]


def active_adapters(layer: nn.Module) -> Sequence[str]:
    active = layer.__dict__["_active_adapter"]
    return (active,) if isinstance(active, str) else active
