"""FP8 matrices in plain PyTorch, with the kernels' rounding.

A matrix is E4M3 numbers times a scale for each row: the smallest power of two with which the row's largest
magnitude fits, so nothing is ever clipped. A row that holds an infinity gets an infinite scale, and every
product with it is NaN.

FP8 tensor cores need both operands contiguous along the reduction dimension, and scales cannot vary along it.
Backward reduces over what were rows in forward, so it transposes its operands, and in doing so rescales their
rows to one common scale. Dividing by a power of two is exact, so that rounds only what falls below 2⁻⁶,
E4M3's smallest normal number.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
#: The GEMMs take only widths that are multiples of this.
MULTIPLE = 16
#: E4M3's largest number is 1.75 * 2⁸. Added to the bits of an fp32 number, CARRY increments the exponent
#: exactly if the significand is above 1.75, which is when the scale has to be twice as large.
CARRY, LARGEST_EXPONENT = (1 << 21) - 1, 8
#: The format of fp32: its number of mantissa bits, and the biased exponents of 1 and of infinity and NaN.
MANTISSA, BIAS, NOT_FINITE = 23, 127, 255


class Fp8Matrix(NamedTuple):
    """A matrix in FP8, whose values are `data * scales[:, None]`."""

    data: Tensor  # E4M3
    scales: Tensor  # fp32


def _exponents(x: Tensor) -> Tensor:
    """The biased exponents of non-negative fp32 numbers."""
    return x.view(torch.int32) >> MANTISSA


def _powers(exponents: Tensor) -> Tensor:
    """The powers of two with those biased exponents, from the smallest normal number to infinity."""
    return (exponents.clamp(1, NOT_FINITE) << MANTISSA).view(torch.float32)


def cast(parts: Sequence[Tensor], data: Tensor | None, scales: Tensor) -> None:
    """Casts the column-wise concatenation of `parts`. Without `data`, it only finds the scales."""
    x = torch.cat([part.float() for part in parts], 1)
    largest = x.abs().amax(1)
    fitting = _powers(((largest.view(torch.int32) + CARRY) >> MANTISSA) - LARGEST_EXPONENT)
    scales.copy_(fitting.where(largest.isfinite(), torch.inf))
    if data is not None:
        data.copy_(x / scales[:, None])


def transpose(x: Tensor, divisors: Tensor, out: Tensor) -> None:
    """out = (x / divisors)ᵀ, padded with columns of zeros. There is one divisor, or one for each row of x."""
    out[:, : len(x)].copy_((x.float() / divisors.view(-1, 1)).t())
    out[:, len(x) :].zero_()


def balance(a: Tensor, b: Tensor, divisors: Sequence[Tensor], scales: Sequence[Tensor]) -> None:
    """Prepares Aᵀ B, where `a` and `b` are the row scales of A and B, for one scale on each operand.

    For each operand it fills a divisor for each row, which `transpose` applies, and the common scale.

    A row's term in Aᵀ B depends only on the product of its two scales. The ratio between that product and the
    largest one is split evenly between the two divisors, so a row underflows only if its term is negligible.
    """
    sums = _exponents(a) + _exponents(b)
    largest = torch.cat((sums, sums.new_full((1,), 2))).amax()
    finite = a.isfinite().all() & b.isfinite().all()
    for side in range(2):
        divisors[side].copy_(_powers(BIAS + (largest - sums + side) // 2))
        scales[side].copy_(_powers((largest + side) // 2).where(finite, torch.inf))


def multiply(a: Fp8Matrix, b: Fp8Matrix, bias: Tensor | None, out: Tensor, fast_accumulation: bool) -> None:
    """out = a bᵀ + bias, accumulated in fp32. An operand has one scale, or one for each row."""
    product = torch.mm(a.data.float(), b.data.float().t(), out=torch.empty_like(out, dtype=torch.float32))
    product = product * a.scales.view(-1, 1) * b.scales.view(1, -1)
    out.copy_(product if bias is None else product + bias)
