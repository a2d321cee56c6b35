"""Replaces attributes of single modules, reversibly. No class and no Python module is ever changed.

Everything is kept on the module itself, under names that start with `_liger_`, and functions are bound as
methods. A `deepcopy` is swapped too and refers to itself; any other copy, and a pickle, is the stock module.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, NamedTuple

from torch import nn

from ..core import activity
from ..core.modules import foreign_forward, forward_slot, own_forward
from ..core.torch_private import REPLICATE
from .loader_private import REPOSITORY

__all__ = ["foreign_forward", "own_forward"]

_RECORD = "_liger_swaps"
#: Where a model keeps what `kernelize` was asked for; and the mark of the modules that were swapped for that.
KERNELIZED, BY_NAME = "_liger_kernelized", "_liger_by_name"
#: transformers' methods that kernelize again, which resets the `forward` of every module with a layer name.
_KERNELIZING = ("set_use_kernels", "reset_kernels")


class _Swap(NamedTuple):
    before: Any  # what the instance held, or None
    ours: MethodType


def _slot(module: nn.Module, name: str) -> str:
    return forward_slot(module) if name == "forward" else name


def put(module: nn.Module, name: str, function: Callable[..., Any]) -> None:
    """Bind `function` to the module as `name`."""
    state, slot = vars(module), _slot(module, name)
    record = state.setdefault(_RECORD, {})
    record[name] = _Swap(state.get(slot), MethodType(function, module))
    state[slot] = record[name].ours
    for copying, ours in ((REPLICATE, _replicate), ("__getstate__", _state)):
        if copying not in record:
            put(module, copying, ours)


@functools.lru_cache(1024)
def _as_forward(function: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Someone may have wrapped this, and go on calling it after `revert`.
        return (function if holds(self, "forward") else type(self).forward)(self, *args, **kwargs)

    # Libraries read the signature. No `__wrapped__`: accelerate would unwrap past us.
    vars(forward).update(__signature__=inspect.signature(stock), swap=function)
    return forward


def put_forward(module: nn.Module, function: Callable[..., Any]) -> None:
    put(module, "forward", _as_forward(function, type(module).forward))


def swap_of(module: nn.Module) -> Any:
    """Our function, from `put_forward` or from the loader, if a call of the module leads straight to it."""
    forward = vars(module).get("forward")
    if type(forward) is not MethodType or forward.__self__ is not module or hasattr(forward, "__wrapped__"):
        return None
    return getattr(forward, "swap", None)


def holds(module: nn.Module, name: str) -> bool:
    return name in getattr(module, _RECORD, ())


def why_lost(module: nn.Module) -> str | None:
    """`hold` cannot reach a model around the one that it was given."""
    swap = vars(module).get(_RECORD, {}).get("forward")
    if swap is None or vars(module).get(forward_slot(module)) == swap.ours:
        return None
    if swap_of(module) is not None or foreign_forward(module):
        return None
    return "its forward was reset, as by train() or eval() of a model around ours: give liger the whole model"


def _undo(module: nn.Module, state: dict[str, Any]) -> dict[str, Callable[..., Any]]:
    taken = {}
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


def undo(module: nn.Module) -> dict[str, Callable[..., Any]]:
    """Put back what the module held. Returns the functions that were taken off it, by name."""
    return _undo(module, vars(module))


def _strip(module: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    _undo(module, state)
    if BY_NAME in state:
        state.pop(REPOSITORY, None)
    for name in [name for name in state if name.startswith("_liger_")]:
        del state[name]
    return state


def strip(module: nn.Module) -> None:
    """Leave nothing of ours on the module, but for a request to kernelize it."""
    request = vars(module).get(KERNELIZED)
    _strip(module, vars(module))
    if request is not None:
        vars(module)[KERNELIZED] = request
    activity.forget(module)


class _State(dict[str, Any]):
    """The stock module's state, for a pickle or a shallow copy. Its deep copy is the swapped module's.

    The module gets no `__deepcopy__`: a wrapper such as `PeftModel` would take that for its own.
    """

    def __init__(self, module: nn.Module) -> None:
        self._swapped = dict(type(module).__getstate__(module))
        super().__init__(_strip(module, dict(self._swapped)))

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(self._swapped, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (), None, None, ((name, self[name]) for name in self)

    def __iter__(self) -> Iterator[str]:
        warnings.warn(
            "liger's swaps are not pickled, nor kept by copy.copy: call liger.apply or liger.kernelize again",
            stacklevel=1,
        )
        return super().__iter__()

    def keys(self) -> Any:
        """What `__setstate__` reads in a shallow copy."""
        return list(self)


def _state(module: nn.Module) -> _State:
    return _State(module)


def _replicate(module: nn.Module) -> nn.Module:
    """`nn.DataParallel` copies attributes as they are, so ours would stay bound to the original."""
    replica = getattr(type(module), REPLICATE)(module)
    for name, function in undo(replica).items():
        if not holds(replica, name):
            put(replica, name, function)
    return replica


@contextlib.contextmanager
def _set_aside(model: nn.Module) -> Iterator[None]:
    tagged = [module for module in model.modules() if hasattr(type(module), "kernel_layer_name")]
    taken = [undo(module) for module in tagged]
    try:
        yield
    finally:
        for module, functions in zip(tagged, taken):
            for name, function in functions.items():
                if not holds(module, name):
                    put(module, name, function)


def _outlasting(method: str) -> Callable[..., Any]:
    def kernelize(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        request = vars(model).get(KERNELIZED)
        with (
            request.undone_if_switched_off(model) if request else contextlib.nullcontext(),
            _set_aside(model),
        ):
            return getattr(type(model), method)(model, *args, **kwargs)

    return kernelize


def hold(model: nn.Module) -> None:
    """Make the swaps inside `model` outlast transformers' own kernelizing, and `apply`'s its undoing too."""
    for module in model.modules():
        for method in _KERNELIZING:
            if hasattr(type(module), method) and not holds(module, method):
                put(module, method, _outlasting(method))


def is_held(module: nn.Module) -> bool:
    return any(method in vars(module).get(_RECORD, ()) for method in _KERNELIZING)
