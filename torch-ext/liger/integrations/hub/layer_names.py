"""Layer names, and the mappings from names to our layers that the loader takes.

A *layer name*, such as "RMSNorm", is the tag that `use_kernel_forward_from_hub` puts on a class or a
function.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import nn

from ... import layers
from ..loader_private import function_layers

DEVICES = ("cpu", "cuda", "mps", "npu", "rocm", "xpu")

#: Maps a layer name to the layer class that is to be bound to it.
ChosenLayers = Mapping[str, type[nn.Module]]

#: The default layer for each name.
LAYERS: dict[str, type[nn.Module]] = {
    "RMSNorm": layers.LigerRMSNorm,
    "RMSNormZeroCentered": layers.LigerRMSNorm,
    "RMSNormGated": layers.LigerRMSNormGated,
    "LayerNorm": layers.LigerLayerNorm,
    "GroupNorm": layers.LigerGroupNorm,
    "PolyNorm": layers.LigerPolyNorm,
    "DyT": layers.LigerDyT,
    "ReLUSquared": layers.LigerReLUSquared,
    "rotary_pos_emb": layers.liger_rotary_pos_emb_layer,
    "RotaryAttention": layers.LigerRotaryAttention,
    "SwiGLUMLP": layers.LigerSwiGLUMLP,
    "GeGLUMLP": layers.LigerGEGLUMLP,
    "GroupedExperts": layers.LigerExperts,
    "PlannedLayer": layers.LigerPlannedLayer,
    "ForCausalLMLoss": layers.LigerForCausalLMLossLayer,
}


#: For a module that `apply` has swapped under this switch, the layer name that stands for the same swap.
NAME_OF_SWITCH = {
    "rms_norm": "RMSNorm",
    "layer_norm": "LayerNorm",
    "group_norm": "GroupNorm",
    "poly_norm": "PolyNorm",
    "dyt": "DyT",
    "relu_squared": "ReLUSquared",
    "rope": "RotaryAttention",
    "swiglu": "SwiGLUMLP",
    "geglu": "GeGLUMLP",
    "experts": "GroupedExperts",
    "fusions": "PlannedLayer",
}


class LocalRepository(NamedTuple):
    """What the loader needs of a `LayerRepository`, for a layer of this build. Nothing is downloaded."""

    layer: type[nn.Module]

    @property
    def layer_name(self) -> str:
        return self.layer.__name__

    def load(self) -> type[nn.Module]:
        return self.layer


def mapping_to(chosen: ChosenLayers) -> dict[str, dict[str, Any]]:
    """A mapping for the loader that gives these layers in every mode and on every device."""
    return {name: dict.fromkeys(DEVICES, LocalRepository(layer)) for name, layer in chosen.items()}


def empty_mapping(names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """A mapping for the loader that has no layer for these names, even if it inherits one."""
    return {name: {device: {} for device in DEVICES} for name in names}


def layers_in_config(config: Any) -> dict[str, type[nn.Module]]:
    """The layers of ours that a `KernelConfig` names, on whichever device and in whichever mode."""
    return {
        name: layer
        for name, devices in (config.kernel_mapping if config else {}).items()
        for modes in devices.values()
        for repository in (modes.values() if isinstance(modes, dict) else (modes,))
        if isinstance(layer := getattr(layers, getattr(repository, "layer_name", ""), None), type)
    }


def declared_name(module: nn.Module) -> str | None:
    """The layer name of the module's class, if it has one."""
    return getattr(type(module), "kernel_layer_name", None)


def declared_names(model: nn.Module) -> dict[nn.Module, str]:
    """The layer names of the model's modules, and of the tagged functions that they call."""
    found = (layer for module in model.modules() for layer in (module, *function_layers(module)))
    return {layer: name for layer in found if (name := declared_name(layer)) is not None}


def signature_matches(module: nn.Module, layer: type[nn.Module]) -> bool:
    """The loader's own check, which it makes only for the first class that it binds a layer to."""
    own, ours = (inspect.signature(cls.forward).parameters.values() for cls in (type(module), layer))
    return [p.kind for p in own] == [p.kind for p in ours]
