"""What every launcher needs to know about its tensors and its device."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import recorder
from ..torch_private import count_dispatch_modes, stream_reader
from .triton_private import Launcher, has_launch_hooks, launcher_of


class Hardware(NamedTuple):
    processors: int
    nvidia: bool = False
    hopper: bool = False
    tma: bool = False  # the copy engine of sm90 and later


#: What a CPU tensor is taken to be on. Only the interpreter and offline compilation see one.
STAND_IN = Hardware(2)


@functools.cache
def hardware(device: torch.device) -> Hardware:
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        nvidia = torch.version.hip is None
        major = properties.major if nvidia else 0
        return Hardware(properties.multi_processor_count, nvidia, hopper=major == 9, tma=major >= 9)
    if device.type == "xpu":
        return Hardware(torch.xpu.get_device_properties(device).gpu_subslice_count)
    return STAND_IN


def launch(
    kernel: Any, grid: tuple[int, ...], *arguments: Any, fused_multiply_add: bool = True, **options: int
) -> Any:
    if count_dispatch_modes() and (recording := recorder.current()) is not None:
        again = functools.partial(launch, kernel, grid, fused_multiply_add=fused_multiply_add, **options)
        recording.called(again, *arguments)
        with recording.paused():  # the interpreter calls ops of its own
            return again(*arguments)
    # Triton 3.9 warns unless it is told, because 3.10 changes the default.
    return kernel[grid](*arguments, enable_fp_fusion=fused_multiply_add, **options)


_compiled: dict[tuple[Any, ...], tuple[Launcher, Callable[[int], int]]] = {}


def launch_often(
    kernel: Any,
    grid: tuple[int, ...],
    tensors: tuple[Any, ...],
    *values: Any,
    descriptors: tuple[Any, ...] = (),
    key: Any = None,
    **options: Any,
) -> Launcher | None:
    """`launch`, for the kernels that run in every layer or chunk, where the host's time counts.

    Most of that time is Triton finding out which compiled kernel the arguments call for. On NVIDIA that
    depends on the tensors' dtypes and alignment and on the other values alone, so it is remembered by
    those. The kernel takes the `descriptors`, the tensors and the values in that order, and any
    but one of them may be None. `key` may stand for values that are slow to hash. Returns what it remembers.
    """
    if count_dispatch_modes() and (recording := recorder.current()) is not None:
        with recording.paused():
            launcher = launch_often(
                kernel, grid, tensors, *values, descriptors=descriptors, key=key, **options
            )
        if launcher is None:
            again = functools.partial(launch, kernel, grid, **options)
            recording.called(again, *descriptors, *tensors, *values)
        else:
            direct = (launcher, (*grid, 1, 1)[:3], stream_reader(), descriptors, tensors, values)
            recording.launched(recorder.DirectLaunch(*direct, has_launch_hooks))
        return launcher
    index = recorder.device_index(descriptors, tensors)
    pointers = [t if t is None else t.data_ptr() for t in tensors]
    alignment = math.gcd(16, *filter(None, pointers)) == 16 or (*(not p or p % 16 == 0 for p in pointers),)
    dtypes = [t if t is None else t.dtype for t in tensors]
    facts = (id(kernel), index, key or values, alignment, *options.values(), *dtypes)
    if descriptors:
        facts += tuple(d and (d.base.dtype, *d.block_shape) for d in descriptors)
    found = _compiled.get(facts)
    if found is None or has_launch_hooks():
        launcher = launcher_of(launch(kernel, grid, *descriptors, *tensors, *values, **options))
        if launcher is not None:
            if len(_compiled) >= 4096:  # every new length adds a few
                _compiled.clear()
            _compiled[facts] = launcher, stream_reader()
        return launcher
    launcher, stream = found
    x, y, z, *_ = *grid, 1, 1
    arguments = (*descriptors, *pointers, *values)
    launcher.run(
        x, y, z, stream(index), *launcher.handles, *((arguments,) if launcher.takes_tuple else arguments)
    )
    return launcher


def as_rows(x: Tensor) -> tuple[Tensor, int]:
    """`x` as evenly spaced, dense rows, and their spacing. Copies only if no such view exists."""
    width = x.shape[-1]
    if x.is_contiguous():
        return x, width
    rows = x.reshape(-1, width)
    if rows.stride(1) == 1:
        return rows, rows.stride(0)
    return rows.contiguous(), width


def dense_rows(x: Tensor | None) -> Any:
    """`x` with a dense last dimension, for a kernel that takes the strides of the others."""
    return x if x is None or x.stride(-1) == 1 else x.contiguous()


def as_long_rows(x: Tensor) -> tuple[Tensor, int, int, int]:
    """`x` as `tiles.row_start` takes it: (tensor, rows in a group, groups' spacing, rows' spacing).

    Two spacings cover `logits[:, :-1]`, whose copy would be among the step's largest tensors.
    """
    if x.dim() == 3 and x.stride(2) == 1 and not x.is_contiguous():
        return x, x.shape[1], x.stride(0), x.stride(1)
    rows, stride = as_rows(x)
    return rows, 1, stride, 0


# Triton's own two go through its constexpr wrapper, which costs microseconds on each launch.
def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The smallest power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def warps(elements: int, per_thread: int) -> int:
    """The warps that give each thread `per_thread` elements of a tile. AMD allows 16 at most."""
    return max(1, min(16, elements // (32 * per_thread)))
