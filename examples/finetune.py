"""Fine-tunes a model twice on the same text, stock and on liger's kernels, and compares the runs."""

from __future__ import annotations

import argparse
import json
import multiprocessing
import pydoc_data.topics
import resource
import statistics
import sys
import sysconfig
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from kernels import get_kernel
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"


class Run(NamedTuple):
    losses: list[float]
    tokens_per_second: float
    peak_gib: float
    report: str | None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a Hub name or a folder")
    parser.add_argument(
        "--from-config",
        action="store_true",
        help="random weights: --model needs only its config and tokenizer",
    )
    parser.add_argument("--text", type=Path, help="a UTF-8 file; without one, Python's manual and library")
    parser.add_argument("--steps", type=int, default=30 if GPU else 10, help="at least 2")
    parser.add_argument("--batch-size", type=int, default=8 if GPU else 2, help="sequences in a step")
    parser.add_argument("--length", type=int, default=512 if GPU else 256, help="tokens in a sequence")
    parser.add_argument("--learning-rate", type=float, default=2e-4, help="AdamW's, after the warm-up")
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float32"],
        default="bfloat16" if GPU else "float32",
        help="of the weights",
    )
    parser.add_argument(
        "--fp32-run", action="store_true", help="also train stock in fp32, as a yardstick for the gap"
    )
    parser.add_argument("--kernel", default="org/liger", help="the kernel repository")
    parser.add_argument("--out", type=Path, default=Path("out"), help="where the plot and the figures go")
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


def make_batches(args: argparse.Namespace) -> torch.Tensor:
    """(steps, batch, length): shuffled pieces of the text, which repeats if it is too short."""
    wanted = args.steps * args.batch_size
    text = read_text(args.text)[: 8 * wanted * args.length]  # tokens average under 8 characters
    ids = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False)["input_ids"])
    if len(ids) < args.length:
        sys.exit(f"The text has {len(ids)} tokens, fewer than one sequence of --length {args.length}.")
    pieces = ids.unfold(0, args.length, args.length)
    order = torch.randperm(len(pieces), generator=torch.Generator().manual_seed(0))
    return pieces[order[torch.arange(wanted) % len(pieces)]].view(args.steps, args.batch_size, args.length)


def load_model(args: argparse.Namespace, dtype: str) -> Any:
    torch.manual_seed(0)
    if args.from_config:
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model), dtype=torch.float32)
    else:  # by default, transformers would bring Hub kernels of its own into the stock run
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_kernels=False)
    return model.to(DEVICE, getattr(torch, dtype)).train()


def peak_gib() -> float:
    if GPU:
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def train(name: str, dtype: str, args: argparse.Namespace, batches: list[Any]) -> Run:
    model, report = load_model(args, dtype), None
    if name == "liger":
        liger = get_kernel(args.kernel, version=1, trust_remote_code=True)
        report = str(liger.apply(model))

    optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate, fused=True)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=max(1, args.steps // 10))
    losses, seconds = [], []
    progress = tqdm(torch.tensor(batches, device=DEVICE), desc=f"{name:10}", unit="step")
    for ids in progress:
        start = time.perf_counter()
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        warm_up.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    # The first step pays for compiling the kernels.
    return Run(losses, args.batch_size * args.length / statistics.median(seconds[1:]), peak_gib(), report)


def mean_gap(a: Run, b: Run) -> float:
    return statistics.fmean(abs(x - y) for x, y in zip(a.losses, b.losses))


def print_table(runs: dict[str, Run]) -> None:
    lines = {
        "": list(runs),
        "first loss": [f"{run.losses[0]:.4f}" for run in runs.values()],
        "last loss": [f"{run.losses[-1]:.4f}" for run in runs.values()],
        "mean gap to stock": [f"{mean_gap(run, runs['stock']):.5f}" for run in runs.values()],
        "tokens a second": [f"{run.tokens_per_second:,.0f}" for run in runs.values()],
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
    batches = make_batches(args).tolist()
    dtypes = {
        "stock": args.dtype,
        "liger": args.dtype,
        **({"stock fp32": "float32"} if args.fp32_run else {}),
    }
    runs = {}
    for name, dtype in dtypes.items():
        # A process for each run, so that no run inherits another's peak memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            runs[name] = process.submit(train, name, dtype, args, batches).result()

    weights = "random weights" if args.from_config else "pretrained"
    title = (
        f"{Path(args.model).name} ({weights}), {args.dtype}, {torch.cuda.get_device_name() if GPU else 'CPU'}"
    )
    print(f"\n{title}\n{runs['liger'].report}\n")
    print_table(runs)
    args.out.mkdir(parents=True, exist_ok=True)
    figures = {"title": title, "runs": {name: run._asdict() for name, run in runs.items()}}
    (args.out / "demo.json").write_text(json.dumps(figures) + "\n", encoding="utf-8")
    plot(runs, title, args.out / "demo.png")
    print(f"\nWrote {args.out / 'demo.png'} and {args.out / 'demo.json'}")


if __name__ == "__main__":
    main()
