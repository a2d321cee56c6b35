"""The fusion rules: which stages of a segment become one stage, and so fewer kernels.

| These stages | Become |
|---|---|
| projections of one input | one `Project`, a group |
| slices of one tensor that do not overlap | one `Split` |
| a sum, and a norm of that sum | a `Normalize` with `add` |
| a projection, and a sum that no norm has taken | a `Project` with a `residual` |
| the norms of q and of k, and their rotation | a `Rotate` with `norms` |
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from .stages import Add, Normalize, Project, Rotate, Split, Stage


def fuse(stages: Sequence[Stage], reader_counts: Mapping[int, int]) -> tuple[Stage, ...]:
    """`reader_counts` says for each slot how often the whole layer reads it."""
    fused: list[Stage] = []
    for stage in stages:
        for i, earlier in enumerate(fused):
            if merged := _merge(earlier, stage):
                fused[i] = merged
                break
        else:
            fused.append(stage)
    return _absorb_producers(fused, reader_counts)


def _merge(first: Stage, second: Stage) -> Stage | None:
    """One stage that does the work of both and runs in the place of the first, or None."""
    if isinstance(first, Project) and isinstance(second, Project) and first.x == second.x:
        seed = second.seed if first.seed is None else first.seed
        ys, tensors = first.ys + second.ys, first.tensors + second.tensors
        return Project(first.x, ys, first.projections + second.projections, tensors, seed)
    if isinstance(first, Split) and isinstance(second, Split) and first.x == second.x:
        parts = tuple(sorted(first.parts + second.parts))
        disjoint = all(a.stop <= b.start for a, b in zip(parts, parts[1:]))
        return replace(first, parts=parts) if disjoint else None
    if isinstance(first, Add) and isinstance(second, Normalize) and (second.x, second.add) == (first.y, None):
        return replace(second, add=first)
    return None


def _absorb_producers(stages: list[Stage], reader_counts: Mapping[int, int]) -> tuple[Stage, ...]:
    """Folds a stage into the only stage that reads its output. The result runs in the reader's place."""

    def exclusive_producer(slot: int) -> Any:
        """The stage whose only output is `slot`, if that has only one reader."""
        return next((s for s in stages if s.outputs == (slot,)), None) if reader_counts[slot] == 1 else None

    for stage in list(stages):
        absorbed, fused = [], stage
        if isinstance(stage, Add):
            for term, residual in ((stage.b, stage.a), (stage.a, stage.b)):
                if isinstance(producer := exclusive_producer(term), Project) and producer.residual is None:
                    absorbed, fused = [producer], replace(producer, ys=(stage.y,), residual=residual)
                    break
        elif isinstance(stage, Rotate):
            norms = [exclusive_producer(stage.q), exclusive_producer(stage.k)]
            if all(isinstance(norm, Normalize) for norm in norms):
                absorbed, fused = norms, replace(stage, norms=tuple(norms))
        stages = [fused if s is stage else s for s in stages if s not in absorbed]
    return tuple(stages)
