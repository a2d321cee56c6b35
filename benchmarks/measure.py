"""The timers, memory measurements and correctness checks that the suites share."""

from __future__ import annotations

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

Work = Callable[[], Any]

#: Profiling that is deferred until all suites have run, because the profiler slows every later launch.
Later = list[Work]


def kernel_times(work: Work, repeats: int) -> dict[str, float]:
    """The median GPU time of each kernel per call, in milliseconds, without the gaps between kernels."""
    work()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
        for _ in range(repeats):
            work()
        torch.cuda.synchronize()
    durations = defaultdict(list)
    for event in sorted(trace.events() or [], key=lambda event: event.time_range.start):
        if event.device_type == DeviceType.CUDA:
            durations[event.name].append(event.device_time / 1e3)

    def per_call(times: list[float]) -> float:
        launches = max(1, round(len(times) / repeats))
        return statistics.median(sum(times[i : i + launches]) for i in range(0, len(times), launches))

    return dict(
        sorted(((name, per_call(times)) for name, times in durations.items()), key=lambda item: -item[1])
    )


def elapsed(works: Mapping[str, Work], rounds: int, repeats: int) -> dict[str, float]:
    """Median milliseconds per call, timed by CUDA events, so gaps between kernels are included.

    The contenders are interleaved over `rounds`, so that thermal throttling affects them all alike.
    """
    times: dict[str, list[float]] = defaultdict(list)
    for _ in range(rounds):
        for name, work in works.items():
            work()
            marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
            marks[0].record()
            for mark in marks[1:]:
                work()
                mark.record()
            torch.cuda.synchronize()
            times[name] += [start.elapsed_time(end) for start, end in itertools.pairwise(marks)]
    return {name: statistics.median(values) for name, values in times.items()}


def peak_bytes(work: Work) -> int:
    """The peak of allocated GPU memory during a call, less what was allocated before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def error(value: Tensor, truth: Tensor) -> float:
    """The relative error in the L2 norm."""
    return ((value - truth).float().norm() / truth.float().norm()).item()


def require(name: str, found: float, limit: float) -> None:
    """Raises if the error `found` is above `limit` or is NaN: a wrong result is not worth timing."""
    if not found <= limit:
        raise RuntimeError(f"{name} has a relative error of {found:.2e}, expected at most {limit:.0e}")


def noise(*shape: int, scale: float = 1.0) -> Tensor:
    """A bf16 tensor on the GPU, normally distributed with the standard deviation `scale`."""
    return (scale * torch.randn(shape, device="cuda")).bfloat16()
