"""What `apply` did."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple


class Entry(NamedTuple):
    op: str  # the switch that governs it
    name: str  # the module's name in the model; empty for the model itself
    kind: str  # the module's class
    reason: str | None  # why it was left; None if it was swapped


@dataclass(frozen=True)
class Report:
    """One entry for each module that looked like one of our ops. Print it for a summary."""

    backend: str
    swapped: tuple[Entry, ...]
    left: tuple[Entry, ...]

    def __str__(self) -> str:
        lines = [f"liger on {self.backend}: {len(self.swapped)} swapped, {len(self.left)} left"]
        groups = Counter((entry.op, entry.kind, entry.reason) for entry in self.swapped + self.left)
        width = max((len(op) for op, _, _ in groups), default=0)
        for (op, kind, reason), count in groups.items():
            verb, why = ("swapped", "") if reason is None else ("left", f": {reason}")
            lines.append(f"  {verb:7} {op:{width}} {count:4} x {kind}{why}")
        return "\n".join(lines)

    __repr__ = __str__
