"""Defines a segment, and works out what one call of it saves for backward and what backward recomputes."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..budget import Keep
from ..stages import Attend, PassInfo, Project, RecomputableStage, Rotate, Stage


@dataclass(frozen=True, eq=False)
class Segment:
    """Make one with `segment_of`, so that a model's layers share it, and with it its bound launches.

    `passed_on` are inputs that later steps of the plan read too, such as the residual stream. The segment
    returns them as further outputs. Their later gradient then arrives in its backward, where the norm's
    kernel adds it in, instead of autograd in a pass of its own.
    """

    stages: tuple[Stage, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    passed_on: tuple[int, ...]
    saves_tensors: bool  # whether the backward of any stage reads a slot

    @functools.cached_property
    def weights(self) -> tuple[int, ...]:
        """The slots of its projections' weights."""
        return tuple(slot for stage in self.stages if isinstance(stage, Project) for slot in stage.weights)


@functools.lru_cache(1024)
def segment_of(
    stages: tuple[Stage, ...], outputs: tuple[int, ...], passed_on: tuple[int, ...] = ()
) -> Segment:
    """Its inputs are the slots that a stage reads and none writes. Equal arguments give the same object."""
    written = {slot for stage in stages for slot in stage.outputs}
    inputs = dict.fromkeys(slot for stage in stages for slot in stage.inputs if slot not in written)
    return Segment(stages, tuple(inputs), outputs, passed_on, any(stage.saved_slots() for stage in stages))


class SegmentCall(NamedTuple):
    """All about one call of a segment except its tensors: the `settings` of its bound launches."""

    segment: Segment
    needs: tuple[bool | None, ...]  # for each input, whether it needs a gradient; None if the input is None
    autocast: torch.dtype | None
    keep: Keep = Keep.ALL  # what forward saves; backward recomputes the rest
    returns_outputs: bool = True
    returns_saved: bool = True
    accumulated: tuple[int, ...] = ()  # the slots of the weights whose dW backward adds to their `.grad`


class SaveSchedule(NamedTuple):
    """What forward hands to backward. Stages are given by their index, and tensors by their slot."""

    requires_grad: frozenset[int]
    outputs: tuple[int, ...]  # of the autograd function: the segment's, then those passed on with a gradient
    read_in_backward: tuple[int, ...]
    saved: tuple[int, ...]  # by forward
    rerun_stages: tuple[int, ...]  # backward starts by running their forward, to get from `saved` to the rest
    stages_saving_extras: tuple[int, ...]
    recomputed_late: frozenset[int]  # inputs of projections that a `RecomputableStage`'s backward recomputes


def _saves_extras(stage: Stage, keep: Keep) -> bool:
    return keep == Keep.ALL or (keep == Keep.ATTENTION and isinstance(stage, Attend))


def _may_save_outputs(stage: Stage, keep: Keep) -> bool:
    """A rotation with norms never does: it saves its inputs anyway, and is one cheap kernel to run again."""
    return _saves_extras(stage, keep) and not (isinstance(stage, Rotate) and stage.norms)


def schedule_of(call: SegmentCall) -> SaveSchedule:
    segment, stages = call.segment, call.segment.stages
    requires_grad = {slot for slot, needed in zip(segment.inputs, call.needs) if needed}
    outputs = (*segment.outputs, *(slot for slot in segment.passed_on if slot in requires_grad))

    # From the first stage on: which slots need a gradient, and which slots backward reads.
    read: list[int] = []
    projected, recomputable = set(), {}
    for stage in stages:
        if isinstance(stage, RecomputableStage):
            recomputable[stage.y] = stage
        if any(slot in requires_grad for slot in stage.inputs):
            requires_grad.update(stage.outputs)
            read += stage.saved_slots()
            info = PassInfo(call.autocast, requires_grad, ())
            if isinstance(stage, Project) and stage.backward_reads_input(info):
                read += recomputable[stage.x].saved_slots() if stage.x in recomputable else [stage.x]
                projected.add(stage.x)

    # From the last stage back: a stage is rerun if backward needs something of it that `keep` does not allow
    # forward to save. Backward then needs that stage's inputs too.
    savable = {*segment.inputs}
    for stage in stages:
        savable.update([y for y in stage.outputs if y in read and _may_save_outputs(stage, call.keep)])
    needed, rerun, saving_extras = list(read), [], []
    for i, stage in reversed(list(enumerate(stages))):
        has_backward = stage.outputs[0] in requires_grad
        lacks_output = any(y in needed and y not in savable for y in stage.outputs)
        if lacks_output or (has_backward and not _saves_extras(stage, call.keep)):
            rerun.append(i)
            needed += stage.inputs
        elif has_backward:
            saving_extras.append(i)
    return SaveSchedule(
        requires_grad=frozenset(requires_grad),
        outputs=outputs,
        read_in_backward=tuple(dict.fromkeys(read)),
        saved=tuple(slot for slot in dict.fromkeys(needed) if slot in savable),
        rerun_stages=tuple(rerun[::-1]),
        stages_saving_extras=tuple(saving_extras),
        recomputed_late=frozenset(slot for slot in projected if slot not in read),
    )
