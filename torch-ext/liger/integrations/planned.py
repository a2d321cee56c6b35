"""Runs a layer by its plan: fetches its children's tensors, drops the padding if it may, and launches."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..blocks.plan import Plan
from ..core import activity
from ..core.modules import is_plain
from ..core.torch_private import children_of, in_autograd_function, untraced
from ..recognition import norm
from ..recognition.layer import Planned
from ..recognition.signature import flattened
from ..recognition.tracing import CHECKPOINT_FUNCTION
from . import fp8, projections, unpad
from .checkpointing import Work, note_no_budget, run_checkpointed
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


def _decodes(x: Tensor) -> bool:
    """A reentrant checkpoint's first pass has no gradients either, but must draw as its second will."""
    return not torch.is_grad_enabled() and x.dim() == 3 and x.shape[1] == 1 and not in_autograd_function()


def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a layer's own `forward`."""
    batch = kwargs.pop(unpad.KEYWORD, None)
    if not args and "hidden_states" in kwargs:
        kwargs = {"hidden_states": kwargs["hidden_states"], **kwargs}
    x: Any = args[0] if args else next(iter(kwargs.values()), None)
    found: Planned | str
    if not is_plain(x) or x.dim() == 0 or not x.is_floating_point():
        activity.note(layer, "fusions", found := "its input is not a plain tensor of floating-point numbers")
    elif _decodes(x):
        activity.note(layer, "fusions", found := "it decodes a single token, where a plan saves nothing")
    else:
        signature, leaves = flattened(args, kwargs)
        compiling = torch.compiler.is_compiling()
        found = untraced(fp8.decide_for_compiler if compiling else decide, layer, signature, compiling)
        if not isinstance(found, str):
            values = _tensors(layer, found.plan, x)
            if values is not None:
                values.update(enumerate(leaves))
                return _run(Work(layer, found.plan, values, signature[4]), found, batch, leaves, args)
            activity.note(
                layer, "fusions", found := "its parameters are not plain tensors on its input's device"
            )
    if batch is not None:
        unpad.packed_call(batch, layer, found, {}, [], None)
    note_no_budget(layer, "it does not run by a plan")
    fp8.note_no_plan(layer)
    return type(layer).forward(layer, *args, **kwargs)


def _run(work: Work, found: Planned, batch: Any, leaves: list[Any], args: tuple[Any, ...]) -> Any:
    layer, packed = work.layer, None
    if batch is not None:
        packed = unpad.packed_call(batch, layer, found.plan, work.values, leaves, work.autocast)
    if packed is not None:
        work = Work(layer, packed.plan, packed.values, work.autocast, packed.graphs)
    if not torch.compiler.is_compiling():
        work = fp8.applied(work)
    if found.checkpointed:
        positional = len(flattened(args, {})[1]) if args else 0
        result = run_checkpointed(work, getattr(layer, CHECKPOINT_FUNCTION), positional, leaves[0].shape[:-1])
    else:
        note_no_budget(layer, "gradient checkpointing is off")
        result = work.seeded().run()
    return result if packed is None else packed.finish(result)
