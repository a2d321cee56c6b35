"""Finds the plan of a layer, for the kinds of call that it gets and for what its children are at the time.

Two things only a run could tell: what a child that is called returns, and whether the code depends on the
number of tokens. So the layer is traced with each form of result and at two sizes, and has to do the same.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import nn

from ..blocks.calls import Call, Constant, Item, Several
from ..blocks.norms import NormRecipe
from ..blocks.plan import Plan
from ..blocks.segment import Segment
from ..blocks.stages import Add, Normalize, Project
from ..core import activity
from ..core.torch_private import children_of, parameters_of
from . import glu, norm
from .dataflow import TakenForTuple, UsesLayerIndex
from .guards import Guard, Identity
from .recorder import Unaccounted
from .signature import Signature
from .specimen import attributes_written, globals_of, isolated
from .tracing import REGISTRY, Form, GatedMLP, Inlined, NeedsForm, Part, Path, Trace, Tracer
from .verdict import own_verdict, remembered

Parts = tuple[tuple[Path, Part], ...]

_SIZES = ((5, 7), (2, 11))
_MOST_PLANS = 64


class Planned(NamedTuple):
    plan: Plan
    checkpointed: bool
    parts: tuple[activity.Part, ...]  # for the report


def is_projection(module: Any) -> bool:
    return hasattr(module, "in_features") and hasattr(module, "out_features")


def can_be_inlined(child: nn.Module) -> bool:
    """Attention, or an MLP of projections with simple modules between them."""
    inner = [module for module in children_of(child).values() if module is not None]
    if not any(map(is_projection, inner)) or is_projection(child):
        return False
    if REGISTRY in globals_of(type(child).forward):
        return True
    simple = all(is_projection(module) or not children_of(module) for module in inner)
    return (
        simple and sum(map(is_projection, inner)) in (2, 3) and not parameters_of(child) and len(inner) <= 5
    )


def is_candidate(module: nn.Module) -> bool:
    """It has a norm and something to apply it to, and no list of layers."""
    children = [child for child in children_of(module).values() if child is not None]
    norms = sum(map(norm.is_candidate, children))
    return 0 < norms < len(children) and not any(isinstance(child, nn.ModuleList) for child in children)


class Plans:
    """Those of one layer, for as long as its code and settings are unchanged."""

    def __init__(self, layer: nn.Module, guard: Guard) -> None:
        self.guard = guard
        self.inlinable = frozenset(
            name for name, child in children_of(layer).items() if child in guard.followed
        )
        # A plan holds the attention function itself, and closures that look alike may still differ.
        named = [value for child in guard.followed for value in globals_of(type(child).forward).values()]
        self._key = guard.key_of_any_layer, tuple(map(Identity, named))
        self._found: dict[Any, Planned | str] = {}

    def get(self, layer: nn.Module, signature: tuple[Any, ...], parts: Parts) -> Planned | str:
        key = signature, parts, layer.training, getattr(layer, "gradient_checkpointing", False)
        found = self._found.get(key)
        if found is None:
            if len(self._found) >= _MOST_PLANS:
                self._found.clear()
            plan = functools.partial(self._plan, layer, Signature(*signature), parts)
            found = remembered((self._key, key), functools.partial(plan, True))
            found = self._found[key] = plan(False) if found is None else found
        return found

    def _plan(self, layer: nn.Module, signature: Signature, parts: Parts, any_index: bool) -> Any:
        """None if it was to serve a layer of any index, and cannot."""
        try:
            found = isolated(functools.partial(_plan, layer, self.guard, signature, dict(parts), any_index))
        except UsesLayerIndex:
            found = None
        if self.guard.holds():
            return found
        self.guard.restore()
        return "it writes to something outside itself"


def _guard(layer: nn.Module) -> Guard:
    inlinable = {
        name
        for name, child in layer.named_children()
        if can_be_inlined(child) and isinstance(glu.recipe_of(child) if glu.is_candidate(child) else "", str)
    }
    return Guard(layer, follows=inlinable.__contains__)


def _read_back(layer: nn.Module, guard: Guard) -> set[str]:
    """What a child's call writes to the child, such as an auxiliary loss, and the traced code names."""

    def written(modules: Iterable[nn.Module]) -> set[str]:
        return set().union(*map(attributes_written, set(map(type, modules))))

    found = written(set(layer.modules()) - {layer, *guard.followed}) & guard.names
    if own := written(guard.followed):  # such a child is called after all, and its own names do not count
        found |= own & Guard(layer, follows=lambda path: False).names
    return found


def _plans(layer: nn.Module, guard: Guard) -> Plans | str:
    names = _read_back(layer, guard)
    return f"it reads {min(names)}, which a child writes in its call" if names else Plans(layer, guard)


def plans_of(layer: nn.Module) -> Plans | str:
    return own_verdict(layer, _plans, _guard)


def _without_items(value: Any) -> Any:
    """A plan in which the further results of calls are None, as they may be."""
    if isinstance(value, Item):
        return Constant(None)
    if isinstance(value, (Call, Several, Plan)):
        return [_without_items(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, tuple):
        return [
            _without_items(item)
            for name, item in zip(getattr(value, "_fields", value), value)
            if name != "dead"
        ]
    return value


def _search(
    trace: Callable[[tuple[Form, ...]], Trace], forms: tuple[Form, ...] = ()
) -> tuple[Trace, tuple[Form, ...]]:
    """A form of result on which the layer's code raises is one that its child never returns."""
    try:
        return trace(forms), forms
    except NeedsForm as need:
        options = need.options
    found, error, waiting = None, None, list(options)
    for form in waiting:
        try:
            if found is None:
                found = _search(trace, (*forms, form))
                if form and (absent := (False,) * len(form)) not in waiting:
                    waiting.append(absent)
                continue
            chosen, *later = found[1][len(forms) :]
            other = trace((*forms, form, *later))
            if _without_items(other) != _without_items(found[0]):
                raise NeedsForm(options)
            if other != found[0] and sum(form or ()) > sum(chosen or ()):  # it hands on more of the result
                found = other, (*forms, form, *later)
        except NeedsForm:
            raise Unaccounted("what it does depends on what a child returns") from None
        except Exception as raised:
            error = raised if error is None or isinstance(error, TakenForTuple) else error
    if found is None:
        raise error  # type: ignore[misc]
    return found


def _plan(
    layer: nn.Module, guard: Guard, signature: Signature, parts: dict[Path, Part], any_index: bool
) -> Planned | str:
    rank = signature.arguments[0][1]
    if rank not in (2, 3):
        return f"its input has {rank} dimensions"
    failed_in: list[Path] = [()]

    def trace(tokens: tuple[int, ...], forms: tuple[Form, ...]) -> Trace:
        tracer = Tracer(parts, guard.names, signature, tokens[3 - rank :], forms, any_index)
        try:
            return tracer.trace(layer)
        finally:
            failed_in[0] = tracer.inside

    while True:
        try:
            found, forms = _search(functools.partial(trace, _SIZES[0]))
            if trace(_SIZES[1], forms) != found:
                raise Unaccounted("it depends on the number of tokens")
            break
        except (Unaccounted, NeedsForm, Exception) as error:
            # A child that cannot be inlined is called instead.
            inlined = [path for path, part in parts.items() if isinstance(part, Inlined)]
            if not inlined:
                raise (
                    Unaccounted("it depends on the number of tokens")
                    if isinstance(error, NeedsForm)
                    else error
                ) from None
            reason = str(error) if isinstance(error, Unaccounted) else f"it could not be traced ({error!r})"
            parts.update(dict.fromkeys([failed_in[0]] if failed_in[0] else inlined, reason))

    stages = [
        stage for item in found.plan.items if isinstance(item.work, Segment) for stage in item.work.stages
    ]
    adds = any(isinstance(stage, Add) or getattr(stage, "add", None) for stage in stages)
    if not any(isinstance(stage, Project) or (adds and isinstance(stage, Normalize)) for stage in stages):
        return "it has nothing to fuse: its norms and projections are all called as they are"
    return Planned(found.plan, found.checkpointed, _for_report(layer, found, parts))


def _for_report(layer: nn.Module, found: Trace, parts: dict[Path, Part]) -> tuple[activity.Part, ...]:
    read = {source.path for source in found.plan.sources}
    entries = [activity.Part(".".join(path), "rope", None) for path in found.rotated]
    for path, part in parts.items():
        name = ".".join(path)
        if isinstance(part, NormRecipe) and path in read:
            entries.append(activity.Part(name, norm.op_of(layer, part), None))
        elif isinstance(part, GatedMLP) and (*path, part.recipe.projections[0]) in read:
            entries.append(activity.Part(name, glu.op_of(layer, part.recipe), None))
        elif isinstance(part, str) and part:
            entries.append(activity.Part(name, "fusions", f"it is called as it is, because {part}"))
    return tuple(entries)
