"""liger-kernel's helpers on which frameworks build kernels and losses of their own, as Axolotl does."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import absent

_WIDEST_ROW = 2**16


def infer_device() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if accelerator is None else accelerator.type


def is_npu_available() -> bool:
    return infer_device() == "npu"


def is_hip() -> bool:
    return torch.version.hip is not None


def calculate_settings(n: int) -> tuple[int, int]:
    """The block size and the warps of a program that takes a whole row of `n` elements."""
    if n > _WIDEST_ROW:
        raise RuntimeError(f"n is {n}, expected at most {_WIDEST_ROW} elements for one program")
    block = 1 << (n - 1).bit_length()
    most_warps = 16 if is_hip() else 32  # a program has at most 1,024 threads
    return block, min(most_warps, 4 << sum(block >= size for size in (2**11, 2**13, 2**15)))


def compare_version(package: str, operator: Callable[[Any, Any], bool], target: str) -> bool:
    """False if the package is not installed."""
    try:
        installed = importlib.import_module(package).__version__
    except ImportError:
        return False
    return operator(torch.torch_version.TorchVersion(installed), target)  # orders any package's versions


def ensure_contiguous(fn: Callable[..., Any]) -> Callable[..., Any]:
    def dense(value: Any) -> Any:
        return value.contiguous() if isinstance(value, Tensor) else value

    @functools.wraps(fn)
    def with_dense_tensors(*args: Any, **kwargs: Any) -> Any:
        return fn(*map(dense, args), **{name: dense(value) for name, value in kwargs.items()})

    return with_dense_tensors


def triton_dtypes() -> dict[torch.dtype, Any]:
    language = importlib.import_module("triton.language")
    return {getattr(torch, name): getattr(language, name) for name in ("float32", "float16", "bfloat16")}


class LigerFusedLinearDistillationBase(torch.autograd.Function):
    """For a subclass that brings its own `forward` and `backward`."""

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        path = "chunked_loss.fused_linear_distillation.LigerFusedLinearDistillationBase.forward"
        raise ImportError(absent.message(f"{absent.PACKAGE}.{path}"))
