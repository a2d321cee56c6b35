"""A layer's side of unpadding: it packs its arguments, or tells the batch why it cannot."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...blocks.packing import Packing, has_padding_before_tokens
from ...blocks.plan import Plan
from ...blocks.stages import Values
from ...core.graphs import Graphs
from ...core.modules import has_hooks
from ...core.torch_private import has_saved_tensors_hooks, in_backward
from ...ops.attention import op as attention
from ..transformers_private import has_other_hooks, is_stock_sdpa, only_idle_output_hooks
from . import probes, rehearsal, rewrite
from .batch import Batch
from .rewrite import PackedChild, PackedPlan


class PackedCall(NamedTuple):
    plan: Plan
    values: Values
    graphs: Graphs | None
    unpack_result: Callable[[Any], Any]  # unpacks the plan's result into the layer's


def _known_obstacle(batch: Batch, layer: nn.Module, packed: PackedPlan, arguments: list[Any]) -> str | None:
    """Why the layer cannot pack, as far as that is known without running one of its children."""
    x = arguments[0]
    if x.dim() != 3 or (batch.real is not None and batch.real.shape != x.shape[:2]):
        return "its input does not have the shape of the attention mask"
    table_shapes = x.shape[:2], (1, x.shape[1])
    for table in (arguments[slot] for slot in packed.tables):
        if not isinstance(table, Tensor) or table.dim() != 3 or table.shape[:2] not in table_shapes:
            return "it computes with an argument that does not have one row for each token"
    for call in packed.children:
        child = call.function.get(layer, {})
        if any(map(has_other_hooks, child.modules())):
            return f"its {rewrite.name_of(call)} has a hook, which expects the padded batch"
        padding_first = batch.real is not None and has_padding_before_tokens(batch.real)
        if reason := probes.known_reason(child, type(call) is PackedChild, padding_first):
            return f"its {rewrite.name_of(call)} {reason}"
    return None


class _VarlenAttention(NamedTuple):
    """Says that variable-length attention can replace a layer's own, if its mask turns out to be causal."""

    mask: Tensor | None  # None for plain causal attention


def _varlen_attention(
    layer: nn.Module, plan: Plan, values: Values, autocast: torch.dtype | None
) -> _VarlenAttention | None:
    """None unless the layer calls stock SDPA, in a way that our variable-length attention supports."""
    found, x = rewrite.causal_attention(plan), values[0]
    if found is None or not is_stock_sdpa(found.call.function.get(layer, values)):
        return None
    if not attention.serves(x.device, autocast or x.dtype, found.call.head_size):  # type: ignore[arg-type]
        return None
    if not set(found.mask.slots()) <= values.keys():  # the layer computes the mask itself
        return None
    mask = found.mask.get(layer, values)
    is_causal = getattr(found.call.args[0].get(layer, values), "is_causal", True)
    return _VarlenAttention(mask) if isinstance(mask, Tensor) or (mask is None and is_causal) else None


def _has_active_hooks(layer: nn.Module) -> bool:
    return has_hooks(layer) and not only_idle_output_hooks(layer)


def _unpack_result(
    batch: Batch, layer: nn.Module, packed: PackedPlan, packing: Packing, result: Any
) -> Tensor | tuple[Tensor | None, ...]:
    """Unpack the plan's result, and offer its packed form to the next layer."""
    items = (result,) if packed.results is None else result
    padded = [packing.unpack(item) if flag else item for item, flag in zip(items, packed.results or (True,))]
    # A hook of FSDP's or DeepSpeed's waits for the gradient of the padded result, which a handover bypasses.
    watched = batch.returns_hidden_states or _has_active_hooks(layer)
    if not (watched or has_saved_tensors_hooks() or in_backward()):
        batch.hand_over(padded[0], items[0])
    return padded[0] if packed.results is None else tuple(padded)


def _packed_values(
    batch: Batch, packing: Packing, packed: PackedPlan, values: Values, arguments: list[Any]
) -> Values:
    """The slots for the packed plan: the hidden states and the tables packed, and the extra slots."""
    given = {**values, rewrite.BATCH: batch, rewrite.PACKING: packing}
    given.update({~slot: leaf for slot, leaf in enumerate(arguments) if slot})  # unpacked, for padded calls
    given.update({slot: batch.table(packing, arguments[slot]) for slot in packed.tables})
    given[0] = batch.hidden_states(packing, arguments[0])
    return given


def _rehearse(
    batch: Batch, layer: nn.Module, packed: PackedPlan, values: Values, arguments: list[Any],
    autocast: torch.dtype | None,
) -> None:  # fmt: skip
    """Run the packed plan only to probe its children, and discard the result."""
    if packed.children and batch.obstacle is None and not in_backward():
        x, plan = arguments[0], packed.plan
        with rehearsal.without_side_effects(x.device):
            given = _packed_values(batch, batch.packing(x, plan), packed, values, arguments)
            plan.run(layer, plan.seeded(given), autocast)


def _pays_without_padding(
    batch: Batch, plan: Plan, arguments: list[Any], varlen: _VarlenAttention | None
) -> bool:
    """Without padding, packing pays only if it replaces a mask or makes the layer fit for a CUDA graph."""
    wants_graphs = batch.wants_graphs(arguments[0], plan)  # always asked, since that sets the report's reason
    if varlen is None or isinstance(packed := rewrite.packed_plan(plan, len(arguments), True, None), str):
        return False
    replaces_mask = varlen.mask is not None and batch.state.unpad is not False
    return replaces_mask or (wants_graphs and packed.plan.only_segment is not None)


def note_no_plan(batch: Batch, layer: nn.Module, reason: str) -> None:
    """Tell the batch that this layer cannot pack. If there is padding, that is an obstacle."""
    batch.seen.add(layer)
    if batch.real is not None:
        batch.add_obstacle(reason)


def packed_call(
    batch: Batch, layer: nn.Module, plan: Plan, values: Values, arguments: list[Any],
    autocast: torch.dtype | None,
) -> PackedCall | None:  # fmt: skip
    """The layer's call on packed tokens; or None if the layer has to run on the batch as it is."""
    # `packed` starts as the plan whose attention gets its padding back, which works for any mask.
    packed = rewrite.packed_plan(plan, len(arguments), False, None)
    if isinstance(packed, str):
        note_no_plan(batch, layer, packed)
        return None
    if reason := _known_obstacle(batch, layer, packed, arguments):
        note_no_plan(batch, layer, reason)
        return None
    batch.seen.add(layer)
    if isinstance(batch, rehearsal.Rehearsal):
        _rehearse(batch, layer, packed, values, arguments, autocast)
    if batch.dry or batch.obstacle is not None:
        return None

    x, has_padding = arguments[0], batch.real is not None
    varlen = _varlen_attention(layer, plan, values, autocast)
    if not has_padding and not _pays_without_padding(batch, plan, arguments, varlen):
        return None
    packing = batch.packing(x, plan)
    sequences = None if varlen is None else batch.sequences(packing, varlen.mask, x.device)
    if sequences is None and not has_padding:
        return None

    attention_values: Values = {}
    if varlen is not None and sequences is not None:
        with_varlen = rewrite.packed_plan(plan, len(arguments), True, sequences.window)
        if not isinstance(with_varlen, str):
            packed = with_varlen
            attention_values = {rewrite.BOUNDS: sequences.bounds, rewrite.LONGEST: sequences.longest}
            attention_values.update(dict.fromkeys(packed.unused, (None, None)))
            batch.skipped_mask |= varlen.mask is not None
    if _has_active_hooks(layer):
        # A pre-hook may have written to the padded input through `.data`, which no version counter shows,
        # or may have kept that input to get its gradient.
        batch.handover = None
    given = _packed_values(batch, packing, packed, values, arguments)
    given.update(attention_values)
    batch.packed = True
    graphs = batch.graphs(packing, x.device) if packed.plan.only_segment else None
    return PackedCall(
        packed.plan, given, graphs, functools.partial(_unpack_result, batch, layer, packed, packing)
    )
