"""Warns when the real liger-kernel patches a model that has our swaps.

Its patches replace a `forward` of ours, or a function that ours was checked against. The numbers stay right,
but the layers fall back to single ops.
"""

from __future__ import annotations

import sys
import warnings
import weakref
from typing import Any

from torch import nn

from ..core import activity
from ..core.modules import own_forward

_PACKAGE = "liger_kernel"

#: A model -> one swapped module of each class. liger-kernel patches all of a class, or none.
_watched: weakref.WeakKeyDictionary[nn.Module, list[weakref.ref[nn.Module]]] = weakref.WeakKeyDictionary()


def _is_theirs(function: Any) -> bool:
    """The stand-in's functions live in our own modules."""
    return getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0] == _PACKAGE


def _is_patched(module: nn.Module) -> bool:
    forward = type(module).forward
    while hasattr(forward, "__wrapped__") and not _is_theirs(forward):
        forward = forward.__wrapped__
    rotation = getattr(forward, "__globals__", {}).get("apply_rotary_pos_emb")
    return any(map(_is_theirs, (own_forward(module), forward, rotation)))


def _check(running: nn.Module) -> None:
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
    swapped = {type(module): module for module in model.modules() if own_forward(module) is not None}
    _watched[model] = [weakref.ref(module) for module in swapped.values() if not _is_patched(module)]
    activity.at_each_step(_check)


def forget(model: nn.Module) -> None:
    _watched.pop(model, None)
