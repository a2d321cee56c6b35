"""Collects the jobs' figures by row. A time counts only once the job's losses match the reference's."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator

from . import processes
from .processes import Figures, Job
from .runs import ROWS, Options, Row

Table = dict[str, dict[str, Figures]]  # a row's title -> a contender -> its figures


def _relative_gap(values: list[float], expected: list[float]) -> float:
    """The relative distance in the L2 norm."""
    return math.dist(values, expected) / math.hypot(*expected) if len(values) == len(expected) else math.inf


def check(row: Row, figures: Figures, reference: Figures) -> None:
    """Compares losses and gradient norms with the reference's.

    If they agree, the times move from `figures["unchecked"]` into `figures`. Otherwise it gets an "error".
    """
    # DPO's loss takes differences between sums of hundreds of log-probabilities, each rounded in bf16.
    limits = {"losses": 3e-2 if row.dpo else 5e-3, "gradient_norms": 5e-2}
    for name, limit in limits.items():
        gap = figures[f"gap_of_{name}"] = _relative_gap(figures[name], reference[name])
        if not gap <= limit:
            figures.setdefault("error", f"its {name} have a gap of {gap:.1e}, expected at most {limit:.0e}")
    if "error" not in figures:
        figures.update(figures.pop("unchecked"))


def _reference(names: list[str], found: dict[str, Figures]) -> str | None:
    """The first of `names` that succeeded, or None while an earlier one is still running."""
    for name in names:
        if name not in found:
            return None
        if "error" not in found[name]:
            return name
    return None


def line(title: str, name: str, figures: Figures, describe: Callable[[Figures], str]) -> str:
    cells = [f"{title:26} {name:14}"]
    if "losses" in figures:
        cells += [describe({**figures.get("unchecked", {}), **figures}), *figures.get("ran", [])]
    if "error" in figures:
        cells.append(f"FAILED: {figures['error'][:300]}")
    elif "unchecked" in figures:
        cells.append("(not checked yet)")
    return " ".join(cells)


def fill(
    jobs: list[Job], options: Options, describe: Callable[[Figures], str], summarise: Callable[[Table], None]
) -> Iterator[Table]:
    """Runs the jobs, and yields the table whenever it has grown."""
    table: Table = {ROWS[job.row].title: {} for job in jobs}
    start = time.monotonic()
    for job, figures in processes.run(jobs, options.machine, options.limit):
        row = ROWS[job.row]
        found = table[row.title]
        found[job.contender] = figures
        if reference := _reference([other.contender for other in jobs if other.row == job.row], found):
            for other in found.values():
                if "unchecked" in other and "reference" not in other:
                    other["reference"] = reference
                    check(row, other, found[reference])
        print(
            f"[{time.monotonic() - start:4.0f} s]",
            line(row.title, job.contender, figures, describe),
            flush=True,
        )
        yield table
    summarise(table)
