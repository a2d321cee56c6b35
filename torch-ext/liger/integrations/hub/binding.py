"""Runs the loader over a model that `apply` has swapped, and reconciles the layers and the swaps.

The loader goes by a module's name alone, and `apply` by what the module computes. Where they disagree,
`apply` wins. Throughout, `chosen` maps each layer name that we serve to its layer.
"""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import nn

from ...recognition import gated_norm
from .. import swaps
from ..apply import is_applied
from ..loader_private import REPOSITORY, function_layers
from ..report import DECIDED
from . import layer_names, loader_patches
from .layer_names import ChosenLayers


def _why_left(module: nn.Module, chosen: ChosenLayers) -> str | None:
    """Why the module keeps its own `forward`; None if nothing speaks against our layer."""
    if DECIDED in vars(module):
        return next(iter(vars(module)[DECIDED].values()), None)
    name = layer_names.declared_name(module)
    if name is not None and name in chosen and not layer_names.signature_matches(module, chosen[name]):
        return f"its forward takes other arguments than {chosen[name].__name__}'s"
    return None


def _excluded(model: nn.Module, chosen: ChosenLayers) -> set[nn.Module]:
    """The modules that get no layer, whatever their name.

    They are those that are left, and the tagged functions of a module that is swapped or that the user's own
    `apply` has decided on.
    """
    excluded = {layer for layer in layer_names.declared_names(model) if _why_left(layer, chosen)}
    for module in model.modules():
        if is_applied(module) or (DECIDED in vars(module) and not _why_left(module, chosen)):
            excluded.update(function_layers(module))
    return excluded


def mapping_for(model: nn.Module, chosen: ChosenLayers, config: Any = None) -> dict[str, Any]:
    """The mapping for transformers' own passes of the loader: `config`'s entries, overridden by ours.

    The loader logs every name that it cannot find, so the model's other names get empty entries.
    """
    names, excluded = layer_names.declared_names(model), _excluded(model, chosen)
    wanted = {name for layer, name in names.items() if layer not in excluded}
    return {
        **{name: {} for name in names.values()},
        **(config.kernel_mapping if config else {}),
        **layer_names.mapping_to(chosen),
        **layer_names.empty_mapping(chosen.keys() & set(names.values()) - wanted),
    }


def _names_by_swap(model: nn.Module, chosen: ChosenLayers) -> dict[nn.Module, str]:
    """A layer name for each module that `apply` has just swapped.

    That is the name of its class if we have a layer for it, and otherwise the name that stands for the swap.
    """
    names = {}
    for module in model.modules():
        if (function := swaps.installed_swap(module)) is not None:
            op = next(iter(vars(module).get(DECIDED, ())), None)
            if (own := layer_names.declared_name(module)) is not None and own in chosen:
                names[module] = own
            elif op in layer_names.NAME_OF_SWITCH:  # a hyper-connection has no layer name, and keeps its swap
                names[module] = (
                    "RMSNormGated" if function is gated_norm.forward else layer_names.NAME_OF_SWITCH[op]
                )
    return names


def _with_chosen_name(model: nn.Module, chosen: ChosenLayers) -> list[nn.Module]:
    return [module for module in model.modules() if layer_names.declared_name(module) in chosen]


def drop_instance_forwards(model: nn.Module, chosen: ChosenLayers) -> None:
    """Remove each instance's own `forward`, with a warning. The loader is about to overwrite it anyway.

    Otherwise `apply` would leave those modules.
    """
    replaced = list(filter(swaps.has_foreign_forward, _with_chosen_name(model, chosen)))
    for kind in dict.fromkeys(type(module).__name__ for module in replaced):
        warnings.warn(
            f"liger.kernelize drops the forward that a {kind} was given; apply keeps it", stacklevel=5
        )
    for module in replaced:
        with loader_patches.without_placement_hooks(module):
            del module.forward


def warn_of_left_modules(model: nn.Module, chosen: ChosenLayers) -> None:
    """Warn of each class that has a name of ours but keeps its `forward`. Its author expects our layer."""
    reasons = {
        type(m).__name__: reason for m in _with_chosen_name(model, chosen) if (reason := _why_left(m, chosen))
    }
    for kind, reason in reasons.items():
        warnings.warn(f"liger leaves {kind} as it is: {reason}", stacklevel=5)


def _run_loader(model: nn.Module, chosen: ChosenLayers) -> None:
    """One pass of `kernels.kernelize` with only our layers. Others' kernels stay bound."""
    import kernels

    device = next(model.parameters(), torch.empty(0)).device
    mapping = {
        **layer_names.empty_mapping(layer_names.declared_names(model).values()),
        **layer_names.mapping_to(chosen),
    }
    with (
        kernels.use_kernel_mapping(mapping, inherit_mapping=False),
        loader_patches.keeping_other_layers(model, chosen),
    ):
        mode = kernels.Mode.TRAINING | kernels.Mode.TORCH_COMPILE
        kernels.kernelize(model, mode=mode, device="cpu" if device.type == "meta" else device)


def _convert_to_swap(module: nn.Module) -> bool:
    """Replace the loader's layer with the equivalent swap, which has the module's own signature.

    Returns False if the module had none of our layers.
    """
    function = swaps.swap_of(module)
    swaps.undo(module)
    vars(module).pop("forward", None)
    if function is not None:
        swaps.put_forward(module, function)
    return function is not None


def bind(model: nn.Module, chosen: ChosenLayers) -> None:
    """Have the loader bind a layer in place of each swap, and then turn those layers back into swaps."""
    names, excluded = _names_by_swap(model, chosen), _excluded(model, chosen)
    # The loader would refuse the signature of a class that computes something else under a name of ours.
    left = {
        layer: name
        for layer, name in layer_names.declared_names(model).items()
        if layer in excluded and name in chosen
    }
    for module in names:
        swaps.undo(module)
    with loader_patches.without_placement_hooks(model):
        with loader_patches.temporarily_named({**left, **names}, chosen):
            _run_loader(model, chosen)
        for layer in left:
            loader_patches.unbind(layer)
        for module in names:
            if not _convert_to_swap(module) and (decided := vars(module).get(DECIDED)):
                decided[next(iter(decided))] = "the loader has bound none of our layers to it"


def settle(model: nn.Module, chosen: ChosenLayers) -> None:
    """Clean up after a pass of transformers', which goes by name alone and leaves a layer under each swap."""
    excluded = _excluded(model, chosen)
    with loader_patches.without_placement_hooks(model):
        for layer in layer_names.declared_names(model):
            if layer in excluded:
                loader_patches.unbind(layer)
            elif DECIDED in vars(layer) and loader_patches.bound_layer(layer) is not None:
                _convert_to_swap(layer)
                if is_applied(layer):
                    del vars(layer)[REPOSITORY]
