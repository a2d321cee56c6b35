"""Has `kernels.kernelize` bind layers to modules whose classes have no layer name.

The loader reads a name from a module's class, and compares that class's `forward` with the layer's. So
during its pass, each such module is of a subclass that has the name and the layer's signature. The model's
own classes never change, and neither does any other model.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from .. import layers
from ..core.modules import forward_slot
from .loader_private import function_layers

DEVICES = ("cpu", "cuda", "mps", "npu", "rocm", "xpu")

#: A model's name for a layer -> our layer.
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


class _Loaded(NamedTuple):
    """What `kernels` asks of a repository, for a layer of this very build."""

    layer: type[nn.Module]

    @property
    def layer_name(self) -> str:
        return self.layer.__name__

    def load(self) -> type[nn.Module]:
        return self.layer


def everywhere(chosen: Mapping[str, type[nn.Module]]) -> dict[str, dict[str, Any]]:
    """As a mapping for the loader, in every mode and on every device."""
    return {name: dict.fromkeys(DEVICES, _Loaded(layer)) for name, layer in chosen.items()}


def own_name(module: nn.Module) -> str | None:
    return getattr(type(module), "kernel_layer_name", None)


def own_names(model: nn.Module) -> set[str]:
    """Those that the classes of its modules have, and the functions that they call."""
    found = (own_name(layer) for module in model.modules() for layer in (module, *function_layers(module)))
    return {name for name in found if name is not None}


@functools.lru_cache(256)
def _named_class(cls: type[nn.Module], name: str, layer: type[nn.Module]) -> type[nn.Module]:
    from kernels import use_kernel_forward_from_hub

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return cls.forward(self, *args, **kwargs)

    vars(forward)["__signature__"] = inspect.signature(layer.forward)
    return use_kernel_forward_from_hub(name)(type(cls.__name__, (cls,), {"forward": forward}))


@contextlib.contextmanager
def named(names: Mapping[nn.Module, str], chosen: Mapping[str, Any]) -> Iterator[None]:
    """Meanwhile, each of these modules has that layer name, and fits the layer that is chosen for it."""
    classes: dict[nn.Module, Any] = {module: type(module) for module in names}
    try:
        for module, name in names.items():
            module.__class__ = _named_class(classes[module], name, chosen[name])
        yield
    finally:
        for module, cls in classes.items():
            module.__class__ = cls


@contextlib.contextmanager
def under_placement_hooks(model: nn.Module) -> Iterator[None]:
    """The loader writes to `forward`, where accelerate's hook for a `device_map` has to stay."""
    slots = {module: slot for module in model.modules() if (slot := forward_slot(module)) != "forward"}
    hooks = {module: module.forward for module in slots}
    for module, slot in slots.items():
        module.forward = vars(module).pop(slot)
    try:
        yield
    finally:
        for module, slot in slots.items():
            vars(module).update({slot: module.forward, "forward": hooks[module]})
