"""Fine-tunes a model with LoRA, once stock (unmodified) and once with `liger.apply(trainer)`.

This is `make demo`. It compares the two runs' speed and peak memory, and plots both loss curves.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import multiprocessing
import pydoc_data.topics
import random
import resource
import statistics
import sys
import sysconfig
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from datasets import Dataset
from kernels import get_kernel
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"


class Run(NamedTuple):
    losses: list[float]
    first_step_seconds: float
    step_seconds: float  # the median over the later steps
    peak_gib: float


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a Hub name or a folder")
    parser.add_argument(
        "--from-config",
        action="store_true",
        help="use random weights, and only the config and tokenizer of --model",
    )
    parser.add_argument("--text", type=Path, help="a UTF-8 file; without one, Python's manual and library")
    parser.add_argument("--steps", type=int, default=60 if GPU else 10, help="at least 2")
    parser.add_argument("--batch-size", type=int, default=8 if GPU else 4, help="samples in a step")
    parser.add_argument(
        "--length", type=int, default=1024 if GPU else 128, help="tokens in the longest sample"
    )
    parser.add_argument("--learning-rate", type=float, default=2e-4, help="AdamW's initial learning rate")
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float32"],
        default="bfloat16" if GPU else "float32",
        help="the dtype of the weights",
    )
    parser.add_argument(
        "--fp32-run", action="store_true", help="add a stock fp32 run, to show bf16's own loss gap"
    )
    parser.add_argument("--kernel", default="org/liger", help="the kernel repository")
    parser.add_argument(
        "--out", type=Path, default=Path("out"), help="the folder for the plot and the results"
    )
    args = parser.parse_args()
    if min(args.steps, args.length, args.batch_size + 1) < 2:
        parser.error("--steps and --length must be at least 2, and --batch-size at least 1")
    if args.text is not None and not args.text.is_file():
        parser.error(f"--text: {args.text} is not a file")
    return args


def read_text(path: Path | None) -> str:
    if path is None:
        library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        return "\n".join(
            [*pydoc_data.topics.topics.values(), *(p.read_text(encoding="utf-8") for p in library)]
        )
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        sys.exit(f"--text: {path} is not UTF-8 ({error})")


def make_samples(args: argparse.Namespace) -> list[list[int]]:
    """Random spans of the text. Their lengths are log-normal, as in instruction-tuning data."""
    count, generator = args.steps * args.batch_size, random.Random(0)
    text = read_text(args.text)[: 8 * count * args.length]  # tokens average under 8 characters
    ids = AutoTokenizer.from_pretrained(args.model)(text, verbose=False)["input_ids"]
    if len(ids) < args.length:
        sys.exit(f"The text has {len(ids)} tokens, fewer than one sample of --length {args.length}.")
    samples = []
    for _ in range(count):
        length = max(2, min(args.length, round(generator.lognormvariate(math.log(0.3 * args.length), 0.8))))
        start = generator.randint(0, len(ids) - length)
        samples.append(ids[start : start + length])
    return samples


def load_model(args: argparse.Namespace, dtype: str) -> torch.nn.Module:
    torch.manual_seed(0)
    if args.from_config:
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model), dtype=torch.float32)
    else:  # without `use_kernels=False`, transformers would add its own Hub kernels to the stock run
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_kernels=False)
    return model.to(DEVICE, getattr(torch, dtype))


def peak_gib() -> float:
    if GPU:
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


class StepTimer(TrainerCallback):
    """Records the time at its creation and at the end of each step."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.times.append(time.perf_counter())


def train(name: str, dtype: str, args: argparse.Namespace, samples: list[list[int]]) -> Run:
    print(f"\n{name}", flush=True)
    config = SFTConfig(
        str(args.out),
        max_steps=args.steps,
        per_device_train_batch_size=args.batch_size,
        max_length=args.length,
        learning_rate=args.learning_rate,
        bf16=dtype == "bfloat16",
        use_cpu=not GPU,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    trainer = SFTTrainer(
        load_model(args, dtype),
        args=config,
        train_dataset=Dataset.from_dict({"input_ids": samples}),
        processing_class=AutoTokenizer.from_pretrained(args.model),
        peft_config=LoraConfig(r=16, target_modules="all-linear"),
    )
    trainer.add_callback(timer := StepTimer())
    if name == "liger":
        liger = get_kernel(args.kernel, version=1, trust_remote_code=True)
        liger.apply(trainer)  # the one line
    trainer.train()

    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    first, *later = (end - start for start, end in itertools.pairwise(timer.times))
    return Run(losses, first, statistics.median(later), peak_gib())


def mean_gap(a: Run, b: Run) -> float:
    """The mean absolute difference between two loss curves."""
    return statistics.fmean(abs(x - y) for x, y in zip(a.losses, b.losses))


def print_table(runs: dict[str, Run]) -> None:
    lines = {
        "": list(runs),
        "first loss": [f"{run.losses[0]:.4f}" for run in runs.values()],
        "last loss": [f"{run.losses[-1]:.4f}" for run in runs.values()],
        "mean loss gap to stock": [f"{mean_gap(run, runs['stock']):.5f}" for run in runs.values()],
        "seconds for the first step": [f"{run.first_step_seconds:.1f}" for run in runs.values()],
        "ms for a later step": [f"{run.step_seconds * 1e3:,.0f}" for run in runs.values()],
        "speed-up over stock": [
            f"{runs['stock'].step_seconds / run.step_seconds:.2f}" for run in runs.values()
        ],
        f"peak {'GPU' if GPU else 'process'} memory, GiB": [f"{run.peak_gib:.2f}" for run in runs.values()],
    }
    for label, cells in lines.items():
        print(f"{label:26}", *(f"{cell:>11}" for cell in cells))


def plot(runs: dict[str, Run], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for (name, run), style in zip(runs.items(), ("-", "--", ":")):
        axes.plot(range(1, len(run.losses) + 1), run.losses, style, label=name)
    axes.set(xlabel="step", ylabel="loss", title=title)
    axes.legend()
    figure.savefig(path, dpi=120)


def main() -> None:
    args = parse_arguments()
    samples = make_samples(args)
    dtypes = {
        "stock": args.dtype,
        "liger": args.dtype,
        **({"stock fp32": "float32"} if args.fp32_run else {}),
    }
    runs = {}
    for name, dtype in dtypes.items():
        # Each run gets its own process, so that it does not inherit another run's peak memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            runs[name] = process.submit(train, name, dtype, args, samples).result()

    weights = "random weights" if args.from_config else "pretrained"
    hardware = torch.cuda.get_device_name() if GPU else "CPU"
    title = f"{Path(args.model).name} ({weights}), LoRA, {args.dtype}, {hardware}"
    print(f"\n{title}")
    print_table(runs)
    args.out.mkdir(parents=True, exist_ok=True)
    results = {"title": title, "runs": {name: run._asdict() for name, run in runs.items()}}
    (args.out / "demo.json").write_text(json.dumps(results) + "\n", encoding="utf-8")
    plot(runs, title, args.out / "demo.png")
    print(f"\nWrote {args.out / 'demo.png'} and {args.out / 'demo.json'}")


if __name__ == "__main__":
    main()
