"""liger-kernel's keywords that change a model's output: `skip_logits`, and the two that ask for metrics."""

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
_classes_with_metrics: dict[type, type] = {}


def _with_metrics(kind: type) -> type:
    """A subclass of the `ModelOutput` class `kind`, with a field for each metric.

    DDP and accelerate rebuild an output from its fields, so a plain attribute would be lost.
    """
    if kind not in _classes_with_metrics:
        fields = [(name, Any, dataclasses.field(default=None)) for name in _METRICS]
        pickling = {"__reduce__": lambda output: (_unpickle_output, (kind, dict(output)))}
        _classes_with_metrics[kind] = dataclasses.make_dataclass(
            kind.__name__, fields, bases=(kind,), namespace=pickling
        )
    return _classes_with_metrics[kind]


def _unpickle_output(kind: type, values: dict[str, Any]) -> object:
    return _with_metrics(kind)(**values)


def prepare_output_classes(model: nn.Module) -> None:
    """Create the subclasses for the output classes in the model's file now, because Dynamo could not."""
    for kind in getattr(inspect.unwrap(type(model).forward), "__globals__", {}).values():
        if isinstance(kind, type) and {"loss", "logits"} <= getattr(kind, "__dataclass_fields__", {}).keys():
            _with_metrics(kind)


def _is_lazy(value: object) -> bool:
    return isinstance(value, (LazyLogits, TensorLogits))


def call_with_options(
    forward: Callable[..., Any], state: ModelState, training: bool, kwargs: dict[str, Any]
) -> Any:
    """`forward(**kwargs)`, heeding `skip_logits`, `return_token_accuracy` and `return_predicted_tokens`.

    Skipping drops lazy logits from the output. Callers such as ms-swift read any logits that they find, which
    would materialize them.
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
