"""A plan is a layer's `forward` as a short list: segments of our stages, with calls of other code between.

`recognition/` traces the layer into steps. `plan_of` fuses and groups those, and `Plan.run` executes them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Union

import torch
from torch import nn

from . import segment
from .calls import Call, Ref
from .checkpoint import Checkpoint
from .fusion import fuse
from .projection import Projection, new_seed
from .recompute import recomputing_hooks
from .segment import Segment, segment_of
from .stages import Normalize, Rotate, Stage, Values

Step = Union[Stage, Call]


class ParameterSource(NamedTuple):
    """A child module whose parameters the stages read. Each call of the layer fetches them into `slots`."""

    path: tuple[str, ...]  # of the child, in the layer
    projection: Projection | None  # None for a norm, whose slots are its weight and its bias
    slots: tuple[int, ...]


class PlanItem(NamedTuple):
    work: Segment | Call
    dead_slots: tuple[int, ...]  # nothing reads them after this item
    rotation: Rotate | None  # a stage of this segment whose outputs later calls recompute instead of saving


@dataclass(frozen=True)
class Plan:
    """It depends on the layer's widths and settings, but not on the number of tokens, and holds no tensor.

    The layer's arguments have the first slots, and slot 0 is the hidden states.
    """

    items: tuple[PlanItem, ...]
    sources: tuple[ParameterSource, ...]
    seed: int | None  # the slot of the dropout seed, if an adapter has dropout
    result: Ref  # what the layer returns
    steps: tuple[Step, ...]  # as they were traced, before fusion
    #: A cache for whatever others derive from this plan, such as its variants for packed tokens and for FP8.
    variants: dict[Any, Any] = field(default_factory=dict, compare=False)

    @property
    def only_segment(self) -> Segment | None:
        """The plan's segment, if it has nothing else. Such a layer is a pure function of tensors."""
        work = self.items[0].work
        return work if len(self.items) == 1 and isinstance(work, Segment) else None

    def seeded(self, values: Values) -> Values:
        """`values` with a new dropout seed, if the plan needs one."""
        return values if self.seed is None else {**values, self.seed: new_seed(values[0].device)}

    def run(
        self,
        layer: nn.Module,
        values: Values,
        autocast: torch.dtype | None,
        checkpoint: Checkpoint | None = None,
    ) -> Any:
        """Returns the layer's result. `values` has its arguments, its parameters and the seed."""
        # Calls run under these saved-tensor hooks.
        values, hooks = dict(values), None if checkpoint is None else checkpoint.hooks()
        for work, dead_slots, rotation in self.items:
            if isinstance(work, Segment):
                segment.run(work, values, autocast, checkpoint)
                if checkpoint is None:
                    hooks = None if rotation is None else _hooks_that_recompute(rotation, values)
            elif hooks is None:
                work.run(layer, values)
            else:
                with hooks:
                    work.run(layer, values)
            for slot in dead_slots:
                del values[slot]
        return self.result.get(layer, values)


def _hooks_that_recompute(stage: Rotate, values: Values) -> torch.autograd.graph.saved_tensors_hooks | None:
    """Keeps attention from saving the rotated q and k. The segment has saved the inputs of their norms."""
    rotated = [values[y] for y in stage.ys]
    return recomputing_hooks(rotated, lambda node: segment.recompute_rotation(node, stage))


def _segment_item(stages: tuple[Stage, ...], read_later: set[int]) -> tuple[Segment, Rotate | None]:
    """The segment of these fused stages, and its `PlanItem.rotation`."""
    written = [slot for stage in stages for slot in stage.outputs]
    normed_inputs = dict.fromkeys(s.x for s in stages if isinstance(s, Normalize) and s.x not in written)
    outputs = tuple(slot for slot in written if slot in read_later)
    passed_on = tuple(slot for slot in normed_inputs if slot in read_later)
    rotations = (s for s in stages if isinstance(s, Rotate) and s.norms and read_later.issuperset(s.ys))
    return segment_of(stages, outputs, passed_on), next(rotations, None)


def plan_of(steps: Sequence[Step], sources: Sequence[ParameterSource], seed: int | None, result: Ref) -> Plan:
    """Cuts the traced steps into segments at the calls, and fuses the stages within each segment."""
    reader_counts = Counter([*(slot for step in steps for slot in step.inputs), *result.slots()])
    groups: list[list[Stage] | Call] = []
    for step in steps:
        if isinstance(step, Stage) and groups and isinstance(groups[-1], list):
            groups[-1].append(step)
        else:
            groups.append([step] if isinstance(step, Stage) else step)

    items, read_later = [], set(result.slots())
    for group in reversed(groups):
        work: Segment | Call
        if isinstance(group, list):
            work, rotation = _segment_item(fuse(group, reader_counts), read_later)
        else:
            work, rotation = group, None
        items.append(PlanItem(work, tuple(sorted({*work.inputs, *work.outputs} - read_later)), rotation))
        read_later.update(work.inputs)
    return Plan(tuple(reversed(items)), tuple(sources), seed, result, tuple(steps))
