"""Where a trainer's step spends its time, on the host and on the device."""

from __future__ import annotations

import cProfile
import io
import pstats
from collections import Counter
from collections.abc import Iterator

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from . import device
from .processes import Channel

STEPS = 3


def _top(host: cProfile.Profile, order: str) -> list[str]:
    text = io.StringIO()
    pstats.Stats(host, stream=text).strip_dirs().sort_stats(order).print_stats(40)
    return [line for line in text.getvalue().splitlines() if line]


def take(channel: Channel) -> Iterator[bool]:
    """Profiles the CPU and then the GPU, and yields whenever the trainer is to take another step.

    The CPU comes first, because PyTorch's profiler slows every later launch.
    """
    with cProfile.Profile() as host:
        yield from [True] * STEPS
    channel.record(
        profiled_steps=STEPS, host_by_own_time=_top(host, "tottime"), host_by_total_time=_top(host, "cumtime")
    )

    device.clock()
    activity = ProfilerActivity.CUDA if device.name() == "cuda" else ProfilerActivity.CPU
    with profile(activities=[activity], acc_events=True) as trace:
        yield from [True] * STEPS
        device.clock()
    microseconds: Counter[str] = Counter()
    launches = 0
    for event in trace.events() or []:
        if event.device_type == DeviceType.CUDA and not event.is_user_annotation:
            microseconds[event.name[:160]] += event.device_time
            launches += 1
    channel.record(
        busy_ms=microseconds.total() / STEPS / 1e3,
        kernels_a_step=launches / STEPS,
        kernels={name: total / STEPS / 1e3 for name, total in microseconds.most_common(40)},
    )
