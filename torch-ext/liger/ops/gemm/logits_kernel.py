"""The LM head's GEMM on Hopper in bf16, with cross entropy's work in its epilogue.

The logits z are used while they are still in registers and in fp32, so they are never rounded and no pass
over them follows. `ops/head/linear_cross_entropy/kernel.py` drives the two epilogues:

- `_store_exponentials` stores exp(z - shift), and each row's partial sums over the tile;
- `_store_gradient` stores the finished dlogits, from row statistics that an earlier pass has found.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.elementary import exp
from ...core.kernels.launch import cdiv
from ..logits.kernel import scale_and_softcap, times_exp
from ..logits.reference import LogitTransform
from .epilogues import split_columns
from .launch import descriptor, launch_tiles, output_descriptor, weights_descriptor
from .loaders import RowsAndWeights, load_rows_and_weights
from .main_loop import main_loop
from .schedule import GemmTiling, OutputTile, TileSchedule, k_steps, program_steps

_LOG2_E, _LN_2 = tl.constexpr(1.4426950408889634), tl.constexpr(0.6931471805599453)


class _LogitsConstants(NamedTuple):
    vocabulary: int
    transposed: bool = True  # for the loader: the weight is (vocabulary, hidden)


class TilePartials(NamedTuple):
    """Each row's reductions over each tile of columns, with d = z - shift: (tokens, column tiles) in fp32.

    The first three leave out the label's logit. The last two are None if they are not wanted.
    """

    sum_exp: Tensor  # Σ exp(d)
    max_z: Tensor
    sum_d_exp: Tensor | None  # Σ d exp(d), for the entropy
    sum_z: Tensor | None  # for the mean logit


class _EpilogueArguments(NamedTuple):
    out: tl.tensor  # None if only the partial sums are wanted
    labels: tl.tensor
    n_rows: tl.tensor
    bias: tl.tensor | None  # these three are the `LogitTransform`
    scale: tl.tensor | None
    softcap: tl.tensor | None
    coefs: tl.tensor | None  # for `_store_gradient`
    shifts: tl.tensor | None  # this and the `TilePartials` are for `_store_exponentials`
    sum_exp: tl.tensor | None
    max_z: tl.tensor | None
    sum_d_exp: tl.tensor | None
    sum_z: tl.tensor | None


def _tiling(hidden: int, transform: LogitTransform) -> GemmTiling:
    """With a small hidden size the epilogue is a large share of a tile's time.

    Two programs then share an SM, so that the MMAs of one overlap the epilogue of the other. A softcap needs
    too many registers for that.
    """
    if hidden <= 1024 and transform.softcap is None:
        return GemmTiling(128, 128, 64, 64, 4, 3, programs_per_processor=2, group_m=16)
    return GemmTiling(128, 256, 64, 128, 8, 3, programs_per_processor=1, group_m=16)


@triton.jit
def _transform(
    raw: tl.tensor, cols: tl.tensor, args: _EpilogueArguments, VOCABULARY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The logits z after bias, scale and softcap, and their slope: the derivative with respect to `raw`."""
    if args.bias is not None:
        raw += tl.load(args.bias + cols, cols < VOCABULARY, other=0.0).to(tl.float32)[None, :]
    return scale_and_softcap(raw, args.scale, args.softcap)


@triton.jit
def _store_gradient(
    args: _EpilogueArguments, tile: OutputTile, acc: tl.tensor, T: tl.constexpr, C: tl.constexpr
) -> None:
    """Stores dlogits by the formula of `ops/cross_entropy/reference.py`, with the entropy's term."""
    rows = tile.row + tl.arange(0, T.m)
    inside = rows < args.n_rows
    label = tl.load(args.labels + rows, inside, other=-1).to(tl.int32)[:, None]
    coefs = args.coefs + 5 * rows.to(tl.int64)
    # Loaded as vectors and then reshaped. Loads of (m, 1) columns would take the shared memory that the
    # SM's second program needs.
    shift, exp_coef = tl.load(coefs, inside)[:, None], tl.load(coefs + 1, inside)[:, None]
    label_grad, uniform_coef = tl.load(coefs + 2, inside)[:, None], tl.load(coefs + 3, inside)[:, None]
    entropy_coef = tl.load(coefs + 4, inside)[:, None]
    pieces = split_columns(acc, T.epilogue_n)
    for i in tl.static_range(len(pieces)):
        cols = tile.col + i * T.epilogue_n + tl.arange(0, T.epilogue_n)
        z, slope = _transform(pieces[i], cols, args, C.vocabulary)
        d = z - shift
        e = exp(d)
        dz = tl.where(cols[None, :] == label, label_grad, exp_coef * e)
        dz = dz + entropy_coef * times_exp(d, e) - uniform_coef
        args.out.store([tile.row, tile.col + i * T.epilogue_n], (dz * slope).to(tl.bfloat16))


@triton.jit
def _store_exponentials(
    args: _EpilogueArguments, tile: OutputTile, acc: tl.tensor, T: tl.constexpr, C: tl.constexpr
) -> None:
    """Stores exp(z - shift) * slope, with 0 at the label, and the tile's column of the `TilePartials`.

    The compiler removes the arithmetic of a sum that is not stored.
    """
    rows = tile.row + tl.arange(0, T.m)
    inside = rows < args.n_rows
    label = tl.load(args.labels + rows, inside, other=-1).to(tl.int32)
    shift = tl.load(args.shifts + rows, inside, other=0.0)
    sum_exp, sum_d_exp, sum_z = tl.zeros_like(shift), tl.zeros_like(shift), tl.zeros_like(shift)
    max_z = tl.full(shift.shape, -float("inf"), tl.float32)
    pieces = split_columns(acc, T.epilogue_n)
    for i in tl.static_range(len(pieces)):
        cols = tile.col + i * T.epilogue_n + tl.arange(0, T.epilogue_n)
        z, slope = _transform(pieces[i], cols, args, C.vocabulary)
        sum_z += tl.sum(z, 1)  # z is 0 beyond the vocabulary
        z = tl.where((cols < C.vocabulary)[None, :] & (cols[None, :] != label[:, None]), z, -float("inf"))
        d_base2 = z * _LOG2_E - (shift * _LOG2_E)[:, None]
        e = tl.exp2(d_base2)
        if args.out is not None:
            args.out.store([tile.row, tile.col + i * T.epilogue_n], (e * slope).to(tl.bfloat16))
        sum_exp += tl.sum(e, 1)
        max_z = tl.maximum(max_z, tl.max(z, 1))
        sum_d_exp += tl.sum(times_exp(d_base2, e), 1)
    offsets = rows.to(tl.int64) * tl.cdiv(C.vocabulary, T.n) + tile.col // T.n
    tl.store(args.sum_exp + offsets, sum_exp, inside)
    tl.store(args.max_z + offsets, max_z, inside)
    if args.sum_d_exp is not None:
        tl.store(args.sum_d_exp + offsets, sum_d_exp * _LN_2, inside)
    if args.sum_z is not None:
        tl.store(args.sum_z + offsets, sum_z, inside)


@triton.jit(do_not_specialize=["n_rows"], do_not_specialize_on_alignment=["labels", "used", "coefs"])
def _logits_gemm(
    x: tl.tensor, w: tl.tensor, low_x: tl.tensor, low_w: tl.tensor, out: tl.tensor,
    labels: tl.tensor, coefs: tl.tensor, shifts: tl.tensor,
    sum_exp: tl.tensor, max_z: tl.tensor, sum_d_exp: tl.tensor, sum_z: tl.tensor,
    used: tl.tensor, bias: tl.tensor,
    n_rows: tl.tensor, scale: tl.tensor, softcap: tl.tensor, T: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """x wᵀ + low_x low_wᵀ for the first `used` rows. The epilogue is the gradient's if there are `coefs`.

    x stays in L2 while w streams through once, and `out` is written once.
    """
    row_tiles = tl.cdiv(n_rows if used is None else tl.load(used), T.m)
    s = TileSchedule(row_tiles, tl.cdiv(C.vocabulary, T.n), k_steps(x, T) + k_steps(low_x, T))
    operands = RowsAndWeights(x, w, low_x, low_w)
    args = _EpilogueArguments(
        out, labels, n_rows, bias, scale, softcap, coefs, shifts, sum_exp, max_z, sum_d_exp, sum_z
    )
    if coefs is not None:
        main_loop(s, program_steps(s), load_rows_and_weights, operands, _store_gradient, args, T, C)
    else:
        main_loop(s, program_steps(s), load_rows_and_weights, operands, _store_exponentials, args, T, C)


class LogitsGemm:
    """One chunk's GEMM. It keeps its descriptors, because the exponentials are launched twice."""

    def __init__(
        self, x: Tensor, weight: Tensor, low_x: Tensor | None, low_weight: Tensor | None,
        transform: LogitTransform, out: Tensor | None,
    ) -> None:  # fmt: skip
        t = _tiling(x.shape[1], transform)
        self.column_tiles = cdiv(weight.shape[0], t.n)
        self._x, self._transform, self._tiling = x, transform, t
        self._constants = _LogitsConstants(weight.shape[0])
        self._descriptors = (
            descriptor(x, t.m, t.k),
            weights_descriptor(weight.T[None], t, True),
            descriptor(low_x, t.m, t.k),
            None if low_weight is None else weights_descriptor(low_weight.T[None], t, True),
            output_descriptor(out, t.m, t.epilogue_n),
        )

    def exponentials(self, labels: Tensor, shifts: Tensor, partials: TilePartials, used: Tensor) -> None:
        """Fills `partials`, and `out` unless it is None. `used` holds the number of rows, on the device."""
        self._launch(labels, None, shifts, *partials, used)

    def gradient(self, labels: Tensor, coefs: Tensor, used: Tensor | None) -> None:
        """Fills `out` with dlogits. `coefs` is (tokens, 5): cross entropy's four, and then `entropy_coef`."""
        self._launch(labels, coefs, None, None, None, None, None, used)

    def _launch(self, *tensors: Tensor | None) -> None:
        x, t, (bias, scale, softcap) = self._x, self._tiling, self._transform
        n_rows = x.shape[0]
        launch_tiles(
            _logits_gemm, x, cdiv(n_rows, t.m) * self.column_tiles, t, self._constants, self._descriptors,
            (*tensors, bias), n_rows, scale, softcap,
        )  # fmt: skip
