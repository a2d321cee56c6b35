"""A quick check that none of many dictionaries has changed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .torch_private import dictionary_version


class Versions:
    """A write counts as a change, unless the dictionary was empty and is so again."""

    def __init__(self, tables: Iterable[dict[Any, Any]]) -> None:
        unique = {id(table): table for table in tables}.values()
        # Each object that a check touches is a cache miss, and asking for a version touches three.
        self._empty, self._filled = [table for table in unique if not table], list(filter(None, unique))
        self._versions = list(map(dictionary_version, self._filled))

    def hold(self) -> bool:
        return not any(self._empty) and list(map(dictionary_version, self._filled)) == self._versions
