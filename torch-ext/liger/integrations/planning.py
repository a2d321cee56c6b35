"""Picks a layer's plan for one call, by what its children are at that moment."""

from __future__ import annotations

import inspect
import warnings
from typing import Any

import torch
from torch import nn

from ..core import activity
from ..core.modules import has_hooks, own_forward, why_every_call_counts
from ..core.torch_private import children_of, has_global_hooks, in_backward, is_compiled, saving_is_hooked
from ..recognition import attention, glu, norm
from ..recognition.layer import Parts, Planned, Plans, is_projection, plans_of
from ..recognition.tracing import GatedMLP, Inlined, Part, Path
from ..recognition.verdict import guards_of
from ..recognition.watch import Watch
from . import projections, swaps
from .transformers_private import collected_outputs, only_idle_output_hooks

_MEMORY = "_liger_plans"
#: An engine that exchanges the parameters in each step trips every watch, so one is then set up this seldom.
_CALLS_BETWEEN_WATCHES = 32


class _Memory:
    """What a layer remembers from call to call."""

    def __init__(self, layer: nn.Module) -> None:
        self.state = vars(layer)  # which tells the layer from its shallow copies
        self.watch: Watch | None = None
        self.plans: dict[Any, Planned | str] = {}  # by kind of call, while the watch holds
        self.misses = 0  # in a row
        self.under_hooks: dict[Any, Planned | str] = {}  # what the last call under saving hooks ran

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        return None


def _projection(module: nn.Module, compiling: bool) -> Part:
    found = projections.describe(module, compiling=compiling)
    return f"it {found}" if isinstance(found, str) else found


def _part(child: nn.Module, compiling: bool) -> Part:
    """The reason is empty for a child that we would never compute ourselves, such as a router."""
    swap = swaps.swap_of(child)
    if lost := swaps.why_lost(child):
        warnings.warn(f"liger no longer runs {type(child).__name__}: {lost}", stacklevel=1)
        return lost
    if swap is not norm.forward and swap is not glu.forward:
        return _projection(child, compiling) if swap is None and is_projection(child) else ""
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


def _inlined_parts(name: str, child: nn.Module, compiling: bool) -> list[tuple[Path, Part]]:
    if (has_hooks(child) and (compiling or not only_idle_output_hooks(child))) or is_compiled(child):
        return [((name,), "it has a hook, or is compiled by itself")]
    if swaps.swap_of(child) is not attention.forward and (
        "forward" in vars(child) or attention.rotary_functions(child)
    ):
        return [((name,), "its forward or its rotary function is not on our op")]
    parts: list[tuple[Path, Part]] = [((name,), Inlined(child.training))]
    for inner, module in children_of(child).items():
        part = "" if module is None else _part(module, compiling)
        if isinstance(part, str) and is_projection(module):  # an engine may have split it
            return [((name,), f"its {inner}{part[2:]}")]
        parts.append(((name, inner), part))
    return parts


def _parts(layer: nn.Module, plans: Plans, compiling: bool) -> Parts:
    parts: list[tuple[Path, Part]] = []
    for name, child in children_of(layer).items():
        if name in plans.inlinable:
            parts += _inlined_parts(name, child, compiling)
        elif child is not None:
            parts.append(((name,), _part(child, compiling)))
    return tuple(parts)


def _planned(layer: nn.Module, signature: tuple[Any, ...], compiling: bool) -> Planned | str:
    plans = plans_of(layer)
    return plans if isinstance(plans, str) else plans.get(layer, signature, _parts(layer, plans, compiling))


def _watch(layer: nn.Module) -> Watch:
    """Over the layer, and each child that a plan may compute itself."""
    plans, modules = plans_of(layer), [layer]
    for name, child in children_of(layer).items():
        if child is not None and not isinstance(plans, str):
            if name in plans.inlinable or swaps.swap_of(child) or is_projection(child):
                modules += child.modules()
    return Watch(
        modules, [guard for module in modules for guard in guards_of(module)], projections.scopes_read()
    )


def _current(layer: nn.Module, memory: _Memory, signature: tuple[Any, ...], compiling: bool) -> Planned | str:
    if has_global_hooks():
        return "a hook is registered for all modules"
    if reason := why_every_call_counts():
        return reason
    key = signature, compiling, collected_outputs()
    if memory.watch is not None and memory.watch.holds():
        memory.misses = 0
        if key not in memory.plans:
            memory.plans[key] = _planned(layer, signature, compiling)
        return memory.plans[key]
    found, memory.misses = _planned(layer, signature, compiling), memory.misses + 1
    due = memory.misses <= 2 or memory.misses % _CALLS_BETWEEN_WATCHES == 0
    memory.watch, memory.plans = _watch(layer) if due else None, {key: found}
    return found


def decide(layer: nn.Module, signature: tuple[Any, ...], compiling: bool) -> Planned | str:
    """The plan for this call, or why the layer's own code runs. The answer is noted for the report."""
    memory = vars(layer).get(_MEMORY)
    if memory is None or memory.state is not vars(layer):
        memory = vars(layer)[_MEMORY] = _Memory(layer)
    hooked = not compiling and saving_is_hooked()
    # Someone else's checkpoint needs the same plan in both passes, whatever hooks came or went.
    if hooked and in_backward() and signature in memory.under_hooks:
        return memory.under_hooks[signature]
    found = _current(layer, memory, signature, compiling)
    if hooked:
        memory.under_hooks = {signature: found}
    if isinstance(found, str):
        activity.record(layer, "fusions", found)
    else:
        activity.record(layer, "fusions", None, found.parts)
    return found


def _trial_calls(layer: nn.Module) -> list[tuple[Any, ...]]:
    """The signatures that a training step will probably have, so that `apply` can tell beforehand."""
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


def foreseen(layer: nn.Module) -> Planned | str:
    """The plan that the layer will probably run, or the reason that it has none."""
    results = []
    for signature in _trial_calls(layer):
        results.append(_planned(layer, signature, False))
        if not isinstance(results[-1], str):
            return results[-1]
    return results[0] if results else "its norms are not over the last dimension"


def kind_of(layer: nn.Module) -> Any:
    """Equal for layers that will probably get the same plan."""
    return tuple(
        (name, type(module), has_hooks(module), own_forward(module)) for name, module in layer.named_modules()
    )
