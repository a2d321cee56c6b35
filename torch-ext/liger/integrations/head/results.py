"""What a call of the model may ask of its output in liger-kernel: no logits, and metrics in their place."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from .lazy_logits import LazyLogits
from .state import ModelState
from .tensor_logits import TensorLogits

_METRICS = ("token_accuracy", "predicted_tokens")
_classes: dict[type, type] = {}


def _with_metrics(kind: type) -> type:
    """DDP and accelerate rebuild an output from its fields, so an attribute would be lost."""
    if kind not in _classes:
        fields = [(name, Any, dataclasses.field(default=None)) for name in _METRICS]
        pickling = {"__reduce__": lambda output: (_rebuilt, (kind, dict(output)))}
        _classes[kind] = dataclasses.make_dataclass(kind.__name__, fields, bases=(kind,), namespace=pickling)
    return _classes[kind]


def _rebuilt(kind: type, values: dict[str, Any]) -> Any:
    return _with_metrics(kind)(**values)


def prepare_outputs(model: nn.Module) -> None:
    """Make the classes for the outputs that the model's file names. Compiled code could not."""
    for kind in getattr(inspect.unwrap(type(model).forward), "__globals__", {}).values():
        if isinstance(kind, type) and {"loss", "logits"} <= getattr(kind, "__dataclass_fields__", {}).keys():
            _with_metrics(kind)


def _is_lazy(value: Any) -> bool:
    return isinstance(value, (LazyLogits, TensorLogits))


def as_asked(forward: Callable[..., Any], state: ModelState, training: bool, kwargs: dict[str, Any]) -> Any:
    """`forward(**kwargs)`, heeding `skip_logits`, `return_token_accuracy` and `return_predicted_tokens`.

    Callers such as ms-swift read the logits whenever there are some, which would build lazy ones.
    """
    skip = kwargs.pop("skip_logits", None)
    asked = [name for name in _METRICS if kwargs.pop(f"return_{name}", False)]
    has_labels = kwargs.get("labels") is not None or kwargs.get("shift_labels") is not None
    skip = has_labels and (state.skips_logits and training if skip is None else skip)
    if not asked and not skip:
        return forward(**kwargs)
    found: dict[str, Any] = {}
    state.metrics = found if asked else None
    try:
        output = forward(**kwargs)
    finally:
        state.metrics = None
    metrics = {name: found[name] for name in asked if name in found}
    if isinstance(output, tuple):
        return (*(None if skip and _is_lazy(value) else value for value in output), *metrics.values())
    if not isinstance(output, Mapping):
        return output
    kept = {name: value for name, value in output.items() if not (skip and _is_lazy(value))}
    kind: Any = type(output)
    if metrics and hasattr(kind, "__dataclass_fields__"):
        kind = _with_metrics(kind)
    return kind(**kept, **metrics)
