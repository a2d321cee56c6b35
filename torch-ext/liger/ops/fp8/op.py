"""The registered ops of a projection in FP8: the casts, and the GEMMs for y, dX and dW.

Projections that share an input are cast as one weight, with their rows stacked, and their outputs' gradients
as one matrix, concatenated column-wise. So dX is a single GEMM, and so is dW.

A registered op's first argument has to be a tensor. That is why a list of matrices arrives as `first` and
`others`, and the left operand of a GEMM as its two fields. Each `_new_*` function allocates an op's outputs,
and is also the fake implementation that the compiler traces.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ...core.dispatch import backend
from ...core.registry import op
from .reference import E4M3, Fp8Matrix

#: dW's operands are padded to a multiple of this many tokens, so that their rows start on cache lines.
_TOKENS_MULTIPLE = 128


def new_scaled(like: Tensor, rows: int, width: int) -> Fp8Matrix:
    return Fp8Matrix(like.new_empty((rows, width), dtype=E4M3), like.new_empty((rows,), dtype=torch.float32))


def _new_cast(first: Tensor, others: list[Tensor]) -> Fp8Matrix:
    return new_scaled(first, first.shape[0], sum([part.shape[1] for part in (first, *others)]))


@op("fp8_cast", _new_cast)
def cast(first: Tensor, others: list[Tensor]) -> Fp8Matrix:
    """The column-wise concatenation of the matrices, in FP8."""
    out = _new_cast(first, others)
    backend("fp8", first).cast([first, *others], *out)
    return out


def _new_stack(first: Tensor, others: list[Tensor], with_data: bool) -> tuple[Tensor | None, Tensor]:
    rows = sum([weight.shape[0] for weight in (first, *others)])
    data = first.new_empty((rows, first.shape[1]), dtype=E4M3) if with_data else None
    return data, first.new_empty((rows,), dtype=torch.float32)


@op("fp8_stack", _new_stack)
def stack(first: Tensor, others: list[Tensor], with_data: bool) -> tuple[Tensor | None, Tensor]:
    """The row-wise concatenation of the weights, in FP8: its data if `with_data`, and its scales."""
    (data, scales), start = _new_stack(first, others, with_data), 0
    for weight in (first, *others):
        rows = slice(start, start := start + len(weight))
        backend("fp8", weight).cast([weight], None if data is None else data[rows], scales[rows])
    return data, scales


def _new_transposed(first: Tensor, others: list[Tensor], scale: Tensor) -> Fp8Matrix:
    return new_scaled(first, first.shape[1], sum([weight.shape[0] for weight in (first, *others)]))


@op("fp8_transposed_stack", _new_transposed)
def transposed_stack(first: Tensor, others: list[Tensor], scale: Tensor) -> Fp8Matrix:
    """The transpose of the weights' `stack`, for dX. Every row gets `scale`, the largest in that stack."""
    out, start = _new_transposed(first, others, scale), 0
    out.scales.copy_(scale)
    for weight in (first, *others):
        backend("fp8", weight).transpose(weight, scale, out.data[:, start : start + len(weight)])
        start += len(weight)
    return out


def _new_product(
    a: Tensor, a_scales: Tensor, b: Fp8Matrix, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    return a.new_empty((a.shape[0], b.data.shape[0]), dtype=dtype)


@op("fp8_multiply", _new_product)
def multiply(a: Tensor, a_scales: Tensor, b: Fp8Matrix, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """a bᵀ + bias in a 16-bit `dtype`, for y and for dX.

    It uses the tensor cores' fast accumulation, which saves a seventh of the time. Over 28,672 features that
    has an error of 0.5%, where the casts' is 3.7%.
    """
    out = _new_product(a, a_scales, b, bias, dtype)
    backend("fp8", a).multiply(Fp8Matrix(a, a_scales), b, bias, out, fast_accumulation=True)
    return out


def _new_weight_gradient(dy: Tensor, dy_scales: Tensor, x: Fp8Matrix, dtype: torch.dtype) -> Tensor:
    return dy.new_empty((dy.shape[1], x.data.shape[1]), dtype=dtype)


@op("fp8_weight_gradient", _new_weight_gradient)
def weight_gradient(dy: Tensor, dy_scales: Tensor, x: Fp8Matrix, dtype: torch.dtype) -> Tensor:
    """dW = dyᵀ x, accumulated in fp32. Fast accumulation would drop terms of a long sum of equal signs."""
    kernels, tokens = backend("fp8", dy), len(dy) + -len(dy) % _TOKENS_MULTIPLE
    divisors, scales = ([dy_scales.new_empty(shape) for _ in range(2)] for shape in (len(dy), ()))
    kernels.balance(dy_scales, x.scales, divisors, scales)
    operands = [dy.new_empty((matrix.shape[1], tokens)) for matrix in (dy, x.data)]
    for matrix, divisor, operand in zip((dy, x.data), divisors, operands):
        kernels.transpose(matrix, divisor, operand)
    out = _new_weight_gradient(dy, dy_scales, x, dtype)
    kernels.multiply(*map(Fp8Matrix, operands, scales), None, out, fast_accumulation=False)
    return out
