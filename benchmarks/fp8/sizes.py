"""The sizes at which FP8 beats bf16: a few layers of each model, with no head and with FP8 forced."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..adapters import LLAMA, LORA, QWEN, adapted
from ..measure import elapsed
from ..models import CASES, Case, build, sharing_parameters
from ..trainer import device, processes
from ..trainer.processes import Channel, Job
from ..trainer.runs import Options
from ..trainer.table import Table
from . import recipes

LAYERS, TOKENS = 4, (1024, 2048, 4096, 8192, 16384)
SWITCHES = {"bf16": False, "forced": "force", "chosen": True}


def _step(model: Any, ids: Tensor) -> None:
    with torch.autocast(ids.device.type, torch.bfloat16):
        hidden = model.get_decoder()(input_ids=ids, use_cache=False).last_hidden_state
    hidden.backward(hidden.detach())
    model.zero_grad()


def _work(case: Case, lora: bool, channel: Channel) -> None:
    base = build(case._replace(num_hidden_layers=LAYERS, vocab_size=256), device.name()).train()
    base.enable_input_require_grads()  # so that the first layer shares the others' bound launches
    base = adapted(LORA, base) if lora else base
    models = {name: sharing_parameters(base) for name in SWITCHES}
    batches = [torch.randint(256, (tokens // 1024, 1024), device=base.device) for tokens in TOKENS]
    for name, model in models.items():
        recipes.package().apply(model, fp8=SWITCHES[name])
        _step(model, batches[0])
    device.reset_peaks()
    channel.wait_for_turn()
    for ids in batches:
        steps = {name: partial(_step, model, ids) for name, model in models.items()}
        steps.pop("chosen")()
        chosen = [e.name for e in recipes.package().report(models["chosen"]).swapped if e.op == "fp8"]
        for step in [*steps.values()] * 3:  # until the launches are bound
            step()
        recipes.require_fp8(models["forced"])
        ms = elapsed(steps, rounds=2, repeats=3)
        channel.record(
            **{str(ids.numel()): {**ms, "chosen": sum("_proj" in name for name in chosen) // LAYERS}}
        )
    del steps
    device.reset_peaks()


def run(options: Options) -> Iterator[Table]:
    if options.machine.card is None:
        return
    print(
        f"\nThe speed over bf16's (the projections that fp8=True takes, of 7) at {TOKENS} tokens", flush=True
    )
    jobs = [
        Job(f"{case.name}, {'LoRA' if lora else 'all weights'}", "", partial(_work, case, lora), 6)
        for case in (CASES[0], QWEN, LLAMA)
        for lora in (False, True)
    ]
    table: Table = {}
    for job, found in processes.run(jobs, options.machine, options.limit):
        table[job.row] = found
        rows = (found[str(tokens)] for tokens in TOKENS if str(tokens) in found)
        cells = (f"{row['bf16'] / row['forced']:.2f} ({row['chosen']}) " for row in rows)
        print(f"{job.row:25}", *cells, found.get("error", "")[:300], flush=True)
        yield table
