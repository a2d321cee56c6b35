"""A segment's forward and backward, as pure functions from a flat list of tensors to another.

That is the form that `bound` and CUDA graphs replay, so this Python runs only until a call is recorded. Both
passes drop each tensor after its last use, to keep peak memory low.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...core.autograd import function_output
from ..stages import PassInfo, Project, RecomputableStage, Values
from .schedule import SaveSchedule, SegmentCall, schedule_of


def _run_stages(
    call: SegmentCall, schedule: SaveSchedule, indices: Sequence[int], values: Values,
    result_slots: Sequence[int], extras_of: Sequence[int],
) -> dict[int, list[Tensor]]:  # fmt: skip
    """Runs the forward of the stages at `indices`, and leaves only `result_slots` in `values`.

    Returns the extras of the stages in `extras_of`, by index.
    """
    stages, extras = call.segment.stages, {}
    for done, i in enumerate(indices, 1):
        needed = {*result_slots, *(slot for later in indices[done:] for slot in stages[later].inputs)}
        stage_extras = stages[i].forward(values, PassInfo(call.autocast, schedule.requires_grad, needed))
        if i in extras_of:
            extras[i] = stage_extras
        for slot in [slot for slot in values if slot not in needed]:
            del values[slot]
    return extras


def forward_pass(call: SegmentCall, inputs: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Returns the outputs, followed by the tensors to save.

    Those are the saved slots, and then for each stage its extras and a None that ends them.
    """
    schedule, indices = schedule_of(call), tuple(range(len(call.segment.stages)))
    outputs = schedule.outputs if call.returns_outputs else ()
    saved, extras_of = (schedule.saved, schedule.stages_saving_extras) if call.returns_saved else ((), ())
    values: Values = dict(zip(call.segment.inputs, inputs))
    extras = _run_stages(call, schedule, indices, values, (*outputs, *saved), extras_of)
    results = [function_output(values[slot]) for slot in outputs] + [values[slot] for slot in saved]
    for i in indices if call.returns_saved else ():
        results += [*extras.get(i, []), None]
    return results


def _restore(
    call: SegmentCall, schedule: SaveSchedule, saved: Sequence[Tensor | None]
) -> tuple[Values, list[list[Tensor]]]:
    """The slots that backward reads, and each stage's extras. Recomputes those that forward did not save."""
    values: Values = dict(zip(schedule.saved, saved))
    extras: list[list[Tensor]] = [[]]
    for tensor in saved[len(schedule.saved) :]:
        if tensor is None:
            extras.append([])
        else:
            extras[-1].append(tensor)
    if rerun := schedule.rerun_stages:
        device_type = next(t for t in saved if t is not None).device.type
        with torch.autocast(device_type, call.autocast, call.autocast is not None):
            recomputed = _run_stages(call, schedule, rerun, values, schedule.read_in_backward, rerun)
        extras = [recomputed.get(i, stage_extras) for i, stage_extras in enumerate(extras)]
    return values, extras


def backward_pass(call: SegmentCall, tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Returns each input's gradient, or None. The weights in `call.accumulated` get None.

    `tensors` are the outputs' gradients, the tensors that forward saved, and the `.grad` of those weights.
    """
    schedule, stages = schedule_of(call), call.segment.stages
    saved_end = len(tensors) - len(call.accumulated)
    grad_buffers: Values = dict(zip(call.accumulated, tensors[saved_end:]))
    grads = {
        slot: gradient
        for slot, gradient in zip(schedule.outputs, tensors)
        if gradient is not None and slot in schedule.requires_grad
    }
    values, extras = _restore(call, schedule, tensors[len(schedule.outputs) : saved_end])
    waiting: dict[int, list[Callable[[], None]]] = {}  # deferred work, by the slot that has to be recomputed
    for i, stage in reversed(list(enumerate(stages))):
        if any(slot in grads for slot in stage.outputs):
            info = PassInfo(call.autocast, schedule.requires_grad, tuple(waiting), grad_buffers)
            deferred = stage.backward(values, grads, extras[i], info)
            if deferred is not None and isinstance(stage, Project) and stage.x in schedule.recomputed_late:
                waiting[stage.x] = [*waiting.get(stage.x, []), deferred]
            elif deferred is not None:
                deferred()
            deferred = None  # frees the gradients that the closure holds
        if isinstance(stage, RecomputableStage) and stage.y in waiting:
            if stage.y not in values:
                values[stage.y] = stage.recompute(values)
            for deferred in waiting.pop(stage.y):
                deferred()
            deferred = None
        live = [slot for earlier in stages[:i] for slot in (*earlier.inputs, *earlier.saved_slots())]
        for slot in [slot for slot in values if slot not in live]:
            del values[slot]
        extras[i] = []
    return [grads.get(slot) for slot in call.segment.inputs]
