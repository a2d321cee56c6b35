"""A layer as a short list: segments of our stages, and between them the calls that are someone else's."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Union

import torch
from torch import nn

from . import segment
from .calls import Call, Ref
from .checkpoint import Checkpoint
from .projection import Projection, new_seed
from .recompute import recomputed
from .segment import Segment, segment_of
from .stages import Add, Normalize, Project, Rotate, Split, Stage, Values

Step = Union[Stage, Call]


class Source(NamedTuple):
    """A child whose tensors the stages read: a projection, or else a norm with its weight and bias."""

    path: tuple[str, ...]
    projection: Projection | None
    slots: tuple[int, ...]


class _Item(NamedTuple):
    work: Segment | Call
    dead: tuple[int, ...]  # the slots that nothing reads after it
    recomputes: Rotate | None  # a stage whose outputs the calls after this segment need not keep


@dataclass(frozen=True)
class Plan:
    """The layer's arguments have the first slots. It depends on widths and settings, not on the tokens."""

    items: tuple[_Item, ...]
    sources: tuple[Source, ...]
    seed: int | None  # the slot of the adapters' seed, if one has dropout
    result: Ref
    steps: tuple[Step, ...]  # as they were traced
    variants: dict[Any, Any] = field(default_factory=dict, compare=False)  # what others have made of those

    @property
    def only_segment(self) -> Segment | None:
        """If the layer calls no one else's code, it is a pure function of tensors."""
        work = self.items[0].work
        return work if len(self.items) == 1 and isinstance(work, Segment) else None

    def seeded(self, values: Values) -> Values:
        """With a new seed, if an adapter has dropout."""
        return values if self.seed is None else {**values, self.seed: new_seed(values[0].device)}

    def run(
        self,
        layer: nn.Module,
        values: Values,
        autocast: torch.dtype | None,
        checkpoint: Checkpoint | None = None,
    ) -> Any:
        values, hooks = dict(values), None if checkpoint is None else checkpoint.hooks()
        for work, dead, recomputes in self.items:
            if isinstance(work, Segment):
                segment.run(work, values, autocast, checkpoint)
                if checkpoint is None:
                    hooks = None if recomputes is None else _without_keeping(recomputes, values)
            elif hooks is None:
                work.run(layer, values)
            else:
                with hooks:
                    work.run(layer, values)
            for slot in dead:
                del values[slot]
        return self.result.get(layer, values)


def _without_keeping(stage: Rotate, values: Values) -> Any:
    rotated = [values[y] for y in stage.ys]
    return recomputed(rotated, lambda node: segment.rotated_again(node, stage))


def _merged(first: Stage, second: Stage) -> Stage | None:
    """One stage for two, in the place of the first."""
    replace = dataclasses.replace
    if isinstance(first, Project) and isinstance(second, Project) and first.x == second.x:
        seed = second.seed if first.seed is None else first.seed
        members = first.ys + second.ys, first.projections + second.projections, first.tensors + second.tensors
        return Project(first.x, *members, seed)
    if isinstance(first, Split) and isinstance(second, Split) and first.x == second.x:
        parts = tuple(sorted(first.parts + second.parts))
        apart = all(a.stop <= b.start for a, b in zip(parts, parts[1:]))
        return replace(first, parts=parts) if apart else None
    if isinstance(first, Add) and isinstance(second, Normalize) and (second.x, second.add) == (first.y, None):
        return replace(second, add=first)
    return None


def _fused(stages: list[Stage], readers: Counter[int]) -> list[Stage]:
    fused: list[Stage] = []
    for stage in stages:
        for i, earlier in enumerate(fused):
            if merged := _merged(earlier, stage):
                fused[i] = merged
                break
        else:
            fused.append(stage)

    def sole_source(slot: int) -> Any:
        """The stage that computes nothing but that slot, for a single reader."""
        return next((s for s in fused if s.outputs == (slot,)), None) if readers[slot] == 1 else None

    for stage in list(fused):
        sources, new = [], stage
        if isinstance(stage, Add):  # one that no norm has taken goes into the GEMM before it
            for own, residual in ((stage.b, stage.a), (stage.a, stage.b)):
                if isinstance(source := sole_source(own), Project) and source.residual is None:
                    sources, new = [source], dataclasses.replace(source, ys=(stage.y,), residual=residual)
                    break
        elif isinstance(stage, Rotate):
            norms = [sole_source(stage.q), sole_source(stage.k)]
            if all(isinstance(norm, Normalize) for norm in norms):
                sources, new = norms, dataclasses.replace(stage, norms=tuple(norms))
        fused = [new if s is stage else s for s in fused if s not in sources]
    return fused


def plan_of(steps: Sequence[Step], sources: Sequence[Source], seed: int | None, result: Ref) -> Plan:
    """Fuse what can be fused, and cut the steps into segments at the calls."""
    readers = Counter([*(slot for step in steps for slot in step.inputs), *result.slots()])
    groups: list[Any] = []
    for step in steps:
        if isinstance(step, Stage) and groups and isinstance(groups[-1], list):
            groups[-1].append(step)
        else:
            groups.append([step] if isinstance(step, Stage) else step)

    items, later = [], set(result.slots())
    for group in reversed(groups):
        work, rotation = group, None
        if isinstance(group, list):
            stages = tuple(_fused(group, readers))
            made = [slot for stage in stages for slot in stage.outputs]
            normed = dict.fromkeys(s.x for s in stages if isinstance(s, Normalize) and s.x not in made)
            work = segment_of(
                stages, tuple(s for s in made if s in later), tuple(s for s in normed if s in later)
            )
            rotation = next(
                (s for s in stages if isinstance(s, Rotate) and s.norms and later.issuperset(s.ys)), None
            )
        items.append(_Item(work, tuple(sorted({*work.inputs, *work.outputs} - later)), rotation))
        later.update(work.inputs)
    return Plan(tuple(reversed(items)), tuple(sources), seed, result, tuple(steps))
