"""`KernelizeRequest`: the record of a `kernelize` call that stays on the model, and how it is undone.

transformers runs the loader again in `train()`, `eval()` and `set_use_kernels`, and `revert` strips a model
of its swaps. The request is what brings our layers back after each.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from .. import swaps
from ..apply import apply, is_applied
from ..report import DECIDED
from . import binding, layer_names, loader_patches
from .model_parts import is_transformers_model, outermost_models, parts_of


def _set_use_kernels(module: nn.Module, use_kernels: bool, *args: Any, **kwargs: Any) -> None:
    """transformers' `set_use_kernels`, for a kernelized module that is not a transformers model."""
    for owner in outermost_models(module):
        owner.set_use_kernels(use_kernels, *args, **kwargs)  # type: ignore[operator]
    if not use_kernels:
        _undo(module, _swapped_by_name(module))


class KernelizeRequest(NamedTuple):
    """The arguments of `kernelize`. It stays on the model until it is undone, even through an `apply`."""

    head: bool  # whether to fuse the head too
    config_before: Any  # the model's earlier `KernelConfig`, or None
    inherits: bool  # without such a config, whether the model was using transformers' default kernels

    @property
    def chosen(self) -> dict[str, type[nn.Module]]:
        return {**layer_names.LAYERS, **layer_names.layers_in_config(self.config_before)}

    def swap(self, model: nn.Module) -> None:
        """Swap the model's parts as `apply` does, and have the loader bind the matching layers."""
        vars(model)[swaps.BY_NAME] = True
        for part in parts_of(model):
            binding.drop_instance_forwards(part, self.chosen)
            apply(part, fused_linear_cross_entropy=self.head, cross_entropy=self.head)
            for module in part.modules():
                if module is part or is_applied(module):
                    vars(module)[swaps.BY_NAME] = True
            binding.warn_of_left_modules(part, self.chosen)
            binding.bind(part, self.chosen)
        if not is_transformers_model(model) and not swaps.is_protected_from_kernelize(model):
            swaps.put_method(model, "set_use_kernels", _set_use_kernels)

    def configure(self, model: Any) -> None:
        """Give a transformers model the `kernel_config` with which its own passes bind our layers."""
        model.kernel_config = _mapped_config_class()(
            binding.mapping_for(model, self.chosen, self.config_before), self
        )

    def resume(self, model: Any) -> None:
        """Kernelize the model again, after `revert` has stripped it."""
        self.swap(model)
        if is_transformers_model(model):
            self.configure(model)
            model.set_use_kernels(True)

    @contextlib.contextmanager
    def undone_if_switched_off(self, model: Any) -> Iterator[None]:
        """Wraps each pass of transformers'. Cleans up after it, or undoes the request if kernels are off."""
        modules = _swapped_by_name(model)
        try:
            yield
        finally:
            if model.use_kernels:
                binding.settle(model, self.chosen)
            else:
                _undo(model, modules)


def _undo(model: Any, modules: list[nn.Module]) -> None:
    """Undo the request on `model` and those on its submodules. `modules` are the ones to strip."""
    for module in modules:
        swaps.strip(module)
    with loader_patches.without_placement_hooks(model):
        for layer in layer_names.declared_names(model):
            if not swaps.has_swap(layer, "forward"):
                loader_patches.unbind(layer)
    for holder in model.modules():
        request = vars(holder).pop(swaps.KERNELIZED, None)
        if request is not None and is_transformers_model(holder):
            if isinstance(holder.kernel_config, _mapped_config_class()):
                holder.kernel_config = request.config_before
            if holder is not model:
                holder.set_use_kernels(False)


def _is_under_apply(model: nn.Module) -> bool:
    """Whether the user has called `apply` on the model."""
    return any(map(is_applied, [model] if is_transformers_model(model) else model.modules()))


def _swapped_by_name(model: nn.Module) -> list[nn.Module]:
    """The modules that undoing a request strips: all but those that the user's `apply` has decided on."""
    return [m for m in model.modules() if not is_applied(m)] if swaps.BY_NAME in vars(model) else []


def _has_work(model: nn.Module, request: KernelizeRequest) -> bool:
    """Whether any part of the model has a layer name of ours, or a module that `apply` recognises."""
    return any(
        any(DECIDED in vars(module) for module in part.modules())
        or not request.chosen.keys().isdisjoint(layer_names.declared_names(part).values())
        for part in parts_of(model)
    )


@contextlib.contextmanager
def undone_on_failure(model: nn.Module) -> Iterator[None]:
    try:
        yield
    except BaseException:
        _undo(model, _swapped_by_name(model))
        raise


def make_request(model: Any, head: bool, config: Any = None, inherits: bool = False) -> None:
    """Kernelize `model`, up to transformers' own pass, which follows the `kernel_config` that this sets.

    `config` and `inherits` describe the model's kernels before. A repeated request keeps those of the first.
    """
    earlier = vars(model).get(swaps.KERNELIZED)
    if earlier is not None and (config is None or isinstance(config, _mapped_config_class())):
        config, inherits = earlier.config_before, earlier.inherits
    request = vars(model)[swaps.KERNELIZED] = KernelizeRequest(head, config, inherits)
    if not _is_under_apply(model):  # otherwise the user's switches hold until `revert`
        request.swap(model)
    if _has_work(model, request):
        if is_transformers_model(model):
            request.configure(model)
    elif model in parts_of(model):
        raise ValueError(f"model has no layer named {', '.join(request.chosen)}, and none that computes one")
    else:  # a mere wrapper, such as PEFT's
        del vars(model)[swaps.KERNELIZED]
        for module in (model, *(inner for part in parts_of(model) for inner in part.modules())):
            if swaps.BY_NAME in vars(module):
                swaps.strip(module)


@functools.cache
def _mapped_config_class() -> type:
    """The class is defined on demand, so that importing liger does not import transformers."""
    from transformers import KernelConfig

    class MappedKernelConfig(KernelConfig):
        """The config of a kernelized model. It pickles as the earlier one, and so loads without liger."""

        def __init__(self, mapping: dict[str, Any], request: KernelizeRequest) -> None:
            before = request.config_before or KernelConfig(inherit_mapping=request.inherits)
            super().__init__(mapping, before.use_local_kernel, before.inherit_mapping)
            self.request, self.before = request, before

        def __deepcopy__(self, memo: dict[int, Any]) -> MappedKernelConfig:
            return type(self)(copy.deepcopy(self.kernel_mapping, memo), copy.deepcopy(self.request, memo))

        def __reduce__(self) -> tuple[object, ...]:
            return copy.copy, (self.before,)

    return MappedKernelConfig
