"""The way in through `kernels.kernelize`, by layer name."""

from __future__ import annotations

import sys
import warnings
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import layers
from ..recognition import causal_loss, gated_norm, glu, norm, rope
from ..recognition.verdict import confirm
from .loader_private import function_layers
from .report import check_model
from .swaps import foreign_forward

_DEVICES = ("cpu", "cuda", "mps", "npu", "rocm", "xpu")

#: A model's name for a layer -> our layer.
_LAYERS: dict[str, type[nn.Module]] = {
    "RMSNorm": layers.LigerRMSNorm,
    "RMSNormZeroCentered": layers.LigerRMSNorm,
    "RMSNormGated": layers.LigerRMSNormGated,
    "LayerNorm": layers.LigerLayerNorm,
    "rotary_pos_emb": layers.liger_rotary_pos_emb_layer,
    "SwiGLUMLP": layers.LigerSwiGLUMLP,
    "GeGLUMLP": layers.LigerGEGLUMLP,
    "ForCausalLMLoss": layers.LigerForCausalLMLossLayer,
}

#: Our layer's `forward` -> what confirms the one that it replaces.
_CONFIRMED_BY: dict[Any, Any] = {
    layers.LigerRMSNorm.forward: norm.recipe_of,
    layers.LigerRMSNormGated.forward: gated_norm.recipe_of,
    layers.liger_rotary_pos_emb_layer.forward: rope.recipe_of,
    layers.LigerSwiGLUMLP.forward: glu.recipe_of,
    layers.LigerTiledSwiGLUMLP.forward: glu.recipe_of,
    layers.LigerForCausalLMLossLayer.forward: causal_loss.recipe_of,
}


class _Loaded(NamedTuple):
    """What `kernels` asks of a repository, for a layer of this very build."""

    layer: type[nn.Module]

    @property
    def layer_name(self) -> str:
        return self.layer.__name__

    def load(self) -> type[nn.Module]:
        return self.layer


def _version_conflict() -> str | None:
    """transformers names no layers beside a `kernels` that it does not accept, and says nothing."""
    from transformers.utils import import_utils as theirs

    if theirs.is_kernels_available():
        return None
    installed = getattr(sys.modules.get("kernels"), "__version__", None)
    return (
        f"transformers ignores {f'kernels {installed}' if installed else 'this installation of kernels'}, "
        f"so its layers have no names. Install 'kernels>={theirs.KERNELS_MIN_VERSION},"
        f"<{theirs.KERNELS_MAX_VERSION}', or call liger.apply(model), which needs no names."
    )


def _everywhere(chosen: dict[str, type[nn.Module]]) -> dict[str, dict[str, Any]]:
    return {name: dict.fromkeys(_DEVICES, _Loaded(layer)) for name, layer in chosen.items()}


def kernel_mapping() -> dict[str, dict[str, Any]]:
    """Our layers by layer name, for `kernels.use_kernel_mapping`, in every mode and on every device."""
    if "transformers" in sys.modules and (conflict := _version_conflict()):
        warnings.warn(f"liger: {conflict}", stacklevel=2)
    return _everywhere(_LAYERS)


def _named_layers(model: nn.Module) -> list[Any]:
    """The modules, and the functions inside them, that have a layer name."""
    return [
        layer
        for module in model.modules()
        for layer in (module, *function_layers(module))
        if hasattr(layer, "kernel_layer_name")
    ]


def _chosen_in(config: Any) -> dict[str, type[nn.Module]]:
    """The layers of ours that a `KernelConfig` names, on whichever device and in whichever mode."""
    return {
        name: layer
        for name, devices in (config.kernel_mapping if config else {}).items()
        for modes in devices.values()
        for repository in (modes.values() if isinstance(modes, dict) else (modes,))
        if isinstance(layer := getattr(layers, getattr(repository, "layer_name", ""), None), type)
    }


def kernelize(model: nn.Module) -> nn.Module:
    """`kernels.kernelize` with `kernel_mapping()`, in a way that outlasts `train()` and `eval()`.

    Our layers serve training, inference and compile alike, so there is no mode to choose. Those
    that the model's `KernelConfig` names stay as chosen. Layers of other names keep whatever
    kernels they had. Returns `model`.
    """
    check_model(model)
    owner: Any = next((m for m in model.modules() if hasattr(type(m), "set_use_kernels")), None)
    if owner is not None and (conflict := _version_conflict()):
        raise ImportError(conflict)
    chosen = {**_LAYERS, **_chosen_in(getattr(owner, "kernel_config", None))}
    named = _named_layers(model)
    if chosen.keys().isdisjoint(layer.kernel_layer_name for layer in named):
        raise ValueError(f"model has no layer named {', '.join(chosen)}. liger.apply(model) needs no names.")
    for layer in named:  # now, so that a warning comes here
        forward = getattr(chosen.get(layer.kernel_layer_name), "forward", None)
        if forward is not None and foreign_forward(layer):
            name = type(layer).__name__
            warnings.warn(
                f"liger.kernelize drops the forward that a {name} was given; apply keeps it", stacklevel=2
            )
        if forward in _CONFIRMED_BY:
            confirm(layer, _CONFIRMED_BY[forward])

    # The loader logs every name that it cannot find, so the others get empty entries.
    others: dict[str, Any] = {layer.kernel_layer_name: {} for layer in named}
    if owner is None:
        _kernelize_once(model, {**others, **_everywhere(chosen)})
    else:
        _kernelize_through_transformers(owner, others, _everywhere(chosen))
    return model


def _kernelize_once(model: nn.Module, mapping: dict[str, Any]) -> None:
    import kernels

    with kernels.use_kernel_mapping(mapping):
        device = next(model.parameters(), torch.empty(0)).device
        kernels.kernelize(model, mode=kernels.Mode.TRAINING | kernels.Mode.TORCH_COMPILE, device=device)


def _kernelize_through_transformers(model: Any, others: dict[str, Any], ours: dict[str, Any]) -> None:
    """transformers kernelizes again at each change of mode, by the model's `kernel_config`."""
    from transformers import KernelConfig

    before = model.kernel_config or KernelConfig({}, inherit_mapping=model.use_kernels)
    model.kernel_config = KernelConfig(
        {**others, **before.kernel_mapping, **ours}, before.use_local_kernel, before.inherit_mapping
    )
    model.set_use_kernels(True)
