"""The casts, and the three GEMMs of a projection in FP8.

The projections of one input are cast as one weight, with their rows stacked, and their outputs' gradients as
one matrix, side by side. So dX is a single GEMM, and so is dW.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ...core.dispatch import backend
from ...core.registry import op
from ...core.tensors import Maybe
from .reference import E4M3, Scaled

#: dW's operands are padded to a multiple of this many tokens, so that their rows start on cache lines.
_TOKENS_MULTIPLE = 128


def new_scaled(like: Tensor, rows: int, width: int) -> Scaled:
    return Scaled(like.new_empty((rows, width), dtype=E4M3), like.new_empty((rows,), dtype=torch.float32))


def _new_cast(first: Tensor, others: list[Tensor]) -> Scaled:
    return new_scaled(first, first.shape[0], sum([part.shape[1] for part in (first, *others)]))


@op("fp8_cast", _new_cast)
def cast(first: Tensor, others: list[Tensor]) -> Scaled:
    """Matrices with the same rows, side by side."""
    out = _new_cast(first, others)
    backend("fp8", first).cast([first, *others], *out)
    return out


def _new_stack(first: Tensor, others: list[Tensor], with_data: bool) -> tuple[Maybe, Tensor]:
    rows = sum([weight.shape[0] for weight in (first, *others)])
    data = first.new_empty((rows, first.shape[1]), dtype=E4M3) if with_data else None
    return data, first.new_empty((rows,), dtype=torch.float32)


@op("fp8_stack", _new_stack)
def stack(first: Tensor, others: list[Tensor], with_data: bool) -> tuple[Maybe, Tensor]:
    """The data and the scales of weights with the same columns, one below the other."""
    (data, scales), start = _new_stack(first, others, with_data), 0
    for weight in (first, *others):
        rows = slice(start, start := start + len(weight))
        backend("fp8", weight).cast([weight], None if data is None else data[rows], scales[rows])
    return data, scales


def _new_transposed(first: Tensor, others: list[Tensor], scale: Tensor) -> Scaled:
    return new_scaled(first, first.shape[1], sum([weight.shape[0] for weight in (first, *others)]))


@op("fp8_transposed_stack", _new_transposed)
def transposed_stack(first: Tensor, others: list[Tensor], scale: Tensor) -> Scaled:
    """The transpose of their `stack`. `scale` is the largest of that one's, and serves every row."""
    out, start = _new_transposed(first, others, scale), 0
    out.scales.copy_(scale)
    for weight in (first, *others):
        backend("fp8", weight).transpose(weight, scale, out.data[:, start : start + len(weight)])
        start += len(weight)
    return out


def _new_product(a: Tensor, a_scales: Tensor, b: Scaled, bias: Maybe, dtype: torch.dtype) -> Tensor:
    return a.new_empty((a.shape[0], b.data.shape[0]), dtype=dtype)


@op("fp8_multiply", _new_product)
def multiply(a: Tensor, a_scales: Tensor, b: Scaled, bias: Maybe, dtype: torch.dtype) -> Tensor:
    """a bᵀ + bias in a 16-bit `dtype`, with fast accumulation.

    That saves a seventh of the time. Over 28,672 features its error is 0.5%, where the casts' is 3.7%.
    """
    out = _new_product(a, a_scales, b, bias, dtype)
    backend("fp8", a).multiply(Scaled(a, a_scales), b, bias, out, fast_accumulation=True)
    return out


def _new_gradient(dy: Tensor, dy_scales: Tensor, x: Scaled, dtype: torch.dtype) -> Tensor:
    return dy.new_empty((dy.shape[1], x.data.shape[1]), dtype=dtype)


@op("fp8_weight_gradient", _new_gradient)
def weight_gradient(dy: Tensor, dy_scales: Tensor, x: Scaled, dtype: torch.dtype) -> Tensor:
    """dyᵀ x, summed in fp32. Fast accumulation would lose terms of a long sum whose signs agree."""
    code, tokens = backend("fp8", dy), len(dy) + -len(dy) % _TOKENS_MULTIPLE
    divisors, scales = ([dy_scales.new_empty(shape) for _ in range(2)] for shape in (len(dy), ()))
    code.balance(dy_scales, x.scales, divisors, scales)
    operands = [dy.new_empty((side.shape[1], tokens)) for side in (dy, x.data)]
    for side, divisor, operand in zip((dy, x.data), divisors, operands):
        code.transpose(side, divisor, operand)
    out = _new_gradient(dy, dy_scales, x, dtype)
    code.multiply(*map(Scaled, operands, scales), None, out, fast_accumulation=False)
    return out
