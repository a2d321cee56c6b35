"""Seconds for the first 100 steps with empty caches: `apply`, compiling and capturing included.

Each contender runs alone, on samples that it has not seen. Imports and building the trainer do not count.
"""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from transformers import TrainerCallback

from . import device, table
from .processes import Channel, Figures, Job
from .runs import CONTENDERS, ROWS, Options, Row, Run

STEPS = 100
CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")


class _StepTimes(TrainerCallback):
    """Records the seconds from its creation to the end of each step."""

    def __init__(self) -> None:
        self.start = device.clock()
        self.seconds: list[float] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.seconds.append(round(time.perf_counter() - self.start, 3))


def _work(row: Row, contender: str, steps: int, folder: str, channel: Channel) -> None:
    os.environ.update({name: tempfile.mkdtemp(dir=folder) for name in CACHES})
    run = Run(row, contender, row.samples(steps), max_steps=steps, logging_first_step=True)
    channel.wait_for_turn()
    marks = _StepTimes()
    run.train(marks)
    seconds = device.clock() - marks.start
    channel.record(unchecked={"seconds": seconds}, step_ends=marks.seconds, **device.peaks(), **run.logged())
    channel.record(**run.what_ran())


def _describe(figures: Figures) -> str:
    return f"{figures['seconds']:6.1f} s, the first step {figures['step_ends'][0]:5.1f} s"


def _summarise(rows: table.Table) -> None:
    print("\nThe same in order")
    for title, found in rows.items():
        for name in (name for name in CONTENDERS if name in found):
            print(table.line(title, name, found[name], _describe), flush=True)


def run(options: Options) -> Iterator[table.Table]:
    jobs, steps = [], options.steps or STEPS
    print(f"\n{steps} steps from a cold start", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for key, names in options.select(ROWS, lambda row: ("liger-kernel", "ours")).items():
            row = options.sized(ROWS[key])
            for name in names:
                jobs.append(Job(key, name, partial(_work, row, name, steps, folder), row.gib_of(name)))
        yield from table.fill(jobs, options, _describe, _summarise)
