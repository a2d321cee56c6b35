"""Elementary functions, as cheap as the kernels over a vocabulary need them, and a mixed product."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from .launch import hardware


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Results under 2⁻¹²⁶ become 0. `tl.exp` spends three more instructions on keeping them."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def exp_of_any_size(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    """`exp` loses |x| units in the last place by rounding its argument. Unless FAST, they are put back."""
    y = exp(x)
    if not FAST:
        lost = tl.fma(x, 1.4426950408889634, -(x * 1.4426950408889634)) + x * 1.925963033500011e-8
        y = tl.where(tl.abs(x) < 88, y + y * (0.6931471805599453 * lost), y)
    return y


@triton.jit
def log(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    """FAST takes NVIDIA's instruction, which is off by up to 2⁻²², for a polynomial of twenty."""
    if FAST:
        y = 0.6931471805599453 * tl.inline_asm_elementwise(
            "lg2.approx.f32 $0, $1;", "=r,r", [x], dtype=tl.float32, is_pure=True, pack=1
        )
    else:
        y = tl.log(x)
    return y


@triton.jit
def log_ratio(difference: tl.tensor, total: tl.tensor, otherwise: tl.tensor) -> tl.tensor:
    """log(a / b) = 2 atanh((a - b) / (a + b)) if a and b are within a factor of 1.4, and else `otherwise`.

    It has the relative precision of `difference`, however small, where log(a) - log(b) has none.
    """
    z = difference / total
    s = z * z
    return tl.where(s < 0.03, z * (2 + s * (2 / 3 + s * (2 / 5 + s * (2 / 7 + s * (2 / 9))))), otherwise)


def fast_suffices(x: Tensor) -> bool:
    """For 16-bit inputs, whose own rounding is a thousand times that error."""
    return x.itemsize == 2 and hardware(x.device).nvidia


@triton.jit
def tanh(u: tl.tensor) -> tl.tensor:
    # (1 - e) / (1 + e) cancels near zero, where the [5/4] Padé approximant is exact in fp32.
    e = exp(-2 * tl.abs(u))
    s = u * u
    small = s < 0.36
    above = tl.where(small, u * (945 + s * (105 + s)), tl.where(u < 0, e - 1, 1 - e))
    below = tl.where(small, 945 + s * (420 + 15 * s), 1 + e)
    return above / below


@triton.jit
def split_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b. An operand in fp32 enters as the sum of two bf16 terms, which keep 16 of its bits."""
    a_high = a.to(tl.bfloat16) if a.dtype == tl.float32 else a
    b_high = b.to(tl.bfloat16) if b.dtype == tl.float32 else b
    if a.dtype == tl.float32:
        total = tl.dot((a - a_high.to(tl.float32)).to(tl.bfloat16), b_high, total)
    if b.dtype == tl.float32:
        total = tl.dot(a_high, (b - b_high.to(tl.float32)).to(tl.bfloat16), total)
    return tl.dot(a_high, b_high, total)
