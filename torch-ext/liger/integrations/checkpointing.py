"""Runs a plan under activation (gradient) checkpointing.

Under transformers' stock non-reentrant checkpointing, the plan does the recomputation itself. It can then
stop before its last GEMM, and save more if `activation_bytes` allows. Any other checkpoint function is called
as it is, around the plan.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..blocks import segment
from ..blocks.budget import Budget, Keep, Lease, bytes_of
from ..blocks.checkpoint import Checkpoint, generators_of
from ..blocks.stages import Attend, Values
from ..core import activity
from ..core.torch_private import has_saved_tensors_hooks
from .plan_run import PlanRun

ACTIVATION_BYTES = "activation_bytes"
#: The attribute that holds a layer's `BudgetShare`, if `apply` was given `activation_bytes`.
SHARE = "_liger_share"


class BudgetShare(NamedTuple):
    """A layer's claim on its model's activation budget."""

    budget: Budget
    layers_left: int  # the number of layers from this one to the last


def _generators_to_restore(function: Callable[..., Any], x: Tensor) -> list[torch.Generator] | None:
    """The generators whose state a recomputation must restore; None unless `function` is the stock one."""
    if torch.compiler.is_compiling() or type(function) is not functools.partial or has_saved_tensors_hooks():
        return None
    options: dict[str, Any] = {"preserve_rng_state": True, **function.keywords}
    reentrant, preserves_rng = options.pop("use_reentrant", True), options.pop("preserve_rng_state")
    if function.func is not torch.utils.checkpoint.checkpoint or function.args or reentrant or options:
        return None
    return generators_of(x.device) if preserves_rng else []


def note_no_budget(layer: nn.Module, reason: str) -> None:
    """Tell the report why `activation_bytes` has no effect on this layer, if that is set."""
    if SHARE in vars(layer):
        activity.note(layer, ACTIVATION_BYTES, reason)


def _lease(plan_run: PlanRun, share: BudgetShare, sizes: dict[Keep, int], padded_tokens: int) -> Lease:
    """Ask the budget how much the layer may save, given each level's bytes, and tell the report."""
    budget, x = share.budget, plan_run.values[0]
    lease = budget.lease(x, sizes, share.layers_left, padded_tokens)
    if lease.keep != Keep.INPUT:
        reason = None
    elif budget.limit is None and not x.is_cuda:
        reason = '"auto" needs a CUDA device'
    elif not budget.optimizer_has_state:
        reason = "it keeps only its input until the optimizer has its state"
    else:
        reason = "the budget holds only its input"
    activity.record(plan_run.layer, ACTIVATION_BYTES, reason)
    return lease


def _keep_levels(sole_segment: segment.Segment, values: Values) -> tuple[Keep, ...]:
    """The levels that the budget may choose from, besides saving only the input.

    Saving attention's result alone pays only in long sequences. Only there does a byte of it take longer to
    recompute than a byte of a GEMM's.
    """
    lengths = [values[stage.longest].shape[1] for stage in sole_segment.stages if isinstance(stage, Attend)]
    return (Keep.ATTENTION, Keep.ALL) if lengths and 2 * lengths[0] > values[0].shape[-1] else (Keep.ALL,)


def _run_with_own_recomputation(
    plan_run: PlanRun, generators: list[torch.Generator], padded_tokens: int
) -> Any:
    share, sole_segment, values = vars(plan_run.layer).get(SHARE), plan_run.plan.only_segment, plan_run.values
    if sole_segment is not None:  # one autograd function, which recomputes in its own backward
        if share is None:
            return plan_run.run(Keep.INPUT)
        sizes = {
            keep: segment.kept_bytes(sole_segment, values, plan_run.autocast, keep)
            for keep in _keep_levels(sole_segment, values)
        }
        return plan_run.run(_lease(plan_run, share, sizes, padded_tokens))

    # The plan calls foreign code, whose saved tensors a `Checkpoint` has to intercept.
    layer, plan, autocast = plan_run.layer, plan_run.plan, plan_run.autocast
    others = {slot: value for slot, value in values.items() if slot != 0}  # so the input can be offloaded

    def run(x: Tensor, checkpoint: Checkpoint) -> Any:
        return plan.run(layer, {**others, 0: x}, autocast, checkpoint)

    checkpoint = Checkpoint(run, values[0], generators, collects=share is not None)
    result = run(values[0], checkpoint)
    if share is not None:
        nbytes = bytes_of(checkpoint.collected(), besides=(*values.values(), *layer.parameters()))
        checkpoint.apply_lease(_lease(plan_run, share, {Keep.ALL: nbytes}, padded_tokens))
    return result


def run_checkpointed(
    plan_run: PlanRun, function: Callable[..., Any], positional: int, padded_shape: torch.Size
) -> Any:
    """Run the plan under `function`, the layer's checkpoint function.

    The first `positional` slots hold the layer's positional arguments. `padded_shape` is that of the tokens
    before any unpadding.
    """
    generators = _generators_to_restore(function, plan_run.values[0])
    if generators is not None:
        return _run_with_own_recomputation(plan_run.seeded(), generators, padded_shape.numel())
    note_no_budget(plan_run.layer, "its checkpointing is reentrant, offloaded, compiled or someone else's")
    # The checkpoint function must be given the positional arguments. Negative slots are those of `unpad`.
    others = plan_run._replace(
        values={slot: value for slot, value in plan_run.values.items() if slot >= positional or slot < 0}
    )

    def run(layer: nn.Module, *given: Any) -> Any:
        return others._replace(values={**others.values, **dict(enumerate(given))}).seeded().run()

    # Some checkpoint functions expect the layer as the first argument of a `partial`, as transformers has it.
    return function(
        functools.partial(run, plan_run.layer), *(plan_run.values[slot] for slot in range(positional))
    )
