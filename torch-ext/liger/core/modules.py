"""When we may compute a module's result ourselves instead of calling it."""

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
    """Whether anything watches the module's calls. Such a call is never skipped."""
    return any(hooks_of(module))


def why_every_call_counts() -> str | None:
    """What may change the result of any module, a plain `Linear` included."""
    if is_module_call_patched():
        return "nn.Module.__call__ has been replaced"
    return "a TorchFunctionMode is active" if has_function_mode() else None


def is_plain(value: Any) -> bool:
    """A subclass, such as a quantised weight, has its own way of being multiplied."""
    return type(value) in PLAIN_TENSORS


def is_defined_in(function: Any, python_module: str, name: str) -> bool:
    """Whether this is a library's own function `name`, not a patch or a wrapper in its place.

    `functools.wraps` copies `__module__` and `__qualname__`, but neither the globals nor the code.
    """
    code = getattr(function, "__code__", None)
    return code is not None and code.co_name == name and function.__globals__.get("__name__") == python_module


def forward_slot(module: nn.Module) -> str:
    """accelerate's hook takes `forward` for itself, and calls `_old_forward`."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def own_forward(module: nn.Module) -> Any:
    """The `forward` that this one module was given, as a plain function if it is a method; or None."""
    own = vars(module).get(forward_slot(module))
    function = getattr(own, "__func__", own)
    return None if function is type(module).forward else function


def _is_foreign(module: nn.Module) -> bool:
    function = own_forward(module)
    if function is None:
        return False
    loaded = getattr(
        sys.modules.get("kernels"), "get_loaded_kernels", list
    )  # a project may have its own `kernels`
    hub_kernels = [kernel.module.__name__ for kernel in loaded()]
    home = getattr(function, "__globals__", {}).get("__name__", "")  # which `functools.wraps` cannot copy
    return home.split(".")[0] not in {name.split(".")[0] for name in (__name__, *hub_kernels)}


def foreign_forward(module: nn.Module) -> bool:
    """Whether the module has a `forward` of its own that is neither ours nor another Hub kernel's."""
    return untraced(_is_foreign, module)
