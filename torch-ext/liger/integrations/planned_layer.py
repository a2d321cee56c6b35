"""The `forward` of a planned layer.

Each call selects a plan (`plan_selection.py`) and fetches the parameters from the children. It then packs the
tokens (`unpad/`) and converts the plan to FP8 (`fp8.py`) where those are on, and runs it, perhaps under
activation checkpointing (`checkpointing.py`). Without a plan, the class's own `forward` runs.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..blocks.plan import Plan
from ..core import activity
from ..core.modules import is_plain_tensor
from ..core.torch_private import children_of, in_autograd_function, untraced
from ..recognition import norm
from ..recognition.layer_plans import LayerPlan
from ..recognition.signature import AUTOCAST_FIELD, flatten_call
from ..recognition.tracing import CHECKPOINT_FUNCTION
from . import fp8, projections, unpad
from .checkpointing import note_no_budget, run_checkpointed
from .plan_run import PlanRun
from .plan_selection import select_plan


def _fetch_parameters(layer: nn.Module, plan: Plan, x: Tensor) -> dict[int, Any] | None:
    """The children's tensors by slot; or None unless all are plain tensors on the device of x.

    They are fetched in each call, because FSDP and others replace them.
    """
    values: dict[int, Any] = {}
    for path, projection, slots in plan.sources:
        module = layer
        for name in path:
            module = children_of(module)[name]
        tensors = (
            norm.weight_and_bias(module) if projection is None else projections.tensors_of(module, projection)
        )
        values.update(zip(slots, tensors))
    device = x.device
    return (
        values
        if all(t is None or (is_plain_tensor(t) and t.device == device) for t in values.values())
        else None
    )


def _is_decoding_step(x: Tensor) -> bool:
    """Whether this call generates one token.

    The first pass of a reentrant checkpoint has no gradients either. It must run the plan, so as to draw the
    same random numbers as its second pass.
    """
    return not torch.is_grad_enabled() and x.dim() == 3 and x.shape[1] == 1 and not in_autograd_function()


def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Replaces a layer's own `forward`."""
    batch = kwargs.pop(unpad.KEYWORD, None)
    if not args and "hidden_states" in kwargs:
        # The hidden states must come first, since they get slot 0.
        kwargs = {"hidden_states": kwargs["hidden_states"], **kwargs}
    x: Any = args[0] if args else next(iter(kwargs.values()), None)
    found: LayerPlan | str
    if not is_plain_tensor(x) or x.dim() == 0 or not x.is_floating_point():
        activity.note(layer, "fusions", found := "its input is not a plain tensor of floating-point numbers")
    elif _is_decoding_step(x):
        activity.note(layer, "fusions", found := "it decodes a single token, where a plan saves nothing")
    else:
        signature, arguments = flatten_call(args, kwargs)
        compiling = torch.compiler.is_compiling()
        found = untraced(fp8.select_compiled_plan if compiling else select_plan, layer, signature, compiling)
        if not isinstance(found, str):
            values = _fetch_parameters(layer, found.plan, x)
            if values is not None:
                values.update(enumerate(arguments))
                plan_run = PlanRun(layer, found.plan, values, signature[AUTOCAST_FIELD])
                return _run_plan(plan_run, found.checkpointed, batch, arguments, args)
            activity.note(
                layer, "fusions", found := "its parameters are not plain tensors on its input's device"
            )
    # No plan: `found` says why, and the layer's own code runs.
    if batch is not None:
        unpad.note_no_plan(batch, layer, found)
    note_no_budget(layer, "it does not run by a plan")
    fp8.note_no_plan(layer)
    return type(layer).forward(layer, *args, **kwargs)


def _run_plan(
    plan_run: PlanRun,
    checkpointed: bool,
    batch: unpad.Batch | None,
    arguments: list[Any],
    args: tuple[Any, ...],
) -> Any:
    """`arguments` are the call's tensors and objects, as flattened; `args` are its positional arguments."""
    layer, packed = plan_run.layer, None
    if batch is not None:
        packed = unpad.packed_call(batch, layer, plan_run.plan, plan_run.values, arguments, plan_run.autocast)
    if packed is not None:
        plan_run = PlanRun(layer, packed.plan, packed.values, plan_run.autocast, packed.graphs)
    if not torch.compiler.is_compiling():
        plan_run = fp8.convert(plan_run)
    if checkpointed:
        positional = len(flatten_call(args, {})[1]) if args else 0
        result = run_checkpointed(
            plan_run, getattr(layer, CHECKPOINT_FUNCTION), positional, arguments[0].shape[:-1]
        )
    else:
        note_no_budget(layer, "gradient checkpointing is off")
        result = plan_run.seeded().run()
    return result if packed is None else packed.unpack_result(result)
