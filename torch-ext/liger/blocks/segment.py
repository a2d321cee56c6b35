"""Runs a list of stages as one autograd function, which keeps only what their backward reads."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import accumulation
from ..core.autograd import distinct, first_derivative_only
from ..core.bound import bound
from ..core.tensors import Maybe
from .budget import Keep, Lease, bytes_of
from .checkpoint import Checkpoint, claim_of, ticket
from .stages import Attend, Pass, Project, Regenerating, Rotate, Stage, Values

#: `bound`, or a model's CUDA graphs.
Launcher = Callable[[Any, Any, Sequence[Maybe]], Any]


@dataclass(frozen=True, eq=False)
class Segment:
    """Made by `segment_of`, so that the layers of a model share one, and with it its bound launches."""

    stages: tuple[Stage, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    passed_on: tuple[int, ...]  # inputs that are outputs too, so that their later gradient comes through here
    saves: bool  # whether a stage's backward reads any slot

    @functools.cached_property
    def weights(self) -> tuple[int, ...]:
        """The slots of its projections' weights."""
        return tuple(slot for stage in self.stages if isinstance(stage, Project) for slot in stage.weights)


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
    keep: Keep = Keep.ALL  # backward computes the rest again
    gives_outputs: bool = True
    gives_saved: bool = True
    accumulated: tuple[int, ...] = ()  # the weights whose gradients backward adds to their `.grad`


class _Schedule(NamedTuple):
    tracked: frozenset[int]
    outputs: tuple[int, ...]
    read: tuple[int, ...]  # the slots that backward reads
    regenerated: frozenset[int]
    saved: tuple[int, ...]  # the slots that forward hands to backward
    rerun: tuple[int, ...]  # the positions of the stages that backward runs first, to get `read`
    keeping: tuple[int, ...]  # and of those whose own tensors forward hands over


def _keeps_own(stage: Stage, keep: Keep) -> bool:
    return keep == Keep.ALL or (keep == Keep.ATTENTION and isinstance(stage, Attend))


def _keeps_outputs(stage: Stage, keep: Keep) -> bool:
    """A rotation that norms has saved its inputs, and is one cheap kernel."""
    return _keeps_own(stage, keep) and not (isinstance(stage, Rotate) and stage.norms)


def _schedule(s: _Settings) -> _Schedule:
    stages = s.segment.stages
    tracked = {slot for slot, needed in zip(s.segment.inputs, s.needs) if needed}
    outputs = (*s.segment.outputs, *(slot for slot in s.segment.passed_on if slot in tracked))
    read: list[int] = []
    regenerated, producers = set(), {}
    for stage in stages:
        if isinstance(stage, Regenerating):
            producers[stage.y] = stage
        if any(slot in tracked for slot in stage.inputs):
            tracked.update(stage.outputs)
            read += stage.saves()
            if isinstance(stage, Project) and stage.reads_input(Pass(s.autocast, tracked, ())):
                read += producers[stage.x].saves() if stage.x in producers else [stage.x]
                regenerated.add(stage.x)

    available = {*s.segment.inputs}
    for stage in stages:
        available.update([y for y in stage.outputs if y in read and _keeps_outputs(stage, s.keep)])
    needed, rerun, keeping = list(read), [], []
    for i, stage in reversed(list(enumerate(stages))):
        has_backward = stage.outputs[0] in tracked
        lacks_output = any(y in needed and y not in available for y in stage.outputs)
        if lacks_output or (has_backward and not _keeps_own(stage, s.keep)):
            rerun.append(i)
            needed += stage.inputs
        elif has_backward:
            keeping.append(i)
    return _Schedule(
        frozenset(tracked),
        outputs,
        tuple(dict.fromkeys(read)),
        frozenset(slot for slot in regenerated if slot not in read),
        tuple(slot for slot in dict.fromkeys(needed) if slot in available),
        tuple(rerun[::-1]),
        tuple(keeping),
    )


def _run_stages(
    s: _Settings, tracked: frozenset[int], positions: Sequence[int], values: Values, returned: Sequence[int],
    keeping: Sequence[int],
) -> dict[int, list[Tensor]]:  # fmt: skip
    """Leaves the `returned` slots in `values`, and gives the own tensors of the stages in `keeping`."""
    stages, kept = s.segment.stages, {}
    for done, i in enumerate(positions, 1):
        wanted = {*returned, *(slot for later in positions[done:] for slot in stages[later].inputs)}
        own = stages[i].forward(values, Pass(s.autocast, tracked, wanted))
        if i in keeping:
            kept[i] = own
        for slot in [slot for slot in values if slot not in wanted]:
            del values[slot]
    return kept


def _forward(s: _Settings, tensors: Sequence[Maybe]) -> list[Maybe]:
    """The outputs; then the saved slots, and what each stage keeps, with a None after each stage's."""
    schedule, positions = _schedule(s), tuple(range(len(s.segment.stages)))
    outputs = schedule.outputs if s.gives_outputs else ()
    saved, keeping = (schedule.saved, schedule.keeping) if s.gives_saved else ((), ())
    values: Values = dict(zip(s.segment.inputs, tensors))
    kept = _run_stages(s, schedule.tracked, positions, values, (*outputs, *saved), keeping)
    # A view, or an input, could not be changed in place once it has left an autograd function.
    results = [values[slot].detach() for slot in outputs] + [values[slot] for slot in saved]
    for i in positions if s.gives_saved else ():
        results += [*kept.get(i, []), None]
    return results


def _restored(
    s: _Settings, schedule: _Schedule, tensors: Sequence[Maybe]
) -> tuple[Values, list[list[Tensor]]]:
    """From what forward has saved, the slots that backward reads and each stage's own tensors."""
    values: Values = dict(zip(schedule.saved, tensors))
    kept: list[list[Tensor]] = [[]]
    for tensor in tensors[len(schedule.saved) :]:
        if tensor is None:
            kept.append([])
        else:
            kept[-1].append(tensor)
    if schedule.rerun:
        kind = next(t for t in tensors if t is not None).device.type
        with torch.autocast(kind, s.autocast, s.autocast is not None):
            again = _run_stages(s, schedule.tracked, schedule.rerun, values, schedule.read, schedule.rerun)
        kept = [again.get(i, own) for i, own in enumerate(kept)]
    return values, kept


def _backward(s: _Settings, tensors: Sequence[Maybe]) -> list[Maybe]:
    """Takes the outputs' gradients, what forward has saved, and the `.grad`s of the `accumulated` weights.

    Gives the other inputs' gradients.
    """
    schedule, stages = _schedule(s), s.segment.stages
    end = len(tensors) - len(s.accumulated)
    totals: Values = dict(zip(s.accumulated, tensors[end:]))
    grads = {
        slot: g for slot, g in zip(schedule.outputs, tensors) if g is not None and slot in schedule.tracked
    }
    values, kept = _restored(s, schedule, tensors[len(schedule.outputs) : end])
    waiting: dict[int, Any] = {}
    for i, stage in reversed(list(enumerate(stages))):
        if any(slot in grads for slot in stage.outputs):
            p = Pass(s.autocast, schedule.tracked, tuple(waiting), totals)
            rest = stage.backward(values, grads, kept[i], p)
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
            rest = None
        live = [slot for earlier in stages[:i] for slot in (*earlier.inputs, *earlier.saves())]
        for slot in [slot for slot in values if slot not in live]:
            del values[slot]
        kept[i] = []
    return [grads.get(slot) for slot in s.segment.inputs]


def _output_count(s: _Settings) -> int:
    segment = s.segment
    return len(segment.outputs) + sum(s.needs[segment.inputs.index(slot)] for slot in segment.passed_on)


def _totals(s: _Settings, nodes: dict[int, Any]) -> dict[int, Tensor]:
    """The `.grad`s that backward may add to, given autograd's node for each slot."""
    totals = {slot: accumulation.total_behind(nodes.get(slot)) for slot in s.segment.weights}
    return {slot: total for slot, total in totals.items() if total is not None}


class _Function(torch.autograd.Function):
    """`keeper` is the checkpoint around the segment, or the lease of one that recomputes itself."""

    @staticmethod
    def forward(
        ctx: Any, s: _Settings, keeper: Checkpoint | Lease | None, launch: Launcher | None, *tensors: Maybe
    ) -> Any:
        saves = not isinstance(keeper, Checkpoint) or keeper.wants_tensors
        results = (launch or bound)(_forward, s if saves else s._replace(gives_saved=False), tensors)
        count = _output_count(s)
        saved = results[count:]
        if isinstance(keeper, Checkpoint):
            saved = [keeper.ticket_for(saved)]
        elif keeper is not None:
            x = tensors[s.segment.inputs.index(0)] if keeper.offloaded else None
            ctx.offloaded = [i for i, t in enumerate(saved) if t is x and t is not None]
            saved = [*(None if t is x else t for t in saved), ticket(keeper)]
        ctx.save_for_backward(*saved)
        ctx.settings, ctx.launch = s, launch
        ctx.checkpointed, ctx.leased = isinstance(keeper, Checkpoint), isinstance(keeper, Lease)
        if not torch.compiler.is_compiling():  # the compiler always sends zeros
            ctx.set_materialize_grads(False)
            ctx.slots = [slot for slot, t in zip(s.segment.inputs, tensors) if t is not None]  # with an edge
        return tuple(results[:count])

    @staticmethod
    def backward(ctx: Any, *incoming: Maybe) -> Any:
        first_derivative_only("a fused layer or MLP")
        saved = ctx.saved_tensors
        if ctx.checkpointed:
            saved = Checkpoint.redeem(saved[0])
        elif ctx.leased:
            *saved, last = saved
            for i in ctx.offloaded:
                saved[i] = claim_of(last).offloaded.fetch()
        s = ctx.settings
        if ctx.launch is None and accumulation.is_allowed():  # a graph would have to copy them in and out
            edges = zip(ctx.slots, ctx.next_functions, strict=True)
            totals = _totals(s, {slot: node for slot, (node, _) in edges})
            s, saved = s._replace(accumulated=tuple(totals)), [*saved, *totals.values()]
        return None, None, None, *(ctx.launch or bound)(_backward, s, (*incoming, *saved))


def _settings(segment: Segment, tensors: Sequence[Maybe], autocast: torch.dtype | None) -> _Settings:
    tracks = torch.is_grad_enabled()
    return _Settings(
        segment, tuple([tracks and t is not None and t.requires_grad for t in tensors]), autocast
    )


def run(
    segment: Segment, values: Values, autocast: torch.dtype | None,
    keeper: Checkpoint | Lease | Keep | None = None, launch: Launcher | None = None,
) -> None:  # fmt: skip
    """Put the segment's outputs into `values`. With a `Keep` or a `Lease` it checkpoints itself."""
    tensors = [values[slot] for slot in segment.inputs]
    keeper = keeper if segment.saves else None  # so that a recomputation can end before a last add
    s = _settings(segment, tensors, autocast)
    if isinstance(keeper, Keep):
        s, keeper = s._replace(keep=keeper), None
    elif isinstance(keeper, Lease):
        s = s._replace(keep=max(keeper.keep, Keep.INPUT))
    if not any(s.needs):
        with torch.no_grad():
            results = (launch or bound)(_forward, s._replace(gives_saved=False), tensors)
        values.update(zip(segment.outputs, results))
    elif isinstance(keeper, Checkpoint) and keeper.is_last():
        with torch.no_grad():  # nothing reads the outputs, so their GEMM is skipped
            keeper.ticket_for(bound(_forward, s._replace(gives_outputs=False), tensors))
    else:
        passed_on = [slot for slot in segment.passed_on if values[slot].requires_grad]
        results = _Function.apply(s, keeper, launch, *distinct(*tensors))
        values.update(zip((*segment.outputs, *passed_on), results))


_kept_bytes: dict[Any, int] = {}


def kept_bytes(segment: Segment, values: Values, autocast: torch.dtype | None, keep: Keep) -> int:
    """What forward would save beyond its inputs. The first layer to ask for a shape runs it to see."""
    tensors = [values[slot] for slot in segment.inputs]
    s = _settings(segment, tensors, autocast)._replace(keep=keep, gives_outputs=False)
    key = s, values[0].shape, values[0].dtype
    if key not in _kept_bytes:
        if len(_kept_bytes) >= 1024:
            _kept_bytes.clear()
        with torch.no_grad():
            _kept_bytes[key] = bytes_of(_forward(s, tensors), besides=tensors)
    return _kept_bytes[key]


def rotated_again(node: Any, stage: Rotate) -> list[Tensor]:
    """The stage's outputs once more, from what its segment's autograd `node` has saved."""
    s = node.settings
    schedule = _schedule(s)
    values = dict(zip(schedule.saved, node.saved_tensors))
    stage.forward(values, Pass(s.autocast, (), stage.ys))
    return [values[y] for y in stage.ys]
