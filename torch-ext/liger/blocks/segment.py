"""Runs a list of stages as one autograd function, which keeps only what their backward reads."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.autograd import distinct, first_derivative_only
from ..core.bound import bound
from ..core.tensors import Maybe
from .checkpoint import Checkpoint
from .stages import Pass, Project, Regenerating, Rotate, Stage, Values


@dataclass(frozen=True, eq=False)
class Segment:
    """Made by `segment_of`, so that the layers of a model share one, and with it its bound launches."""

    stages: tuple[Stage, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    passed_on: tuple[int, ...]  # inputs that are outputs too, so that their later gradient comes through here
    saves: bool  # whether a stage's backward reads any slot


@functools.lru_cache(1024)
def segment_of(
    stages: tuple[Stage, ...], outputs: tuple[int, ...], passed_on: tuple[int, ...] = ()
) -> Segment:
    made = {slot for stage in stages for slot in stage.outputs}
    inputs = dict.fromkeys(slot for stage in stages for slot in stage.inputs if slot not in made)
    return Segment(stages, tuple(inputs), outputs, passed_on, any(stage.saves() for stage in stages))


class _Settings(NamedTuple):
    segment: Segment
    needs: tuple[bool, ...]  # for each input, whether it needs a gradient
    autocast: torch.dtype | None
    gives_outputs: bool = True
    gives_saved: bool = True


class _Schedule(NamedTuple):
    tracked: frozenset[int]
    outputs: tuple[int, ...]
    saved: tuple[int, ...]
    regenerated: frozenset[int]


def _schedule(s: _Settings) -> _Schedule:
    tracked = {slot for slot, needed in zip(s.segment.inputs, s.needs) if needed}
    outputs = (*s.segment.outputs, *(slot for slot in s.segment.passed_on if slot in tracked))
    saved: list[int] = []
    regenerated, producers = set(), {}
    for stage in s.segment.stages:
        if isinstance(stage, Regenerating):
            producers[stage.y] = stage
        if any(slot in tracked for slot in stage.inputs):
            tracked.update(stage.outputs)
            saved += stage.saves()
            if isinstance(stage, Project) and stage.reads_input(Pass(s.autocast, tracked, ())):
                saved += producers[stage.x].saves() if stage.x in producers else [stage.x]
                regenerated.add(stage.x)
    unique = tuple(dict.fromkeys(saved))
    return _Schedule(
        frozenset(tracked), outputs, unique, frozenset(s for s in regenerated if s not in unique)
    )


def _forward(s: _Settings, tensors: Sequence[Maybe]) -> list[Maybe]:
    """The outputs; then the saved slots, and what each stage keeps, with a None after each stage's."""
    schedule, stages = _schedule(s), s.segment.stages
    returned = (*(schedule.outputs if s.gives_outputs else ()), *(schedule.saved if s.gives_saved else ()))
    values: Values = dict(zip(s.segment.inputs, tensors))
    kept: list[Maybe] = []
    for i, stage in enumerate(stages):
        wanted = {*returned, *(slot for later in stages[i + 1 :] for slot in later.inputs)}
        own = stage.forward(values, Pass(s.autocast, schedule.tracked, wanted))
        if s.gives_saved:
            kept += [*own, None] if stage.outputs[0] in schedule.tracked else [None]
        values = {slot: value for slot, value in values.items() if slot in wanted}
    # A view, or an input, could not be changed in place once it has left an autograd function.
    outputs = [values[slot].detach() for slot in schedule.outputs] if s.gives_outputs else []
    return [*outputs, *([values[slot] for slot in schedule.saved] if s.gives_saved else []), *kept]


def _backward(s: _Settings, tensors: Sequence[Maybe]) -> list[Maybe]:
    """Takes the outputs' gradients and then what forward has saved. Gives the inputs' gradients."""
    schedule = _schedule(s)
    count, saved = len(schedule.outputs), len(schedule.saved)
    grads = {
        slot: g for slot, g in zip(schedule.outputs, tensors) if g is not None and slot in schedule.tracked
    }
    values: Values = dict(zip(schedule.saved, tensors[count:]))
    kept: list[list[Tensor]] = [[]]
    for tensor in tensors[count + saved :]:
        if tensor is None:
            kept.append([])
        else:
            kept[-1].append(tensor)

    waiting: dict[int, Any] = {}
    for stage, own in reversed(list(zip(s.segment.stages, kept))):
        if any(slot in grads for slot in stage.outputs):
            rest = stage.backward(values, grads, own, Pass(s.autocast, schedule.tracked, tuple(waiting)))
            if rest is not None and isinstance(stage, Project) and stage.x in schedule.regenerated:
                waiting[stage.x] = [*waiting.get(stage.x, []), rest]
            elif rest is not None:
                rest()
            rest = None  # it holds the stage's incoming gradients
        if isinstance(stage, Regenerating) and stage.y in waiting:
            if stage.y not in values:
                values[stage.y] = stage.again(values)
            for rest in waiting.pop(stage.y):
                rest()
            rest = values[stage.y] = None
    return [grads.get(slot) for slot in s.segment.inputs]


def _output_count(s: _Settings) -> int:
    segment = s.segment
    return len(segment.outputs) + sum(s.needs[segment.inputs.index(slot)] for slot in segment.passed_on)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, s: _Settings, checkpoint: Checkpoint | None, *tensors: Maybe) -> Any:
        saves = checkpoint is None or checkpoint.recomputing
        results, count = (
            bound(_forward, s if saves else s._replace(gives_saved=False), tensors),
            _output_count(s),
        )
        if checkpoint is None:
            ctx.save_for_backward(*results[count:])
        else:
            ctx.save_for_backward(checkpoint.ticket_for(results[count:]))
        ctx.settings, ctx.checkpointed = s, checkpoint is not None
        if not torch.compiler.is_compiling():  # the compiler always sends zeros
            ctx.set_materialize_grads(False)
        return tuple(results[:count])

    @staticmethod
    def backward(ctx: Any, *incoming: Maybe) -> Any:
        first_derivative_only("a fused layer or MLP")
        saved = Checkpoint.redeem(ctx.saved_tensors[0]) if ctx.checkpointed else ctx.saved_tensors
        return None, None, *bound(_backward, ctx.settings, (*incoming, *saved))


def run(
    segment: Segment, values: Values, autocast: torch.dtype | None, checkpoint: Checkpoint | None = None
) -> None:
    """Put the segment's outputs into `values`."""
    tensors = [values[slot] for slot in segment.inputs]
    checkpoint = checkpoint if segment.saves else None  # so that a recomputation can end before a last add
    tracks = torch.is_grad_enabled()
    s = _Settings(segment, tuple([tracks and t is not None and t.requires_grad for t in tensors]), autocast)
    if not any(s.needs):
        with torch.no_grad():
            values.update(zip(segment.outputs, bound(_forward, s._replace(gives_saved=False), tensors)))
    elif (
        checkpoint is not None and checkpoint.is_last()
    ):  # nothing reads the outputs, so their GEMM is skipped
        with torch.no_grad():
            checkpoint.ticket_for(bound(_forward, s._replace(gives_outputs=False), tensors))
    else:
        passed_on = [slot for slot in segment.passed_on if values[slot].requires_grad]
        values.update(
            zip((*segment.outputs, *passed_on), _Function.apply(s, checkpoint, *distinct(*tensors)))
        )


def rotated_again(node: Any, stage: Rotate) -> list[Tensor]:
    """The stage's outputs once more, from what its segment's autograd `node` has saved."""
    s = node.settings
    schedule = _schedule(s)
    values = dict(zip(schedule.saved, node.saved_tensors))
    stage.forward(values, Pass(s.autocast, (), stage.ys))
    return [values[y] for y in stage.ys]
