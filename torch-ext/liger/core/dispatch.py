"""Picks the code that runs an op: a kernel or its reference."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import warnings
from typing import Any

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
    kind = device.type
    return (kind in ("cuda", "xpu") or (kind == "cpu" and _INTERPRET)) and _has_triton()


@functools.cache
def load(folder: str, file: str) -> Any:
    """A module of `ops`. One with kernels imports Triton, so it is loaded only once `runs_kernels`."""
    return importlib.import_module(f"..ops.{folder}.{file}", __package__)


def runs_kernels(x: Tensor) -> bool:
    """Whether Triton serves an op that works on tensors such as `x`."""
    return (
        (_has_triton() if x.is_cuda else uses_triton(x.device)) and x.dtype != torch.float64 and x.numel() > 0
    )


def backend(folder: str, x: Tensor) -> Any:
    """`kernel.py` or `reference.py` in that folder of `ops`, whichever serves `x`."""
    return load(folder, "kernel" if runs_kernels(x) else "reference")
