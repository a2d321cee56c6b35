"""The public functions: `kernelize`, `kernel_config` and `kernel_mapping`."""

from __future__ import annotations

import functools
import sys
import warnings
from typing import Any

from torch import nn

from ...core import checks
from .. import swaps
from ..report import check_model
from . import layer_names, loader_patches
from .model_parts import outermost_models
from .request import make_request, undone_on_failure
from .versions import check_versions, version_conflict


def kernel_mapping() -> dict[str, dict[str, Any]]:
    """Our layers by layer name, for `kernels.use_kernel_mapping`, in every mode and on every device."""
    if "transformers" in sys.modules and (conflict := version_conflict()):
        warnings.warn(f"liger: {conflict}", stacklevel=2)
    return layer_names.mapping_to(layer_names.LAYERS)


def kernelize(model: nn.Module, head: bool = False) -> nn.Module:
    """Swap what `apply` would, as named layers bound by `kernels.kernelize`. Returns `model`.

    With `head`, the head is fused with the loss too. The layers survive `train()` and `eval()`, and
    `model.set_use_kernels(False)` removes them. They serve training, inference and `torch.compile` alike, so
    there is no mode to choose. Layers of ours that the model's `KernelConfig` names stay as chosen there.
    Layers that we do not have keep whatever kernels they had.
    """
    check_model(model)
    checks.one_of("head", head, (True, False))
    owners: list[Any] = list(dict.fromkeys(outermost_models(model)))
    if owners:
        check_versions()
    if model not in owners:
        with undone_on_failure(model):
            make_request(model, bool(head))
    for owner in owners:
        with undone_on_failure(owner):
            make_request(owner, bool(head), owner.kernel_config, owner.use_kernels)
            owner.set_use_kernels(True)
    return model


@functools.cache
def _liger_config_class() -> type:
    """The class is defined on demand, so that importing liger does not import transformers."""
    from transformers import KernelConfig

    class LigerKernelConfig(KernelConfig, str):
        """`from_pretrained` passes the loaded model to the methods below, and then runs the loader.

        It is a string too, because a trainer writes its arguments as JSON.
        """

        def __new__(cls, head: bool) -> LigerKernelConfig:
            return str.__new__(cls, f"liger.kernel_config(head={head})")

        def __init__(self, head: bool) -> None:
            super().__init__()
            self.head = head

        def sanitize_kernel_mapping(self, model: nn.Module) -> None:
            """There is nothing to check: the names follow from the model."""

        def create_compatible_mapping(self, model: nn.Module, compile: bool = False) -> None:
            with undone_on_failure(model):
                make_request(model, self.head, None, True)
            # transformers' pass of the loader comes next, and our swaps cannot be set aside for it. A swap
            # survives it only if it is the very `forward` of the layer that the pass binds.
            for module in layer_names.declared_names(model):
                if (
                    swaps.has_swap(module, "forward")
                    and (layer := loader_patches.bound_layer(module)) is not None
                ):
                    swaps.undo(module)
                    swaps.put_method(module, "forward", layer.forward)

        def __reduce__(self) -> tuple[object, ...]:
            """A trainer pickles its arguments, and pickle cannot find a local class by its name."""
            return kernel_config, (self.head,)

    return LigerKernelConfig


def kernel_config(head: bool = False) -> Any:
    """A `KernelConfig` with which `from_pretrained` does what `kernelize` does, for training too."""
    checks.one_of("head", head, (True, False))
    check_versions()
    return _liger_config_class()(bool(head))
