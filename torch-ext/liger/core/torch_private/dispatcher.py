"""The dispatcher's state: its modes, the current device and stream, and the settings that ops read."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

import torch

# These run in every call of an op, so they are aliases: a Python wrapper would add CPU overhead.
count_dispatch_modes = torch._C._len_torch_dispatch_stack
count_function_modes = torch._C._len_torch_function_stack
is_jit_tracing = torch._C._is_tracing
current_device_index = torch._C._accelerator_getDeviceIndex

# Each thread has its own stack of dispatch modes. Any object with a `__torch_dispatch__` method can be one.
push_dispatch_mode: Callable[[Any], None] = torch._C._push_on_torch_dispatch_stack
dispatch_mode_at = torch._C._get_dispatch_stack_at

#: A context that disables autocast on every device.
without_autocast = torch._C._DisableAutocast


def pop_dispatch_mode() -> None:
    torch._C._pop_torch_dispatch_stack(None)


def has_function_mode() -> bool:
    """Whether a `TorchFunctionMode` is active, other than the one that implements a default device."""
    modes = map(torch._C._get_function_stack_at, range(count_function_modes()))
    return any(type(mode).__module__ != "torch.utils._device" for mode in modes)


def without_torch_function() -> AbstractContextManager[None]:
    """A context in which ops on a tensor subclass skip `__torch_function__` and go to the dispatcher."""
    return torch._C.DisableTorchFunctionSubclass()


#: PyTorch's own `F.linear`, whatever has been monkeypatched over that name.
unpatched_linear = torch._C._nn.linear


def is_unpatched_linear(function: object) -> bool:
    """Whether `function` is PyTorch's `F.linear`, and not a monkeypatch in its place."""
    return function is unpatched_linear


def is_make_fx_tracing() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def stream_reader() -> Callable[[int], int]:
    """The function from a CUDA device's index to its current raw stream. Only CUDA builds have it."""
    return torch._C._cuda_getCurrentRawStream


def aliased_arguments(op: Any) -> frozenset[int | str]:
    """The positions and the names of the arguments that an op writes to, or returns a view of."""
    aliased = [(i, a.name) for i, a in enumerate(op._schema.arguments) if a.alias_info is not None]
    return frozenset(key for position_and_name in aliased for key in position_and_name)


def global_settings(device_type: str) -> tuple[Hashable, ...]:
    """A cache key of all global state by which an op may choose its kernels or its dtypes.

    It is a plain tuple, because every replay builds one.
    """
    return (
        torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None,
        torch._C._get_fp32_precision_getter("cuda", "matmul"),
        torch._C._get_cublas_allow_fp16_accumulation(),
        torch._C._get_deterministic_algorithms(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
    )
