"""The one module that uses private APIs of transformers.

`tests/models/test_private_apis_of_libraries.py` fails when one goes away.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType
from typing import Any

import torch.nn.functional as F
from torch import nn

from ..core.modules import is_defined_in
from ..core.torch_private import hooks_of


def forget_that_liger_kernel_was_missing() -> None:
    """Reset transformers' cached answer. 4.x looks for the package at import, and 5.x at the first check."""
    utilities = sys.modules.get("transformers.utils.import_utils")
    if utilities is not None:
        if "_liger_kernel_available" in vars(utilities):
            vars(utilities)["_liger_kernel_available"] = True
        getattr(utilities.is_liger_kernel_available, "cache_clear", lambda: None)()


# The loss

#: If a model has this attribute, its `loss_function` property returns that, and not one from `LOSS_MAPPING`.
LOSS_ATTRIBUTE = "_loss_function"

_LOSS_UTILS = "transformers.loss.loss_utils"


def default_loss_function(model: Any) -> Callable[..., Any]:
    """What `model.loss_function` would return now, if the instance had no loss function of its own."""
    for cls in type(model).__mro__:
        if (given := vars(cls).get(LOSS_ATTRIBUTE)) is not None:
            return given.__get__(model) if hasattr(given, "__get__") else given
    table = sys.modules["transformers.modeling_utils"].LOSS_MAPPING
    return table.get(getattr(model, "loss_type", None), table["ForCausalLM"])


def causal_loss_chain(function: Any) -> tuple[Any, ...] | str:
    """The stock `ForCausalLMLoss` and the two functions beneath it; or which of them has been replaced."""
    if not is_defined_in(function, _LOSS_UTILS, "ForCausalLMLoss"):
        return "its loss_function is not the stock causal one"
    inner = function.__globals__["fixed_cross_entropy"]
    if not is_defined_in(inner, _LOSS_UTILS, "fixed_cross_entropy"):
        return "transformers' fixed_cross_entropy has been replaced"
    innermost = inner.__globals__["nn"].functional.cross_entropy
    if not is_defined_in(innermost, F.__name__, "cross_entropy"):
        return "torch.nn.functional.cross_entropy has been replaced"
    if innermost.__defaults__[0] is not None or innermost.__defaults__[-1]:  # class weights, smoothing
        return "the defaults of torch.nn.functional.cross_entropy have been changed"
    return function, inner, innermost


#: The prefix of the Python modules that define the hooks and wrappers of transformers' tensor parallelism.
TENSOR_PARALLEL = "transformers.distributed.tensor_parallel."


# Layers


def experts_back_end(module: Any) -> str | None:
    return module.config._experts_implementation


_CAPTURING = "transformers.utils.output_capturing"


def collected_outputs() -> tuple[str, ...]:
    """The names of the outputs, such as `attentions`, that transformers' hooks collect in this pass."""
    capturing = sys.modules.get(_CAPTURING)
    return tuple(capturing._active_collector.get() or ()) if capturing else ()


def collected_lists() -> list[list[Any]]:
    """The lists to which those hooks append the outputs."""
    capturing = sys.modules.get(_CAPTURING)
    collected = (capturing and capturing._active_collector.get()) or {}
    return [found for found in collected.values() if isinstance(found, list)]


@contextlib.contextmanager
def collecting_nothing() -> Iterator[None]:
    """Suspend that collection, so that a probe adds nothing to the model's outputs."""
    capturing = sys.modules.get(_CAPTURING)
    token = capturing and capturing._active_collector.set(None)
    try:
        yield
    finally:
        if capturing:
            capturing._active_collector.reset(token)


def has_other_hooks(module: nn.Module) -> bool:
    """Whether the module has any hook besides those with which transformers 5 collects outputs.

    transformers 4 collects by wrapping `forward`. We cannot reach what that collects, so it counts as a hook.
    """
    if is_defined_in(vars(module).get("forward"), "transformers.utils.generic", "wrapped_forward"):
        return True
    forward_hooks, *others = hooks_of(module)
    return any(others) or not all(
        is_defined_in(hook, _CAPTURING, "output_capturing_hook") for hook in forward_hooks.values()
    )


def only_idle_output_hooks(module: nn.Module) -> bool:
    """Whether all the module's hooks collect outputs for transformers, and this pass asks for none of those.

    Such hooks stay for good once any output has been asked for, as a router's auxiliary loss does in each
    step.
    """
    return not has_other_hooks(module) and all(
        hook.__closure__[hook.__code__.co_freevars.index("key")].cell_contents not in collected_outputs()
        for hook in hooks_of(module)[0].values()
    )


def is_stock_sdpa(function: object) -> bool:
    """Whether this attention function is transformers' own call of PyTorch's own SDPA."""
    return (
        is_defined_in(function, "transformers.integrations.sdpa_attention", "sdpa_attention_forward")
        and type(F.scaled_dot_product_attention) is BuiltinFunctionType
    )
