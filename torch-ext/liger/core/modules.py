"""Finds the hooks and monkeypatches that forbid us to compute a module's result without calling it."""

from __future__ import annotations

import sys
from typing import Any

from torch import nn

from .torch_private import (
    PLAIN_TENSORS,
    has_function_mode,
    hooks_of,
    is_module_call_patched,
    untraced,
)


def has_hooks(module: nn.Module) -> bool:
    """Whether the module has a forward or backward hook of its own. Such a module is always called."""
    return any(hooks_of(module))


def active_global_patch() -> str | None:
    """The global patch, if any, that may change the result of every module, even a plain `Linear`."""
    if is_module_call_patched():
        return "nn.Module.__call__ has been replaced"
    return "a TorchFunctionMode is active" if has_function_mode() else None


def is_plain_tensor(value: object) -> bool:
    """Whether `value` is an ordinary tensor. A subclass, such as a quantised weight, overrides ops."""
    return type(value) in PLAIN_TENSORS


def is_defined_in(function: Any, python_module: str, name: str) -> bool:
    """Whether `function` is the original `name` of `python_module`, and not a monkeypatch or a wrapper.

    It looks at the code and the globals, because `functools.wraps` copies `__module__` and `__qualname__`.
    """
    code = getattr(function, "__code__", None)
    return code is not None and code.co_name == name and function.__globals__.get("__name__") == python_module


def forward_attribute(module: nn.Module) -> str:
    """The name of the attribute that holds the module's real `forward`.

    accelerate's hooks replace `forward` with a wrapper, which calls `_old_forward`.
    """
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def instance_forward(module: nn.Module) -> Any:
    """The `forward` that is set on this instance, unbound if it is a method. None if it uses its class's."""
    forward = vars(module).get(forward_attribute(module))
    function = getattr(forward, "__func__", forward)
    return None if function is type(module).forward else function


def _is_foreign(module: nn.Module) -> bool:
    function = instance_forward(module)
    if function is None:
        return False
    # A project may have an unrelated module that is also named `kernels`.
    get_loaded_kernels = getattr(sys.modules.get("kernels"), "get_loaded_kernels", list)
    trusted = [__name__, *[kernel.module.__name__ for kernel in get_loaded_kernels()]]
    defined_in = getattr(function, "__globals__", {}).get("__name__", "")  # `functools.wraps` cannot fake it
    return defined_in.split(".")[0] not in {name.split(".")[0] for name in trusted}


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether a `forward` is set on this instance that is neither ours nor another Hub kernel's."""
    return untraced(_is_foreign, module)
