"""Replaces attributes of single modules, reversibly.

Everything is kept on the module itself, and functions are bound as methods, so a `deepcopy` of a
model is swapped too and refers to itself. No class is ever changed.
"""

from __future__ import annotations

import copy
import sys
import warnings
from collections.abc import Callable
from types import MethodType, SimpleNamespace
from typing import Any

from torch import nn

from .. import layers
from ..core.modules import can_skip
from ..core.torch_private import saving_is_hooked
from ..ops.norm.op import Norm
from ..recognition.verdict import VERDICT

_RECORD = "_liger_swaps"


class _Record(dict):
    """name -> (what the instance held before, or None; what it holds now)"""

    def __deepcopy__(self, memo: dict[int, Any]) -> _Record:
        return _Record(copy.deepcopy(dict(self), memo))

    def __reduce__(self) -> Any:
        # pickle stores a bound method by its name, so what comes back is the class's own.
        warnings.warn("liger's swaps are not pickled: call liger.apply on the loaded model", stacklevel=1)
        return _Record, ()


class Note(SimpleNamespace):
    """What a swap keeps on its module. It may hold functions that have no name to be pickled by."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Note:
        return self

    def __reduce__(self) -> Any:
        return Note, (), {"forward": None, "names": ()}


def _slot(module: nn.Module, name: str) -> str:
    # accelerate's hook takes `forward` for itself, and calls `_old_forward`.
    return "_old_forward" if name == "forward" and "_old_forward" in vars(module) else name


def put(module: nn.Module, name: str, function: Callable[..., Any]) -> None:
    """Bind `function` to the module as `name`."""
    state, slot = vars(module), _slot(module, name)
    ours = MethodType(function, module)
    record = state.setdefault(_RECORD, _Record())
    record[name] = (state.get(slot), ours)
    state[slot] = ours
    if "_replicate_for_data_parallel" not in record:
        put(module, "_replicate_for_data_parallel", _replicate_for_data_parallel)


def _replicate_for_data_parallel(module: nn.Module) -> nn.Module:
    """`nn.DataParallel` copies attributes as they are, so ours would stay bound to the original."""
    replica = type(module)._replicate_for_data_parallel(module)
    state = vars(replica)
    for name, (_, ours) in state.pop(_RECORD).items():
        if state.get(name) == ours:
            state[name] = MethodType(ours.__func__, replica)
    return replica


def holds(module: nn.Module, name: str) -> bool:
    return name in vars(module).get(_RECORD, ())


def own_forward(module: nn.Module) -> Any:
    """The `forward` that this one module was given, as a plain function if it is a method; or None."""
    own = vars(module).get(_slot(module, "forward"))
    function = getattr(own, "__func__", own)
    return None if function is type(module).forward else function


def foreign_forward(module: nn.Module) -> bool:
    """Whether the module has a `forward` of its own that is neither ours nor another Hub kernel's."""
    function = own_forward(module)
    # By identity first: torch 2.11's compiler misreads a method's `__module__`.
    if function is None or (
        holds(module, "forward") and function is vars(module)[_RECORD]["forward"][1].__func__
    ):
        return False
    loader = sys.modules.get("kernels")
    packages = [
        __name__,
        *(kernel.module.__name__ for kernel in (loader.get_loaded_kernels() if loader else ())),
    ]
    return str(getattr(function, "__module__", "")).split(".")[0] not in {p.split(".")[0] for p in packages}


def fusable_norm(module: Any) -> Norm | None:
    """What a module computes, if it is a norm on our op whose call nothing would miss.

    Not under a checkpoint: its replay must save what the first pass saved, whatever hooks came or went.
    """
    if not isinstance(module, nn.Module) or not can_skip(module) or saving_is_hooked():
        return None
    if _slot(module, "forward") != "forward" or own_forward(module) is not layers.LigerRMSNorm.forward:
        return None
    recipe: Any = getattr(module, VERDICT, "")
    return None if isinstance(recipe, str) else recipe.of(module)


def undo(module: nn.Module) -> dict[str, Callable[..., Any]]:
    """Put back what the module held. Returns the functions that were taken off it, by name."""
    state, taken = vars(module), {}
    for name, (before, ours) in state.pop(_RECORD, {}).items():
        slot = _slot(module, name)
        if state.get(slot) != ours:  # replaced or wrapped since: that is not ours to remove
            continue
        taken[name] = ours.__func__
        if before is None and slot == name:
            del state[slot]
        else:
            state[slot] = before or MethodType(type(module).forward, module)
    return taken


def set_use_kernels(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Stands in for transformers' method, which `train()` and `eval()` call to kernelize again.

    That resets the `forward` of every module with a layer name, so ours are put back after it.
    """
    tagged = [module for module in model.modules() if hasattr(type(module), "kernel_layer_name")]
    taken = [undo(module) for module in tagged]
    try:
        return type(model).set_use_kernels(model, *args, **kwargs)  # type: ignore[attr-defined]
    finally:
        for module, functions in zip(tagged, taken):
            for name, function in functions.items():
                put(module, name, function)


def hold(model: nn.Module) -> None:
    """Make the swaps inside `model` outlast transformers' own kernelizing."""
    for module in model.modules():
        if hasattr(type(module), "set_use_kernels") and not holds(module, "set_use_kernels"):
            put(module, "set_use_kernels", set_use_kernels)
