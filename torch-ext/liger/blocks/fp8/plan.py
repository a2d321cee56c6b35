"""Makes of a layer's plan one with some of its projections in FP8."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..plan import Plan
from ..segment import Segment, segment_of
from ..stages import Gate, Normalize, Project, Stage
from .stages import Fp8Gate, Fp8Normalize, Fp8Project

#: The slots of the copies count down from here, past those of a packed plan.
_COPIES = -2000


class Site(NamedTuple):
    """The projections of one input."""

    stage: Project
    paths: tuple[tuple[str, ...], ...]  # of their modules in the layer
    weights: tuple[int, ...]  # the slots of their weights
    copies: tuple[int, ...]  # and those for the four tensors of `Copies`


def _site(stage: Project, plan: Plan) -> Site:
    paths, weights = {source.slots[0]: source.path for source in plan.sources}, stage.weights
    first = _COPIES - 4 * weights[0]
    return Site(stage, tuple(paths[slot] for slot in weights), weights, tuple(range(first, first + 4)))


def sites_of(plan: Plan) -> tuple[Site, ...]:
    if Site not in plan.variants:
        segments = [item.work for item in plan.items if isinstance(item.work, Segment)]
        stages = [stage for segment in segments for stage in segment.stages if isinstance(stage, Project)]
        plan.variants[Site] = tuple(_site(stage, plan) for stage in stages)
    return plan.variants[Site]


def _as(kind: Any, stage: Any, **more: Any) -> Any:
    return kind(*(getattr(stage, field.name) for field in dataclasses.fields(stage)), **more)


def _segment(segment: Segment, projects: Mapping[Stage, Fp8Project]) -> Segment:
    own = [projects[stage] for stage in segment.stages if stage in projects]
    readers = Counter([*(slot for stage in segment.stages for slot in stage.inputs), *segment.outputs])

    def reader_of(y: int) -> Fp8Project | None:
        return next((project for project in own if project.x == y and readers[y] == 1), None)

    def source_of(*choices: tuple[int, ...]) -> Fp8Project | None:
        fitting = (project for project in own if project.ys in choices and project.residual is None)
        return next((project for project in fitting if all(readers[y] == 1 for y in project.ys)), None)

    def rewritten(stage: Stage) -> Stage:
        if isinstance(stage, Normalize):
            slots = (stage.x,) if stage.add is None else stage.add.inputs
            kind, source = Fp8Normalize, source_of(*((slot,) for slot in slots))
        elif isinstance(stage, Gate):
            kind, source = Fp8Gate, source_of(stage.inputs)  # type: ignore[assignment]
        else:
            return projects.get(stage, stage)
        reader = reader_of(stage.y)
        return _as(kind, stage, reader=reader, source=source) if reader or source else stage

    return segment_of(tuple(map(rewritten, segment.stages)), segment.outputs, segment.passed_on)


def with_fp8(plan: Plan, copied: tuple[bool | None, ...]) -> Plan:
    """`copied` says for each site whether its weights come as copies, and is None if it stays as it is."""
    if (Site, copied) not in plan.variants:
        projects: dict[Stage, Fp8Project] = {
            site.stage: _as(Fp8Project, site.stage, copies=site.copies if has_copies else ())
            for site, has_copies in zip(sites_of(plan), copied)
            if has_copies is not None
        }
        items = [
            item._replace(work=_segment(item.work, projects)) if isinstance(item.work, Segment) else item
            for item in plan.items
        ]
        plan.variants[Site, copied] = dataclasses.replace(plan, items=tuple(items), variants={})
    return plan.variants[Site, copied]
