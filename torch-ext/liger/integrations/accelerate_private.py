"""The one module that uses private APIs of accelerate.

`tests/models/test_private_apis_of_libraries.py` fails when one goes away.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import MethodType
from typing import Any

from torch import nn

from ..core.modules import is_defined_in

#: The Python module that upcasts each of a model's outputs under mixed precision, and moves it under
#: `device_map`. Lazy logits stay lazy when the conversion comes from there.
CONVERTS_OUTPUTS = "accelerate.utils.operations"


def placement_hook(module: nn.Module) -> Any:
    """The hook with which `device_map` wraps the module's `forward`, or None."""
    return vars(module).get("_hf_hook")


def is_only_placed(module: nn.Module) -> bool:
    """Whether the module's `forward` is the `device_map` wrapper, and that only moves the inputs.

    A hook that offloads the weights or disables gradients does more than that.
    """
    hook, forward = placement_hook(module), getattr(vars(module).get("forward"), "func", None)
    return (
        is_defined_in(forward, "accelerate.hooks", "new_forward")
        and (type(hook).__module__, type(hook).__name__) == ("accelerate.hooks", "AlignDevicesHook")
        and not (hook.offload or hook.no_grad)
    )


@contextlib.contextmanager
def outside_autocast(model: nn.Module, accelerator: Any) -> Iterator[None]:
    """Take accelerate's mixed-precision wrapper off the model's `forward`, and put it back afterwards.

    So a `forward` that is swapped in meanwhile ends up inside the wrapper. accelerate's own functions cannot
    do this: `unwrap_model` would strip the class's decorators too, and `prepare_model` wraps a model only
    once.
    """
    from accelerate.utils import convert_outputs_to_fp32, get_mixed_precision_context_manager

    state = vars(model)
    inner = getattr(state.get("_original_forward"), "__func__", None)
    outer = getattr(state.get("forward"), "__globals__", {}).get("__name__")
    if not accelerator.native_amp or inner is not type(model).forward or outer != CONVERTS_OUTPUTS:
        yield
        return
    del state["forward"]
    try:
        yield
    finally:
        forward: Any = model.forward
        autocast = get_mixed_precision_context_manager(True, accelerator.autocast_handler)
        state["_original_forward"] = forward
        state["forward"] = MethodType(convert_outputs_to_fp32(autocast(forward.__func__)), model)
