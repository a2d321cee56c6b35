"""The host side of every kernel launch: the device's properties, the launch itself, and tensors as rows.

Every kernel is launched through `launch` or `launch_cached`, so that `core/recorder.py` can record it for a
bound launch. `launch_cached` is the one with little CPU overhead.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import recorder
from ..torch_private import count_dispatch_modes, stream_reader
from .triton_private import Launcher, has_launch_hooks, launcher_of


class Hardware(NamedTuple):
    """The properties of a GPU that launch heuristics depend on."""

    processors: int  # streaming multiprocessors (SMs), or what stands for them on AMD and Intel
    nvidia: bool = False
    hopper: bool = False  # sm90
    tma: bool = False  # whether it has the Tensor Memory Accelerator: sm90 and later


#: The GPU to assume for CPU tensors, which reach a kernel only in the interpreter and in offline compilation.
CPU_HARDWARE = Hardware(2)


@functools.cache
def hardware(device: torch.device) -> Hardware:
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        nvidia = torch.version.hip is None
        major = properties.major if nvidia else 0
        return Hardware(properties.multi_processor_count, nvidia, hopper=major == 9, tma=major >= 9)
    if device.type == "xpu":
        return Hardware(torch.xpu.get_device_properties(device).gpu_subslice_count)
    return CPU_HARDWARE


def launch(
    kernel: Any, grid: tuple[int, ...], *arguments: Any, fused_multiply_add: bool = True, **options: int
) -> Any:
    """`kernel[grid](*arguments, **options)`, through Triton's own launch path. Returns the compiled kernel.

    Without `fused_multiply_add`, the compiler rounds each product before it adds it, as PyTorch's ops do.
    """
    if count_dispatch_modes() and (recording := recorder.current()) is not None:
        replay = functools.partial(launch, kernel, grid, fused_multiply_add=fused_multiply_add, **options)
        recording.called(replay, *arguments)
        with recording.paused():  # Triton's interpreter calls PyTorch ops, which must not be recorded
            return replay(*arguments)
    # Triton 3.9 warns unless `enable_fp_fusion` is explicit, because 3.10 changes the default.
    return kernel[grid](*arguments, enable_fp_fusion=fused_multiply_add, **options)


#: The launch cache: from a specialisation to its launcher, and the function that gives a device's stream.
_compiled: dict[tuple[Hashable, ...], tuple[Launcher, Callable[[int], int]]] = {}
_MOST_CACHED = 4096


def launch_cached(
    kernel: Any,
    grid: tuple[int, ...],
    tensors: tuple[Any, ...],
    *values: Any,
    descriptors: tuple[Any, ...] = (),
    key: Hashable = None,
    **options: Any,
) -> Launcher | None:
    """`launch` with less CPU overhead, for the kernels that run in every layer or chunk.

    Most of a launch's overhead is Triton working out which specialisation of the kernel the arguments need.
    On NVIDIA that depends only on the tensors' dtypes and alignment and on the other values, so this caches
    the compiled launcher under those, and later calls it directly with raw addresses.

    The kernel's parameters must be the TMA `descriptors`, the `tensors` and the `values`, in that order.
    Any may be None, except that the first tensor or one descriptor has to name the device. `options` are
    those of `launch`. `key` replaces `values` in the cache key, for values that are slow to hash: calls with
    equal keys must need the same specialisation.

    Returns the cached launcher, or None where launches cannot be cached.
    """
    if count_dispatch_modes() and (recording := recorder.current()) is not None:
        with recording.paused():
            launcher = launch_cached(
                kernel, grid, tensors, *values, descriptors=descriptors, key=key, **options
            )
        if launcher is None:
            replay = functools.partial(launch, kernel, grid, **options)
            recording.called(replay, *descriptors, *tensors, *values)
        else:
            direct = (launcher, (*grid, 1, 1)[:3], stream_reader(), descriptors, tensors, values)
            recording.launched(recorder.DirectLaunch(*direct, has_launch_hooks))
        return launcher
    index = recorder.device_index(descriptors, tensors)
    pointers = [t if t is None else t.data_ptr() for t in tensors]
    # True if all pointers are 16-byte aligned, which is usual and quick to find; otherwise a flag for each.
    alignment = math.gcd(16, *filter(None, pointers)) == 16 or (*(not p or p % 16 == 0 for p in pointers),)
    dtypes = [t if t is None else t.dtype for t in tensors]
    specialisation = (id(kernel), index, key or values, alignment, *options.values(), *dtypes)
    if descriptors:
        specialisation += tuple(d and (d.base.dtype, *d.block_shape) for d in descriptors)
    cached = _compiled.get(specialisation)
    if cached is None or has_launch_hooks():
        launcher = launcher_of(launch(kernel, grid, *descriptors, *tensors, *values, **options))
        if launcher is not None:
            if len(_compiled) >= _MOST_CACHED:  # each new sequence length can add a few entries
                _compiled.clear()
            _compiled[specialisation] = launcher, stream_reader()
        return launcher
    launcher, stream = cached
    x, y, z, *_ = *grid, 1, 1
    arguments = (*descriptors, *pointers, *values)
    launcher.run(
        x, y, z, stream(index), *launcher.handles, *((arguments,) if launcher.takes_tuple else arguments)
    )
    return launcher


def as_rows(x: Tensor) -> tuple[Tensor, int]:
    """`x` as contiguous rows with one row stride, and that stride. Copies only if no such view exists.

    The result is meant as a pointer: a contiguous `x` is returned as it is, without being reshaped.
    """
    width = x.shape[-1]
    if x.is_contiguous():
        return x, width
    rows = x.reshape(-1, width)
    if rows.stride(1) == 1:
        return rows, rows.stride(0)
    return rows.contiguous(), width


def dense_rows(x: Tensor | None) -> Any:
    """`x` with stride 1 in its last dimension, for a kernel that takes the other strides. None stays None."""
    return x if x is None or x.stride(-1) == 1 else x.contiguous()


def strided_rows(x: Tensor) -> tuple[Tensor, int, int, int]:
    """`x` as the kernel argument of `tiles.row_start`: (tensor, rows in a group, group stride, row stride).

    Two strides describe `logits[:, :-1]`, which `as_rows` would copy. That copy would be among the step's
    largest tensors.
    """
    if x.dim() == 3 and x.stride(2) == 1 and not x.is_contiguous():
        return x, x.shape[1], x.stride(0), x.stride(1)
    rows, stride = as_rows(x)
    return rows, 1, stride, 0


# `triton.cdiv` and `triton.next_power_of_2` go through a constexpr wrapper, which costs microseconds a call.
def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The smallest power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def warps(elements: int, per_thread: int) -> int:
    """The `num_warps` that gives each thread `per_thread` of a tile's elements. AMD allows 16 at most."""
    return max(1, min(16, elements // (32 * per_thread)))
