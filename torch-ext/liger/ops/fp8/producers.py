"""The norm and the gated activation fused with a cast to FP8: the ops that produce an FP8 GEMM's operands.

A row's scale depends on the whole row, so the fused kernel has to hold that in registers. For wider rows, and
in plain PyTorch, the usual op runs and a separate cast follows. Both ways give the same bits.

Each op returns the results of the usual op, and then each FP8 result as two tensors: its data and its scales.
In backward, `wanted` has one flag for each result, in that order. A result that is not wanted is None.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...core.autograd import dense_like, gradient_like
from ...core.dispatch import backend, runs_kernels
from ...core.registry import op
from ..glu import op as glu
from ..norm import op as norm
from ..norm.reference import NormSettings
from .op import cast, new_scaled

#: The widest rows that each fused kernel takes.
WIDEST_NORM, WIDEST_GATE = 8192, 32768


def _new_fp8(like: Tensor, width: int, wanted: bool) -> tuple[Any, Any]:
    """Buffers for the data and the scales of a result with the rows of `like`, or two Nones."""
    return new_scaled(like, math.prod(like.shape[:-1]), width) if wanted else (None, None)


def _separate_cast(wanted: bool, *parts: Tensor | None) -> tuple[Any, Any]:
    """The data and the scales of the column-wise concatenation of the `parts` that exist, or two Nones."""
    if not wanted:
        return None, None
    first, *others = [part.reshape(-1, part.shape[-1]) for part in parts if part is not None]
    return cast(first, others)


def _only_wanted(results: Sequence[Tensor | None], wanted: Sequence[bool]) -> Any:
    return [result if flag else None for result, flag in zip(results, wanted)]


def _new_norm_outputs(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    settings: NormSettings,
    stores_y: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor, Tensor]:
    y = dense_like(x, settings.dtype) if stores_y else None
    return y, norm.new_sum(x, residual), *_new_fp8(x, x.shape[-1], True)


@op("fp8_norm_forward", _new_norm_outputs)
def norm_forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    settings: NormSettings,
    stores_y: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor, Tensor]:
    """y if `stores_y`, x + residual, and y in FP8."""
    if runs_kernels(x) and x.shape[-1] <= WIDEST_NORM:
        outputs = _new_norm_outputs(x, residual, weight, bias, settings, stores_y)
        backend("norm", x).forward(x, residual, weight, bias, settings, *outputs)
        return outputs
    y, summed = norm.forward(x, residual, weight, bias, settings)
    return y if stores_y else None, summed, *_separate_cast(True, y)


def _new_norm_gradients(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, dy: Tensor, dsummed: Tensor | None,
    settings: NormSettings, wanted: list[bool],
) -> Any:  # fmt: skip
    usual, (dx_in_fp8, y_in_fp8) = map(gradient_like, (x, weight, bias, dy), wanted), wanted[4:]
    return *usual, *_new_fp8(x, x.shape[-1], dx_in_fp8), *_new_fp8(x, x.shape[-1], y_in_fp8)


@op("fp8_norm_backward", _new_norm_gradients)
def norm_backward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    dy: Tensor,
    dsummed: Tensor | None,
    settings: NormSettings,
    wanted: list[bool],
) -> tuple[
    Tensor | None,
    Tensor | None,
    Tensor | None,
    Tensor | None,
    Tensor | None,
    Tensor | None,
    Tensor | None,
    Tensor | None,
]:
    """dx, dweight, dbias and a recomputed y; then dx in FP8, and y in FP8."""
    if runs_kernels(x) and x.shape[-1] <= WIDEST_NORM:
        outputs = _new_norm_gradients(x, weight, bias, dy, dsummed, settings, wanted)
        backend("norm", x).backward(x, weight, bias, dy, dsummed, settings, wanted, *outputs)
        return outputs
    wants_dx, wants_dweight, wants_dbias, wants_y, dx_in_fp8, y_in_fp8 = wanted
    needs = [wants_dx or dx_in_fp8, wants_dweight, wants_dbias, wants_y or y_in_fp8]
    dx, _, _, y = usual = norm.backward(x, weight, bias, dy, dsummed, settings, needs)
    return *_only_wanted(usual, wanted), *_separate_cast(dx_in_fp8, dx), *_separate_cast(y_in_fp8, y)


def _glu_width(gate: Tensor, up: Tensor | None) -> int:
    return gate.shape[-1] // 2 if up is None else gate.shape[-1]


def _new_glu_outputs(
    gate: Tensor, up: Tensor | None, activation: str, stores_y: bool
) -> tuple[Tensor | None, Tensor, Tensor]:
    width = _glu_width(gate, up)
    return gate.new_empty((*gate.shape[:-1], width)) if stores_y else None, *_new_fp8(gate, width, True)


@op("fp8_glu_forward", _new_glu_outputs)
def glu_forward(
    gate: Tensor, up: Tensor | None, activation: str, stores_y: bool
) -> tuple[Tensor | None, Tensor, Tensor]:
    """y if `stores_y`, and y in FP8."""
    if runs_kernels(gate) and _glu_width(gate, up) <= WIDEST_GATE:
        outputs = _new_glu_outputs(gate, up, activation, stores_y)
        backend("glu", gate).forward(gate, up, activation, *outputs)
        return outputs
    y = glu.forward(gate, up, activation)
    return y if stores_y else None, *_separate_cast(True, y)


def _new_glu_gradients(
    gate: Tensor, up: Tensor | None, dy: Tensor, activation: str, wanted: list[bool]
) -> Any:
    usual, width = map(gradient_like, (gate, up, dy), wanted), _glu_width(gate, up)
    gradients_in_fp8, y_in_fp8 = wanted[3:]
    return *usual, *_new_fp8(gate, 2 * width, gradients_in_fp8), *_new_fp8(gate, width, y_in_fp8)


@op("fp8_glu_backward", _new_glu_gradients)
def glu_backward(
    gate: Tensor, up: Tensor | None, dy: Tensor, activation: str, wanted: list[bool]
) -> tuple[
    Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None
]:
    """dgate, dup and a recomputed y; then in FP8 the two gradients as one matrix, and y."""
    if runs_kernels(gate) and _glu_width(gate, up) <= WIDEST_GATE:
        outputs = _new_glu_gradients(gate, up, dy, activation, wanted)
        backend("glu", gate).backward(gate, up, dy, activation, wanted, *outputs)
        return outputs
    wants_dgate, wants_dup, wants_y, gradients_in_fp8, y_in_fp8 = wanted
    needs = [wants_dgate or gradients_in_fp8, wants_dup or gradients_in_fp8, wants_y or y_in_fp8]
    dgate, dup, y = usual = glu.backward(gate, up, dy, activation, needs)
    in_fp8 = *_separate_cast(gradients_in_fp8, dgate, dup), *_separate_cast(y_in_fp8, y)
    return *_only_wanted(usual, wanted), *in_fp8
