"""Ragged (grouped) GEMMs in Triton. `ragged_reference.py` defines the operations and the groups' layout.

Both kernels read the groups' sizes from device memory, so there is no host sync. They run on every GPU with
tensor cores: through TMA descriptors where there is TMA, and through pointers elsewhere.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...core.kernels.launch import cdiv, hardware, power_of_two
from .epilogues import store_tile
from .launch import aligned, descriptor, is_transposed, launch_tiles, pointer_layout, weights_descriptor
from .loaders import PointerLayout, RowsAndWeights, load_block, load_rows_and_weights
from .main_loop import main_loop
from .ragged_reference import TILE, Groups, LowRankTerm
from .schedule import (
    HOPPER,
    GemmTiling,
    OutputTile,
    TileSchedule,
    k_steps,
    program_steps,
    program_steps_of_ragged_sums,
)


class _RaggedConstants(NamedTuple):
    """The kernels' `C`. Triton 3.6 can pass a field on only after it is assigned to a `tl.constexpr` name."""

    rows: int | None  # of each output matrix of `outer`
    columns: int  # of the output
    inner: int | None  # the length of `multiply`'s reduction
    parts: int  # output matrices: `multiply`'s split-K parts, or `outer`'s groups
    transposed: bool = False  # whether the weights are stored as (n, k)
    add: str | None = None  # see `store_tile`
    a: PointerLayout | None = None  # these three are None with TMA
    b: PointerLayout | None = None
    out: PointerLayout | None = None


class _OperandPair(NamedTuple):
    """A loader's arguments, where the operands may be pointers."""

    a: tl.tensor
    b: tl.tensor
    n_rows: tl.tensor  # of `a`


def _tiling(a: Tensor, columns: int) -> GemmTiling:
    """A tile always has `TILE` rows. Off Hopper it is small: many GPUs have under 100 KB of shared memory."""
    gpu, group_m = hardware(a.device), 2 if columns <= 2048 else 16
    if a.itemsize == 4:
        allow_tf32 = gpu.nvidia and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return GemmTiling(TILE, 64, 16, 64, 8, 2, 2, group_m, "tf32" if allow_tf32 else "ieee")
    if columns <= 64:  # an adapter's rank, so the GEMM is memory-bound
        n = max(16, power_of_two(columns))
        return GemmTiling(TILE, n, 64, n, 4, 4 if gpu.hopper else 2, 2, group_m)
    if gpu.hopper:
        return HOPPER._replace(group_m=group_m)
    if gpu.nvidia and not gpu.tma:  # pointers take too many registers for two programs of eight warps
        return GemmTiling(TILE, 128, 32, 64, 4, 3, 2, group_m)
    return GemmTiling(TILE, 128, 32, 64, 8, 3, 2, group_m)


@triton.jit
def _output_descriptor(out: tl.tensor, n_rows: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A descriptor for an output that came as a pointer. Its matrices follow each other without a gap."""
    rows = C.rows if n_rows is None else n_rows
    return tl.make_tensor_descriptor(
        out,
        [C.parts, rows, C.out.width],
        [tl.cast(rows, tl.int64) * C.out.stride, C.out.stride, 1],
        [1, C.out.block_rows, C.out.block_columns],
    )


@triton.jit
def _load_rows_and_weights_by_pointer(
    operands: _OperandPair, tile: OutputTile, k: tl.tensor, T: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`load_rows_and_weights` for a GPU without TMA. It takes no low-rank term."""
    A: tl.constexpr = C.a
    B: tl.constexpr = C.b
    WEIGHT_ROWS: tl.constexpr = C.columns if C.transposed else C.inner
    if C.transposed:
        w = load_block(operands.b, tile.owner, tile.col, k, True, WEIGHT_ROWS, B)
    else:
        w = load_block(operands.b, tile.owner, k, tile.col, False, WEIGHT_ROWS, B)
    x = load_block(operands.a, None, tile.row, k, False, operands.n_rows, A)
    if C.a.width > C.inner:  # rows are read up to a 16-byte boundary, and that padding may hold NaN
        inside = k + tl.arange(0, T.k) < C.inner
        x = tl.where(inside[None, :], x, 0.0)
        if C.transposed:
            w = tl.where(inside[:, None], w, 0.0)
    return x, w


@triton.jit(do_not_specialize=["n_rows"], do_not_specialize_on_alignment=["used"])
def _grouped_gemm(
    low_a: tl.tensor, low_weights: tl.tensor, a: tl.tensor, weights: tl.tensor, out: tl.tensor,
    used: tl.tensor, owners: tl.tensor, n_rows: tl.tensor, T: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """out[rows] = a[rows] @ weights[g] + low_a[rows] @ low_weights[g], for the rows of each group g.

    Reads and writes only the tiles that hold the first `used` rows.
    """
    tile_steps = tl.cdiv(C.inner, C.parts * T.k) + k_steps(low_a, T)
    s = TileSchedule(tl.cdiv(tl.load(used), T.m), tl.cdiv(C.columns, T.n), tile_steps, C.parts, owners)
    steps = program_steps(s)
    if C.out is None:
        operands = RowsAndWeights(a, weights, low_a, low_weights)
        main_loop(s, steps, load_rows_and_weights, operands, store_tile, out, T, C)
    else:
        target, pointers = _output_descriptor(out, n_rows, C), _OperandPair(a, weights, n_rows)
        main_loop(s, steps, _load_rows_and_weights_by_pointer, pointers, store_tile, target, T, C)


@triton.jit
def _load_rows_of_both(
    operands: _OperandPair, tile: OutputTile, k: tl.tensor, T: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The loader for aᵀ @ b, whose reduction runs over the rows of both."""
    A: tl.constexpr = C.a
    B: tl.constexpr = C.b
    a_block = load_block(operands.a, None, k, tile.row, True, operands.n_rows, A)
    return a_block, load_block(operands.b, None, k, tile.col, False, operands.n_rows, B)


@triton.jit(do_not_specialize=["n_rows"], do_not_specialize_on_alignment=["counts"])
def _grouped_outer(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, counts: tl.tensor, starts: tl.tensor, n_rows: tl.tensor,
    GROUP_BLOCK: tl.constexpr, T: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """out[g] = a[rows]ᵀ @ b[rows], or +=, for the rows of each group g. Writes each tile of `out` once."""
    if C.out is not None:
        out = _output_descriptor(out, None, C)
    row_tiles, col_tiles = tl.cdiv(C.rows, T.m), tl.cdiv(C.columns, T.n)
    s = TileSchedule(row_tiles, col_tiles, None, C.parts, None, counts, starts, n_rows)
    steps = program_steps_of_ragged_sums(s, T.k, GROUP_BLOCK, C.add is not None)
    main_loop(s, steps, _load_rows_of_both, _OperandPair(a, b, n_rows), store_tile, out, T, C)


_Blocked = tuple[Tensor, tuple[int, ...]]  # a tensor, and the shape of the blocks in which it is accessed


def _launch(
    kernel: triton.JITFunction, t: GemmTiling, c: _RaggedConstants,
    descriptors: tuple[TensorDescriptor | None, ...], a: _Blocked, b: _Blocked, out: Tensor,
    tensors: tuple[Tensor | None, ...], *values: int,
) -> None:  # fmt: skip
    """Calls `kernel(*descriptors, a, b, out, *tensors, n_rows, *values, T, C)`.

    a, b and out go as descriptors if the GPU has TMA, and otherwise as pointers with their layouts in C. The
    matrices of `out` must have no gaps between them.
    """
    target, n_rows = aligned(out), len(a[0])
    t = t._replace(epilogue_n=min(t.epilogue_n, max(16, 2 * t.epilogue_n // out.itemsize)))  # half for fp32
    matrices = (a, b, (target, (1, t.m, t.epilogue_n)))
    if hardware(out.device).tma:
        descriptors += tuple(descriptor(x, *block) for x, block in matrices)
    else:
        pointers = [aligned(x) for x, _ in matrices]
        layouts = [pointer_layout(x, block, x is not target) for x, (_, block) in zip(pointers, matrices)]
        tensors, c = (*pointers, *tensors), c._replace(a=layouts[0], b=layouts[1], out=layouts[2])
    tiles = len(out) * cdiv(out.shape[1], t.m) * cdiv(out.shape[2], t.n)
    launch_tiles(kernel, out, tiles, t, c, descriptors, tensors, n_rows, *values)
    if target is not out:
        out.copy_(target)


def _add_mode(add: bool, out: Tensor) -> str | None:
    return None if not add else "tma" if hardware(out.device).hopper else "load"


def split_k(a: Tensor, columns: int) -> int:
    """As many parts as it takes to fill the GPU: at most 8, and each of at least two steps."""
    t = _tiling(a, columns)
    programs = hardware(a.device).processors * t.programs_per_processor
    return max(1, min(8, programs // (cdiv(len(a), TILE) * cdiv(columns, t.n)), a.shape[1] // (2 * t.k)))


def multiply(
    a: Tensor, weights: Tensor, groups: Groups, out: Tensor, low_rank: LowRankTerm | None = None
) -> None:
    if low_rank is None or hardware(a.device).tma:
        _multiply_once(a, weights, groups, out, low_rank, add=False)
    else:  # a pointer's strides are compile-time constants, so one reduction cannot switch operands
        _multiply_once(*low_rank, groups, out, None, add=False)
        _multiply_once(a, weights, groups, out, None, add=True)


def _multiply_once(
    a: Tensor, weights: Tensor, groups: Groups, out: Tensor, low_rank: LowRankTerm | None, add: bool
) -> None:
    (parts, _, columns), transposed = out.shape, is_transposed(weights)
    t, (low_a, low_weights) = _tiling(a, columns), low_rank or (None, None)
    c = _RaggedConstants(None, columns, a.shape[1], parts, transposed, _add_mode(add, out))
    low = descriptor(low_a, t.m, t.k), weights_descriptor(low_weights, t, transposed)
    b = (weights.mT, (1, t.n, t.k)) if transposed else (weights, (1, t.k, t.n))
    _launch(_grouped_gemm, t, c, low, (a, (t.m, t.k)), b, out, (groups.used, groups.owners))


def outer(a: Tensor, b: Tensor, groups: Groups, out: Tensor, add: bool = False) -> None:
    count, rows, columns = out.shape
    t, c = _tiling(a, columns), _RaggedConstants(rows, columns, None, count, add=_add_mode(add, out))
    tensors = groups.used if groups.starts is None else groups.counts, groups.starts
    _launch(_grouped_outer, t, c, (), (a, (t.k, t.m)), (b, (t.k, t.n)), out, tensors, power_of_two(count))
