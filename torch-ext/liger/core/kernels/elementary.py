"""Device functions for exp, log and tanh, and a mixed-precision `dot`.

A kernel over a vocabulary evaluates these once for each logit, and would be compute-bound with the standard
versions. Each docstring says which accuracy its function gives up, if any.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from .launch import hardware


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """eˣ, with denormal results (under 2⁻¹²⁶) flushed to 0. `tl.exp` spends three instructions on them."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def accurate_exp(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    """eˣ whose relative error does not grow with |x|. With FAST it is just `exp`.

    `exp` rounds the product x log₂e, which costs about |x| ulps. This corrects for that to first order.
    """
    y = exp(x)
    if not FAST:
        error = tl.fma(x, 1.4426950408889634, -(x * 1.4426950408889634)) + x * 1.925963033500011e-8
        y = tl.where(tl.abs(x) < 88, y + y * (0.6931471805599453 * error), y)
    return y


@triton.jit
def log(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    """ln x. FAST uses NVIDIA's `lg2.approx`, off by up to 2⁻²², where `tl.log` takes twenty instructions."""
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

    `difference` is a - b and `total` is a + b. The result keeps the relative precision of `difference`,
    however small that is, whereas log(a) - log(b) would cancel.
    """
    z = difference / total
    s = z * z
    return tl.where(s < 0.03, z * (2 + s * (2 / 3 + s * (2 / 5 + s * (2 / 7 + s * (2 / 9))))), otherwise)


def allows_fast_math(x: Tensor) -> bool:
    """Whether a kernel on `x` may set FAST: on NVIDIA, for 16-bit inputs, whose rounding dwarfs its error."""
    return x.itemsize == 2 and hardware(x.device).nvidia


@triton.jit
def tanh(u: tl.tensor) -> tl.tensor:
    """tanh u in fp32, with one exponential and one division."""
    # (1 - e) / (1 + e) cancels near zero. There the [5/4] Padé approximant is exact to fp32.
    e = exp(-2 * tl.abs(u))
    s = u * u
    small = s < 0.36
    numerator = tl.where(small, u * (945 + s * (105 + s)), tl.where(u < 0, e - 1, 1 - e))
    denominator = tl.where(small, 945 + s * (420 + 15 * s), 1 + e)
    return numerator / denominator


@triton.jit
def split_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b on bf16 tensor cores.

    An fp32 operand is split into a high and a low bf16 term, which together keep 16 bits of its mantissa.
    """
    a_high = a.to(tl.bfloat16) if a.dtype == tl.float32 else a
    b_high = b.to(tl.bfloat16) if b.dtype == tl.float32 else b
    if a.dtype == tl.float32:
        total = tl.dot((a - a_high.to(tl.float32)).to(tl.bfloat16), b_high, total)
    if b.dtype == tl.float32:
        total = tl.dot(a_high, (b - b_high.to(tl.float32)).to(tl.bfloat16), total)
    return tl.dot(a_high, b_high, total)
