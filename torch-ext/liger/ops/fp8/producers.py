"""The norm and the gated activation, with results in FP8 from the same kernel.

A row's scale needs the whole row, so a kernel has to hold that in registers. For wider rows, and in plain
PyTorch, the op runs as usual and a cast follows. Both ways give the same bits.

`wanted` has a flag for each result of the usual op that is to be stored, and then for each in FP8. An FP8
result is its data and its scales.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...core.autograd import dense_like, gradient_like
from ...core.dispatch import backend, runs_kernels
from ...core.registry import op
from ...core.tensors import Maybe
from ..glu import op as glu
from ..norm import op as norm
from ..norm.reference import NormSettings
from .op import cast, new_scaled

WIDEST_NORM, WIDEST_GATE = 8192, 32768


def _new(like: Tensor, width: int, wanted: bool) -> tuple[Any, Any]:
    return new_scaled(like, math.prod(like.shape[:-1]), width) if wanted else (None, None)


def _cast(wanted: bool, *parts: Any) -> tuple[Any, Any]:
    if not wanted:
        return None, None
    first, *others = [part.reshape(-1, part.shape[-1]) for part in parts if part is not None]
    return cast(first, others)


def _only(results: Sequence[Maybe], wanted: Sequence[bool]) -> Any:
    return [result if flag else None for result, flag in zip(results, wanted)]


def _new_norm(x: Tensor, residual: Maybe, weight: Maybe, bias: Maybe, s: NormSettings, stores_y: bool) -> Any:
    return (
        dense_like(x, s.dtype) if stores_y else None,
        norm.new_sum(x, residual),
        *_new(x, x.shape[-1], True),
    )


@op("fp8_norm_forward", _new_norm)
def norm_forward(
    x: Tensor, residual: Maybe, weight: Maybe, bias: Maybe, s: NormSettings, stores_y: bool
) -> tuple[Maybe, Maybe, Tensor, Tensor]:
    """y, the sum that it is the norm of, and y in FP8."""
    if runs_kernels(x) and x.shape[-1] <= WIDEST_NORM:
        outputs = _new_norm(x, residual, weight, bias, s, stores_y)
        backend("norm", x).forward(x, residual, weight, bias, s, *outputs)
        return outputs
    y, summed = norm.forward(x, residual, weight, bias, s)
    return y if stores_y else None, summed, *_cast(True, y)


def _new_norm_gradients(
    x: Tensor, weight: Maybe, bias: Maybe, dy: Tensor, dsummed: Maybe, s: NormSettings, wanted: list[bool]
) -> Any:
    usual, width = map(gradient_like, (x, weight, bias, dy), wanted), x.shape[-1]
    return *usual, *_new(x, width, wanted[4]), *_new(x, width, wanted[5])


@op("fp8_norm_backward", _new_norm_gradients)
def norm_backward(
    x: Tensor, weight: Maybe, bias: Maybe, dy: Tensor, dsummed: Maybe, s: NormSettings, wanted: list[bool]
) -> tuple[Maybe, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe]:
    """The three gradients and y; then dx and y in FP8."""
    if runs_kernels(x) and x.shape[-1] <= WIDEST_NORM:
        outputs = _new_norm_gradients(x, weight, bias, dy, dsummed, s, wanted)
        backend("norm", x).backward(x, weight, bias, dy, dsummed, s, wanted, *outputs)
        return outputs
    needs = [wanted[0] or wanted[4], *wanted[1:3], wanted[3] or wanted[5]]
    usual = norm.backward(x, weight, bias, dy, dsummed, s, needs)
    return *_only(usual, wanted), *_cast(wanted[4], usual[0]), *_cast(wanted[5], usual[3])


def _width(gate: Tensor, up: Maybe) -> int:
    return gate.shape[-1] // 2 if up is None else gate.shape[-1]


def _new_product(gate: Tensor, up: Maybe, activation: str, stores_y: bool) -> Any:
    y = gate.new_empty((*gate.shape[:-1], _width(gate, up))) if stores_y else None
    return y, *_new(gate, _width(gate, up), True)


@op("fp8_glu_forward", _new_product)
def glu_forward(gate: Tensor, up: Maybe, activation: str, stores_y: bool) -> tuple[Maybe, Tensor, Tensor]:
    """y, and y in FP8."""
    if runs_kernels(gate) and _width(gate, up) <= WIDEST_GATE:
        outputs = _new_product(gate, up, activation, stores_y)
        backend("glu", gate).forward_to_fp8(gate, up, activation, *outputs)
        return outputs
    y = glu.forward(gate, up, activation)
    return y if stores_y else None, *_cast(True, y)


def _new_glu_gradients(gate: Tensor, up: Maybe, dy: Tensor, activation: str, wanted: list[bool]) -> Any:
    usual, width = map(gradient_like, (gate, up, dy), wanted), _width(gate, up)
    return *usual, *_new(gate, 2 * width, wanted[3]), *_new(gate, width, wanted[4])


@op("fp8_glu_backward", _new_glu_gradients)
def glu_backward(
    gate: Tensor, up: Maybe, dy: Tensor, activation: str, wanted: list[bool]
) -> tuple[Maybe, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe]:
    """The two gradients and y; then in FP8 the gradients, side by side, and y."""
    if runs_kernels(gate) and _width(gate, up) <= WIDEST_GATE:
        outputs = _new_glu_gradients(gate, up, dy, activation, wanted)
        backend("glu", gate).backward_to_fp8(gate, up, dy, activation, *outputs)
        return outputs
    needs = [wanted[0] or wanted[3], wanted[1] or wanted[3], wanted[2] or wanted[4]]
    usual = glu.backward(gate, up, dy, activation, needs)
    return *_only(usual, wanted), *_cast(wanted[3], *usual[:2]), *_cast(wanted[4], usual[2])
