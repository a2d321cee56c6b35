"""The longest single sequence on which 8B QLoRA with checkpointing takes a step in 24 GiB.

A step at such a length takes seconds, so the search starts at a length extrapolated from the peak memory of
two short steps.
"""

from __future__ import annotations

import bisect
import math
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from transformers import TrainerCallback

from . import data, device, processes
from .processes import Channel, Job
from .runs import ROWS, Options, Row, Run
from .table import Table

BUDGET_GIB = 24
ROW = "8b-qlora"
#: The two short lengths, and the search's upper bound. The unit is the row's longest sample: 1,024 tokens.
PROBES, MOST = (8, 16), 256


def last_that_fits(fits: Callable[[int], bool], guess: int, known: int, most: int) -> int:
    """The largest n from `known`, which fits, to `most` for which `fits(n)` holds.

    An exponential search outwards from `guess`, and then a bisection. A right guess takes two calls.
    """
    low, high, at, step = known, most + 1, max(known + 1, min(guess, most)), 1
    while low < at < high:
        low, high, at = (at, high, at + step) if fits(at) else (low, at, at - step)
        step *= 2
    return low + bisect.bisect_left(range(low + 1, high), True, key=lambda n: not fits(n))


class _Search(TrainerCallback):
    """Searches from inside the trainer after its first step, so that the optimizer's state is allocated."""

    def __init__(self, run: Run, row: Row, channel: Channel) -> None:
        self.run, self.row, self.channel = run, row, channel
        self.peaks: dict[int, float | None] = {}  # by tokens; None if they did not fit

    def _step(self, tokens: int) -> float:
        trainer = self.run.trainer
        ids = data.random_ids(tokens, self.row.case.vocab_size, random.Random(0))
        loss = trainer.training_step(trainer.model_wrapped, trainer.data_collator([data.sample(ids)])).item()
        if not math.isfinite(loss):
            raise RuntimeError(f"the loss of {tokens} tokens is {loss}")
        return device.peaks()["peak_allocated_gib"]

    def _fits(self, strides: int) -> bool:
        tokens = strides * self.row.lengths.longest
        self.run.model.zero_grad()
        device.reset_peaks()
        try:
            self.peaks[tokens] = self._step(tokens)
        except torch.OutOfMemoryError:
            self.peaks[tokens] = None
        self.channel.record(peak_allocated_gib=self.peaks)
        return self.peaks[tokens] is not None

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        device.cap(BUDGET_GIB)
        if not all(map(self._fits, PROBES)):
            raise RuntimeError(f"even {max(self.peaks)} tokens do not fit")
        self.channel.record(**self.run.what_ran(padded=False))
        first, second = (peak or 0.0 for peak in self.peaks.values())
        slope = (second - first) / (PROBES[1] - PROBES[0])
        guess = PROBES[1] + int((BUDGET_GIB - second) / slope) if slope > 0 else MOST
        strides = last_that_fits(self._fits, guess, PROBES[1], MOST)
        self.channel.record(tokens=strides * self.row.lengths.longest)


def _work(row: Row, contender: str, channel: Channel) -> None:
    run = Run(row, contender, row.samples(1), max_steps=1, per_device_train_batch_size=1)
    run.train(_Search(run, row, channel))


def run(options: Options) -> Iterator[Table]:
    row = options.sized(ROWS[ROW])
    print(f"\nThe longest sequence of {row.title} in {BUDGET_GIB} GiB", flush=True)
    names = options.select({ROW: row}, lambda row: ("liger-kernel", "ours", "ours-smallest")).get(ROW, [])
    jobs = [Job(ROW, name, partial(_work, row, name), BUDGET_GIB + 1) for name in names]
    found = {}
    for job, figures in processes.run(jobs, options.machine, options.limit):
        found[job.contender] = figures
        tried = (f"{n}: {p and round(p, 2)}" for n, p in figures.get("peak_allocated_gib", {}).items())
        outcome = f"FAILED: {figures['error'][:300]}" if "error" in figures else f"{figures['tokens']} tokens"
        print(f"{job.contender:14} {outcome} (peak GiB at {', '.join(tried)})", flush=True)
        yield {row.title: found}
