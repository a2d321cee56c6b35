"""Selects the plan for one call of a layer, by the call's signature and by what the children are right now.

Hooks, adapters and patches come and go between steps, and each changes which children a plan may compute
itself. Reading them all is slow, so the selection is cached behind a `QuickGuard`.
`recognition/layer_plans.py` makes the plans, and `planned_layer.py` runs the selected one.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from ..core import activity
from ..core.modules import active_global_patch, has_hooks, instance_forward
from ..core.torch_private import (
    children_of,
    has_global_hooks,
    has_saved_tensors_hooks,
    in_backward,
    is_compiled,
)
from ..recognition import attention, glu, norm
from ..recognition.layer_plans import ChildRoles, LayerPlan, PlanCache, is_projection, plan_cache_of
from ..recognition.quick_guard import QuickGuard
from ..recognition.signature import SignatureKey
from ..recognition.tracing import ChildRole, GatedMLP, Inlined, Path
from ..recognition.verdict import valid_guards_of
from . import projections, swaps
from .transformers_private import collected_outputs, only_idle_output_hooks

_SELECTION = "_liger_plans"
#: FSDP and DeepSpeed replace the parameters in each step, which fails every quick guard. Building one costs
#: CPU time, so after two misses in a row we try again only once in this many calls.
_CALLS_BETWEEN_REBUILDS = 32


class _Selection:
    """The cache of one layer's selections."""

    def __init__(self, layer: nn.Module) -> None:
        self.state = vars(layer)  # a shallow copy of the layer has another `__dict__`
        self.quick_guard: QuickGuard | None = None
        self.plans: dict[Hashable, LayerPlan | str] = {}  # by kind of call; valid while the quick guard holds
        self.misses = 0  # calls in a row in which the quick guard did not hold
        self.under_hooks: dict[SignatureKey, LayerPlan | str] = {}  # the last call under saved-tensor hooks

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """A copy of the layer starts without a selection."""
        return None


def _projection_role(module: nn.Module, compiling: bool) -> ChildRole:
    found = projections.describe(module, compiling=compiling)
    return f"it {found}" if isinstance(found, str) else found


def _role_of(child: nn.Module, compiling: bool) -> ChildRole:
    """How a plan treats this child now. A string is why it has to be called.

    The string is empty for a child that we would never compute ourselves, such as a router.
    """
    swap = swaps.swap_of(child)
    if lost := swaps.why_lost(child):
        warnings.warn(f"liger no longer runs {type(child).__name__}: {lost}", stacklevel=1)
        return lost
    if swap is not norm.forward and swap is not glu.forward:
        return _projection_role(child, compiling) if swap is None and is_projection(child) else ""
    if has_hooks(child) or is_compiled(child):
        return "it has a hook, or is compiled by itself"
    if swap is norm.forward:
        recipe = norm.recipe_of(child)
        return recipe if isinstance(recipe, str) or recipe.always_serves() else "it has casts of its own"
    mlp = glu.recipe_of(child)
    if isinstance(mlp, str):
        return mlp
    members, children = [], children_of(child)
    for name in mlp.projections:
        members.append(member := projections.describe(children[name], compiling=compiling))
        if isinstance(member, str):
            return f"its {name} {member}"
    return GatedMLP(mlp, tuple(members))  # type: ignore[arg-type]


def _inlined_roles(name: str, child: nn.Module, compiling: bool) -> list[tuple[Path, ChildRole]]:
    """The roles of a child that the plan would trace into, and of its children; or why it is called."""
    if (has_hooks(child) and (compiling or not only_idle_output_hooks(child))) or is_compiled(child):
        return [((name,), "it has a hook, or is compiled by itself")]
    if swaps.swap_of(child) is not attention.forward and (
        "forward" in vars(child) or attention.rotary_functions(child)
    ):
        return [((name,), "its forward or its rotary function is not on our op")]
    roles: list[tuple[Path, ChildRole]] = [((name,), Inlined(child.training))]
    for inner, module in children_of(child).items():
        role = "" if module is None else _role_of(module, compiling)
        # The trace needs each projection's width, which tensor parallelism may have changed behind a hook.
        if isinstance(role, str) and is_projection(module):
            return [((name,), f"its {inner}{role.removeprefix('it')}")]
        roles.append(((name, inner), role))
    return roles


def _child_roles(layer: nn.Module, plans: PlanCache, compiling: bool) -> ChildRoles:
    roles: list[tuple[Path, ChildRole]] = []
    for name, child in children_of(layer).items():
        if name in plans.inlinable:
            roles += _inlined_roles(name, child, compiling)
        elif child is not None:
            roles.append(((name,), _role_of(child, compiling)))
    return tuple(roles)


def _look_up_plan(layer: nn.Module, signature: SignatureKey, compiling: bool) -> LayerPlan | str:
    """The slow path: read the children, and get the plan for their roles."""
    plans = plan_cache_of(layer)
    if isinstance(plans, str):
        return plans
    return plans.get(layer, signature, _child_roles(layer, plans, compiling))


def _build_quick_guard(layer: nn.Module) -> QuickGuard:
    """A quick guard over the layer, and over each child that a plan may compute itself."""
    plans, modules = plan_cache_of(layer), [layer]
    for name, child in children_of(layer).items():
        if child is not None and not isinstance(plans, str):
            if name in plans.inlinable or swaps.swap_of(child) or is_projection(child):
                modules += child.modules()
    return QuickGuard(
        modules, [guard for module in modules for guard in valid_guards_of(module)], projections.scopes_read()
    )


def _current_plan(
    layer: nn.Module, selection: _Selection, signature: SignatureKey, compiling: bool
) -> LayerPlan | str:
    if has_global_hooks():
        return "a hook is registered for all modules"
    if reason := active_global_patch():
        return reason
    key = signature, compiling, collected_outputs()
    if selection.quick_guard is not None and selection.quick_guard.holds():
        selection.misses = 0
        if key not in selection.plans:
            selection.plans[key] = _look_up_plan(layer, signature, compiling)
        return selection.plans[key]
    found = _look_up_plan(layer, signature, compiling)
    selection.misses += 1
    rebuild = selection.misses <= 2 or selection.misses % _CALLS_BETWEEN_REBUILDS == 0
    selection.quick_guard = _build_quick_guard(layer) if rebuild else None
    selection.plans = {key: found}
    return found


def select_plan(layer: nn.Module, signature: SignatureKey, compiling: bool) -> LayerPlan | str:
    """The plan for this call, or why the layer's own code has to run. The report is told which."""
    selection = vars(layer).get(_SELECTION)
    if selection is None or selection.state is not vars(layer):
        selection = vars(layer)[_SELECTION] = _Selection(layer)
    hooked = not compiling and has_saved_tensors_hooks()
    # `torch.utils.checkpoint` recomputes the layer in backward, and expects the same saved tensors. So reuse
    # the forward pass's plan there, even if a hook has been added or removed in between.
    if hooked and in_backward() and signature in selection.under_hooks:
        return selection.under_hooks[signature]
    found = _current_plan(layer, selection, signature, compiling)
    if hooked:
        selection.under_hooks = {signature: found}
    if isinstance(found, str):
        activity.record(layer, "fusions", found)
    else:
        activity.record(layer, "fusions", None, found.report_parts)
    return found


def _likely_signatures(layer: nn.Module) -> list[SignatureKey]:
    """Guess the signature of a training call from the `forward`'s parameters, for 3-D and 2-D inputs."""
    widths = [norm.width(child) for child in layer.children() if norm.is_candidate(child)]
    if not widths or not isinstance(widths[0], int):
        return []
    found = []
    for rank in (3, 2):
        tensor = ("tensor", rank, torch.float32, False)
        keywords: dict[str, Any] = {}
        for parameter in list(inspect.signature(type(layer).forward).parameters.values())[2:]:
            if parameter.name.startswith("position_embeddings"):
                keywords[parameter.name] = ("tuple", (tensor, tensor))
            elif parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                keywords[parameter.name] = ("constant", None) if "mask" in parameter.name else tensor
        found.append(((tensor, *keywords.values()), tuple(keywords), widths[0], "cpu", None, True))
    return found


def predict_plan(layer: nn.Module) -> LayerPlan | str:
    """For `apply`, before any call: the plan that the layer will probably run, or why it has none."""
    results = []
    for signature in _likely_signatures(layer):
        results.append(_look_up_plan(layer, signature, False))
        if not isinstance(results[-1], str):
            return results[-1]
    return results[0] if results else "its norms are not over the last dimension"


def structure_of(layer: nn.Module) -> tuple[object, ...]:
    """A key that is equal for layers that will probably get the same plan."""
    return tuple(
        (name, type(module), has_hooks(module), instance_forward(module))
        for name, module in layer.named_modules()
    )
