"""The way in through `kernels.kernelize`, by layer name.

`apply` finds what each module computes, which gives it a name. The loader picks the layer for that name, and
the module is swapped to that layer as `apply` would swap it. So a step runs the same code either way.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import layers
from ..core import checks
from ..recognition import gated_norm
from . import naming, swaps
from .apply import apply, is_applied
from .loader_private import REPOSITORY, function_layers
from .report import DECIDED, check_model

#: A switch of `apply` -> the layer name of the modules that it swaps.
_NAMES = {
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


def _version_conflict() -> str | None:
    """transformers names no layers beside a `kernels` that it does not accept, and says nothing."""
    from transformers.utils import import_utils as theirs

    if theirs.is_kernels_available() or not hasattr(theirs, "KERNELS_MAX_VERSION"):
        return None
    installed = getattr(sys.modules.get("kernels"), "__version__", None)
    return (
        f"transformers ignores {f'kernels {installed}' if installed else 'this installation of kernels'}, "
        f"so its layers have no names. Install 'kernels>={theirs.KERNELS_MIN_VERSION},"
        f"<{theirs.KERNELS_MAX_VERSION}', or call liger.apply(model), which needs no names."
    )


def _check_versions() -> None:
    import transformers

    if not hasattr(transformers.PreTrainedModel, "set_use_kernels"):
        raise ImportError(
            f"transformers {transformers.__version__} keeps no kernels of one model's own. "
            "Upgrade it, or call liger.apply(model)."
        )
    if conflict := _version_conflict():
        raise ImportError(conflict)


def kernel_mapping() -> dict[str, dict[str, Any]]:
    """Our layers by layer name, for `kernels.use_kernel_mapping`, in every mode and on every device."""
    if "transformers" in sys.modules and (conflict := _version_conflict()):
        warnings.warn(f"liger: {conflict}", stacklevel=2)
    return naming.everywhere(naming.LAYERS)


def _is_transformers_model(module: nn.Module) -> bool:
    return hasattr(type(module), "use_kernels")


def _outermost_models(module: nn.Module) -> list[nn.Module]:
    if _is_transformers_model(module):
        return [module]
    return [model for child in module.children() for model in _outermost_models(child)]


def _own_parts(module: nn.Module) -> list[nn.Module]:
    """The largest ones that neither hold a transformers model nor belong to one, such as a projector."""
    owned = {inner for owner in _outermost_models(module) for inner in owner.modules()}

    def parts(of: nn.Module) -> list[nn.Module]:
        if of in owned:
            return []
        return [part for child in of.children() for part in parts(child)] if _outermost_models(of) else [of]

    return list(dict.fromkeys(parts(module)))


def _chosen_in(config: Any) -> dict[str, type[nn.Module]]:
    """The layers of ours that a `KernelConfig` names, on whichever device and in whichever mode."""
    return {
        name: layer
        for name, devices in (config.kernel_mapping if config else {}).items()
        for modes in devices.values()
        for repository in (modes.values() if isinstance(modes, dict) else (modes,))
        if isinstance(layer := getattr(layers, getattr(repository, "layer_name", ""), None), type)
    }


def _why_left(module: nn.Module, chosen: dict[str, Any]) -> str | None:
    if DECIDED in vars(module):
        return next(iter(vars(module)[DECIDED].values()), None)
    name = naming.own_name(module)
    if name in chosen and not naming.fits(module, chosen[name]):
        return f"its forward takes other arguments than {chosen[name].__name__}'s"
    return None


def _spare(model: nn.Module, chosen: dict[str, Any]) -> set[nn.Module]:
    """What is to get no layer, whatever its name: it is left, or `apply` has decided for its caller."""
    spare = {layer for layer in naming.own_names(model) if _why_left(layer, chosen)}
    for module in model.modules():
        if is_applied(module) or (DECIDED in vars(module) and not _why_left(module, chosen)):
            spare.update(function_layers(module))
    return spare


def _mapping(model: nn.Module, chosen: dict[str, Any], config: Any = None) -> dict[str, Any]:
    """The loader logs every name that it cannot find, so the model's other names get empty entries."""
    names, spare = naming.own_names(model), _spare(model, chosen)
    wanted = {name for layer, name in names.items() if layer not in spare}
    return {
        **{name: {} for name in names.values()},
        **(config.kernel_mapping if config else {}),
        **naming.everywhere(chosen),
        **naming.nowhere(chosen.keys() & set(names.values()) - wanted),
    }


def _names_by_swap(model: nn.Module, chosen: dict[str, Any]) -> dict[nn.Module, str]:
    """For each module that `apply` has just swapped. A class's own name counts, if we have a layer for it."""
    names = {}
    for module in model.modules():
        if (function := getattr(swaps.own_forward(module), "swap", None)) is not None:
            op = next(iter(vars(module).get(DECIDED, ())), None)
            if (own := naming.own_name(module)) in chosen:
                names[module] = own
            elif op in _NAMES:  # a hyper-connection has no layer name, and keeps its swap
                names[module] = "RMSNormGated" if function is gated_norm.forward else _NAMES[op]
    return names


def _named(model: nn.Module, chosen: dict[str, Any]) -> list[nn.Module]:
    return [module for module in model.modules() if naming.own_name(module) in chosen]


def _drop_own_forwards(model: nn.Module, chosen: dict[str, Any]) -> None:
    """As the loader is about to. `apply` would leave those modules."""
    replaced = list(filter(swaps.foreign_forward, _named(model, chosen)))
    for kind in dict.fromkeys(type(module).__name__ for module in replaced):
        warnings.warn(
            f"liger.kernelize drops the forward that a {kind} was given; apply keeps it", stacklevel=5
        )
    for module in replaced:
        with naming.under_placement_hooks(module):
            del module.forward


def _warn_of_left_modules(model: nn.Module, chosen: dict[str, Any]) -> None:
    """Whoever has named a class expects our layer there."""
    reasons = {type(m).__name__: reason for m in _named(model, chosen) if (reason := _why_left(m, chosen))}
    for kind, reason in reasons.items():
        warnings.warn(f"liger leaves {kind} as it is: {reason}", stacklevel=5)


def _run_loader(model: nn.Module, chosen: dict[str, Any]) -> None:
    import kernels

    device = next(model.parameters(), torch.empty(0)).device
    mapping = {**naming.nowhere(naming.own_names(model).values()), **naming.everywhere(chosen)}
    with (
        kernels.use_kernel_mapping(mapping, inherit_mapping=False),
        naming.keeping_other_layers(model, chosen),
    ):
        mode = kernels.Mode.TRAINING | kernels.Mode.TORCH_COMPILE
        kernels.kernelize(model, mode=mode, device="cpu" if device.type == "meta" else device)


def _take_over(module: nn.Module) -> bool:
    """Turn the loader's layer into a swap, which has the signature of the module's own `forward`."""
    function = swaps.swap_of(module)
    swaps.undo(module)
    vars(module).pop("forward", None)
    if function is not None:
        swaps.put_forward(module, function)
    return function is not None


def _bind(model: nn.Module, chosen: dict[str, Any]) -> None:
    names, spare = _names_by_swap(model, chosen), _spare(model, chosen)
    # The loader would refuse the signature of a class that computes something else under a name of ours.
    left = {
        layer: name for layer, name in naming.own_names(model).items() if layer in spare and name in chosen
    }
    for module in names:
        swaps.undo(module)
    with naming.under_placement_hooks(model):
        with naming.named({**left, **names}, chosen):
            _run_loader(model, chosen)
        for layer in left:
            naming.unbind(layer)
        for module in names:
            if not _take_over(module) and (decided := vars(module).get(DECIDED)):
                decided[next(iter(decided))] = "the loader has bound none of our layers to it"


def _settle(model: nn.Module, chosen: dict[str, Any]) -> None:
    """After transformers' pass, which goes by the name alone, and leaves its layer beneath each swap."""
    spare = _spare(model, chosen)
    with naming.under_placement_hooks(model):
        for layer in naming.own_names(model):
            if layer in spare:
                naming.unbind(layer)
            elif DECIDED in vars(layer) and naming.bound_layer(layer) is not None:
                _take_over(layer)
                if is_applied(layer):
                    del vars(layer)[REPOSITORY]


def _set_use_kernels(module: nn.Module, use_kernels: bool, *args: Any, **kwargs: Any) -> None:
    """transformers' method, for a kernelized module that is not one of its models."""
    for owner in _outermost_models(module):
        owner.set_use_kernels(use_kernels, *args, **kwargs)  # type: ignore[operator]
    if not use_kernels:
        _undo(module, _not_applied(module))


class _Request(NamedTuple):
    """What `kernelize` was asked for. It stays on the model, also under `apply`, until it is undone."""

    head: bool
    config_before: Any
    inherits: bool  # whether the model had transformers' own kernels, if it had no config

    @property
    def chosen(self) -> dict[str, type[nn.Module]]:
        return {**naming.LAYERS, **_chosen_in(self.config_before)}

    def swap(self, model: nn.Module) -> None:
        vars(model)[swaps.BY_NAME] = True
        for part in _parts(model):
            _drop_own_forwards(part, self.chosen)
            apply(part, fused_linear_cross_entropy=self.head, cross_entropy=self.head)
            for module in part.modules():
                if module is part or is_applied(module):
                    vars(module)[swaps.BY_NAME] = True
            _warn_of_left_modules(part, self.chosen)
            _bind(part, self.chosen)
        if not _is_transformers_model(model) and not swaps.is_held(model):
            swaps.put(model, "set_use_kernels", _set_use_kernels)

    def configure(self, model: Any) -> None:
        """For transformers' own passes."""
        model.kernel_config = _mapped_config_class()(_mapping(model, self.chosen, self.config_before), self)

    def resume(self, model: Any) -> None:
        """After `revert`."""
        self.swap(model)
        if _is_transformers_model(model):
            self.configure(model)
            model.set_use_kernels(True)

    @contextlib.contextmanager
    def undone_if_switched_off(self, model: Any) -> Iterator[None]:
        modules = _not_applied(model)
        try:
            yield
        finally:
            if model.use_kernels:
                _settle(model, self.chosen)
            else:
                _undo(model, modules)


def _parts(model: nn.Module) -> list[nn.Module]:
    """Those that a request on this module is for. Each transformers model inside it has its own."""
    return [model] if _is_transformers_model(model) else _own_parts(model)


def _undo(model: Any, modules: list[nn.Module]) -> None:
    """Of a request on this model, and of any on a part of it."""
    for module in modules:
        swaps.strip(module)
    with naming.under_placement_hooks(model):
        for layer in naming.own_names(model):
            if not swaps.holds(layer, "forward"):
                naming.unbind(layer)
    for holder in model.modules():
        request = vars(holder).pop(swaps.KERNELIZED, None)
        if request is not None and _is_transformers_model(holder):
            if isinstance(holder.kernel_config, _mapped_config_class()):
                holder.kernel_config = request.config_before
            if holder is not model:
                holder.set_use_kernels(False)


def _is_under_apply(model: nn.Module) -> bool:
    return any(map(is_applied, [model] if _is_transformers_model(model) else model.modules()))


def _not_applied(model: nn.Module) -> list[nn.Module]:
    return [m for m in model.modules() if not is_applied(m)] if swaps.BY_NAME in vars(model) else []


def _has_ours(model: nn.Module, request: _Request) -> bool:
    return any(
        any(DECIDED in vars(module) for module in part.modules())
        or not request.chosen.keys().isdisjoint(naming.own_names(part).values())
        for part in _parts(model)
    )


@contextlib.contextmanager
def _undone_on_failure(model: nn.Module) -> Iterator[None]:
    try:
        yield
    except BaseException:
        _undo(model, _not_applied(model))
        raise


def _request(model: Any, head: bool, config: Any = None, inherits: bool = False) -> None:
    """All but transformers' own pass, which goes by the `kernel_config` that this leaves."""
    earlier = vars(model).get(swaps.KERNELIZED)
    if earlier is not None and (config is None or isinstance(config, _mapped_config_class())):
        config, inherits = earlier.config_before, earlier.inherits
    request = vars(model)[swaps.KERNELIZED] = _Request(head, config, inherits)
    if not _is_under_apply(model):  # whose switches hold until `revert`
        request.swap(model)
    if _has_ours(model, request):
        if _is_transformers_model(model):
            request.configure(model)
    elif model in _parts(model):
        raise ValueError(f"model has no layer named {', '.join(request.chosen)}, and none that computes one")
    else:  # a mere wrapper, such as PEFT's
        del vars(model)[swaps.KERNELIZED]
        for module in (model, *(inner for part in _parts(model) for inner in part.modules())):
            if swaps.BY_NAME in vars(module):
                swaps.strip(module)


def kernelize(model: nn.Module, head: bool = False) -> nn.Module:
    """What `apply` swaps, as named layers through `kernels.kernelize`. `head` also fuses the head.

    It outlasts `train()` and `eval()`, and `model.set_use_kernels(False)` undoes it. Our layers serve
    training, inference and compile alike, so there is no mode to choose. Those that the model's
    `KernelConfig` names stay as chosen. Layers that we do not have keep whatever kernels they had.
    Returns `model`.
    """
    check_model(model)
    checks.one_of("head", head, (True, False))
    owners: list[Any] = list(dict.fromkeys(_outermost_models(model)))
    if owners:
        _check_versions()
    if model not in owners:
        with _undone_on_failure(model):
            _request(model, bool(head))
    for owner in owners:
        with _undone_on_failure(owner):
            _request(owner, bool(head), owner.kernel_config, owner.use_kernels)
            owner.set_use_kernels(True)
    return model


@functools.cache
def _mapped_config_class() -> Any:
    from transformers import KernelConfig

    class MappedKernelConfig(KernelConfig):
        """That of a kernelized model. A pickle has the one from before, and so loads without liger."""

        def __init__(self, mapping: dict[str, Any], request: _Request) -> None:
            before = request.config_before or KernelConfig(inherit_mapping=request.inherits)
            super().__init__(mapping, before.use_local_kernel, before.inherit_mapping)
            self.request, self.before = request, before

        def __deepcopy__(self, memo: dict[int, Any]) -> Any:
            return type(self)(copy.deepcopy(self.kernel_mapping, memo), copy.deepcopy(self.request, memo))

        def __reduce__(self) -> Any:
            return copy.copy, (self.before,)

    return MappedKernelConfig


@functools.cache
def _config_class() -> Any:
    from transformers import KernelConfig

    class LigerKernelConfig(KernelConfig, str):
        """transformers hands the loaded model to these methods, and then runs its own pass of the loader.

        It is a string too, because a trainer writes its arguments as JSON.
        """

        def __new__(cls, head: bool) -> Any:
            return str.__new__(cls, f"liger.kernel_config(head={head})")

        def __init__(self, head: bool) -> None:
            super().__init__()
            self.head = head

        def sanitize_kernel_mapping(self, model: nn.Module) -> None:
            """There is nothing to check: the names follow from the model."""

        def create_compatible_mapping(self, model: nn.Module, compile: bool = False) -> None:
            with _undone_on_failure(model):
                _request(model, self.head, None, True)
            # The pass is already under way, so no swap is set aside. One that equals its layer outlasts it.
            for module in naming.own_names(model):
                if swaps.holds(module, "forward") and (layer := naming.bound_layer(module)) is not None:
                    swaps.undo(module)
                    swaps.put(module, "forward", layer.forward)

        def __reduce__(self) -> Any:
            """A trainer pickles its arguments."""
            return kernel_config, (self.head,)

    return LigerKernelConfig


def kernel_config(head: bool = False) -> Any:
    """A `KernelConfig` with which `from_pretrained` does what `kernelize` does, for training too."""
    checks.one_of("head", head, (True, False))
    _check_versions()
    return _config_class()(bool(head))
