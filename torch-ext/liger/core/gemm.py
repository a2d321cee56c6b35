"""The library's GEMM, with a result that may be wider than its operands."""

from __future__ import annotations

import functools

import torch
from torch import Tensor


@functools.cache
def before_ampere(device: torch.device) -> bool:
    """Whether this is an NVIDIA card below sm80, such as a T4 or a V100."""
    nvidia = device.type == "cuda" and torch.version.hip is None
    return nvidia and torch.cuda.get_device_properties(device).major < 8


def has_wide_products(a: Tensor) -> bool:
    """Whether PyTorch takes `out_dtype=torch.float32` for operands such as `a`.

    It refuses on other devices than NVIDIA's, below sm80, and for fp16 that may be accumulated in fp16.
    """
    if not a.is_cuda or torch.version.hip is not None or before_ampere(a.device):
        return False
    return a.dtype != torch.float16 or not torch.backends.cuda.matmul.allow_fp16_accumulation


def multiply(a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> Tensor:
    """out = a @ b, or out += a @ b, whatever autocast says. Call it inside an op: Dynamo cannot trace it.

    `out` may be fp32 for 16-bit operands. Without `has_wide_products`, the product is then rounded to 16 bits
    on its way there.
    """
    if out.dtype == a.dtype:
        return out.addmm_(a, b) if add else torch.mm(a, b, out=out)
    if has_wide_products(a):
        if add:
            return torch.addmm(out, a, b, out_dtype=out.dtype, out=out)
        return torch.mm(a, b, out_dtype=out.dtype, out=out)
    product = torch.mm(a, b, out=a.new_empty(out.shape))
    return out.add_(product) if add else out.copy_(product)
