"""Traces a layer into a plan for each kind of call that it gets, and caches the plans.

One trace cannot tell two things: what a called child returns, and whether the code depends on the number of
tokens. So the layer is traced with each form of result and at two sizes, and all traces have to agree.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, cast

from torch import nn

from ..blocks.calls import Call, Constant, ResultItem, TupleRef
from ..blocks.norms import NormRecipe
from ..blocks.plan import Plan, PlanItem
from ..blocks.segment import Segment
from ..blocks.stages import Add, Normalize, Project
from ..core import activity
from ..core.torch_private import children_of, parameters_of
from . import glu, norm
from .bytecode import attributes_written, globals_of
from .dataflow import TakenForTuple, UsesLayerIndex
from .guards import Guard, Identity
from .op_monitor import NotRecognised
from .sandbox import run_isolated
from .signature import Signature, SignatureKey, TensorArgument
from .tracing import (
    ATTENTION_REGISTRY,
    ChildRole,
    GatedMLP,
    Inlined,
    NeedsResultForm,
    Path,
    ResultForm,
    Trace,
    Tracer,
)
from .verdict import WRITES_OUTSIDE, memoised, unshared_verdict

ChildRoles = tuple[tuple[Path, ChildRole], ...]

#: The (batch, length) of the two traces. The plans must be equal, so they cannot depend on either.
_SIZES = ((5, 7), (2, 11))
_MAX_PLANS = 64


class LayerPlan(NamedTuple):
    plan: Plan
    checkpointed: bool  # whether the layer runs under activation checkpointing
    report_parts: tuple[activity.ChildOutcome, ...]  # what `liger.report` says of its children


def is_projection(module: nn.Module) -> bool:
    return hasattr(module, "in_features") and hasattr(module, "out_features")


def can_be_inlined(child: nn.Module) -> bool:
    """Whether to trace into this child: attention, or an MLP with only leaf modules between its GEMMs."""
    inner = [module for module in children_of(child).values() if module is not None]
    if not any(map(is_projection, inner)) or is_projection(child):
        return False
    if ATTENTION_REGISTRY in globals_of(type(child).forward):
        return True
    simple = all(is_projection(module) or not children_of(module) for module in inner)
    return (
        simple and sum(map(is_projection, inner)) in (2, 3) and not parameters_of(child) and len(inner) <= 5
    )


def is_candidate(module: nn.Module) -> bool:
    """Whether the module looks like a layer: its children are a norm and something else, and no list."""
    children = [child for child in children_of(module).values() if child is not None]
    norms = sum(map(norm.is_candidate, children))
    return 0 < norms < len(children) and not any(isinstance(child, nn.ModuleList) for child in children)


class PlanCache:
    """The plans of one layer, valid for as long as `guard` holds."""

    def __init__(self, layer: nn.Module, guard: Guard) -> None:
        self.guard = guard
        self.inlinable = frozenset(
            name for name, child in children_of(layer).items() if child in guard.followed
        )
        # A plan holds the attention function itself. Two closures with equal guard keys may still differ, so
        # layers share plans only if their children's globals are the same objects.
        named = [value for child in guard.followed for value in globals_of(type(child).forward).values()]
        self._key = guard.key_of_any_layer, tuple(map(Identity, named))
        self._plans_by_call: dict[Hashable, LayerPlan | str] = {}

    def get(self, layer: nn.Module, signature: SignatureKey, roles: ChildRoles) -> LayerPlan | str:
        """The plan for this kind of call and these roles of the children, or why there is none.

        Layers with equal code and settings share one trace, unless the code computes with `layer_idx`.
        """
        key = signature, roles, layer.training, getattr(layer, "gradient_checkpointing", False)
        found = self._plans_by_call.get(key)
        if found is None:
            if len(self._plans_by_call) >= _MAX_PLANS:
                self._plans_by_call.clear()
            trace = functools.partial(self._trace, layer, Signature(*signature), roles)
            for_any_layer = memoised((self._key, key), lambda: trace(any_index=True))
            found = cast(
                "LayerPlan | str", trace(any_index=False) if for_any_layer is None else for_any_layer
            )
            self._plans_by_call[key] = found
        return found

    def _trace(
        self, layer: nn.Module, signature: Signature, roles: ChildRoles, any_index: bool
    ) -> LayerPlan | str | None:
        """Returns None if `any_index` was asked for, but the layer computes with its index."""
        try:
            found = run_isolated(
                functools.partial(_trace_layer, layer, self.guard, signature, dict(roles), any_index)
            )
        except UsesLayerIndex:
            found = None
        if self.guard.holds():
            return found
        self.guard.restore()
        return WRITES_OUTSIDE


def _guard(layer: nn.Module) -> Guard:
    """Guard the code of the layer and of the children to inline. A recognised gated MLP is not inlined."""
    inlinable = {
        name
        for name, child in layer.named_children()
        if can_be_inlined(child) and isinstance(glu.recipe_of(child) if glu.is_candidate(child) else "", str)
    }
    return Guard(layer, follows=inlinable.__contains__)


def _attributes_read_back(layer: nn.Module, guard: Guard) -> set[str]:
    """The attributes that a child writes in its call and the layer's code names, such as an auxiliary loss.

    The trace does not run the child, so it would see a stale value there.
    """

    def written(modules: Iterable[nn.Module]) -> set[str]:
        return set().union(*map(attributes_written, set(map(type, modules))))

    found = written(set(layer.modules()) - {layer, *guard.followed}) & guard.names
    if own := written(guard.followed):  # such a child cannot be inlined, so only the layer's own code counts
        found |= own & Guard(layer, follows=lambda path: False).names
    return found


def _new_cache(layer: nn.Module, guard: Guard) -> PlanCache | str:
    names = _attributes_read_back(layer, guard)
    return f"it reads {min(names)}, which a child writes in its call" if names else PlanCache(layer, guard)


def plan_cache_of(layer: nn.Module) -> PlanCache | str:
    return unshared_verdict(layer, _new_cache, _guard)


def _ignoring_extra_results(value: object) -> object:
    """A comparable form of a trace, in which each call's results after the first are None."""
    if isinstance(value, ResultItem):
        return Constant(None)
    if isinstance(value, (Call, TupleRef, Plan)):
        return [_ignoring_extra_results(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, PlanItem):  # a result that is handed on stays alive for longer
        value = value._replace(dead_slots=())
    if isinstance(value, tuple):
        return [_ignoring_extra_results(item) for item in value]
    return value


class _Found(NamedTuple):
    trace: Trace
    forms: tuple[ResultForm, ...]  # what each call was assumed to return, in order


def _search_result_forms(
    trace: Callable[[tuple[ResultForm, ...]], Trace], forms: tuple[ResultForm, ...] = ()
) -> _Found:
    """Trace with each form of result that each call could have, depth first, and check that all agree.

    `forms` are those chosen so far. If the layer's code raises on a form, the child never returns that one.
    """
    try:
        return _Found(trace(forms), forms)
    except NeedsResultForm as need:
        options = need.options
    found, error, candidates = None, None, list(options)
    for form in candidates:  # the first form that works gives the trace, and the others must agree with it
        try:
            if found is None:
                found = _search_result_forms(trace, (*forms, form))
                if form and (absent := (False,) * len(form)) not in candidates:
                    candidates.append(absent)
                continue
            chosen, *later = found.forms[len(forms) :]
            other = trace((*forms, form, *later))
            if _ignoring_extra_results(other) != _ignoring_extra_results(found.trace):
                raise NeedsResultForm(options)
            if other != found.trace and sum(form or ()) > sum(chosen or ()):  # it returns more of the items
                found = _Found(other, (*forms, form, *later))
        except NeedsResultForm:
            raise NotRecognised("what it does depends on what a child returns") from None
        except Exception as raised:
            error = raised if error is None or isinstance(error, TakenForTuple) else error
    if found is None:
        raise error  # type: ignore[misc]
    return found


def _trace_layer(
    layer: nn.Module, guard: Guard, signature: Signature, roles: dict[Path, ChildRole], any_index: bool
) -> LayerPlan | str:
    """Trace until the plan is confirmed. Each child that cannot be inlined becomes a call in `roles`."""
    rank = TensorArgument(*signature.arguments[0]).rank
    if rank not in (2, 3):
        return f"its input has {rank} dimensions"
    failed_in: Path = ()  # the inlined child in which the last trace stopped

    def trace(tokens: tuple[int, ...], forms: tuple[ResultForm, ...]) -> Trace:
        nonlocal failed_in
        tracer = Tracer(roles, guard.names, signature, tokens[3 - rank :], forms, any_index)
        try:
            return tracer.trace(layer)
        finally:
            failed_in = tracer.inside

    while True:
        try:
            found, forms = _search_result_forms(functools.partial(trace, _SIZES[0]))
            if trace(_SIZES[1], forms) != found:
                raise NotRecognised("it depends on the number of tokens")
            break
        except (NotRecognised, NeedsResultForm, Exception) as error:
            inlined = [path for path, role in roles.items() if isinstance(role, Inlined)]
            if not inlined:
                if isinstance(
                    error, NeedsResultForm
                ):  # the second size has reached a call that the first did not
                    raise NotRecognised("it depends on the number of tokens") from None
                raise
            # Try again, and call the child that failed. If the layer's own code failed, inline no child.
            reason = str(error) if isinstance(error, NotRecognised) else f"it could not be traced ({error!r})"
            roles.update(dict.fromkeys([failed_in] if failed_in else inlined, reason))

    if not _fuses_anything(found.plan):
        return "it has nothing to fuse: its norms and projections are all called as they are"
    return LayerPlan(found.plan, found.checkpointed, _report_parts(layer, found, roles))


def _fuses_anything(plan: Plan) -> bool:
    """Whether the plan computes a projection, or both a norm and a residual add."""
    stages = [stage for item in plan.items if isinstance(item.work, Segment) for stage in item.work.stages]
    adds = any(isinstance(stage, Add) or getattr(stage, "add", None) for stage in stages)
    return any(isinstance(stage, Project) or (adds and isinstance(stage, Normalize)) for stage in stages)


def _report_parts(
    layer: nn.Module, found: Trace, roles: dict[Path, ChildRole]
) -> tuple[activity.ChildOutcome, ...]:
    """The report's entries for the children: those that the plan computes, and those it has to call."""
    read = {source.path for source in found.plan.sources}
    entries = [activity.ChildOutcome(".".join(path), "rope", None) for path in found.rotated]
    for path, role in roles.items():
        name = ".".join(path)
        if isinstance(role, NormRecipe) and path in read:
            entries.append(activity.ChildOutcome(name, norm.op_of(layer, role), None))
        elif isinstance(role, GatedMLP) and (*path, role.recipe.projections[0]) in read:
            entries.append(activity.ChildOutcome(name, glu.op_of(layer, role.recipe), None))
        elif isinstance(role, str) and role:
            entries.append(activity.ChildOutcome(name, "fusions", f"it is called as it is, because {role}"))
    return tuple(entries)
