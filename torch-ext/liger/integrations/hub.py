"""The way in through `kernels.kernelize`, by layer name."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn

from .. import layers
from ..recognition import causal_loss, glu, norm, rope
from ..recognition.verdict import verdict
from .apply import check_model

_DEVICES = ("cpu", "cuda", "mps", "npu", "rocm", "xpu")

#: A model's name for a layer -> our layer, and what confirms it.
_LAYERS: dict[str, tuple[type[nn.Module], Any]] = {
    "RMSNorm": (layers.LigerRMSNorm, norm.recognise),
    "RMSNormZeroCentered": (layers.LigerRMSNorm, norm.recognise),
    "LayerNorm": (layers.LigerLayerNorm, norm.recognise),
    "rotary_pos_emb": (layers.liger_rotary_pos_emb_layer, rope.recognise),
    "SwiGLUMLP": (layers.LigerSwiGLUMLP, glu.recognise),
    "GeGLUMLP": (layers.LigerGEGLUMLP, glu.recognise),
    "ForCausalLMLoss": (layers.LigerForCausalLMLossLayer, causal_loss.recognise),
}


class _Loaded(NamedTuple):
    """What `kernels` asks of a repository, for a layer of this very build."""

    layer: type[nn.Module]

    @property
    def layer_name(self) -> str:
        return self.layer.__name__

    def load(self) -> type[nn.Module]:
        return self.layer


def kernel_mapping() -> dict[str, dict[str, Any]]:
    """Our layers by layer name, for `kernels.use_kernel_mapping`, in every mode and on every device."""
    return {name: dict.fromkeys(_DEVICES, _Loaded(layer)) for name, (layer, _) in _LAYERS.items()}


def _named_layers(model: nn.Module) -> list[Any]:
    """The modules, and the functions inside them, that have a layer name."""
    return [
        layer
        for module in model.modules()
        for layer in (module, *getattr(module, "_kernel_funcs", {}).values())
        if hasattr(layer, "kernel_layer_name")
    ]


def _mapping_for(model: nn.Module) -> dict[str, dict[str, Any]]:
    """Ours, and an empty entry for each other name: the loader logs every name that it cannot find."""
    return {**{layer.kernel_layer_name: {} for layer in _named_layers(model)}, **kernel_mapping()}


def kernelize(model: nn.Module) -> nn.Module:
    """`kernels.kernelize` with `kernel_mapping()`, in a way that outlasts `train()` and `eval()`.

    Our layers serve training, inference and compile alike, so there is no mode to choose. Layers
    of other names keep whatever kernels they had. Returns `model`.
    """
    check_model(model)
    named = [layer for layer in _named_layers(model) if layer.kernel_layer_name in _LAYERS]
    if not named:
        raise ValueError(
            f"model has no layer named {', '.join(_LAYERS)}. transformers names its layers only if "
            "it accepts the installed version of kernels. liger.apply(model) needs no names."
        )
    for layer in named:  # now, so that a warning comes here and no compiled region differs by it
        verdict(layer, _LAYERS[layer.kernel_layer_name][1])

    owner = next((module for module in model.modules() if hasattr(type(module), "set_use_kernels")), None)
    if owner is None:
        _kernelize_once(model)
    else:
        _kernelize_through_transformers(owner)
    return model


def _kernelize_once(model: nn.Module) -> None:
    import kernels

    with kernels.use_kernel_mapping(_mapping_for(model)):
        device = next(model.parameters(), torch.empty(0)).device
        kernels.kernelize(model, mode=kernels.Mode.TRAINING | kernels.Mode.TORCH_COMPILE, device=device)


def _kernelize_through_transformers(model: Any) -> None:
    """transformers kernelizes again at each change of mode, by the model's `kernel_config`."""
    from transformers import KernelConfig

    before = model.kernel_config or KernelConfig({}, inherit_mapping=model.use_kernels)
    model.kernel_config = KernelConfig(
        {**_mapping_for(model), **before.kernel_mapping, **kernel_mapping()},
        before.use_local_kernel,
        before.inherit_mapping,
    )
    model.set_use_kernels(True)
