"""Swaps: reversible monkeypatches of single module instances. No class and no Python module is changed here.

A swap binds a function to the instance as a method. All our state lives on the module too, in attributes that
start with `_liger_`. A `deepcopy` of a swapped module is swapped as well, with methods bound to the copy. A
shallow copy or a pickle is the stock module.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, NamedTuple, SupportsIndex

from torch import nn

from ..core import activity
from ..core.modules import forward_attribute, has_foreign_forward, instance_forward
from ..core.torch_private import REPLICATE
from .loader_private import REPOSITORY

__all__ = ["has_foreign_forward", "instance_forward"]

#: The attribute that holds a `_Swap` for each method that we have replaced on a module.
_RECORD = "_liger_swaps"
#: The attribute in which a model keeps the request that `liger.kernelize` was called with.
KERNELIZED = "_liger_kernelized"
#: Marks the modules that were swapped by their layer name, for such a request.
BY_NAME = "_liger_by_name"
#: transformers' methods that kernelize again, which resets the `forward` of every module with a layer name.
_KERNELIZING = ("set_use_kernels", "reset_kernels")


class _Swap(NamedTuple):
    before: Any  # the instance's own attribute before the swap, or None
    ours: MethodType


def _attribute_for(module: nn.Module, name: str) -> str:
    """The attribute to replace for this method. Under accelerate's hook, `forward` is `_old_forward`."""
    return forward_attribute(module) if name == "forward" else name


def put_method(module: nn.Module, name: str, function: Callable[..., Any]) -> None:
    """Bind `function` to this module as its method `name`, and record how to undo that."""
    state, attribute = vars(module), _attribute_for(module, name)
    record = state.setdefault(_RECORD, {})
    record[name] = _Swap(state.get(attribute), MethodType(function, module))
    state[attribute] = record[name].ours
    # A swapped module must also control how it is replicated, copied and pickled.
    for copying, ours in ((REPLICATE, _replicate), ("__getstate__", _getstate)):
        if copying not in record:
            put_method(module, copying, ours)


@functools.lru_cache(1024)
def _forward_wrapper(function: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    """`function` with the signature of `stock`. Cached, so that all modules of a class share one wrapper."""

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # Another library may have wrapped this function, and would go on calling it after `revert`.
        return (function if has_swap(self, "forward") else type(self).forward)(self, *args, **kwargs)

    # transformers and others inspect the signature. `functools.wraps` would also set `__wrapped__`, through
    # which accelerate would unwrap to the stock forward. `swap` is what `swap_of` reads.
    vars(forward).update(__signature__=inspect.signature(stock), swap=function)
    return forward


def put_forward(module: nn.Module, function: Callable[..., Any]) -> None:
    """Make `function(module, ...)` this module's `forward`."""
    put_method(module, "forward", _forward_wrapper(function, type(module).forward))


def swap_of(module: nn.Module) -> Callable[..., Any] | None:
    """The function of ours that a call of the module leads straight to, or None.

    It comes from `put_forward`, or from a layer of ours that the Hub's loader has bound.
    """
    forward = vars(module).get("forward")
    if type(forward) is not MethodType or forward.__self__ is not module or hasattr(forward, "__wrapped__"):
        return None
    return getattr(forward, "swap", None)


def installed_swap(module: nn.Module) -> Callable[..., Any] | None:
    """The function of ours that is installed on the module. Unlike `swap_of`, also behind a wrapper."""
    return getattr(instance_forward(module), "swap", None)


def has_swap(module: nn.Module, name: str) -> bool:
    """Whether we have swapped the module's method `name`."""
    return name in getattr(module, _RECORD, ())


def why_lost(module: nn.Module) -> str | None:
    """A reason for the report if our `forward` has been reset to the stock one; otherwise None.

    transformers resets it when it kernelizes again. `protect_from_kernelize` prevents that, but cannot reach
    a model that contains the one that it was given.
    """
    swap = vars(module).get(_RECORD, {}).get("forward")
    if swap is None or vars(module).get(forward_attribute(module)) == swap.ours:
        return None
    if swap_of(module) is not None or has_foreign_forward(module):
        return None
    return "its forward was reset, as by train() or eval() of a model around ours: give liger the whole model"


def _undo(module: nn.Module, state: dict[str, Any]) -> dict[str, Callable[..., Any]]:
    """`undo` on `state`, which is the module's `__dict__` or a copy of it."""
    taken = {}
    for name, (before, ours) in state.pop(_RECORD, {}).items():
        attribute = _attribute_for(module, name)
        if state.get(attribute) != ours:  # someone has replaced or wrapped it since, so leave theirs in place
            continue
        taken[name] = ours.__func__
        if before is None and attribute == name:
            del state[attribute]
        else:
            state[attribute] = before or MethodType(type(module).forward, module)
    return taken


def undo(module: nn.Module) -> dict[str, Callable[..., Any]]:
    """Restore the module's own methods. Returns the functions that were taken off, by name."""
    return _undo(module, vars(module))


def _strip(module: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    _undo(module, state)
    if BY_NAME in state:
        state.pop(REPOSITORY, None)
    for name in [name for name in state if name.startswith("_liger_")]:
        del state[name]
    return state


def strip(module: nn.Module) -> None:
    """Remove our swaps and all our attributes from the module, except a request to kernelize it."""
    request = vars(module).get(KERNELIZED)
    _strip(module, vars(module))
    if request is not None:
        vars(module)[KERNELIZED] = request
    activity.forget(module)


class _CopyState(dict[str, Any]):
    """What `__getstate__` returns for a swapped module.

    A pickle or a shallow copy reads the stock module's state from it, with a warning. `deepcopy` gets the
    swapped state. A `__deepcopy__` on the module would be simpler, but a wrapper that forwards attributes,
    such as `PeftModel`, would take it for its own.
    """

    def __init__(self, module: nn.Module) -> None:
        self._swapped = dict(type(module).__getstate__(module))
        super().__init__(_strip(module, dict(self._swapped)))

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(self._swapped, memo)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return dict, (), None, None, ((name, self[name]) for name in self)

    def __iter__(self) -> Iterator[str]:
        warnings.warn(
            "liger's swaps are not pickled, nor kept by copy.copy: call liger.apply or liger.kernelize again",
            stacklevel=1,
        )
        return super().__iter__()

    def keys(self) -> Any:
        """`dict.update` calls this when `__setstate__` fills a shallow copy."""
        return list(self)


def _getstate(module: nn.Module) -> _CopyState:
    return _CopyState(module)


def _replicate(module: nn.Module) -> nn.Module:
    """Rebind our methods on an `nn.DataParallel` replica, where they would stay bound to the original."""
    replica = getattr(type(module), REPLICATE)(module)
    for name, function in undo(replica).items():
        if not has_swap(replica, name):
            put_method(replica, name, function)
    return replica


@contextlib.contextmanager
def _swaps_suspended(model: nn.Module) -> Iterator[None]:
    """Take our swaps off the modules that have a layer name, and put them back afterwards."""
    tagged = [module for module in model.modules() if hasattr(type(module), "kernel_layer_name")]
    taken = [undo(module) for module in tagged]
    try:
        yield
    finally:
        for module, functions in zip(tagged, taken):
            for name, function in functions.items():
                if not has_swap(module, name):
                    put_method(module, name, function)


def _keeping_swaps(method: str) -> Callable[..., Any]:
    """A wrapper for one of transformers' `_KERNELIZING` methods that preserves our swaps."""

    def kernelize(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        request = vars(model).get(KERNELIZED)
        with (
            request.undone_if_switched_off(model) if request else contextlib.nullcontext(),
            _swaps_suspended(model),
        ):
            return getattr(type(model), method)(model, *args, **kwargs)

    return kernelize


def protect_from_kernelize(model: nn.Module) -> None:
    """Make the swaps inside `model` survive when transformers kernelizes it again.

    Those of `apply` also survive when transformers switches its kernels off. Those of `liger.kernelize` are
    undone then.
    """
    for module in model.modules():
        for method in _KERNELIZING:
            if hasattr(type(module), method) and not has_swap(module, method):
                put_method(module, method, _keeping_swaps(method))


def is_protected_from_kernelize(module: nn.Module) -> bool:
    """Whether `protect_from_kernelize` has wrapped a method of this module."""
    return any(method in vars(module).get(_RECORD, ()) for method in _KERNELIZING)
