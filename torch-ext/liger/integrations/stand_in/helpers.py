"""liger-kernel's utilities, on which frameworks such as Axolotl build kernels and losses of their own."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import absent

_MAX_BLOCK_SIZE = 2**16


def infer_device() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if accelerator is None else accelerator.type


def is_npu_available() -> bool:
    return infer_device() == "npu"


def is_hip() -> bool:
    return torch.version.hip is not None


def calculate_settings(n: int) -> tuple[int, int]:
    """The block size and `num_warps` for a Triton program that handles a whole row of `n` elements."""
    if n > _MAX_BLOCK_SIZE:
        raise RuntimeError(f"n is {n}, expected at most {_MAX_BLOCK_SIZE} elements for one program")
    block = 1 << (n - 1).bit_length()
    most_warps = 16 if is_hip() else 32  # a program has at most 1,024 threads
    return block, min(most_warps, 4 << sum(block >= size for size in (2**11, 2**13, 2**15)))


def compare_version(package: str, operator: Callable[[Any, Any], bool], target: str) -> bool:
    """`operator(installed version, target)`, or False if the package is not installed."""
    try:
        installed = importlib.import_module(package).__version__
    except ImportError:
        return False
    return operator(torch.torch_version.TorchVersion(installed), target)  # it parses any package's version


def ensure_contiguous(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator that makes each tensor argument contiguous."""

    def contiguous_if_tensor(value: object) -> object:
        return value.contiguous() if isinstance(value, Tensor) else value

    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return fn(
            *map(contiguous_if_tensor, args),
            **{name: contiguous_if_tensor(value) for name, value in kwargs.items()},
        )

    return wrapper


def triton_dtypes() -> dict[torch.dtype, Any]:
    """liger-kernel's `torch_to_triton_dtype`. It is built on demand, because it imports Triton."""
    language = importlib.import_module("triton.language")
    return {getattr(torch, name): getattr(language, name) for name in ("float32", "float16", "bfloat16")}


class LigerFusedLinearDistillationBase(torch.autograd.Function):
    """Only a name to inherit from, for a subclass that has its own `forward` and `backward`."""

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        path = "chunked_loss.fused_linear_distillation.LigerFusedLinearDistillationBase.forward"
        raise ImportError(absent.message(f"{absent.PACKAGE}.{path}"))
