"""The way in through `kernels.kernelize`, by layer name.

`apply` finds what each module computes, which gives it a name. The loader picks the layer for that name, and
the module is swapped to that layer as `apply` would swap it. So a step runs the same code either way.
"""

from __future__ import annotations

import contextlib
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


def _chosen_in(config: Any) -> dict[str, type[nn.Module]]:
    """The layers of ours that a `KernelConfig` names, on whichever device and in whichever mode."""
    return {
        name: layer
        for name, devices in (config.kernel_mapping if config else {}).items()
        for modes in devices.values()
        for repository in (modes.values() if isinstance(modes, dict) else (modes,))
        if isinstance(layer := getattr(layers, getattr(repository, "layer_name", ""), None), type)
    }


def _mapping(model: nn.Module, chosen: dict[str, Any], config: Any = None) -> dict[str, Any]:
    """The loader logs every name that it cannot find, so the model's other names get empty entries."""
    others: dict[str, Any] = {name: {} for name in naming.own_names(model)}
    return {**others, **(config.kernel_mapping if config else {}), **naming.everywhere(chosen)}


def _names_by_swap(model: nn.Module, chosen: dict[str, Any]) -> dict[nn.Module, str]:
    """For each module that `apply` has just swapped. A class's own name counts, if we have a layer for it."""
    names = {}
    for module in model.modules():
        if (function := getattr(swaps.own_forward(module), "swap", None)) is not None:
            op = next(iter(vars(module).get(DECIDED, ())), None)
            if (own := naming.own_name(module)) in chosen:
                names[module] = own
            elif op is not None:
                names[module] = "RMSNormGated" if function is gated_norm.forward else _NAMES[op]
    return names


def _warn_of_named_modules(model: nn.Module, chosen: dict[str, Any]) -> None:
    """Whoever has named a class expects our layer there."""
    messages = {}
    for module in model.modules():
        if naming.own_name(module) in chosen:
            kind, reason = type(module).__name__, next(iter(vars(module).get(DECIDED, {}).values()), None)
            if swaps.foreign_forward(module):
                messages[kind] = f"liger.kernelize drops the forward that a {kind} was given; apply keeps it"
            elif reason is not None:
                messages[kind] = f"liger leaves {kind} as it is: {reason}"
    for message in messages.values():
        warnings.warn(message, stacklevel=5)


def _run_loader(model: nn.Module, chosen: dict[str, Any]) -> None:
    """The layers of other names in a transformers model are left to its own pass, which follows."""
    import kernels

    device = next(model.parameters(), torch.empty(0)).device
    with kernels.use_kernel_mapping(
        _mapping(model, chosen), inherit_mapping=not _is_transformers_model(model)
    ):
        mode = kernels.Mode.TRAINING | kernels.Mode.TORCH_COMPILE
        kernels.kernelize(model, mode=mode, device="cpu" if device.type == "meta" else device)


def _bind(model: nn.Module, chosen: dict[str, Any]) -> None:
    names = _names_by_swap(model, chosen)
    for module in names:
        swaps.undo(module)
    with naming.under_placement_hooks(model):
        with naming.named(names, chosen):
            _run_loader(model, chosen)
        for module in names:
            # The swap has the signature of the module's own `forward`, which the layer's cannot have.
            function = swaps.swap_of(module)
            vars(module).pop("forward", None)
            if function is not None:
                swaps.put_forward(module, function)
            elif decided := vars(module).get(DECIDED):
                decided[next(iter(decided))] = "the loader has bound none of our layers to it"


class _Request(NamedTuple):
    """What `kernelize` was asked for. It stays on the model, also under `apply`, until it is undone."""

    head: bool
    chosen: dict[str, type[nn.Module]]
    config_before: Any

    def swap(self, model: nn.Module) -> None:
        apply(model, fused_linear_cross_entropy=self.head, cross_entropy=self.head)
        for module in model.modules():
            if module is model or is_applied(module):
                vars(module)[swaps.BY_NAME] = True
        _warn_of_named_modules(model, self.chosen)
        _bind(model, self.chosen)

    def resume(self, model: Any) -> None:
        """After `revert`."""
        self.swap(model)
        if _is_transformers_model(model):
            model.set_use_kernels(True)

    def undo(self, model: Any, modules: list[nn.Module]) -> None:
        for module in modules:
            swaps.strip(module)
        if vars(model).pop(swaps.KERNELIZED, None) is not None and _is_transformers_model(model):
            model.kernel_config = self.config_before

    @contextlib.contextmanager
    def undone_if_switched_off(self, model: Any) -> Iterator[None]:
        modules = _not_applied(model)
        try:
            yield
        finally:
            if not model.use_kernels:
                self.undo(model, modules)


def _is_under_apply(model: nn.Module) -> bool:
    return any(map(is_applied, [model] if _is_transformers_model(model) else model.modules()))


def _not_applied(model: nn.Module) -> list[nn.Module]:
    return [m for m in model.modules() if not is_applied(m)] if swaps.BY_NAME in vars(model) else []


def _request(model: Any, head: bool, config: Any, inherits: bool) -> None:
    """All but transformers' own pass, which goes by the `kernel_config` that this leaves."""
    earlier = vars(model).get(swaps.KERNELIZED)
    chosen = {**naming.LAYERS, **_chosen_in(config)}
    request = _Request(head, chosen, config if earlier is None else earlier.config_before)
    vars(model)[swaps.KERNELIZED] = request
    try:
        if not _is_under_apply(model):  # whose switches would hold until `revert`
            request.swap(model)
            ours = any(DECIDED in vars(module) for module in model.modules())
            if not ours and chosen.keys().isdisjoint(naming.own_names(model)):
                raise ValueError(f"model has no layer named {', '.join(chosen)}, and none that computes one")
    except BaseException:
        request.undo(model, _not_applied(model))
        raise
    if _is_transformers_model(model):
        from transformers import KernelConfig

        local, inherits = (config.use_local_kernel, config.inherit_mapping) if config else (False, inherits)
        model.kernel_config = KernelConfig(_mapping(model, chosen, config), local, inherits)


def kernelize(model: nn.Module, head: bool = False) -> nn.Module:
    """What `apply` swaps, as named layers through `kernels.kernelize`. `head` also fuses the head.

    It outlasts `train()` and `eval()`, and `model.use_kernels = False` undoes it. Our layers serve training,
    inference and compile alike, so there is no mode to choose. Those that the model's `KernelConfig` names
    stay as chosen. Layers that we do not have keep whatever kernels they had. Returns `model`.
    """
    check_model(model)
    checks.one_of("head", head, (True, False))
    owners: list[Any] = _outermost_models(model)
    if owners:
        _check_versions()
    else:
        _request(model, bool(head), None, False)
    for owner in dict.fromkeys(owners):
        _request(owner, bool(head), owner.kernel_config, owner.use_kernels)
        owner.set_use_kernels(True)
    return model


@functools.cache
def _config_class() -> Any:
    from transformers import KernelConfig

    class LigerKernelConfig(KernelConfig):
        """transformers hands the loaded model to these methods, and then runs its own pass of the loader."""

        def __init__(self, head: bool) -> None:
            super().__init__()
            self.head = head

        def sanitize_kernel_mapping(self, model: nn.Module) -> None:
            """There is nothing to check: the names follow from the model."""

        def create_compatible_mapping(self, model: nn.Module, compile: bool = False) -> None:
            _request(model, self.head, None, True)

        def __reduce__(self) -> Any:
            """A trainer pickles its arguments."""
            return kernel_config, (self.head,)

    return LigerKernelConfig


def kernel_config(head: bool = False) -> Any:
    """A `KernelConfig` with which `from_pretrained` does what `kernelize` does, for training too."""
    checks.one_of("head", head, (True, False))
    _check_versions()
    return _config_class()(bool(head))
