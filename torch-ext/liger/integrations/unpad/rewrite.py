"""Makes of a layer's plan one for packed tokens.

Stages and elementwise calls work on each token by itself, and stay as they are. Attention becomes a stage if
its mask allows. Otherwise it gets its padding back as zeros, as does any child that is given a mask, so that
the model's own mask and back end decide what a token sees.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...blocks.calls import AttentionCall, Call, Constant, Item, Member, Method, Ref, Several, Slot
from ...blocks.plan import Plan, Step, plan_of
from ...blocks.stages import Attend, Values
from ..transformers_private import collected_lists
from . import probes
from .rehearsal import Obstructed, Rehearsal

#: The slots that a packed plan has besides the plan's own. A layer's argument also lies unpacked at `~slot`.
BATCH, PACKING, BOUNDS, LONGEST = range(-1004, -1000)


@dataclass(frozen=True)
class _AroundCall(Call):
    tokens: tuple[int, ...] = ()  # the slots that it reads and that have an entry for each token

    def _check_child(self, layer: nn.Module, values: Values, given: Values, packed: bool) -> None:
        """A child that fails spoils the decoder's call, which is then repeated with its padding."""

        def run(xs: Sequence[Tensor]) -> Tensor:
            Call.run(self, layer, trial := {**given, **dict(zip(self.tokens, xs))})
            return trial[self.tensors[0]]

        child, xs = self.function.get(layer, values), [given[slot] for slot in self.tokens]
        if reason := probes.why_padding_matters(child, packed, run, xs, values[PACKING]):
            values[BATCH].object(f"its {name_of(self)} {reason}")
            if isinstance(values[BATCH], Rehearsal):
                raise Obstructed


@dataclass(frozen=True)
class PackedChild(_AroundCall):
    """What transformers collects inside it, such as a router's logits, gets its padded shape back."""

    @property
    def inputs(self) -> tuple[int, ...]:
        return (*super().inputs, BATCH, PACKING)

    def run(self, layer: nn.Module, values: Values) -> None:
        self._check_child(layer, values, values, packed=True)
        packing, lists = values[PACKING], [(found, len(found)) for found in collected_lists()]
        super().run(layer, values)
        for found, start in lists:
            for i, entry in enumerate(found[start:], start):
                shape = getattr(entry, "shape", ())
                if shape[:2] == (1, packing.tokens):
                    found[i] = packing.unpack(entry)
                elif shape[:1] == (packing.tokens,):
                    found[i] = packing.unpack(entry[None]).flatten(0, 1)
                else:
                    values[BATCH].object(f"its {name_of(self)} has an output that is not one for each token")


@dataclass(frozen=True)
class PaddedCall(_AroundCall):
    arguments: tuple[int, ...] = ()  # the layer's own that it reads

    @property
    def inputs(self) -> tuple[int, ...]:
        return (*(~slot if slot in self.arguments else slot for slot in super().inputs), BATCH, PACKING)

    def run(self, layer: nn.Module, values: Values) -> None:
        packing, is_child = values[PACKING], isinstance(self.function, Member)
        given = {**values, **{slot: values[~slot] for slot in self.arguments}}
        for slot in self.tokens:  # attention has the heads first
            x = values[slot]
            given[slot] = packing.unpack(x) if is_child else packing.unpack(x.transpose(1, 2)).transpose(1, 2)
        if is_child:
            self._check_child(layer, values, given, packed=False)
        super().run(layer, given)
        values[self.result] = given[self.result]
        for slot in self.tensors:
            y = given[slot]
            values[slot] = packing.pack(y if y.shape[:2] == packing.shape else y.reshape(*packing.shape, -1))


def name_of(call: Call) -> str:
    return ".".join(call.function.path)  # type: ignore[attr-defined]


class PackedPlan(NamedTuple):
    plan: Plan
    tables: tuple[int, ...]  # the layer's other arguments that have to be packed
    children: tuple[PackedChild | PaddedCall, ...]
    results: tuple[bool, ...] | None  # of a tuple, which items are packed; None for the hidden states alone
    unused: tuple[int, ...]  # the results of the attention calls that have become stages


class CausalAttention(NamedTuple):
    """The layer's one call of attention, if that could be a stage."""

    call: AttentionCall
    mask: Ref
    scale: float | None


def causal_attention(plan: Plan) -> CausalAttention | None:
    if "attention" not in plan.variants:
        plan.variants["attention"] = _causal_attention(plan)
    return plan.variants["attention"]


def _causal_attention(plan: Plan) -> CausalAttention | None:
    """By the arguments that transformers' function for SDPA reads."""
    calls = [step for step in plan.steps if isinstance(step, AttentionCall)]
    if len(calls) != 1 or calls[0].head_size is None or len(calls[0].args) > 5:
        return None
    given = dict(calls[0].kwargs)
    scale = given.get("scaling", Constant(None))
    plain = {"dropout": (0,), "position_bias": (None,), "softcap": (None,), "is_causal": (None, True)}
    if not isinstance(scale, Constant) or any(type(ref) is not Slot for ref in calls[0].args[1:4]):
        return None
    if any(name in given and given[name] not in [*map(Constant, allowed)] for name, allowed in plain.items()):
        return None
    mask = calls[0].args[4] if len(calls[0].args) == 5 else given.get("attention_mask", Constant(None))
    return CausalAttention(calls[0], mask, scale.value)


def packed_plan(plan: Plan, count: int, attends: bool, window: int | None) -> PackedPlan | str:
    """`count` is that of the layer's arguments. `attends` makes a stage of its `causal_attention`."""
    if (attends, window) not in plan.variants:
        plan.variants[attends, window] = _packed_plan(plan, count, attends, window)
    return plan.variants[attends, window]


def _around(kind: Any, call: Call, **more: Any) -> Any:
    return kind(*(getattr(call, field.name) for field in dataclasses.fields(Call)), **more)


def _packed_plan(plan: Plan, count: int, attends: bool, window: int | None) -> PackedPlan | str:
    attention = causal_attention(plan) if attends else None
    tokens, tables, unused = {0}, {}, []
    packed_results: set[int] = set()
    steps: list[Step] = []
    remaining = iter(plan.steps)
    for step in remaining:
        read = dict.fromkeys(step.inputs)
        arguments = tuple(slot for slot in read if 0 < slot < count)
        of_tokens = tuple(slot for slot in read if slot in tokens)
        if not packed_results.isdisjoint(read):
            return "it passes on a further result of a child"
        if isinstance(step, Call) and isinstance(step.function, Method):
            return "it fills a cache"
        if attention is not None and step is attention.call:
            q, k, v = (ref.slots()[0] for ref in attention.call.args[1:4])
            rows = next(remaining).outputs[1]
            step = Attend(q, k, v, BOUNDS, LONGEST, rows, attention.scale, window)
            unused.append(attention.call.result)
        elif isinstance(step, AttentionCall):
            if of_tokens != Several(step.args[1:4]).slots():
                return "its attention takes more of each token than queries, keys and values"
            step = _around(PaddedCall, step, tokens=of_tokens, arguments=arguments)
        elif isinstance(step, Call) and isinstance(step.function, Member):
            if arguments or any("mask" in name for name, _ in step.kwargs):
                step = _around(PaddedCall, step, tokens=of_tokens, arguments=arguments)
            else:
                step = _around(PackedChild, step, tokens=of_tokens)
                packed_results.add(step.result)
            if not of_tokens:
                return f"its {name_of(step)} is not given the hidden states"
        else:
            tables.update(dict.fromkeys(arguments))
        tokens.update(step.tensors if isinstance(step, Call) else step.outputs)
        steps.append(step)

    items = plan.result.items if type(plan.result) is Several else (plan.result,)
    packed = tuple(type(item) is Slot and item.slot in tokens for item in items)
    for item, is_packed in zip(items, packed):
        is_padded = isinstance(item, Item) and item.slot not in packed_results
        if not (is_packed or is_padded or isinstance(item, Constant)) or not packed[0]:
            return "it returns more than the hidden states"
    return PackedPlan(
        plan_of(steps, plan.sources, plan.seed, plan.result),
        tuple(tables),
        tuple(
            s for s in steps if isinstance(s, (PackedChild, PaddedCall)) and isinstance(s.function, Member)
        ),
        packed if type(plan.result) is Several else None,
        tuple(unused),
    )
