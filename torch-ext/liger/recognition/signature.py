"""The signature of a call to a layer: everything about the arguments that the layer's plan may depend on.

A plan is cached for each signature. The layer's code may branch on what the signature holds, such as a flag
or a dtype. It may only pass the rest on: tensors, caches and numbers.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.autograd import autocast_dtype

#: Describes one argument, as a tagged tuple:
#: - `("constant", value)` for None, a bool or a string;
#: - `("tuple", descriptions)`;
#: - `("tensor", rank, dtype, requires_grad)`, whose fields `TensorArgument` names;
#: - `("object", type)` for anything else, such as a cache or a number.
Description = tuple[Any, ...]


class TensorArgument(NamedTuple):
    tag: str
    rank: int
    dtype: torch.dtype
    requires_grad: bool


class Signature(NamedTuple):
    arguments: tuple[Description, ...]  # positional ones and then keywords; the first is the hidden states
    keywords: tuple[str, ...]  # the names of the last arguments
    width: int  # the hidden size
    device: str  # the device's type
    autocast: torch.dtype | None
    grad_enabled: bool


#: A `Signature` as a plain tuple, which is what each call of a layer builds. That has less CPU overhead, and
#: Dynamo can treat it as a constant. The fields get their names only when a layer is traced.
SignatureKey = tuple[Any, ...]
AUTOCAST_FIELD = Signature._fields.index("autocast")


def _describe(arguments: Iterable[object], values: list[Any]) -> tuple[Description, ...]:
    """Describe each argument, and append the tensors and the objects among them to `values`."""
    descriptions: list[Description] = []
    for argument in arguments:
        if argument is None or isinstance(argument, (bool, str)):
            descriptions.append(("constant", argument))
        elif type(argument) is tuple:
            descriptions.append(("tuple", _describe(argument, values)))
        else:
            values.append(argument)
            descriptions.append(
                ("tensor", argument.dim(), argument.dtype, argument.requires_grad)
                if isinstance(argument, Tensor)
                else ("object", type(argument))
            )
    return tuple(descriptions)


def flatten_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[SignatureKey, list[Any]]:
    """The call's signature, and its tensors and objects in order, which fill the first slots of a plan."""
    values: list[Any] = []
    arguments = _describe((*args, *kwargs.values()), values)
    x = values[0]
    width, device = operator.index(x.shape[-1]), "cuda" if x.is_cuda else x.device.type
    return (arguments, tuple(kwargs), width, device, autocast_dtype(x), torch.is_grad_enabled()), values
