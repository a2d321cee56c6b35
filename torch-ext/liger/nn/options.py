"""Modules that hold options and no tensors."""

from __future__ import annotations

from dataclasses import dataclass

from torch import nn


@dataclass(eq=False, repr=False)
class Configured(nn.Module):
    """A subclass's fields are its arguments, and attributes that a schedule may change between steps."""

    def __post_init__(self) -> None:
        nn.Module.__init__(self)
        self._check()

    def _check(self) -> object:
        """Refuses a bad option here, and not at the first step."""
