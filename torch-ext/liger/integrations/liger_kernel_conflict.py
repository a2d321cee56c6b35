"""Warns if the real liger-kernel package patches a model after `liger.apply` did.

Its monkeypatches replace a `forward` of ours, or a function that our guards depend on. The numbers stay
right, but the planned layers fall back to single ops, and the user would not know why the run is slower.
"""

from __future__ import annotations

import sys
import warnings
import weakref

from torch import nn

from ..core import activity
from ..core.modules import instance_forward

_PACKAGE = "liger_kernel"

#: For each model, one swapped module of each class. liger-kernel patches all modules of a class or none, so
#: that sample is enough.
_watched: weakref.WeakKeyDictionary[nn.Module, list[weakref.ref[nn.Module]]] = weakref.WeakKeyDictionary()


def _is_from_liger_kernel(function: object) -> bool:
    """False for the functions of our stand-in for that package, which are defined in our own modules."""
    return getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0] == _PACKAGE


def _is_patched(module: nn.Module) -> bool:
    forward = type(module).forward
    while hasattr(forward, "__wrapped__") and not _is_from_liger_kernel(forward):
        forward = forward.__wrapped__
    rotation = getattr(forward, "__globals__", {}).get("apply_rotary_pos_emb")
    return any(map(_is_from_liger_kernel, (instance_forward(module), forward, rotation)))


def _warn_if_patched(running: nn.Module) -> None:
    """Check the watched model that contains the module `running`. Each model warns only once."""
    if _PACKAGE not in sys.modules:
        return
    for model, samples in list(_watched.items()):
        modules = [module for sample in samples if (module := sample()) is not None]
        if any(map(_is_patched, modules)) and running in model.modules():
            del _watched[model]
            warnings.warn(
                f"liger-kernel has patched {type(model).__name__} after liger did, which undoes much of "
                "liger's saving. Switch use_liger_kernel off, or run the script with `python -m liger`.",
                stacklevel=2,
            )


def watch(model: nn.Module) -> None:
    """From now on, check the model at the start of each step."""
    swapped = {type(module): module for module in model.modules() if instance_forward(module) is not None}
    _watched[model] = [weakref.ref(module) for module in swapped.values() if not _is_patched(module)]
    activity.at_each_step(_warn_if_patched)


def forget(model: nn.Module) -> None:
    _watched.pop(model, None)
