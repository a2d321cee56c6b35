"""A reference for FP8 training in plain PyTorch, which shares no code with the package."""

import pytest
import torch
from torch import nn

HAS_FP8 = not torch.cuda.is_available() or (
    torch.version.hip is None and torch.cuda.get_device_capability() >= (8, 9)
)
needs_fp8 = pytest.mark.skipif(not HAS_FP8, reason="this GPU has no FP8")


def scales_of(x, dims=-1):
    """The smallest power-of-two scales that bring the largest magnitudes down to 448, E4M3's maximum."""
    return (x.double().abs().amax(dims, keepdim=True) / 448).log2().ceil().exp2().clamp(min=2.0**-126)


def rounded(x, dims=-1):
    """`x` quantised to E4M3 and dequantised to float64."""
    scales = scales_of(x, dims)
    return (x.double() / scales).float().to(torch.float8_e4m3fn).double() * scales


def values_of(data, scales):
    return data.double() * scales.double()[:, None]


class _Fp8Matmul(torch.autograd.Function):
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
    """Rounds its operands to FP8, except in float64, so that a float64 copy of the model is the reference."""

    def forward(self, x):
        if x.dtype == torch.float64:
            return super().forward(x)
        y = _Fp8Matmul.apply(x, self.weight)
        return y if self.bias is None else y + self.bias.to(y.dtype)


def emulated(module):
    """Makes the projections of `module`, but not their adapters, round their operands to FP8. Returns it."""
    for name, child in module.named_modules():
        if type(child) is nn.Linear and name.removesuffix(".base_layer").endswith("_proj"):
            child.__class__ = EmulatedLinear
    return module
