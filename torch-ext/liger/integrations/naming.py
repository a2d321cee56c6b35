"""Has `kernels.kernelize` bind layers to modules whose classes have no layer name.

The loader reads a name from a module's class, and compares that class's `forward` with the layer's. So
during its pass, each such module is of a subclass that has the name and the layer's signature. The model's
own classes never change, and neither does any other model.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from .. import layers
from ..core.modules import forward_slot, own_forward
from .loader_private import REPOSITORY, function_layers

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


def nowhere(names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """As a mapping that has no layer for these names, whatever it inherits."""
    return {name: {device: {} for device in DEVICES} for name in names}


def own_name(module: nn.Module) -> str | None:
    return getattr(type(module), "kernel_layer_name", None)


def own_names(model: nn.Module) -> dict[nn.Module, str]:
    """Those that the classes of its modules have, and the functions that they call."""
    found = (layer for module in model.modules() for layer in (module, *function_layers(module)))
    return {layer: name for layer in found if (name := own_name(layer)) is not None}


def fits(module: nn.Module, layer: type[nn.Module]) -> bool:
    """The loader checks that only for the first class that a layer is bound to in a process."""
    own, ours = (inspect.signature(cls.forward).parameters.values() for cls in (type(module), layer))
    return [p.kind for p in own] == [p.kind for p in ours]


def bound_layer(module: nn.Module) -> type[nn.Module] | None:
    """The layer that the loader has bound to the module from a mapping of ours."""
    repository = vars(module).get(REPOSITORY)
    return repository.layer if isinstance(repository, _Loaded) else None


def unbind(module: nn.Module) -> None:
    # kernels 0.18 resets a layer by binding its class's `forward`, which for a function cannot be pickled.
    if bound_layer(module) is not None or own_forward(module) is None:
        vars(module).pop("forward", None)
        vars(module).pop(REPOSITORY, None)


@contextlib.contextmanager
def keeping_other_layers(model: nn.Module, ours: Collection[str]) -> Iterator[None]:
    """The loader resets each layer for which its mapping has nothing."""
    states = [vars(layer) for layer, name in own_names(model).items() if name not in ours]
    kept = [{key: state[key] for key in ("forward", REPOSITORY) if key in state} for state in states]
    try:
        yield
    finally:
        for state, binding in zip(states, kept):
            state.update(binding)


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
