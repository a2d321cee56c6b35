"""The internals of `nn.Module`: its dictionaries, its hooks, and the path from `module(...)` to `forward`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules import module as every_module

# A module's own dictionaries. Reading them directly avoids the CPU overhead of `Module.__getattr__`.


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def parameters_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


# Hooks


def hooks_of(module: nn.Module) -> tuple[dict[int, Any], ...]:
    """The module's forward hooks, forward pre-hooks, backward hooks and backward pre-hooks, each by id."""
    return (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )


def has_forward_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


def global_hooks() -> tuple[dict[int, Callable[..., Any]], ...]:
    """The hooks that are registered for all modules, in the order of `hooks_of`."""
    return (
        every_module._global_forward_hooks,
        every_module._global_forward_pre_hooks,
        every_module._global_backward_hooks,
        every_module._global_backward_pre_hooks,
    )


def has_global_hooks() -> bool:
    """Whether any hook is registered for all modules."""
    return bool(
        every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def hook_takes_kwargs(module: nn.Module, hook_id: int) -> bool:
    """Whether this forward hook was registered with `with_kwargs=True`."""
    return (
        hook_id in module._forward_hooks_with_kwargs
        or hook_id in every_module._global_forward_hooks_with_kwargs
    )


# Calls. `module(...)` runs `_compiled_call_impl` if that is set. Otherwise it runs `_call_impl`, which runs
# the hooks and `forward`.


def is_module_call_patched() -> bool:
    """Whether someone has monkeypatched `nn.Module.__call__`."""
    return nn.Module.__call__ is not nn.Module._wrapped_call_impl


def is_compiled(module: nn.Module) -> bool:
    """Whether `module.compile()` has been called."""
    return vars(module).get("_compiled_call_impl") is not None


def redirect_calls(module: nn.Module, function: Callable[..., Any]) -> None:
    """Make `module(...)` call `function` and run no hook. It overwrites what `module.compile()` has set."""
    vars(module)["_compiled_call_impl"] = function


def intercept_calls(module: nn.Module, function: Callable[..., Any] | None) -> None:
    """Make `module(...)` call `function` in place of its hooks and its `forward`. None undoes that."""
    if function is None:
        del vars(module)["_call_impl"]
    else:
        vars(module)["_call_impl"] = function


def call_with_hooks(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Run the module's hooks and its `forward`, even while `intercept_calls` is in effect."""
    return nn.Module._call_impl(module, *args, **kwargs)
