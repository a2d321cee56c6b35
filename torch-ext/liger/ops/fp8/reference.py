"""FP8 matrices in plain PyTorch, with the kernels' rounding.

A matrix is E4M3 numbers times a scale for each row: the smallest power of two with which the row's largest
magnitude fits, so nothing is ever clipped. A row that holds an infinity gets an infinite scale, and every
product with it is NaN.

FP8 tensor cores want both operands contiguous along the summed dimension, and that dimension can have no
scales. Backward therefore transposes its operands, and first brings their rows to one scale. Dividing by a
power of two is exact, so this rounds only what falls below 2⁻⁶, the smallest normal number.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.tensors import Maybe

E4M3 = torch.float8_e4m3fn
#: The GEMMs take only widths that are multiples of this.
MULTIPLE = 16
#: E4M3's largest number is 1.75 * 2⁸. This carries into an fp32 number's exponent if its mantissa is larger.
CARRY, LARGEST_EXPONENT = (1 << 21) - 1, 8
#: Of fp32: its bits of mantissa, and the biased exponents of 1 and of infinity.
MANTISSA, BIAS, NOT_FINITE = 23, 127, 255


class Scaled(NamedTuple):
    """The matrix `data * scales[:, None]`."""

    data: Tensor
    scales: Tensor


def _exponents(x: Tensor) -> Tensor:
    return x.view(torch.int32) >> MANTISSA


def _powers(exponents: Tensor) -> Tensor:
    return (exponents.clamp(1, NOT_FINITE) << MANTISSA).view(torch.float32)


def cast(parts: Sequence[Tensor], data: Maybe, scales: Tensor) -> None:
    x = torch.cat([part.float() for part in parts], 1)
    largest = x.abs().amax(1)
    fitting = _powers(((largest.view(torch.int32) + CARRY) >> MANTISSA) - LARGEST_EXPONENT)
    scales.copy_(fitting.where(largest.isfinite(), torch.inf))
    if data is not None:
        data.copy_(x / scales[:, None])


def transpose(x: Tensor, divisors: Tensor, out: Tensor) -> None:
    """out = (x / divisors)ᵀ, with zeros in its further columns. There is one divisor, or one for each row."""
    out[:, : len(x)].copy_((x.float() / divisors.view(-1, 1)).t())
    out[:, len(x) :].zero_()


def balance(a: Tensor, b: Tensor, divisors: Sequence[Tensor], scales: Sequence[Tensor]) -> None:
    """For Σ aᵗ bᵗ over rows with the scales `a` and `b`: a divisor for each row, and one scale, on each side.

    Only the product of a row's two scales matters. Its distance from the largest product is split between the
    sides, so a row underflows only if its term is negligible.
    """
    sums = _exponents(a) + _exponents(b)
    largest = torch.cat((sums, sums.new_full((1,), 2))).amax()
    finite = a.isfinite().all() & b.isfinite().all()
    for side in range(2):
        divisors[side].copy_(_powers(BIAS + (largest - sums + side) // 2))
        scales[side].copy_(_powers((largest + side) // 2).where(finite, torch.inf))


def multiply(a: Scaled, b: Scaled, bias: Maybe, out: Tensor, fast_accumulation: bool) -> None:
    """out = a bᵀ + bias, summed in fp32. An operand has one scale, or one for each row."""
    product = torch.mm(a.data.float(), b.data.float().t(), out=torch.empty_like(out, dtype=torch.float32))
    product = product * a.scales.view(-1, 1) * b.scales.view(1, -1)
    out.copy_(product if bias is None else product + bias)
