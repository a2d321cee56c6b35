"""Reads a `Projection` out of an `nn.Linear`. `integrations/projections.py` adds PEFT and bitsandbytes."""

from __future__ import annotations

from types import BuiltinFunctionType

import torch.nn.functional as F
from torch import Tensor, nn

from ...core.modules import has_hooks, is_defined_in, is_plain_tensor
from ...core.torch_private import parameters_of
from .description import Projection


def why_must_be_called(module: nn.Module, python_module: str) -> str | None:
    """Why the module has to be called. None if a call would run only the `forward` from `python_module`."""
    kind = type(module)
    if has_hooks(module):
        return "has a hook"
    if "forward" in module.__dict__:
        return "has a forward of its own"
    if not is_defined_in(kind.forward, python_module, "forward") or kind.__call__ is not nn.Module.__call__:
        return f"is a {kind.__name__} with another forward than that of {python_module}"
    return None


def describe_linear(module: nn.Module) -> Projection | str:
    """The projection that a bare `nn.Linear` computes, or the reason why the module must be called."""
    kind = type(module)
    if kind.forward is not nn.Linear.forward:
        return f"is a {kind.__name__}, not a Linear"
    if reason := why_must_be_called(module, "torch.nn.modules.linear"):
        return reason
    if type(F.linear) is not BuiltinFunctionType:
        return "calls a patched F.linear"
    parameters = parameters_of(module)
    weight, bias = parameters.get("weight"), parameters.get("bias")
    # A subclass may compute either in a property.
    computed = kind is not nn.Linear and (hasattr(kind, "weight") or hasattr(kind, "bias"))
    if computed or weight is None or "bias" not in parameters:
        return "has a weight or a bias that is not a parameter"
    if not is_plain_tensor(weight) or not (bias is None or is_plain_tensor(bias)):
        return f"has a parameter that is a {type(bias if is_plain_tensor(weight) else weight).__name__}"
    shape, dtype = weight.shape, weight.dtype
    if len(shape) != 2 or not (bias is None or bias.shape == shape[:1]):
        return "has a weight that is not a matrix, or a bias of another width"
    if not dtype.is_floating_point or dtype.itemsize < 2:
        return f"has a weight in {dtype}"
    return Projection(shape[1], shape[0], dtype, bias is not None)


def linear_tensors(module: nn.Module) -> list[Tensor]:
    """The tensors of the projection that `describe_linear` has found."""
    parameters = parameters_of(module)
    bias = parameters["bias"]
    return [parameters["weight"]] if bias is None else [parameters["weight"], bias]
