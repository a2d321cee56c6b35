"""The held-out loss after 1,000 steps from random weights, on the bytes of Python's manual and library.

Every contender's weights are evaluated by the stock model. Our bf16 run is the control: it shows how far a
different rounding alone moves the loss.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from functools import partial

import torch

from ..models import Case, build, sharing_parameters
from ..trainer import data, device, processes
from ..trainer.processes import Channel, Job
from ..trainer.runs import Options
from ..trainer.table import Table
from . import recipes, training
from .recipes import BF16, FP8, ROWWISE, STOCK, TENSORWISE

STEPS, SEEDS, RATE = 1000, 3, 3e-4
MODEL = Case("Llama of 4 layers", (16, 256), "llama", 256, 512, 1536, 4, 8, 4, 64, False)
TINY = Case("tiny", (2, 16), "llama", 256, 32, 64, 1, 2, 1, 16, False)
CONTENDERS = (STOCK, BF16, FP8, TENSORWISE, ROWWISE)


def _work(name: str, case: Case, steps: int, channel: Channel) -> None:
    (batch, length), text = case.batch, torch.frombuffer(bytearray(data.real_text()), dtype=torch.uint8)
    rows, held_out = (part.to(device.name(), torch.long) for part in training.split(text, length))
    held_out = training.batches_of(held_out, min(steps, len(held_out) // (4 * batch)), 4 * batch, 0)
    results, curves = [], []
    for seed in range(SEEDS):
        stock = build(case, device.name(), seed).float().train()
        model = recipes.converted(sharing_parameters(stock), name)
        curves.append(training.train(model, training.batches_of(rows, steps, batch, seed), RATE)[::10])
        if name == FP8:
            recipes.require_fp8(model)
        results.append(training.held_out_loss(stock, held_out))
        channel.record(held_out=results, losses=curves)


def run(options: Options) -> Iterator[Table]:
    case, steps = TINY if options.tiny else MODEL, options.steps or STEPS
    print(f"\nThe held-out loss after {steps} steps for each seed, and its gap to stock's", flush=True)
    jobs = [Job(case.name, name, partial(_work, name, case, steps), 3) for name in CONTENDERS]
    found = {}
    for job, figures in processes.run(jobs, options.machine, options.limit):
        found[job.contender] = figures
        yield {case.name: found}
    for name in CONTENDERS:
        losses, cells = found[name].get("held_out", []), [found[name].get("error", "")[:300]]
        if gaps := [loss / stock - 1 for loss, stock in zip(losses, found[STOCK].get("held_out", []))]:
            found[name].update(gaps=gaps, mean_gap=statistics.fmean(gaps))
            cells[:0] = (
                *(f"{a:.4f} ({b:+.2%})" for a, b in zip(losses, gaps)),
                f"{statistics.fmean(gaps):+.3%}",
            )
        print(f"{name:20}", *cells, flush=True)
    yield {case.name: found}
