"""Rewrites a layer's plan for packed tokens.

Stages and elementwise calls work on each token by itself, and stay as they are. Attention becomes a
variable-length stage if its mask allows. Otherwise it gets its padding back as zeros, as does any child that
is given a mask, so that the model's own mask and back end decide what a token sees.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...blocks.calls import (
    AttentionCall,
    Call,
    Constant,
    LayerAttribute,
    Method,
    Ref,
    ResultItem,
    Slot,
    TupleRef,
)
from ...blocks.plan import Plan, Step, plan_of
from ...blocks.stages import Attend, Values
from ..transformers_private import collected_lists
from . import probes
from .rehearsal import Obstructed, Rehearsal

#: A packed plan's extra slots: the `Batch`, its `Packing`, and the two inputs of variable-length attention.
#: It also finds each argument of the layer, not packed, at the negative slot `~slot`.
BATCH, PACKING, BOUNDS, LONGEST = range(-1004, -1000)


@dataclass(frozen=True)
class _TokenCall(Call):
    """A call in a packed plan that is given per-token tensors."""

    tokens: tuple[int, ...] = ()  # its input slots that hold one row for each token

    def _check_child(self, layer: nn.Module, values: Values, given: Values, packed: bool) -> None:
        """Probe the child. A failure is an obstacle, on which the decoder reruns with its padding."""

        def run(xs: Sequence[Tensor]) -> Tensor:
            Call.run(self, layer, trial := {**given, **dict(zip(self.tokens, xs))})
            return trial[self.tensors[0]]

        child, xs = self.function.get(layer, values), [given[slot] for slot in self.tokens]
        if reason := probes.why_padding_matters(child, packed, run, xs, values[PACKING]):
            values[BATCH].add_obstacle(f"its {name_of(self)} {reason}")
            if isinstance(values[BATCH], Rehearsal):
                raise Obstructed


@dataclass(frozen=True)
class PackedChild(_TokenCall):
    """Calls a child on the packed tokens.

    Outputs that transformers collects inside it, such as a router's logits, are unpacked again.
    """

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
                    values[BATCH].add_obstacle(
                        f"its {name_of(self)} has an output that is not one for each token"
                    )


@dataclass(frozen=True)
class PaddedCall(_TokenCall):
    """Unpacks its inputs, with zeros as padding; calls a child or attention; and packs the results."""

    arguments: tuple[int, ...] = ()  # its input slots that are arguments of the layer, such as the mask

    @property
    def inputs(self) -> tuple[int, ...]:
        return (*(~slot if slot in self.arguments else slot for slot in super().inputs), BATCH, PACKING)

    def run(self, layer: nn.Module, values: Values) -> None:
        packing, is_child = values[PACKING], isinstance(self.function, LayerAttribute)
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
    """The path of the child that this call runs."""
    return ".".join(call.function.path)  # type: ignore[attr-defined]


class PackedPlan(NamedTuple):
    plan: Plan
    tables: tuple[int, ...]  # the layer's other arguments that must be packed, such as RoPE's cos and sin
    children: tuple[PackedChild | PaddedCall, ...]  # its calls of child modules
    results: tuple[bool, ...] | None  # which items of its result are packed; None if that is no tuple
    unused: tuple[int, ...]  # the result slots of the attention calls that have become stages


class CausalAttention(NamedTuple):
    """The layer's one call of attention, if its arguments allow a variable-length stage to replace it."""

    call: AttentionCall
    mask: Ref
    scale: float | None


def causal_attention(plan: Plan) -> CausalAttention | None:
    if "attention" not in plan.variants:
        plan.variants["attention"] = _causal_attention(plan)
    return plan.variants["attention"]


def _causal_attention(plan: Plan) -> CausalAttention | None:
    """Check the arguments that transformers' `sdpa_attention_forward` reads."""
    calls = [step for step in plan.steps if isinstance(step, AttentionCall)]
    if len(calls) != 1 or calls[0].head_size is None or len(calls[0].args) > 5:
        return None
    given = dict(calls[0].kwargs)
    scale = given.get("scaling", Constant(None))
    # Each of these options must be absent, or have one of these values.
    plain = {"dropout": (0,), "position_bias": (None,), "softcap": (None,), "is_causal": (None, True)}
    if not isinstance(scale, Constant) or any(type(ref) is not Slot for ref in calls[0].args[1:4]):
        return None
    if any(name in given and given[name] not in [*map(Constant, allowed)] for name, allowed in plain.items()):
        return None
    mask = calls[0].args[4] if len(calls[0].args) == 5 else given.get("attention_mask", Constant(None))
    return CausalAttention(calls[0], mask, scale.value)


def packed_plan(plan: Plan, argument_count: int, varlen: bool, window: int | None) -> PackedPlan | str:
    """The plan for packed tokens, cached on `plan`; or why there is none.

    The layer's arguments fill its first `argument_count` slots. With `varlen`, its `causal_attention` becomes
    a stage, with a sliding `window` if that is not None.
    """
    if (varlen, window) not in plan.variants:
        plan.variants[varlen, window] = _packed_plan(plan, argument_count, varlen, window)
    return plan.variants[varlen, window]


def _convert_call(cls: type[_TokenCall], call: Call, **more: Any) -> _TokenCall:
    """The same call as an instance of `cls`, with `more` fields."""
    return cls(*(getattr(call, field.name) for field in dataclasses.fields(Call)), **more)


def _packed_plan(plan: Plan, argument_count: int, varlen: bool, window: int | None) -> PackedPlan | str:
    attention = causal_attention(plan) if varlen else None
    tokens = {0}  # the slots that hold packed tokens
    tables: dict[int, None] = {}  # an ordered set
    unused = []
    packed_results: set[int] = set()  # the whole results of the children that get packed tokens
    steps: list[Step] = []
    remaining = iter(plan.steps)
    for step in remaining:
        read = dict.fromkeys(step.inputs)
        arguments = tuple(slot for slot in read if 0 < slot < argument_count)
        token_inputs = tuple(slot for slot in read if slot in tokens)
        if not packed_results.isdisjoint(read):
            return "it passes on a further result of a child"
        if isinstance(step, Call) and isinstance(step.function, Method):
            return "it fills a cache"
        if attention is not None and step is attention.call:
            q, k, v = (ref.slots()[0] for ref in attention.call.args[1:4])
            rows = next(remaining).outputs[1]  # the stage also replaces the reshape after the call
            step = Attend(q, k, v, BOUNDS, LONGEST, rows, attention.scale, window)
            unused.append(attention.call.result)
        elif isinstance(step, AttentionCall):
            if token_inputs != TupleRef(step.args[1:4]).slots():
                return "its attention takes more of each token than queries, keys and values"
            step = _convert_call(PaddedCall, step, tokens=token_inputs, arguments=arguments)
        elif isinstance(step, Call) and isinstance(step.function, LayerAttribute):
            if arguments or any("mask" in name for name, _ in step.kwargs):
                step = _convert_call(PaddedCall, step, tokens=token_inputs, arguments=arguments)
            else:
                step = _convert_call(PackedChild, step, tokens=token_inputs)
                packed_results.add(step.result)
            if not token_inputs:
                return f"its {name_of(step)} is not given the hidden states"
        else:
            tables.update(dict.fromkeys(arguments))
        tokens.update(step.tensors if isinstance(step, Call) else step.outputs)
        steps.append(step)

    items = plan.result.items if type(plan.result) is TupleRef else (plan.result,)
    packed = tuple(type(item) is Slot and item.slot in tokens for item in items)
    for item, is_packed in zip(items, packed):
        is_padded = isinstance(item, ResultItem) and item.slot not in packed_results
        if not (is_packed or is_padded or isinstance(item, Constant)) or not packed[0]:
            return "it returns more than the hidden states"
    return PackedPlan(
        plan_of(steps, plan.sources, plan.seed, plan.result),
        tuple(tables),
        tuple(
            s
            for s in steps
            if isinstance(s, (PackedChild, PaddedCall)) and isinstance(s.function, LayerAttribute)
        ),
        packed if type(plan.result) is TupleRef else None,
        tuple(unused),
    )
