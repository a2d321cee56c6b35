"""When we may compute a module's result ourselves instead of calling it."""

from __future__ import annotations

from typing import Any

from torch import nn

from .torch_private import PLAIN_TENSORS, has_global_hooks, hooks_of


def has_hooks(module: nn.Module) -> bool:
    """Whether anything watches the module's calls. Such a call is never skipped."""
    return any(hooks_of(module))


def can_skip(module: nn.Module) -> bool:
    """Whether no hook would miss a call, be it one of the module's or one for all modules."""
    return not (has_hooks(module) or has_global_hooks())


def is_plain(value: Any) -> bool:
    """A subclass, such as a quantised weight, has its own way of being multiplied."""
    return type(value) in PLAIN_TENSORS


def is_defined_in(function: Any, python_module: str, name: str) -> bool:
    """Whether this is a library's own function `name`, not a patch or a wrapper in its place.

    `functools.wraps` copies `__module__` and `__qualname__`, but neither the globals nor the code.
    """
    code = getattr(function, "__code__", None)
    return code is not None and code.co_name == name and function.__globals__.get("__name__") == python_module
