"""Runs the body of a planned layer."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from .tensors import Maybe

S = TypeVar("S", bound=Hashable)


def bound(function: Callable[[S, Any], Sequence[Maybe]], settings: S, tensors: Sequence[Maybe]) -> Any:
    """`function(settings, tensors)`."""
    return function(settings, tensors)
