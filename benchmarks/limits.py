"""The longest sequence that fits in memory, and the time of the first step with an empty Triton cache."""

from __future__ import annotations

import bisect
import gc
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

import torch

from .measure import Later
from .models import CASES, build, contender, step_of

BUDGET_GIB = 24
LENGTHS = range(1024, 65536, 512)


def _longest(name: str, liger: Any) -> int:
    case = CASES[2]
    with contender(name, case, liger, dynamic=True) as model:

        def overflows(length: int) -> bool:
            gc.collect()
            torch.cuda.empty_cache()
            try:
                step_of(model, torch.randint(case.vocab_size, (1, length), device="cuda"))
            except torch.OutOfMemoryError:
                model.zero_grad()
                return True
            return False

        overflows(LENGTHS[0])  # so that compilation happens in a step that fits
        return LENGTHS[bisect.bisect_left(LENGTHS, True, key=overflows) - 1]


def _first_steps(name: str) -> list[float]:
    """Seconds for the first step, including our loading and `apply`, and for steps at four new lengths."""
    model, seconds = build(CASES[0]).train(), []
    torch.cuda.synchronize()
    start = time.perf_counter()
    if name == "ours":
        from kernels import get_kernel

        get_kernel("org/liger", version=1, trust_remote_code=True).apply(model)
    for length in (2048, 1000, 777, 1531, 333):
        step_of(model, torch.randint(CASES[0].vocab_size, (8, length), device="cuda"))
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
        start = time.perf_counter()
    return seconds


def _in_new_process(name: str) -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        command, environment = (
            [sys.executable, "-m", __name__, name],
            {**os.environ, "TRITON_CACHE_DIR": cache},
        )
        return list(map(float, subprocess.check_output(command, env=environment, text=True).split()))


def run_cold(liger: Any, later: Later) -> dict[str, Any]:
    gc.collect()
    torch.cuda.empty_cache()
    first = {name: _in_new_process(name) for name in ("eager", "ours")}
    print(f"\n{CASES[0].name} with a cold cache: seconds for the first step, and for four new lengths")
    for name, seconds in first.items():
        print(f"  {name:6}", *(f"{s:6.2f}" for s in seconds))
    return first


def run_longest(liger: Any, later: Later) -> dict[str, Any]:
    torch.cuda.set_per_process_memory_fraction(BUDGET_GIB * 2**30 / torch.cuda.mem_get_info()[1])
    try:
        longest = {
            name: _longest(name, liger)
            for name in ("eager", "torch.compile", "liger-kernel", "ours", "ours tiled")
        }
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    print(f"The longest sequence of {CASES[2].name} in {BUDGET_GIB} GiB: {longest}", flush=True)
    return longest


if __name__ == "__main__":
    print(*_first_steps(sys.argv[1]))
