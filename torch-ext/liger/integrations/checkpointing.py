"""Runs a plan under gradient checkpointing. If that is transformers' own, the plan recomputes itself."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..blocks import segment
from ..blocks.budget import Budget, Keep, Lease, bytes_of
from ..blocks.checkpoint import Checkpoint, generators_of
from ..blocks.plan import Plan
from ..blocks.stages import Attend, Values
from ..core import activity
from ..core.graphs import Graphs
from ..core.torch_private import saving_is_hooked

ACTIVATION_BYTES = "activation_bytes"
SHARE = "_liger_share"


class Share(NamedTuple):
    """A layer's claim on its model's budget."""

    budget: Budget
    layers_left: int  # itself included


class Work(NamedTuple):
    """A plan with all that one call of it needs."""

    layer: nn.Module
    plan: Plan
    values: Values
    autocast: torch.dtype | None
    graphs: Graphs | None = None

    def seeded(self) -> Work:
        return self._replace(values=self.plan.seeded(self.values))

    def run(self, keeper: Lease | Keep | None = None) -> Any:
        """Only a plan that is a single segment takes a `keeper`."""
        if (only := self.plan.only_segment) is None:
            return self.plan.run(self.layer, self.values, self.autocast)
        values = dict(self.values)
        segment.run(only, values, self.autocast, keeper, self.graphs)
        return self.plan.result.get(self.layer, values)


def _generators_to_restore(function: Any, x: Tensor) -> list[torch.Generator] | None:
    """None unless this is transformers' stock checkpointing."""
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


def note_no_budget(layer: nn.Module, reason: str) -> None:
    if SHARE in vars(layer):
        activity.note(layer, ACTIVATION_BYTES, reason)


def _lease(work: Work, share: Share, sizes: dict[Keep, int], padded_tokens: int) -> Lease:
    budget, x = share.budget, work.values[0]
    lease = budget.lease(x, sizes, share.layers_left, padded_tokens)
    if lease.keep != Keep.INPUT:
        reason = None
    elif budget.limit is None and not x.is_cuda:
        reason = '"auto" needs a CUDA device'
    elif not budget.optimizer_has_state:
        reason = "it keeps only its input until the optimizer has its state"
    else:
        reason = "the budget holds only its input"
    activity.record(work.layer, ACTIVATION_BYTES, reason)
    return lease


def _levels(only: segment.Segment, values: Values) -> tuple[Keep, ...]:
    """A byte of attention's result takes longer to recompute than one of a GEMM's only in long sequences."""
    lengths = [values[stage.longest].shape[1] for stage in only.stages if isinstance(stage, Attend)]
    return (Keep.ATTENTION, Keep.ALL) if lengths and 2 * lengths[0] > values[0].shape[-1] else (Keep.ALL,)


def _recomputing_itself(work: Work, generators: list[torch.Generator], padded_tokens: int) -> Any:
    share, only, values = vars(work.layer).get(SHARE), work.plan.only_segment, work.values
    if only is not None:
        if share is None:
            return work.run(Keep.INPUT)
        sizes = {
            keep: segment.kept_bytes(only, values, work.autocast, keep) for keep in _levels(only, values)
        }
        return work.run(_lease(work, share, sizes, padded_tokens))

    layer, plan, autocast = work.layer, work.plan, work.autocast
    others = {slot: value for slot, value in values.items() if slot != 0}  # the input may be offloaded

    def run(x: Tensor, checkpoint: Checkpoint) -> Any:
        return plan.run(layer, {**others, 0: x}, autocast, checkpoint)

    checkpoint = Checkpoint(run, values[0], generators, collects=share is not None)
    result = run(values[0], checkpoint)
    if share is not None:
        nbytes = bytes_of(checkpoint.collected(), besides=(*values.values(), *layer.parameters()))
        checkpoint.settle(_lease(work, share, {Keep.ALL: nbytes}, padded_tokens))
    return result


def run_checkpointed(work: Work, function: Any, positional: int, padded: torch.Size) -> Any:
    """`function` is the layer's checkpoint. The first slots hold the layer's `positional` arguments."""
    generators = _generators_to_restore(function, work.values[0])
    if generators is not None:
        return _recomputing_itself(work.seeded(), generators, padded.numel())
    note_no_budget(work.layer, "its checkpointing is reentrant, offloaded, compiled or someone else's")
    others = work._replace(
        values={slot: value for slot, value in work.values.items() if slot >= positional or slot < 0}
    )

    def run(layer: nn.Module, *given: Any) -> Any:
        return others._replace(values={**others.values, **dict(enumerate(given))}).seeded().run()

    # Some functions look for the layer where transformers has it: in the `partial` that they are given.
    return function(functools.partial(run, work.layer), *(work.values[slot] for slot in range(positional)))
