"""The FP8 casts in Triton. `reference.py` has their mathematics, and the GEMM is PyTorch's `_scaled_mm`.

All kernels are memory-bound. `_cast` reads a row twice, the second time from the cache, and writes a byte for
each element. `_transpose` reads and writes each element once. `_balance` touches only scales.

`scale_of` and `store_rows` are for other ops' kernels, which cast their own results with the same rounding.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.launch import as_rows, cdiv, launch_cached, power_of_two, warps
from ...core.kernels.tiles import indices, rounded
from ...core.torch_private import scaled_mm
from . import reference
from .reference import Fp8Matrix

_CARRY, _LARGEST_EXPONENT = tl.constexpr(reference.CARRY), tl.constexpr(reference.LARGEST_EXPONENT)
_MANTISSA, _BIAS = tl.constexpr(reference.MANTISSA), tl.constexpr(reference.BIAS)
_NOT_FINITE, _INFINITY = tl.constexpr(reference.NOT_FINITE), tl.constexpr(float("inf"))

#: The most matrices that `_cast` concatenates: those of q, k and v.
_PARTS = 3
#: Launch parameters, the fastest of a sweep on an H200.
_CAST_BLOCK, _CAST_PER_THREAD = 4096, 16
_TRANSPOSE_TILE, _TRANSPOSE_WARPS = (256, 64), 8


@triton.jit
def _exponent(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True) >> _MANTISSA


@triton.jit
def _power(exponent: tl.tensor) -> tl.tensor:
    return (tl.minimum(tl.maximum(exponent, 1), _NOT_FINITE) << _MANTISSA).to(tl.float32, bitcast=True)


@triton.jit
def scale_of(largest: tl.tensor) -> tl.tensor:
    """The scale of a row with that largest magnitude. A NaN that the maximum skipped survives the cast."""
    fitting = _power(((largest.to(tl.int32, bitcast=True) + _CARRY) >> _MANTISSA) - _LARGEST_EXPONENT)
    return tl.where(largest < _INFINITY, fitting, _INFINITY)


@triton.jit
def store_rows(
    data: tl.tensor, offsets: tl.tensor, scales: tl.tensor, values: tl.tensor, like: tl.tensor,
    mask: tl.tensor, row_mask: tl.tensor,
) -> None:  # fmt: skip
    """Stores a tile of whole rows in FP8 at `data + offsets`, and their scales at the column `scales`.

    The values are first rounded to the dtype that `like` points to, so the bits are those of a separate cast.
    """
    # Rounding the tile before its maximum, or giving a thread more than 8 of its elements to store, would
    # make Triton convert the tile's layout through shared memory.
    scale = scale_of(rounded(tl.max(tl.where(mask, tl.abs(values), 0.0), 1), like))[:, None]
    tl.store(scales, scale, row_mask)
    narrow = (rounded(values, like) * (1.0 / scale)).to(tl.float8e4nv)
    tl.store(tl.max_contiguous(data + offsets, (1, 8)), narrow, mask)


@triton.jit
def _cast(
    x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, data: tl.tensor, scales: tl.tensor,
    strides: tl.tuple, widths: tl.tuple, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one row of the concatenated parts: it finds the scale, and then casts."""
    row = (tl.num_programs(0) - 1 - tl.program_id(0)).to(
        tl.int64
    )  # in reverse: the last rows are still in L2
    parts, lanes = (x0, x1, x2), tl.arange(0, BLOCK)
    largest = tl.zeros((BLOCK,), tl.float32)
    for i in tl.static_range(3):
        if parts[i] is not None:
            for start in range(0, widths[i], BLOCK):
                x = tl.load(parts[i] + row * strides[i] + start + lanes, start + lanes < widths[i], other=0.0)
                largest = tl.maximum(largest, tl.abs(x.to(tl.float32)))
    scale = scale_of(tl.max(largest))
    tl.store(scales + row, scale)
    if data is not None:
        out, inverse = data + row * (widths[0] + widths[1] + widths[2]), 1.0 / scale
        for i in tl.static_range(3):
            if parts[i] is not None:
                for start in range(0, widths[i], BLOCK):
                    mask = start + lanes < widths[i]
                    x = tl.load(parts[i] + row * strides[i] + start + lanes, mask)
                    tl.store(out + start + lanes, (x.to(tl.float32) * inverse).to(tl.float8e4nv), mask)
                out += widths[i]


@triton.jit(do_not_specialize=["n_rows"])
def _transpose(
    x: tl.tensor, divisors: tl.tensor, out: tl.tensor,
    n_rows: tl.tensor, padded_rows: tl.tensor, width: tl.tensor, x_stride: tl.tensor, out_stride: tl.tensor,
    ONE_DIVISOR: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """out = (x / divisors)ᵀ in FP8, where x is in FP8 or wider. A program takes one tile."""
    blocks = tl.cdiv(width, COLUMNS)
    rows, cols = indices(tl.program_id(0) // blocks, ROWS), indices(tl.program_id(0) % blocks, COLUMNS)
    mask = (rows < n_rows)[:, None] & (cols < width)[None, :]
    tile = tl.load(x + rows[:, None] * x_stride + cols[None, :], mask, other=0.0)
    # FP8 converts to fp16 exactly, two values in an instruction.
    tile = tile.to(tl.float16 if tile.dtype == tl.float8e4nv else tl.float32)
    divisor = (
        tl.load(divisors) if ONE_DIVISOR else tl.load(divisors + rows, rows < n_rows, other=1.0)[:, None]
    )
    tile = (tile * (1.0 / divisor).to(tile.dtype)).to(tl.float8e4nv)
    mask = (cols < width)[:, None] & (rows < padded_rows)[None, :]
    tl.store(out + cols[:, None] * out_stride + rows[None, :], tl.trans(tile), mask)


@triton.jit
def _exponents_at(a: tl.tensor, b: tl.tensor, rows: tl.tensor, n_rows: tl.tensor) -> tuple[tl.tensor, ...]:
    mask = rows < n_rows
    return _exponent(tl.load(a + rows, mask, other=0.0)), _exponent(tl.load(b + rows, mask, other=0.0))


@triton.jit(do_not_specialize=["n_rows"])
def _balance(
    a: tl.tensor, b: tl.tensor, a_divisors: tl.tensor, b_divisors: tl.tensor,
    a_scale: tl.tensor, b_scale: tl.tensor, n_rows: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """See `reference.balance`. Each program repeats the maximum over all rows, which saves a launch."""
    sums = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, n_rows, BLOCK):
        exp_a, exp_b = _exponents_at(a, b, start + tl.arange(0, BLOCK), n_rows)
        finite = tl.maximum(exp_a, exp_b) < _NOT_FINITE
        sums = tl.maximum(sums, tl.where(finite, exp_a + exp_b, 2 * _NOT_FINITE))
    largest, rows = tl.max(sums), indices(tl.program_id(0), BLOCK)
    exp_a, exp_b = _exponents_at(a, b, rows, n_rows)
    tl.store(a_divisors + rows, _power(_BIAS + (largest - exp_a - exp_b) // 2), rows < n_rows)
    tl.store(b_divisors + rows, _power(_BIAS + (largest - exp_a - exp_b + 1) // 2), rows < n_rows)
    if tl.program_id(0) == 0:
        tl.store(a_scale, _power(largest // 2))
        tl.store(b_scale, _power((largest + 1) // 2))


def cast(parts: Sequence[Tensor], data: Tensor | None, scales: Tensor) -> None:
    if len(parts) > _PARTS:
        parts = [*parts[: _PARTS - 1], torch.cat([*parts[_PARTS - 1 :]], 1)]
    absent = _PARTS - len(parts)
    tensors, strides = zip(*map(as_rows, parts), *[(None, 0)] * absent)
    widths = (*(part.shape[1] for part in parts), *[0] * absent)
    block = min(_CAST_BLOCK, power_of_two(max(widths)))
    launch_cached(
        _cast, (len(scales),), (*tensors, data, scales), strides, widths, block,
        num_warps=warps(block, _CAST_PER_THREAD),
    )  # fmt: skip


def transpose(x: Tensor, divisors: Tensor, out: Tensor) -> None:
    (x, stride), (width, padded), (rows, columns) = as_rows(x), out.shape, _TRANSPOSE_TILE
    launch_cached(
        _transpose, (cdiv(padded, rows) * cdiv(width, columns),), (x, divisors, out),
        len(x), padded, width, stride, out.stride(0), divisors.dim() == 0, rows, columns,
        num_warps=_TRANSPOSE_WARPS,
    )  # fmt: skip


def balance(a: Tensor, b: Tensor, divisors: Sequence[Tensor], scales: Sequence[Tensor]) -> None:
    launch_cached(_balance, (cdiv(len(a), 4096),), (a, b, *divisors, *scales), len(a), 4096, num_warps=16)


def multiply(a: Fp8Matrix, b: Fp8Matrix, bias: Tensor | None, out: Tensor, fast_accumulation: bool) -> None:
    if out.is_cuda:
        scales = (a.scales, b.scales) if a.scales.dim() == 0 else (a.scales[:, None], b.scales[None, :])
        scaled_mm(
            a.data, b.data.t(), *scales, bias=bias, out_dtype=out.dtype, use_fast_accum=fast_accumulation,
            out=out,
        )  # fmt: skip
    else:  # in Triton's interpreter
        reference.multiply(a, b, bias, out, fast_accumulation)
