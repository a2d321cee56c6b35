"""The base class of the modules whose constructor only stores options."""

from __future__ import annotations

from dataclasses import dataclass

from torch import nn


@dataclass(eq=False, repr=False)
class Configured(nn.Module):
    """A module that is a dataclass: a subclass's fields are its constructor's arguments.

    They are plain attributes that `forward` reads in each call, so a schedule may change them between steps.
    A subclass needs `eq=False`, which keeps it hashable, and `repr=False`, which keeps the module's `repr`.
    """

    def __post_init__(self) -> None:
        nn.Module.__init__(self)
        self._check()

    def _check(self) -> object:
        """Raises for a bad option at construction, and not only at the first step.

        An override may return the checked settings, for its `forward` to use.
        """
