"""Picks the back end of an op for each call: its Triton kernel, or its reference in plain PyTorch."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import warnings
from types import ModuleType

import torch
from torch import Tensor

_INTERPRET = os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def _has_triton() -> bool:
    found = importlib.util.find_spec("triton") is not None
    if not found:
        warnings.warn("liger: Triton is not installed, so the ops run in plain PyTorch", stacklevel=2)
    return found


def uses_triton(device: torch.device) -> bool:
    """Whether Triton can run on this device. On a CPU that takes its interpreter."""
    device_type = device.type
    return (device_type in ("cuda", "xpu") or (device_type == "cpu" and _INTERPRET)) and _has_triton()


@functools.cache
def load(folder: str, file: str) -> ModuleType:
    """Imports `ops/{folder}/{file}.py`. A file of kernels imports Triton, so check `runs_kernels` first."""
    return importlib.import_module(f"..ops.{folder}.{file}", __package__)


def runs_kernels(x: Tensor) -> bool:
    """Whether an op on `x` runs on Triton. float64 and empty tensors always take the reference."""
    return (
        (_has_triton() if x.is_cuda else uses_triton(x.device)) and x.dtype != torch.float64 and x.numel() > 0
    )


def backend(folder: str, x: Tensor) -> ModuleType:
    """The module that runs the op on `x`: `ops/{folder}/kernel.py` or `ops/{folder}/reference.py`."""
    return load(folder, "kernel" if runs_kernels(x) else "reference")
