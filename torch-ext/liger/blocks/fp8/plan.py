"""Rewrites a layer's plan so that some of its projections run in FP8."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from ..plan import Plan
from ..segment import Segment, segment_of
from ..stages import GatedActivation, Normalize, Project, Stage
from .stages import Fp8Gate, Fp8Normalize, Fp8Project

S = TypeVar("S", bound=Stage)

#: The slots of the weights' FP8 copies count down from here, below the negative slots of a packed plan.
_COPY_SLOTS = -2000


class ProjectionSite(NamedTuple):
    """A group of projections that share an input. They run in FP8 together or not at all."""

    stage: Project
    paths: tuple[tuple[str, ...], ...]  # of their modules in the layer
    weights: tuple[int, ...]  # the slots of their weights
    copies: tuple[int, ...]  # the slots that are reserved for the four tensors of their `WeightCopies`


def _site_of(stage: Project, plan: Plan) -> ProjectionSite:
    paths, weights = {source.slots[0]: source.path for source in plan.sources}, stage.weights
    first = _COPY_SLOTS - 4 * weights[0]
    return ProjectionSite(
        stage, tuple(paths[slot] for slot in weights), weights, tuple(range(first, first + 4))
    )


def sites_of(plan: Plan) -> tuple[ProjectionSite, ...]:
    """One for each `Project` stage of the plan, in order."""
    if ProjectionSite not in plan.variants:
        segments = [item.work for item in plan.items if isinstance(item.work, Segment)]
        stages = [stage for segment in segments for stage in segment.stages if isinstance(stage, Project)]
        plan.variants[ProjectionSite] = tuple(_site_of(stage, plan) for stage in stages)
    return plan.variants[ProjectionSite]


def _as_subclass(subclass: type[S], stage: Any, **new_fields: Any) -> S:
    return subclass(*(getattr(stage, field.name) for field in dataclasses.fields(stage)), **new_fields)


def _rewrite_segment(segment: Segment, replacements: Mapping[Stage, Fp8Project]) -> Segment:
    """Replaces projections, and makes the norms and activations next to them write their FP8 operands."""
    projects = [replacements[stage] for stage in segment.stages if stage in replacements]
    readers = Counter([*(slot for stage in segment.stages for slot in stage.inputs), *segment.outputs])

    def consumer_of(y: int) -> Fp8Project | None:
        """The FP8 projection that is the only reader of `y`."""
        return next((project for project in projects if project.x == y and readers[y] == 1), None)

    def producer_of(*candidates: tuple[int, ...]) -> Fp8Project | None:
        """The FP8 projection whose outputs are exactly one of `candidates`, and have one reader each."""
        matching = (project for project in projects if project.ys in candidates and project.residual is None)
        return next((project for project in matching if all(readers[y] == 1 for y in project.ys)), None)

    def rewrite(stage: Stage) -> Stage:
        subclass: type[Stage]
        if isinstance(stage, Normalize):
            subclass, producer = Fp8Normalize, producer_of(*((slot,) for slot in stage.activations))
        elif isinstance(stage, GatedActivation):
            subclass, producer = Fp8Gate, producer_of(stage.inputs)
        else:
            return replacements.get(stage, stage)
        consumer = consumer_of(stage.y)
        if consumer is None and producer is None:
            return stage
        return _as_subclass(subclass, stage, consumer=consumer, producer=producer)

    return segment_of(tuple(map(rewrite, segment.stages)), segment.outputs, segment.passed_on)


def with_fp8(plan: Plan, uses_copies: tuple[bool | None, ...]) -> Plan:
    """The plan's FP8 variant. `uses_copies` has an entry for each of `sites_of(plan)`.

    True runs that site in FP8 on cached copies of its weights, False casts the weights in each pass, and None
    leaves the site as it is.
    """
    if (ProjectionSite, uses_copies) not in plan.variants:
        replacements: dict[Stage, Fp8Project] = {
            site.stage: _as_subclass(Fp8Project, site.stage, copies=site.copies if has_copies else ())
            for site, has_copies in zip(sites_of(plan), uses_copies)
            if has_copies is not None
        }
        items = [
            item._replace(work=_rewrite_segment(item.work, replacements))
            if isinstance(item.work, Segment)
            else item
            for item in plan.items
        ]
        plan.variants[ProjectionSite, uses_copies] = dataclasses.replace(
            plan, items=tuple(items), variants={}
        )
    return plan.variants[ProjectionSite, uses_copies]
