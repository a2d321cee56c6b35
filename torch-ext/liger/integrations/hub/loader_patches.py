"""Workarounds that let the loader's pass, `kernels.kernelize`, bind our layers and disturb nothing else.

The loader reads a layer name from a module's class, and compares that class's `forward` with the layer's. So
during its pass, a module whose class has no name is made an instance of a subclass that has the name and the
layer's signature. The model's own classes never change, and neither does any other model.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import nn

from ...core.modules import forward_attribute, instance_forward
from ..loader_private import REPOSITORY
from .layer_names import LocalRepository, declared_names


def bound_layer(module: nn.Module) -> type[nn.Module] | None:
    """The layer that the loader has bound to the module, if it came from a mapping of ours."""
    repository = vars(module).get(REPOSITORY)
    return repository.layer if isinstance(repository, LocalRepository) else None


def unbind(module: nn.Module) -> None:
    """Remove our layer from the module, or the leftover of the loader's reset. Others' kernels stay."""
    # kernels 0.18 resets a layer by binding its class's `forward`, which for a function cannot be pickled.
    if bound_layer(module) is not None or instance_forward(module) is None:
        vars(module).pop("forward", None)
        vars(module).pop(REPOSITORY, None)


@contextlib.contextmanager
def keeping_other_layers(model: nn.Module, ours: Collection[str]) -> Iterator[None]:
    """Restore others' kernels afterwards: the loader resets each layer for which its mapping has nothing."""
    states = [vars(layer) for layer, name in declared_names(model).items() if name not in ours]
    kept = [{key: state[key] for key in ("forward", REPOSITORY) if key in state} for state in states]
    try:
        yield
    finally:
        for state, binding in zip(states, kept):
            state.update(binding)


@functools.lru_cache(256)
def _named_class(cls: type[nn.Module], name: str, layer: type[nn.Module]) -> type[nn.Module]:
    """A subclass of `cls` that has the layer name `name`, and the signature of `layer.forward`."""
    from kernels import use_kernel_forward_from_hub

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return cls.forward(self, *args, **kwargs)

    vars(forward)["__signature__"] = inspect.signature(layer.forward)
    return use_kernel_forward_from_hub(name)(type(cls.__name__, (cls,), {"forward": forward}))


@contextlib.contextmanager
def temporarily_named(names: Mapping[nn.Module, str], chosen: Mapping[str, object]) -> Iterator[None]:
    """Inside, each of these modules has its layer name, and the signature of the layer chosen for it."""
    classes: dict[nn.Module, Any] = {module: type(module) for module in names}
    try:
        for module, name in names.items():
            module.__class__ = _named_class(classes[module], name, chosen[name])
        yield
    finally:
        for module, cls in classes.items():
            module.__class__ = cls


@contextlib.contextmanager
def without_placement_hooks(model: nn.Module) -> Iterator[None]:
    """Inside, `forward` is what accelerate's `device_map` hook wraps. Afterwards the hook wraps the result.

    The loader assigns to `forward`, which would otherwise remove the hook.
    """
    slots = {module: slot for module in model.modules() if (slot := forward_attribute(module)) != "forward"}
    hooks = {module: module.forward for module in slots}
    for module, slot in slots.items():
        module.forward = vars(module).pop(slot)
    try:
        yield
    finally:
        for module, slot in slots.items():
            vars(module).update({slot: module.forward, "forward": hooks[module]})
