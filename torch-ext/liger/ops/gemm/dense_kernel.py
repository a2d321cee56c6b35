"""The GEMMs of up to three projections that share an input, such as q, k and v, with LoRA. Hopper only.

The projections are the *members* of a group. Forward concatenates their outputs along n, so that one launch
fills the SMs. Backward concatenates their reductions along k, so that dX is rounded and written once. Either
way the adapters' term is a few more steps of the same reduction.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.launch import cdiv, hardware
from .epilogues import split_columns, store_tile
from .launch import descriptor, is_aligned, launch_tiles, output_descriptor
from .main_loop import main_loop
from .ragged_reference import LowRankTerm
from .schedule import HOPPER, OutputTile, TileSchedule, k_steps, program_steps, round_up

_Value = TypeVar("_Value")

_MAX_MEMBERS = 3
#: Reading and writing a GEMM's output once more takes as long as a reduction that is longer by this much.
_PASS_COST_IN_K = 330
#: cuBLAS has many tile sizes, so wave quantisation leaves only about this share of the GPU idle.
_CUBLAS_IDLE_SHARE = 0.03


class _GroupOperands(NamedTuple):
    """A loader's arguments. A tuple has an entry for each of three members, None where there is no member."""

    a: tl.tensor | tl.tuple  # x in forward; the members' dy in backward
    weights: tl.tuple
    low_a: tl.tensor | None
    low_weight: tl.tensor | None
    ends: tl.tuple  # from `_member_ends`


class _GroupOutputs(NamedTuple):
    """The arguments of forward's epilogue."""

    ys: tl.tuple
    biases: tl.tuple
    residual: tl.tensor | None
    ends: tl.tuple


@triton.jit
def _member_ends(weights: tl.tuple, MULTIPLE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where each member ends in the concatenation, if its output features are padded to MULTIPLE."""
    first = round_up(weights[0].shape[0], MULTIPLE)
    second = first if weights[1] is None else first + round_up(weights[1].shape[0], MULTIPLE)
    return first, second, second if weights[2] is None else second + round_up(weights[2].shape[0], MULTIPLE)


@triton.jit
def _member_at(members: tl.tuple, position: tl.tensor, ends: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """The entry of `members` that covers a position of the concatenation, and the position within it."""
    member, within = members[0], position
    for i in tl.static_range(1, 3):
        if members[i] is not None:
            if position >= ends[i - 1]:
                member, within = members[i], position - ends[i - 1]
    return member, within


@triton.jit
def _load_concatenated_n(
    operands: _GroupOperands, tile: OutputTile, k: tl.tensor, T: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Forward's loader: the tile's column picks the member."""
    x = operands.a
    weight, col = _member_at(operands.weights, tile.col, operands.ends)
    main_length = round_up(x.shape[1], T.k)
    if k >= main_length:
        x, weight, k, col = operands.low_a, operands.low_weight, k - main_length, tile.col
    return x.load([tile.row, k]), weight.load([col, k]).T


@triton.jit
def _add_and_store(
    outputs: _GroupOutputs, tile: OutputTile, acc: tl.tensor, T: tl.constexpr, C: tl.constexpr
) -> None:
    """Forward's epilogue: y = round(acc + bias) + residual, rounded twice as in eager PyTorch."""
    y, col = _member_at(outputs.ys, tile.col, outputs.ends)
    pieces = split_columns(acc, T.epilogue_n)
    for i in tl.static_range(len(pieces)):
        piece, first = pieces[i], col + i * T.epilogue_n
        if outputs.biases[0] is not None:
            cols = first + tl.arange(0, T.epilogue_n)
            bias = _member_at(outputs.biases, tile.col, outputs.ends)[0]
            piece += tl.load(bias + cols, cols < y.shape[1], other=0.0).to(tl.float32)[None, :]
        if outputs.residual is not None:
            piece = piece.to(y.dtype).to(tl.float32) + outputs.residual.load([tile.row, first]).to(tl.float32)
        y.store([tile.row, first], piece.to(y.dtype))


@triton.jit
def _project(
    x: tl.tensor, weight0: tl.tensor, weight1: tl.tensor, weight2: tl.tensor,
    low_x: tl.tensor, low_weight: tl.tensor, y0: tl.tensor, y1: tl.tensor, y2: tl.tensor, residual: tl.tensor,
    bias0: tl.tensor, bias1: tl.tensor, bias2: tl.tensor, T: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """yᵢ = x Wᵢᵀ + low_x low_weightᵢᵀ + biasᵢ + residual. Writes each y once, and never reads it."""
    ends = _member_ends((weight0, weight1, weight2), T.n)
    s = TileSchedule(tl.cdiv(x.shape[0], T.m), ends[2] // T.n, k_steps(x, T) + k_steps(low_x, T))
    main_loop(
        s, program_steps(s),
        _load_concatenated_n, _GroupOperands(x, (weight0, weight1, weight2), low_x, low_weight, ends),
        _add_and_store, _GroupOutputs((y0, y1, y2), (bias0, bias1, bias2), residual, ends), T, C,
    )  # fmt: skip


@triton.jit
def _load_concatenated_k(
    operands: _GroupOperands, tile: OutputTile, k: tl.tensor, T: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Backward's loader: k picks the member, and the low-rank term follows the last one."""
    dy, within = _member_at(operands.a, k, operands.ends)
    weight, _ = _member_at(operands.weights, k, operands.ends)
    if operands.low_a is not None:
        if k >= operands.ends[2]:
            dy, weight, within = operands.low_a, operands.low_weight, k - operands.ends[2]
    return dy.load([tile.row, within]), weight.load([within, tile.col])


@triton.jit
def _input_gradient(
    dy0: tl.tensor, dy1: tl.tensor, dy2: tl.tensor,
    weight0: tl.tensor, weight1: tl.tensor, weight2: tl.tensor,
    low_dy: tl.tensor, low_weight: tl.tensor, dx: tl.tensor, T: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """dx = Σ dyᵢ Wᵢ + low_dy low_weight. Writes dx once, and never reads it."""
    ends = _member_ends((weight0, weight1, weight2), T.k)
    tile_steps = ends[2] // T.k + k_steps(low_dy, T)
    s = TileSchedule(tl.cdiv(dx.shape[0], T.m), tl.cdiv(dx.shape[1], T.n), tile_steps)
    operands = _GroupOperands((dy0, dy1, dy2), (weight0, weight1, weight2), low_dy, low_weight, ends)
    main_loop(s, program_steps(s), _load_concatenated_k, operands, store_tile, dx, T, C)


def supports(x: Tensor, weights: Sequence[Tensor]) -> bool:
    """Whether the kernels can multiply tensors such as `x` by these weights, without copying a weight."""
    return (
        hardware(x.device).hopper
        and x.itemsize == 2
        and len(weights) <= _MAX_MEMBERS
        and all(w.dtype == x.dtype and w.numel() and len(w) % 8 == w.shape[1] % 8 == 0 for w in weights)
        and all(map(is_aligned, weights))
    )


def is_faster(x: Tensor, widths: Sequence[int], inner: int, rank: int, passes: int) -> bool:
    """Whether our GEMM should beat cuBLAS, which needs `passes` more passes over outputs of these widths.

    The two multiply equally fast. Ours loses time to partial tiles, and to the SMs that idle in its last
    wave. `inner` is the length of the reduction, and `rank` that of the low-rank term.
    """
    t, processors = HOPPER, hardware(x.device).processors
    waves = cdiv(cdiv(len(x), t.m) * sum(cdiv(width, t.n) for width in widths), processors)
    ours = waves * processors * t.m * t.n * (cdiv(inner, t.k) + cdiv(rank, t.k)) * t.k
    cublas = len(x) * sum(widths) * (inner + passes * _PASS_COST_IN_K) * (1 + _CUBLAS_IDLE_SHARE)
    return passes > 0 and ours < cublas


def _pad_with_none(values: Sequence[_Value]) -> list[_Value | None]:
    return [*values, *[None] * (_MAX_MEMBERS - len(values))]


def project(
    x: Tensor, weights: Sequence[Tensor], low_rank: LowRankTerm, biases: Sequence[Tensor | None],
    residual: Tensor | None, ys: Sequence[Tensor],
) -> None:  # fmt: skip
    """Fills each y = round(x Wᵀ + the low-rank term + bias) + residual. All members have a bias, or none.

    In `low_rank.weights`, each member's columns begin at a multiple of the tile's width.
    """
    # The residual is staged in shared memory too, so the pipeline and the stores get less of it.
    t = HOPPER if residual is None else HOPPER._replace(epilogue_n=64, stages=3)
    descriptors = (
        descriptor(x, t.m, t.k), *_pad_with_none([descriptor(weight, t.n, t.k) for weight in weights]),
        descriptor(low_rank.thin, t.m, t.k), descriptor(low_rank.weights.T, t.n, t.k),
        *_pad_with_none([output_descriptor(y, t.m, t.epilogue_n) for y in ys]),
        descriptor(residual, t.m, t.epilogue_n),
    )  # fmt: skip
    tiles = cdiv(len(x), t.m) * sum(cdiv(len(weight), t.n) for weight in weights)
    biases = [None if bias is None else bias.contiguous() for bias in biases]
    launch_tiles(_project, x, tiles, t, None, descriptors, _pad_with_none(biases))


def input_gradient(
    dys: Sequence[Tensor], weights: Sequence[Tensor], low_rank: LowRankTerm | None, dx: Tensor
) -> None:
    """Fills dx = Σ dy W + the low-rank term."""
    t, (low_dy, low_weight) = HOPPER, low_rank or (None, None)
    descriptors = (
        *_pad_with_none([descriptor(dy, t.m, t.k) for dy in dys]),
        *_pad_with_none([descriptor(weight, t.k, t.n) for weight in weights]),
        descriptor(low_dy, t.m, t.k), descriptor(low_weight, t.k, t.n),
        output_descriptor(dx, t.m, t.epilogue_n),
    )  # fmt: skip
    launch_tiles(_input_gradient, dx, cdiv(len(dx), t.m) * cdiv(dx.shape[1], t.n), t, None, descriptors, ())
