"""Runs a layer by its plan: fetches its children's tensors, sees to its checkpointing, and launches."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ..blocks.checkpoint import Checkpoint, generators_of
from ..blocks.plan import Plan
from ..blocks.projection import new_seed
from ..core import activity
from ..core.modules import is_plain
from ..core.torch_private import (
    children_of,
    saving_is_hooked,
    untraced,
)
from ..recognition import norm
from ..recognition.layer import Planned
from ..recognition.signature import flattened
from ..recognition.tracing import CHECKPOINT_FUNCTION
from . import projections
from .planning import decide


def _tensors(layer: nn.Module, plan: Plan, x: Tensor) -> dict[int, Any] | None:
    """The parameters by slot; or None if they are not plain tensors on the device of x."""
    values: dict[int, Any] = {}
    for path, projection, slots in plan.sources:
        module = layer
        for name in path:
            module = children_of(module)[name]
        tensors = norm.vectors(module) if projection is None else projections.tensors_of(module, projection)
        values.update(zip(slots, tensors))
    device = x.device
    return values if all(t is None or (is_plain(t) and t.device == device) for t in values.values()) else None


def _generators_to_restore(function: Any, x: Tensor) -> list[torch.Generator] | None:
    """None unless this is transformers' stock checkpointing, which a plan can do by itself."""
    if torch.compiler.is_compiling() or type(function) is not functools.partial or saving_is_hooked():
        return None
    options = {"preserve_rng_state": True, **function.keywords}
    if (
        function.func is not torch.utils.checkpoint.checkpoint
        or function.args
        or options.pop("use_reentrant", True)
    ):
        return None
    return None if len(options) > 1 else generators_of(x.device) if options["preserve_rng_state"] else []


def _with_seed(plan: Plan, values: dict[int, Any]) -> dict[int, Any]:
    return values if plan.seed is None else {**values, plan.seed: new_seed(values[0].device)}


def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a layer's own `forward`."""
    if not args and "hidden_states" in kwargs:
        kwargs = {"hidden_states": kwargs["hidden_states"], **kwargs}
    x: Any = args[0] if args else next(iter(kwargs.values()), None)
    if not is_plain(x) or x.dim() == 0 or not x.is_floating_point():
        reason = "its input is not a plain tensor of floating-point numbers"
    elif not torch.is_grad_enabled() and x.dim() == 3 and x.shape[1] == 1:
        reason = "it decodes a single token, where a plan saves nothing"
    else:
        signature, leaves = flattened(args, kwargs)
        found = untraced(decide, layer, signature, torch.compiler.is_compiling())
        if isinstance(found, str):
            return type(layer).forward(layer, *args, **kwargs)
        values = _tensors(layer, found.plan, x)
        if values is not None:
            return _run(layer, found, values, leaves, signature[4], args, kwargs)
        reason = "its parameters are not plain tensors on its input's device"
    activity.note(layer, "fusions", reason)
    return type(layer).forward(layer, *args, **kwargs)


def _run(
    layer: nn.Module, found: Planned, values: dict[int, Any], leaves: list[Any], autocast: torch.dtype | None,
    args: tuple[Any, ...], kwargs: dict[str, Any],
) -> Any:  # fmt: skip
    plan, function = found.plan, getattr(layer, CHECKPOINT_FUNCTION) if found.checkpointed else None
    generators = None if function is None else _generators_to_restore(function, leaves[0])
    if function is not None and generators is None:

        def run(*given: Any) -> Any:
            inputs = dict(enumerate(flattened(given, kwargs)[1]))
            return plan.run(layer, _with_seed(plan, {**values, **inputs}), autocast)

        return function(run, *args)
    values.update(enumerate(leaves))
    run_plan = functools.partial(plan.run, layer, _with_seed(plan, values), autocast)
    return run_plan() if generators is None else run_plan(Checkpoint(run_plan, leaves[0], generators))
