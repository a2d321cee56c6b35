"""Runs the benchmarks, prints their tables, and writes every figure as JSON and as plots."""

from __future__ import annotations

import argparse
import importlib.metadata
import json
from pathlib import Path
from typing import Any

import torch
from kernels import get_kernel

from . import a100, adapters, experts, head, limits, models, plots, post_training, rows
from .measure import Later

SUITES = {
    "models": models.run,
    "adapters": adapters.run,
    "cold": limits.run_cold,
    "longest": limits.run_longest,
    "head": head.run,
    "distillation": head.run_distillation,
    "post-training": post_training.run,
    "experts": experts.run,
    "a100": a100.run,
    "rows": rows.run,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--out", type=Path, default=Path("out/bench.json"))
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "The benchmarks need a CUDA device with 80 GB, and this machine has none.\n")

    liger = get_kernel("org/liger", version=1, trust_remote_code=True)
    packages = ("torch", "triton", "transformers", "liger-kernel", "trl")
    figures: dict[str, Any] = {
        "card": torch.cuda.get_device_name(),
        "versions": {name: importlib.metadata.version(name) for name in packages},
    }
    print(figures, flush=True)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    later: Later = []

    def write() -> None:
        args.out.write_text(json.dumps(figures, indent=1) + "\n", encoding="utf-8")

    try:
        for name in (name for name in SUITES if name in args.suites):  # the rows go last: they profile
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
