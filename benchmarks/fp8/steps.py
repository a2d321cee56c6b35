"""Forward and backward with all weights trained. Only torchao is compiled: each layer, and the loss."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from ..measure import elapsed, error, kernel_times, peak_bytes, require
from ..models import CASES, Case, build, held_bytes, sharing_parameters, step_of
from ..trainer import device, processes
from ..trainer.processes import Channel, Job
from ..trainer.runs import Options
from ..trainer.table import Table
from . import recipes
from .recipes import BF16, FP8, ROWWISE, TENSORWISE, WITH_HEAD

CONTENDERS = (BF16, FP8, TENSORWISE, ROWWISE, WITH_HEAD)
#: Each model, and the GiB of GPU memory that its job takes while it warms up.
MODELS = ((CASES[2], 20), (CASES[3], 14))


def _contenders(case: Case, tiny: bool) -> dict[str, Any]:
    base = build(case, device.name()).train()
    fp8 = "force" if tiny else True
    return {name: recipes.converted(sharing_parameters(base), name, fp8) for name in CONTENDERS}


def _work(case: Case, tiny: bool, channel: Channel) -> None:
    torch.manual_seed(0)
    ids = torch.randint(case.vocab_size, case.batch, device=device.name())
    for model in _contenders(case._replace(num_hidden_layers=2), tiny).values():  # a warm-up, to compile
        step_of(model, ids)
        device.reset_peaks()
    channel.wait_for_turn()

    models = _contenders(case, tiny)
    steps = {name: partial(step_of, model, ids) for name, model in models.items()}
    figures: dict[str, Any] = {}
    expected = steps[BF16]()
    for name, step in steps.items():
        loss, gradient = step()
        require(f"the loss on {name}", error(loss, expected[0]), 1e-2 if tiny else 1e-3)
        figures[name] = {"gradient_cosine_with_bf16": recipes.cosine(gradient, expected[1])}
        # With random weights, rounding errors grow through every layer. A wrong gradient would be orthogonal.
        require(f"a gradient's direction on {name}", 1 - figures[name]["gradient_cosine_with_bf16"], 0.5)
    recipes.require_fp8(models[FP8])
    channel.record(**figures)
    if ids.is_cuda:
        for name, ms in elapsed(steps, rounds=2, repeats=3).items():
            memory = {"peak_bytes": peak_bytes(steps[name]), "held_bytes": held_bytes(models[name], ids)}
            figures[name].update(ms=ms, **memory)
        channel.record(**figures)
        kernels = kernel_times(steps[FP8], 1)
        figures[FP8].update(busy_ms=sum(kernels.values()), kernels=dict(list(kernels.items())[:32]))
        channel.record(**figures)
    del models, steps, step  # the next job's turn needs the memory
    device.reset_peaks()


def _describe(figures: dict[str, Any]) -> str:
    cosine = f"cosine {figures['gradient_cosine_with_bf16']:.3f}"
    if "ms" not in figures:
        return cosine
    held, peak = (figures[key] / device.GIB for key in ("held_bytes", "peak_bytes"))
    return f"{figures['ms']:6.1f} ms ({held:.2f}, {peak:.2f}), {cosine}"


def run(options: Options) -> Iterator[Table]:
    print("\nA step (GiB above the weights: at the end of forward, and at the peak)", flush=True)
    cases = (
        [(Case("tiny", (2, 16), "llama", 320, 64, 128, 2, 4, 2, 16, False), 1)] if options.tiny else MODELS
    )
    jobs = [
        Job(f"{case.name}, {case.batch[0]} x {case.batch[1]}", "", partial(_work, case, options.tiny), gib)
        for case, gib in cases
    ]
    table: Table = {}
    for job, found in processes.run(jobs, options.machine, options.limit):
        table[job.row] = found
        for name in (name for name in CONTENDERS if name in found):
            print(f"{job.row:23} {name:33} {_describe(found[name])}", flush=True)
        if "error" in found:
            print(f"{job.row:23} FAILED: {found['error'][:300]}", flush=True)
        yield table
