"""The loss curve of 300 steps on real text, against the stock model's in bf16 and fp32, with memory use."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from transformers import TrainerCallback

from ..models import Case
from . import data, device, processes
from .processes import Channel, Figures, Job
from .runs import BATCH, Options, Row, Run
from .table import Table

STEPS, GAUGE_STEPS = 300, 50
FP32 = "stock-fp32"
SMALL = Case("Qwen3 of 4 layers", (BATCH, 1024), "qwen3", 320, 512, 1536, 4, 4, 2, 128, False)
ROWS = {
    "lora": Row(f"{SMALL.name}, LoRA", SMALL, 4, 6),
    "full": Row(f"{SMALL.name}, all weights", SMALL, 4, 6, lora=False),
}


class _MemoryLog(TrainerCallback):
    """Records the GPU memory in use every `GAUGE_STEPS` steps, and after the last."""

    def __init__(self) -> None:
        self.readings: dict[int, dict[str, float]] = {}

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step % GAUGE_STEPS == 0 or state.global_step == state.max_steps:
            self.readings[state.global_step] = device.in_use()


def _work(row: Row, name: str, steps: int, channel: Channel) -> None:
    contender, dtype = ("stock", torch.float32) if name == FP32 else (name, torch.bfloat16)
    schedule = {"max_steps": steps, "warmup_steps": steps // 10, "learning_rate": 1e-3 if row.lora else 3e-4}
    samples = data.text_samples(row.lengths, steps * BATCH)
    run, gauge = Run(row, contender, samples, dtype, logging_steps=1, **schedule), _MemoryLog()
    run.train(gauge)
    channel.record(memory=gauge.readings, **run.logged())
    channel.record(**run.what_ran())


def _describe(figures: Figures) -> str:
    cells = []
    if "losses" in figures:
        memory = (f"{m['allocated_gib']:.3f}/{m['reserved_gib']:.2f}" for m in figures["memory"].values())
        cells += [f"{figures['losses'][0]:.4f} -> {figures['losses'][-1]:.4f},", *memory]
    if "error" in figures:
        cells.append(f"FAILED: {figures['error'][:300]}")
    return " ".join([*cells, *figures.get("ran", [])])


def run(options: Options) -> Iterator[Table]:
    jobs, steps = [], options.steps or STEPS
    print(f"\nThe loss over {steps} steps, and allocated/reserved GiB every {GAUGE_STEPS}", flush=True)
    for key, names in options.select(ROWS, lambda row: ("ours",)).items():
        row = options.sized(ROWS[key])
        for name in dict.fromkeys(["stock", FP32, *names]):
            jobs.append(Job(key, name, partial(_work, row, name, steps), row.gib_of(name)))

    table: Table = {ROWS[job.row].title: {} for job in jobs}
    for job, figures in processes.run(jobs, options.machine, options.limit):
        table[ROWS[job.row].title][job.contender] = figures
        print(f"{ROWS[job.row].title:31} {job.contender:14} {_describe(figures)}", flush=True)
        yield table
    for title, found in table.items():
        for name, figures in found.items():
            if name != "stock" and "losses" in figures and "losses" in found["stock"]:
                gaps = [abs(a - b) for a, b in zip(figures["losses"], found["stock"]["losses"])]
                figures.update(mean_gap=statistics.fmean(gaps), largest_gap=max(gaps))
                print(
                    f"{title:31} {name:14} gap to stock: mean {figures['mean_gap']:.5f}, most {max(gaps):.5f}"
                )
    yield table
