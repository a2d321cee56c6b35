"""The layer's side: packs its arguments, or tells the batch why it cannot."""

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
from ...core.torch_private import in_backward, saving_is_hooked
from ...ops.attention import op as attention
from ..transformers_private import has_other_hooks, is_stock_sdpa, only_idle_output_hooks
from . import probes, rehearsal, rewrite
from .batch import Batch
from .rewrite import PackedChild, PackedPlan


class PackedCall(NamedTuple):
    plan: Plan
    values: Values
    graphs: Graphs | None
    finish: Callable[[Any], Any]  # makes the layer's result of the plan's


def _obstacle(batch: Batch, layer: nn.Module, packed: PackedPlan | str, leaves: list[Any]) -> str | None:
    """All that can be told without running a child."""
    if isinstance(packed, str):
        return packed
    x = leaves[0]
    if x.dim() != 3 or (batch.real is not None and batch.real.shape != x.shape[:2]):
        return "its input does not have the shape of the attention mask"
    for table in (leaves[slot] for slot in packed.tables):
        if not isinstance(table, Tensor) or table.dim() != 3 or table.shape[:2] not in _shapes_of(x):
            return "it computes with an argument that does not have one row for each token"
    for call in packed.children:
        child = call.function.get(layer, {})
        if any(map(has_other_hooks, child.modules())):
            return f"its {rewrite.name_of(call)} has a hook, which expects the padded batch"
        before = batch.real is not None and has_padding_before_tokens(batch.real)
        verdicts, kind = (
            probes.verdicts_of(child),
            probes.kind_of_call(child, type(call) is PackedChild, before),
        )
        if reason := verdicts.removeprefix("it ") if isinstance(verdicts, str) else verdicts.found.get(kind):
            return f"its {rewrite.name_of(call)} {reason}"
    return None


def _shapes_of(x: Tensor) -> tuple[Any, ...]:
    return x.shape[:2], (1, x.shape[1])


def _causal_mask(layer: nn.Module, plan: Plan, values: Values, autocast: torch.dtype | None) -> list[Any]:
    """The mask, which may be None, if variable-length attention can take the place of the layer's own."""
    found, x = rewrite.causal_attention(plan), values[0]
    if found is None or not is_stock_sdpa(found.call.function.get(layer, values)):
        return []
    if not attention.serves(x.device, autocast or x.dtype, found.call.head_size):  # type: ignore[arg-type]
        return []
    if not set(found.mask.slots()) <= values.keys():  # the layer computes it
        return []
    mask = found.mask.get(layer, values)
    is_causal = getattr(found.call.args[0].get(layer, values), "is_causal", True)
    return [mask] if isinstance(mask, Tensor) or (mask is None and is_causal) else []


def _finish(batch: Batch, layer: nn.Module, packed: PackedPlan, packing: Packing, result: Any) -> Any:
    items = (result,) if packed.results is None else result
    padded = [packing.unpack(item) if flag else item for item, flag in zip(items, packed.results or (True,))]
    # An engine's hook waits for the gradient of the result that it has seen.
    watched = batch.shows_layers or (has_hooks(layer) and not only_idle_output_hooks(layer))
    if not (watched or saving_is_hooked() or in_backward()):
        batch.hand_over(padded[0], items[0])
    return padded[0] if packed.results is None else tuple(padded)


def _packed_values(
    batch: Batch, packing: Packing, packed: PackedPlan, values: Values, leaves: list[Any]
) -> Values:
    given = {**values, rewrite.BATCH: batch, rewrite.PACKING: packing}
    given.update({~slot: leaf for slot, leaf in enumerate(leaves) if slot})
    given.update({slot: batch.table(packing, leaves[slot]) for slot in packed.tables})
    given[0] = batch.hidden_states(packing, leaves[0])
    return given


def _rehearse(
    batch: Batch, layer: nn.Module, packed: Any, values: Values, leaves: list[Any],
    autocast: torch.dtype | None,
) -> None:  # fmt: skip
    if packed.children and batch.obstacle is None and not in_backward():
        x, plan = leaves[0], packed.plan
        with rehearsal.trial(x.device):
            given = _packed_values(batch, batch.packing(x, plan), packed, values, leaves)
            plan.run(layer, plan.seeded(given), autocast)


def packed_call(
    batch: Batch, layer: nn.Module, plan: Plan | str, values: Values, leaves: list[Any],
    autocast: torch.dtype | None,
) -> PackedCall | None:  # fmt: skip
    """None if the layer is to run on the batch as it is. `plan` may be the reason that it has none."""
    batch.seen.add(layer)
    has_padding = batch.real is not None
    base = plan if isinstance(plan, str) else rewrite.packed_plan(plan, len(leaves), False, None)
    if (reason := _obstacle(batch, layer, base, leaves)) is not None and has_padding:
        batch.object(reason)
    if isinstance(batch, rehearsal.Rehearsal) and reason is None:
        _rehearse(batch, layer, base, values, leaves, autocast)
    if reason is not None or batch.dry or batch.obstacle is not None or isinstance(plan, str):
        return None

    x, masks = leaves[0], _causal_mask(layer, plan, values, autocast)
    if not has_padding:  # packing pays only if it spares a mask, or makes the layer fit for a graph
        is_pure = bool(masks) and not isinstance(
            pure := rewrite.packed_plan(plan, len(leaves), True, None), str
        )
        spares_mask = is_pure and masks[0] is not None and batch.switches.unpad is not False
        if not (batch.wants_graphs(x, plan) and is_pure and pure.plan.only_segment) and not spares_mask:  # type: ignore[union-attr]
            return None
    packing = batch.packing(x, plan)
    sequences = batch.sequences(packing, masks[0], x.device) if masks else None
    if sequences is None and not has_padding:
        return None
    packed: Any = (
        base if sequences is None else rewrite.packed_plan(plan, len(leaves), True, sequences.window)
    )
    if isinstance(packed, str):
        packed, sequences = base, None

    given = _packed_values(batch, packing, packed, values, leaves)
    if sequences is not None:
        given.update({rewrite.BOUNDS: sequences.bounds, rewrite.LONGEST: sequences.longest})
        given.update(dict.fromkeys(packed.unused, (None, None)))
        batch.skipped_mask |= masks[0] is not None
    batch.packed = True
    graphs = batch.graphs(packing, x.device) if packed.plan.only_segment else None
    return PackedCall(packed.plan, given, graphs, functools.partial(_finish, batch, layer, packed, packing))
