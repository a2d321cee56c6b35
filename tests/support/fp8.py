"""FP8 as its formula, with none of our code."""

import pytest
import torch
from torch import nn

HAS_FP8 = not torch.cuda.is_available() or (
    torch.version.hip is None and torch.cuda.get_device_capability() >= (8, 9)
)
needs_fp8 = pytest.mark.skipif(not HAS_FP8, reason="this GPU has no FP8")


def scales_of(x, dims=-1):
    """The smallest powers of two that bring the largest magnitudes down to 448."""
    return (x.double().abs().amax(dims, keepdim=True) / 448).log2().ceil().exp2().clamp(min=2.0**-126)


def rounded(x, dims=-1):
    scales = scales_of(x, dims)
    return (x.double() / scales).float().to(torch.float8_e4m3fn).double() * scales


def values_of(data, scales):
    return data.double() * scales.double()[:, None]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        kind = x.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
        return (rounded(x) @ rounded(weight).T).to(dtype)

    @staticmethod
    def backward(ctx, dy):
        (x, weight), dy = ctx.saved_tensors, rounded(dy)
        dw = dy.flatten(0, -2).T @ rounded(x).flatten(0, -2)
        return (dy @ rounded(weight)).to(x.dtype), dw.to(weight.dtype)


class EmulatedLinear(nn.Linear):
    """In float64 it is exact, so that a copy of the model in that dtype gives the truth."""

    def forward(self, x):
        if x.dtype == torch.float64:
            return super().forward(x)
        y = _Product.apply(x, self.weight)
        return y if self.bias is None else y + self.bias.to(y.dtype)


def emulated(module):
    """With the operands of its projections, but not of their adapters, rounded to FP8."""
    for name, child in module.named_modules():
        if type(child) is nn.Linear and name.removesuffix(".base_layer").endswith("_proj"):
            child.__class__ = EmulatedLinear
    return module
