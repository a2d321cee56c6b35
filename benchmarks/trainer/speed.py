"""Wall-clock milliseconds per step and peak memory, over one epoch that follows two warm-up epochs."""

from __future__ import annotations

import gc
import itertools
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from transformers import TrainerCallback

from . import device, profiles, table
from .processes import Channel, Figures, Job
from .runs import CONTENDERS, IN_EVERY_ROW, ROWS, Options, Row, Run

WARM_EPOCHS, EPOCH_STEPS = 2, 8


class _Timer(TrainerCallback):
    """Times the third epoch. The warm-up logs every step, and the timed epoch at the default rate."""

    def __init__(self, run: Run, channel: Channel, profiled: bool) -> None:
        self.run, self.channel = run, channel
        self.profile = profiles.take(channel) if profiled else iter(())
        self.epoch = -1
        self.marks = [time.perf_counter()]
        self.free_gib: list[float] = []

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.epoch += 1
        if self.epoch == WARM_EPOCHS:
            gc.collect()
            device.clock()
            self.channel.record(warm_up_ms=self._step_ms(), least_free_gib=min(self.free_gib))
            self.channel.wait_for_turn()
            self.marks = [device.clock()]

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.marks.append(time.perf_counter())
        if self.epoch < WARM_EPOCHS:
            control.should_log = True
            self.free_gib.append(device.free_gib())
        elif self.epoch > WARM_EPOCHS:
            control.should_training_stop = not next(self.profile, False)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.epoch == WARM_EPOCHS:
            ms = (device.clock() - self.marks[0]) / (len(self.marks) - 1) * 1e3
            self.channel.record(
                unchecked={"ms": ms}, step_ms=self._step_ms(), **device.peaks(), **self.run.logged()
            )
            self.channel.record(**self.run.what_ran())
            control.should_training_stop = not next(self.profile, False)

    def _step_ms(self) -> list[float]:
        """Each step's time with no host sync. An outlier shows a compilation or a graph capture."""
        return [round((end - start) * 1e3, 1) for start, end in itertools.pairwise(self.marks)]


def _work(row: Row, contender: str, steps: int, profiled: bool, channel: Channel) -> None:
    start = time.perf_counter()
    # Every contender's schedule includes the profiled steps, so that all have the same learning rates.
    run = Run(row, contender, row.samples(steps), max_steps=(WARM_EPOCHS + 1) * steps + 2 * profiles.STEPS)
    channel.record(build_s=time.perf_counter() - start)
    run.train(_Timer(run, channel, profiled))


def _describe(figures: Figures) -> str:
    busy = f" busy {figures['busy_ms']:.0f} ms" if "busy_ms" in figures else ""
    return "{ms:7.1f} ms ({peak_allocated_gib:5.2f}, {peak_reserved_gib:5.2f})".format(**figures) + busy


def _summarise(rows: table.Table) -> None:
    print("\nThe same in order, with the speed over liger-kernel's")
    for title, found in rows.items():
        peer = found.get("liger-kernel", {}).get("ms")
        for name, figures in ((name, found[name]) for name in CONTENDERS if name in found):
            ratio = f"{peer / figures['ms']:5.2f} x" if peer and "ms" in figures else " " * 7
            print(ratio, table.line(title, name, figures, _describe), flush=True)


def run(options: Options) -> Iterator[table.Table]:
    print("\nA trainer's step (peak GiB: allocated, reserved)", flush=True)
    jobs, steps = [], options.steps or EPOCH_STEPS
    for key, names in options.select(ROWS, lambda row: IN_EVERY_ROW + row.variants).items():
        row = options.sized(ROWS[key])
        for name in names:
            work = partial(_work, row, name, steps, name in options.profiled)
            jobs.append(Job(key, name, work, row.gib_of(name)))
    return table.fill(jobs, options, _describe, _summarise)
