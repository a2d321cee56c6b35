"""A job's clock and memory statistics. On the CPU, which only tests the harness, memory reads as 0."""

from __future__ import annotations

import gc
import time

import torch

GIB = 2**30


def name() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def clock() -> float:
    """The wall clock in seconds, after a host sync."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def reset_peaks() -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def peaks() -> dict[str, float]:
    return {
        "peak_allocated_gib": torch.cuda.max_memory_allocated() / GIB,
        "peak_reserved_gib": torch.cuda.max_memory_reserved() / GIB,
    }


def in_use() -> dict[str, float]:
    return {
        "allocated_gib": torch.cuda.memory_allocated() / GIB,
        "reserved_gib": torch.cuda.memory_reserved() / GIB,
    }


def free_gib() -> float:
    """The GPU memory that no process has reserved."""
    return torch.cuda.mem_get_info()[0] / GIB if torch.cuda.is_available() else 0.0


def cap(gib: float) -> None:
    """Makes this process's allocator raise `OutOfMemoryError` beyond `gib`."""
    if torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(min(1.0, gib * GIB / torch.cuda.mem_get_info()[1]))
