"""Runs a layer by its plan: reads what its children are in this call, fetches their tensors, and launches."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ..blocks.checkpoint import Checkpoint, generators_of
from ..blocks.plan import Plan
from ..blocks.projection import new_seed
from ..core import activity
from ..core.modules import has_hooks, is_plain, own_forward
from ..core.torch_private import (
    children_of,
    has_global_hooks,
    in_backward,
    is_compiled,
    saving_is_hooked,
    untraced,
)
from ..recognition import attention, glu, norm
from ..recognition.layer import Parts, Planned, Plans, is_projection, plans_of
from ..recognition.signature import flattened
from ..recognition.tracing import CHECKPOINT_FUNCTION, GatedMLP, Inlined, Part, Path
from . import projections, swaps
from .transformers_private import only_idle_output_hooks

_LAST = "_liger_last_plan"


def _projection(module: nn.Module, compiling: bool) -> Part:
    found = projections.describe(module, compiling=compiling)
    return f"it {found}" if isinstance(found, str) else found


def _part(child: nn.Module, compiling: bool) -> Part:
    """The reason is empty for a child that we would never compute ourselves, such as a router."""
    swap = swaps.swap_of(child)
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
    if has_global_hooks():
        return "a hook is registered for all modules"
    plans = plans_of(layer)
    return plans if isinstance(plans, str) else plans.get(layer, signature, _parts(layer, plans, compiling))


def _decide(layer: nn.Module, signature: tuple[Any, ...], compiling: bool) -> Planned | str:
    """Someone else's checkpoint needs the same plan in both passes, whatever hooks came or went."""
    hooked = not compiling and saving_is_hooked()
    last = vars(layer).get(_LAST) if hooked and in_backward() else None
    if last is not None and last.signature == signature:
        return last.planned
    found = _planned(layer, signature, compiling)
    if hooked:
        vars(layer)[_LAST] = swaps.Note(signature=signature, planned=found)
    if isinstance(found, str):
        activity.record(layer, "fusions", found)
    else:
        activity.record(layer, "fusions", None, found.parts)
    return found


def _tensors(layer: nn.Module, plan: Plan, x: Tensor) -> dict[int, Any] | None:
    """The parameters by slot; or None if they are not plain tensors on the device of x."""
    values: dict[int, Any] = {}
    for path, projection, slots in plan.sources:
        module = layer
        for name in path:
            module = children_of(module)[name]
        tensors = norm.vectors(module) if projection is None else projections.tensors_of(module, projection)
        values.update(zip(slots, tensors))
    device = x.device
    return values if all(t is None or (is_plain(t) and t.device == device) for t in values.values()) else None


def _generators_to_restore(function: Any, x: Tensor) -> list[torch.Generator] | None:
    """None unless this is transformers' stock checkpointing, which a plan can do by itself."""
    if torch.compiler.is_compiling() or type(function) is not functools.partial or saving_is_hooked():
        return None
    options = {"preserve_rng_state": True, **function.keywords}
    if (
        function.func is not torch.utils.checkpoint.checkpoint
        or function.args
        or options.pop("use_reentrant", True)
    ):
        return None
    return None if len(options) > 1 else generators_of(x.device) if options["preserve_rng_state"] else []


def _with_seed(plan: Plan, values: dict[int, Any]) -> dict[int, Any]:
    return values if plan.seed is None else {**values, plan.seed: new_seed(values[0].device)}


def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a layer's own `forward`."""
    if not args and "hidden_states" in kwargs:
        kwargs = {"hidden_states": kwargs["hidden_states"], **kwargs}
    x = args[0] if args else next(iter(kwargs.values()), None)
    if not is_plain(x) or x.dim() == 0 or not x.is_floating_point():
        reason = "its input is not a plain tensor of floating-point numbers"
    elif not torch.is_grad_enabled() and x.dim() == 3 and x.shape[1] == 1:
        reason = "it decodes a single token, where a plan saves nothing"
    else:
        signature, leaves = flattened(args, kwargs)
        found = untraced(_decide, layer, signature, torch.compiler.is_compiling())
        if isinstance(found, str):
            return type(layer).forward(layer, *args, **kwargs)
        values = _tensors(layer, found.plan, x)
        if values is not None:
            return _run(layer, found, values, leaves, signature[4], args, kwargs)
        reason = "its parameters are not plain tensors on its input's device"
    activity.note(layer, "fusions", reason)
    return type(layer).forward(layer, *args, **kwargs)


def _run(
    layer: nn.Module, found: Planned, values: dict[int, Any], leaves: list[Any], autocast: torch.dtype | None,
    args: tuple[Any, ...], kwargs: dict[str, Any],
) -> Any:  # fmt: skip
    plan = found.plan
    if found.checkpointed:
        function = getattr(layer, CHECKPOINT_FUNCTION)
        generators = _generators_to_restore(function, leaves[0])
        if generators is None:

            def run(*given: Any) -> Any:
                inputs = dict(enumerate(flattened(given, kwargs)[1]))
                return plan.run(layer, _with_seed(plan, {**values, **inputs}), autocast)

            return function(run, *args)
    values.update(enumerate(leaves))
    run_plan = functools.partial(plan.run, layer, _with_seed(plan, values), autocast)
    return run_plan(Checkpoint(run_plan, leaves[0], generators)) if found.checkpointed else run_plan()


def trial_calls(layer: nn.Module) -> list[tuple[Any, ...]]:
    """The signatures that a training step will probably have, so that `apply` can tell beforehand."""
    widths = [norm.width(child) for child in layer.children() if norm.is_candidate(child)]
    if not widths or not isinstance(widths[0], int):
        return []
    found = []
    for rank in (3, 2):
        tensor = ("tensor", rank, torch.float32, False)
        keywords: dict[str, Any] = {}
        for parameter in list(inspect.signature(type(layer).forward).parameters.values())[2:]:
            if parameter.name == "position_embeddings":
                keywords[parameter.name] = ("tuple", (tensor, tensor))
            elif parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                keywords[parameter.name] = ("constant", None) if "mask" in parameter.name else tensor
        found.append(((tensor, *keywords.values()), tuple(keywords), widths[0], "cpu", None, True))
    return found


def foreseen(layer: nn.Module) -> Planned | str:
    """The plan that the layer will probably run, or the reason that it has none."""
    results = []
    for signature in trial_calls(layer):
        results.append(_planned(layer, signature, False))
        if not isinstance(results[-1], str):
            return results[-1]
    return results[0] if results else "its norms are not over the last dimension"


def kind_of(layer: nn.Module) -> Any:
    """Equal for layers that will probably get the same plan."""
    return tuple(
        (name, type(module), has_hooks(module), own_forward(module)) for name, module in layer.named_modules()
    )
