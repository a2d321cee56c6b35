"""Connects a segment to autograd. Unlike `passes.py`, this Python runs in every call of every layer."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Optional

import torch
from torch import Tensor

from ...core import accumulation
from ...core.autograd import first_derivative_only, function_inputs
from ...core.bound import bound
from ..budget import Keep, Lease, bytes_of
from ..checkpoint import Checkpoint, payload_of, placeholder_for
from ..stages import PassInfo, Rotate, Values
from .passes import backward_pass, forward_pass
from .schedule import Segment, SegmentCall, schedule_of

#: Runs a pass in place of `bound`: a model's `Graphs`.
PassRunner = Callable[[Any, Any, Sequence[Optional[Tensor]]], Any]


def _output_count(call: SegmentCall) -> int:
    """The length of `SaveSchedule.outputs`, without the CPU overhead of making the schedule."""
    segment = call.segment
    count = len(segment.outputs)
    for slot in segment.passed_on:
        count += 1 if call.needs[segment.inputs.index(slot)] else 0
    return count


def _grad_buffers(call: SegmentCall, next_functions: Sequence[tuple[Any, int]]) -> dict[int, Tensor]:
    """By slot, the `.grad` of each weight whose dW the GEMM may add in place."""
    # Autograd has an edge for each input that is a tensor, and none for a None.
    slots = [slot for slot, needed in zip(call.segment.inputs, call.needs) if needed is not None]
    nodes = {slot: node for slot, (node, _) in zip(slots, next_functions, strict=True)}
    buffers = {slot: accumulation.grad_buffer_of(nodes.get(slot)) for slot in call.segment.weights}
    return {slot: buffer for slot, buffer in buffers.items() if buffer is not None}


class _SegmentFunction(torch.autograd.Function):
    """Who holds the saved tensors depends on `keeper`.

    With None, autograd does. With a `Checkpoint`, autograd saves only a placeholder. With a `Lease`, autograd
    saves them, except for an offloaded input, and also a placeholder that keeps the lease alive.
    """

    @staticmethod
    def forward(
        ctx: Any, call: SegmentCall, keeper: Checkpoint | Lease | None, runner: PassRunner | None,
        *inputs: Tensor | None,
    ) -> tuple[Tensor | None, ...]:  # fmt: skip
        saves = not isinstance(keeper, Checkpoint) or keeper.wants_tensors
        this_pass = call if saves else call._replace(returns_saved=False)
        results = (runner or bound)(forward_pass, this_pass, inputs)
        count = _output_count(call)
        saved = results[count:]
        if isinstance(keeper, Checkpoint):
            saved = [keeper.pack_segment(saved)]
        elif keeper is not None:
            x = inputs[call.segment.inputs.index(0)] if keeper.offloaded else None  # the layer's input
            ctx.offloaded_positions = [i for i, t in enumerate(saved) if t is x and t is not None]
            saved = [*(None if t is x else t for t in saved), placeholder_for(keeper)]
        ctx.save_for_backward(*saved)
        ctx.call, ctx.runner = call, runner
        ctx.checkpointed, ctx.leased = isinstance(keeper, Checkpoint), isinstance(keeper, Lease)
        if not torch.compiler.is_compiling():  # compiled code always gets zeros for unused outputs
            ctx.set_materialize_grads(False)
        return tuple(results[:count])

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        first_derivative_only("a fused layer or MLP")
        saved = ctx.saved_tensors
        if ctx.checkpointed:
            saved = Checkpoint.unpack_segment(saved[0])
        elif ctx.leased:
            *saved, placeholder = saved
            for i in ctx.offloaded_positions:
                saved[i] = payload_of(placeholder).offloaded.fetch()
        call = ctx.call
        if ctx.runner is None and accumulation.is_allowed():  # a graph would copy each `.grad` in and out
            buffers = _grad_buffers(call, ctx.next_functions)
            call, saved = call._replace(accumulated=tuple(buffers)), [*saved, *buffers.values()]
        return None, None, None, *(ctx.runner or bound)(backward_pass, call, (*output_grads, *saved))


def _call_of(segment: Segment, inputs: Sequence[Tensor | None], autocast: torch.dtype | None) -> SegmentCall:
    grad_enabled = torch.is_grad_enabled()
    needs = tuple([None if t is None else grad_enabled and t.requires_grad for t in inputs])
    return SegmentCall(segment, needs, autocast)


def run(
    segment: Segment, values: Values, autocast: torch.dtype | None,
    keeper: Checkpoint | Lease | Keep | None = None, runner: PassRunner | None = None,
) -> None:  # fmt: skip
    """Runs the segment on its inputs in `values`, and writes its outputs there.

    `keeper` selects gradient checkpointing. A `Checkpoint` is that of the layer around the segment. With a
    `Keep`, or a `Lease` that has one, the segment saves only that much and recomputes the rest by itself.
    """
    inputs = [values[slot] for slot in segment.inputs]
    # A segment that saves nothing stays out of a checkpoint, whose recomputation can then end before it.
    keeper = keeper if segment.saves_tensors else None
    call = _call_of(segment, inputs, autocast)
    if isinstance(keeper, Keep):
        call, keeper = call._replace(keep=keeper), None
    elif isinstance(keeper, Lease):
        call = call._replace(keep=max(keeper.keep, Keep.INPUT))
    if not any(call.needs):
        with torch.no_grad():
            results = (runner or bound)(forward_pass, call._replace(returns_saved=False), inputs)
        values.update(zip(segment.outputs, results))
    elif isinstance(keeper, Checkpoint) and keeper.next_is_last():
        with torch.no_grad():  # the recomputation ends here, so skip the GEMM that makes only the outputs
            keeper.pack_segment(bound(forward_pass, call._replace(returns_outputs=False), inputs))
    else:
        passed_on = [slot for slot in segment.passed_on if values[slot].requires_grad]
        results = _SegmentFunction.apply(call, keeper, runner, *function_inputs(*inputs))
        values.update(zip((*segment.outputs, *passed_on), results))


_kept_bytes: dict[Hashable, int] = {}


def kept_bytes(segment: Segment, values: Values, autocast: torch.dtype | None, keep: Keep) -> int:
    """The bytes that forward would save besides its inputs. It measures them with one run for each shape."""
    inputs = [values[slot] for slot in segment.inputs]
    call = _call_of(segment, inputs, autocast)._replace(keep=keep, returns_outputs=False)
    key = call, values[0].shape, values[0].dtype
    if key not in _kept_bytes:
        if len(_kept_bytes) >= 1024:
            _kept_bytes.clear()
        with torch.no_grad():
            _kept_bytes[key] = bytes_of(forward_pass(call, inputs), besides=inputs)
    return _kept_bytes[key]


def recompute_rotation(node: Any, stage: Rotate) -> list[Tensor]:
    """Recomputes the stage's outputs from the tensors that its segment's autograd `node` has saved."""
    call = node.call
    values = dict(zip(schedule_of(call).saved, node.saved_tensors))
    stage.forward(values, PassInfo(call.autocast, (), stage.ys))
    return [values[y] for y in stage.ys]
