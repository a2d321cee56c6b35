"""A fast check that none of many dictionaries has changed, by CPython's version tags."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .torch_private import dictionary_version


class DictSnapshot:
    """A snapshot of dictionaries. Any write counts as a change, unless one was empty and is empty again."""

    def __init__(self, dictionaries: Iterable[dict[Any, Any]]) -> None:
        unique = {id(dictionary): dictionary for dictionary in dictionaries}.values()
        # Each object that a check touches is a CPU cache miss. Reading a version touches three, and testing
        # for emptiness only one.
        self._empty, self._filled = [d for d in unique if not d], list(filter(None, unique))
        self._versions = list(map(dictionary_version, self._filled))

    def is_unchanged(self) -> bool:
        """Whether all are unchanged since the snapshot."""
        return not any(self._empty) and list(map(dictionary_version, self._filled)) == self._versions
