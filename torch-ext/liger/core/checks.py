"""Argument checks, which raise unless what their docstring says is true.

Each takes the argument's `name`, so that its error names the argument, what came and what is expected.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .sharding import is_dtensor

FLOATS = (torch.bfloat16, torch.float32, torch.float16, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def _tensor(name: str, value: Any, dtypes: tuple[torch.dtype, ...], expected: str) -> None:
    """`value` is a local tensor in one of `dtypes`, which the error describes as `expected`."""
    if is_dtensor(value):
        raise TypeError(f"{name} is a DTensor with placements {value.placements}, expected a local tensor")
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, expected a tensor")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}, expected {expected}")


def floating(name: str, value: Any, beside: tuple[str, Tensor] | None = None) -> None:
    """`value` is a floating-point tensor. With `beside`, a (name, tensor), it is on that tensor's device."""
    _tensor(name, value, FLOATS, "bfloat16, float16, float32 or float64")
    if beside is not None and value.device != beside[1].device:
        raise ValueError(f"{name} is on {value.device} but {beside[0]} is on {beside[1].device}")


def integral(name: str, value: object) -> None:
    """`value` is a tensor of integers."""
    _tensor(name, value, _INTEGERS, "integer class indices")


def real(name: str, value: object) -> None:
    """`value` is a tensor of floats, integers or bools."""
    _tensor(name, value, (*FLOATS, *_INTEGERS, torch.bool), "real numbers")


def same_dtype(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if value.dtype != other.dtype:
        raise TypeError(f"{name} has dtype {value.dtype} but {other_name} has {other.dtype}")


def shape(name: str, value: Tensor, expected: Sequence[int], because: str) -> None:
    """`value` has the `expected` shape. `because` ends the error, and says where that shape comes from."""
    if value.shape != tuple(expected):
        raise ValueError(f"{name} has shape {tuple(value.shape)}, expected {tuple(expected)}: {because}")


def has_features(name: str, value: Tensor) -> None:
    """`value` has at least one dimension."""
    if value.dim() == 0:
        raise ValueError(f"{name} has no dimensions, expected (..., features)")


def logits(value: Tensor) -> None:
    """`value` is a floating-point tensor whose last dimension, the vocabulary, is not empty."""
    floating("logits", value)
    if value.dim() == 0 or value.shape[-1] == 0:
        raise ValueError(f"logits has shape {tuple(value.shape)}, expected (..., vocabulary)")


def one_of(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}, expected one of {', '.join(map(repr, choices))}")


def number(name: str, value: float, low: float = -float("inf"), high: float = float("inf")) -> float:
    """Returns `value` as a float in [low, high]. A tensor is refused, because it would get no gradient."""
    if isinstance(value, (Tensor, str)) or value is None:
        raise TypeError(f"{name} is a {type(value).__name__}, expected a number")
    if not low <= value <= high:
        raise ValueError(f"{name} is {value}, expected a number from {low} to {high}")
    return float(value)


def positive(name: str, value: float) -> float:
    """Returns `value` as a positive, finite float."""
    value = number(name, value)
    if not 0 < value < float("inf"):
        raise ValueError(f"{name} is {value}, expected a positive, finite number")
    return value


def integer(name: str, value: object) -> int:
    """Returns `value`, which has to be a Python int."""
    if not isinstance(value, int):
        raise TypeError(f"{name} is a {type(value).__name__}, expected an int")
    return value
