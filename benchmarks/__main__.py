"""Runs the benchmarks, prints their tables, and writes every figure as JSON and as plots."""

# ruff: noqa: E402
from __future__ import annotations

import os
import sys

# Otherwise asking whether there is a device initialises CUDA, and the trainers' processes cannot be forked.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
# Importing torchao also initialises CUDA, so hide it from transformers until the imports below are done.
sys.modules.setdefault("torchao", None)  # type: ignore[arg-type]

import argparse
import importlib.metadata
import json
from pathlib import Path
from typing import Any

import torch
from kernels import get_kernel

from . import (
    a100,
    adapters,
    experts,
    gemms,
    head,
    limits,
    masked,
    models,
    olmoe,
    plots,
    post_training,
    research,
    rows,
)
from .fp8 import from_scratch, pretrained, products, sizes, steps
from .measure import Later
from .trainer import cold, curve, longest, speed
from .trainer.processes import find_machine
from .trainer.runs import CONTENDERS, ROWS, Options

if sys.modules["torchao"] is None:
    del sys.modules["torchao"]

#: These run first: they fork, and a process that has initialised CUDA cannot use it in a forked child.
TRAINER_SUITES = {
    "trainer": speed.run,
    "trainer-cold": cold.run,
    "trainer-curve": curve.run,
    "trainer-longest": longest.run,
    "fp8": steps.run,
    "fp8-sizes": sizes.run,
    "fp8-curve": from_scratch.run,
    "fp8-pretrained": pretrained.run,
    "fp8-products": products.run,
}
SUITES = {
    "models": models.run,
    "kernelize": models.run_kernelize,
    "adapters": adapters.run,
    "masked": masked.run,
    "cold": limits.run_cold,
    "longest": limits.run_longest,
    "head": head.run,
    "distillation": head.run_distillation,
    "post-training": post_training.run,
    "losses": post_training.run_losses,
    "skipping": head.run_skipping,
    "experts": experts.run,
    "experts-lora": experts.run_lora,
    "olmoe": olmoe.run,
    "olmoe-lora": olmoe.run_lora,
    "gemms": gemms.run,
    "a100": a100.run,
    "research": research.run,
    "rows": rows.run,
}


def _parse_row(text: str) -> tuple[str, tuple[str, ...]]:
    """Parses an argument of `--rows`: a row's key, then optionally a colon and its contenders."""
    key, *names = text.replace(":", ",", 1).split(",")
    for name, known in ((key, [*ROWS]), *((name, [*CONTENDERS]) for name in names)):
        if name not in known:
            raise argparse.ArgumentTypeError(f"got {name!r}, expected one of {', '.join(known)}")
    return key, tuple(names)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="benchmarks", description=__doc__)
    suites = [*TRAINER_SUITES, *SUITES]
    parser.add_argument("--suites", nargs="+", choices=suites, default=suites)
    parser.add_argument("--out", type=Path, default=Path("out/bench.json"))
    group = parser.add_argument_group("the trainer and FP8 suites")
    group.add_argument(
        "--rows",
        nargs="+",
        type=_parse_row,
        default=[],
        help=f"of {', '.join(ROWS)}; a row may name its own contenders, as in lora:stock,ours",
    )
    group.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=[], help="for the other rows")
    group.add_argument(
        "--profile", nargs="*", choices=CONTENDERS, help="profile further steps of these, by default of ours"
    )
    group.add_argument("--steps", type=int, help="in an epoch (8), from a cold start (100), in a curve (300)")
    group.add_argument(
        "--limit", type=float, default=600, help="seconds for a contender's warm-up, and for its timed part"
    )
    group.add_argument("--tiny", action="store_true", help="check the harness on tiny models, even on a CPU")
    return parser


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # a CPU may lack Triton and the peers
        return None


def main() -> None:
    parser = _parser()
    args = parser.parse_args()
    if args.limit <= 0 or (args.steps is not None and args.steps < 1):
        parser.error("--steps and --limit must be positive")
    machine = find_machine()
    on_cpu = {*TRAINER_SUITES} if args.tiny else {"fp8-pretrained", "fp8-products"}
    if machine.card is None and not set(args.suites) <= on_cpu:
        parser.exit(1, "The benchmarks need a CUDA device with 80 GB, and this machine has none.\n")
    profiled = () if args.profile is None else tuple(args.profile or ["ours"])
    options = Options(
        machine, dict(args.rows), tuple(args.contenders), profiled, args.steps, args.limit, args.tiny
    )

    packages = ("torch", "triton", "transformers", "liger-kernel", "trl", "peft", "bitsandbytes", "torchao")
    figures: dict[str, Any] = {
        "card": machine.card or "CPU",
        "versions": {name: _version(name) for name in packages},
    }
    print(figures, flush=True)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    later: Later = []

    def write() -> None:
        args.out.write_text(json.dumps(figures, indent=1) + "\n", encoding="utf-8")

    try:
        for name in (name for name in TRAINER_SUITES if name in args.suites):
            for table in TRAINER_SUITES[name](options):
                figures[name] = table
                write()
        chosen = [name for name in SUITES if name in args.suites]  # those that profile come last
        liger = get_kernel("org/liger", version=1, trust_remote_code=True) if chosen else None
        for name in chosen:
            torch.manual_seed(0)
            figures[name] = SUITES[name](liger, later)
            write()
        for profile in later:
            profile()
    finally:
        write()
    plots.draw(figures, args.out.parent)
    print(f"Wrote {args.out}, and the plots beside it")


if __name__ == "__main__":
    main()
