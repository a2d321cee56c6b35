"""SmolLM2-135M with FP8 emulated on the CPU: each gradient's cosine with fp32's, and a short fine-tune.

The text is Python's manual. The stock model evaluates every contender's weights.
"""

from __future__ import annotations

import copy
import pydoc_data.topics
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from ..models import build, sharing_parameters
from ..trainer import processes
from ..trainer.processes import Channel, Job
from ..trainer.runs import Options
from ..trainer.table import Table
from . import recipes, training
from .from_scratch import TINY
from .recipes import FP8, ROWWISE, STOCK, TENSORWISE, WITH_16_BIT_DW

NAME, LENGTH, BATCH, STEPS, RATE = "HuggingFaceTB/SmolLM2-135M", 128, 2, 20, 1e-4
HELD_OUT_BATCHES = 16
CONTENDERS = (STOCK, FP8, TENSORWISE, ROWWISE, WITH_16_BIT_DW)
FINE_TUNED = CONTENDERS[:4]


def model_and_tokens(tiny: bool) -> tuple[Any, Tensor]:
    # Several topics repeat each other's paragraphs, which would then be on both sides of the split.
    paragraphs = "\n\n".join(pydoc_data.topics.topics.values()).split("\n\n")
    text = "\n\n".join(dict.fromkeys(paragraphs))
    if tiny:
        return build(TINY, "cpu").float().train(), torch.tensor(list(text.encode()))
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, use_kernels=False)
    return model.train(), torch.tensor(transformers.AutoTokenizer.from_pretrained(NAME)(text).input_ids)


def batch_for_gradients(tokens: Tensor) -> Tensor:
    return training.batches_of(training.split(tokens, LENGTH)[0], 1, 2 * BATCH, 1)[0]


def _gradients(model: Any, ids: Tensor, autocast: bool) -> dict[str, Tensor]:
    training.loss_of(model, ids, autocast).backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad()
    return gradients


def _work(steps: int, tiny: bool, channel: Channel) -> None:
    base, tokens = model_and_tokens(tiny)
    rows, held_out = training.split(tokens, LENGTH)
    held_out = training.batches_of(held_out, HELD_OUT_BATCHES, BATCH, 0)
    ids = batch_for_gradients(tokens)
    truth = _gradients(base, ids, autocast=False)
    channel.record(before={"held_out": training.held_out_loss(base, held_out)})
    for name in CONTENDERS:
        stock = copy.deepcopy(base)
        model = recipes.converted(sharing_parameters(stock), name)
        cosines = {key: recipes.cosine(g, truth[key]) for key, g in _gradients(model, ids, True).items()}
        figures: dict[str, Any] = {"cosines": cosines}
        if name == FP8:
            recipes.require_fp8(model)
        if name in FINE_TUNED:
            figures["losses"] = training.train(model, training.batches_of(rows, steps, BATCH, 0), RATE)
            figures["held_out"] = training.held_out_loss(stock, held_out)
        channel.record(**{name: figures})


def run(options: Options) -> Iterator[Table]:
    print("\nThe gradients' cosines with fp32's (least, median, mean), and the held-out loss", flush=True)
    job = Job(NAME, "", partial(_work, options.steps or STEPS, options.tiny), 0)
    [(_, found)] = processes.run([job], options.machine, len(CONTENDERS) * options.limit)
    for name in (name for name in ("before", *CONTENDERS) if name in found):
        values = list(found[name].get("cosines", {}).values())
        cells = [f"{summary(values):.5f}" for summary in (min, statistics.median, statistics.fmean) if values]
        loss = [f"loss {found[name]['held_out']:.4f}"] if "held_out" in found[name] else []
        print(f"{name:28}", *cells, *loss, flush=True)
    if "error" in found:
        print(f"FAILED: {found['error'][:300]}", flush=True)
    yield {NAME: found}
