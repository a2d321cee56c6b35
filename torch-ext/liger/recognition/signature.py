"""A call of a layer, as the constants that its code may branch on and the values that it may only pass on."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.autograd import autocast_dtype


class Signature(NamedTuple):
    """Each argument is one of these. The first is the hidden states.

    - `("constant", value)` for None, a bool or a string;
    - `("tuple", arguments)`;
    - `("tensor", rank, dtype, requires_grad)`;
    - `("object", type)` for anything else, such as a cache or a number.
    """

    arguments: tuple[Any, ...]
    keywords: tuple[str, ...]  # the names of the last arguments
    width: int
    device: str
    autocast: torch.dtype | None
    grad_enabled: bool


def _described(values: Iterable[Any], leaves: list[Any]) -> tuple[Any, ...]:
    found: list[Any] = []
    for value in values:
        if value is None or isinstance(value, (bool, str)):
            found.append(("constant", value))
        elif type(value) is tuple:
            found.append(("tuple", _described(value, leaves)))
        else:
            leaves.append(value)
            found.append(
                ("tensor", value.dim(), value.dtype, value.requires_grad)
                if isinstance(value, Tensor)
                else ("object", type(value))
            )
    return tuple(found)


def flattened(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], list[Any]]:
    """The fields of the call's `Signature`, and its tensors and objects, which get a plan's first slots."""
    leaves: list[Any] = []
    arguments = _described((*args, *kwargs.values()), leaves)
    x = leaves[0]
    width, device = operator.index(x.shape[-1]), "cuda" if x.is_cuda else x.device.type
    return (arguments, tuple(kwargs), width, device, autocast_dtype(x), torch.is_grad_enabled()), leaves
