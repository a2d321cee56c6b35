"""PyTorch's GEMM (cuBLAS on NVIDIA), with an output that may be fp32 for 16-bit operands."""

from __future__ import annotations

import functools

import torch
from torch import Tensor


@functools.cache
def before_ampere(device: torch.device) -> bool:
    """Whether this is an NVIDIA card below sm80, such as a T4 or a V100."""
    nvidia = device.type == "cuda" and torch.version.hip is None
    return nvidia and torch.cuda.get_device_properties(device).major < 8


def supports_fp32_output(a: Tensor) -> bool:
    """Whether `torch.mm` accepts `out_dtype=torch.float32` for 16-bit operands such as `a`.

    It does only on NVIDIA GPUs of sm80 or later, and for fp16 only while `allow_fp16_accumulation` is off.
    """
    if not a.is_cuda or torch.version.hip is not None or before_ampere(a.device):
        return False
    return a.dtype != torch.float16 or not torch.backends.cuda.matmul.allow_fp16_accumulation


def multiply(a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> Tensor:
    """out = a @ b, or with `add` out += a @ b. It ignores autocast.

    `out` may be fp32 for 16-bit operands. Without `supports_fp32_output`, the product is then rounded to 16
    bits first. Call this only inside a registered op, because Dynamo cannot trace it.
    """
    if out.dtype == a.dtype:
        return out.addmm_(a, b) if add else torch.mm(a, b, out=out)
    if supports_fp32_output(a):
        if add:
            return torch.addmm(out, a, b, out_dtype=out.dtype, out=out)
        return torch.mm(a, b, out_dtype=out.dtype, out=out)
    product = torch.mm(a, b, out=a.new_empty(out.shape))
    return out.add_(product) if add else out.copy_(product)
