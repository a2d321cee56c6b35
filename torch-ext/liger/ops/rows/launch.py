"""Launches the row kernel for a `Formula`.

A call is up to three steps: reduction passes, if rows are split among programs; the main launch; and in
backward the sum of the programs' partial gradients of the parameters. It runs for every norm in a model, so
whatever depends only on the formula and the width is cached in a `_LaunchConfig`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import torch
import triton.language as tl
from torch import Tensor

from ...core.kernels.launch import as_rows, cdiv, hardware, launch_cached, power_of_two, warps
from ...core.kernels.tiles import sum_partials
from .kernel import SLOTS, over_rows
from .reference import SCALARS, ParamKind, ParamKinds, ParamLayout, RowSettings


@dataclass(frozen=True, eq=False)
class Formula:
    """A Triton formula, and what the launcher has to know about it. `kernel.py` has the function's contract.

    Create each one once, at import or behind a cache: launch configurations are cached by its identity.
    """

    #: The `@triton.jit` function. Name it `_<op>`, since the tests count its launches under that name.
    function: Any
    #: How each of its parameters is broadcast, for at most four. If one is a "reduced_scalar", all must be.
    kinds: ParamKinds = ()
    #: One entry for each level of reductions: "sum" if it calls `row_sum`, and "amax" if `row_max`.
    reductions: tuple[Literal["sum", "amax"], ...] = ()
    #: A named tuple of compile-time constants, which the function gets as OPTIONS.
    options: tuple[Any, ...] | None = None
    #: Set if level 0 is only Σ x, and level 1 corrects any error in it. A split 16-bit row then gets an
    #: estimate of that sum, which saves a reduction pass.
    estimates_mean: bool = False

    def __post_init__(self) -> None:
        if len(self.kinds) > 4 or not set(self.kinds) <= set(get_args(ParamKind)):
            raise ValueError(f"kinds is {self.kinds}, expected at most four of {get_args(ParamKind)}")
        if "reduced_scalar" in self.kinds and len(set(self.kinds)) > 1:  # the accumulators share one shape
            raise ValueError(f"kinds is {self.kinds}, expected 'reduced_scalar' for all parameters or none")
        if len(self.reductions) > 2 or not set(self.reductions) <= {"sum", "amax"}:
            raise ValueError(f"reductions is {self.reductions}, expected at most two of 'sum' and 'amax'")


class Fp8Outputs(NamedTuple):
    """Where the kernel also stores dx and y in FP8, each as its data and one scale for each row."""

    dx: Tensor | None = None
    dx_scales: Tensor | None = None
    y: Tensor | None = None
    y_scales: Tensor | None = None


NO_FP8 = Fp8Outputs()
_FOUR_NONES = (None,) * 4


class _Tiling(NamedTuple):
    rows: int  # of a tile
    block: int  # its columns
    stages: int  # of the persistent loop's software pipeline; with 0, a program takes one tile
    warps: int
    programs_per_processor: int = 1  # of a persistent kernel


def _tiling(
    width: int, levels: int, vectors: int, read_bytes: int, persistent: bool, backward: bool, nvidia: bool
) -> _Tiling:
    """The launch heuristic.

    `levels` counts the levels of reductions, and `vectors` the parameters that are not scalars, each of which
    holds a block's worth of registers. `read_bytes` is the sum of the inputs' element sizes.
    """
    widest_unsplit = 2048 if levels == 0 else 8192 if persistent else 32768
    block = power_of_two(width) if width <= widest_unsplit else min(widest_unsplit, 4096)
    if not persistent:
        rows = max(1, 2048 // block)
        return _Tiling(rows, block, 0, warps(rows * block, 16))
    # A second level of reductions doubles the barriers, which are cheaper when fewer warps share a row.
    tile = max(block, 4096 if levels == 1 else 2048)
    # Prefetching tiles hides the barriers' latency, and is worth a fifth of the bandwidth. The tiles are
    # buffered in shared memory, of which AMD has too little and many NVIDIA cards 99 KB. A split row whose
    # loads cannot be vectorised is not prefetched either: its addresses would spill.
    can_prefetch = nvidia and (width <= widest_unsplit or width % 4 == 0)
    buffers = (96 << 10) // (tile * read_bytes) if can_prefetch else 0
    per_thread, prefetched, programs = 16, 2, 16384 // tile
    if vectors > 2:  # their registers lower the occupancy
        prefetched, programs = (3, 1) if backward else (2, 3)
    elif backward:
        programs = 8192 // tile
        if levels and read_bytes <= 6:
            per_thread = 32
        elif levels == 1 and block >= 4096:
            per_thread = 8
    stages = 1 + min(prefetched, buffers) if buffers >= 2 else 1
    return _Tiling(tile // block, block, stages, warps(tile, per_thread), programs)


@dataclass(frozen=True, eq=False)
class _LaunchConfig:
    """All of a launch that does not depend on the number of rows. It hashes by identity, which is quick."""

    formula: Formula
    layout: ParamLayout
    tiling: _Tiling
    reduction_tiling: _Tiling  # of the reduction passes
    blocks: int  # into which a row is split
    most_programs: int  # for each block of each group
    run: int  # the kernel's RUN
    width: int | tl.constexpr
    constants: tuple[Any, ...]  # the kernel's arguments from FORMULA to RUN


@functools.lru_cache(1024)
def _launch_config(
    formula: Formula, layout: ParamLayout, width: int, read_bytes: int, backward: bool, device: torch.device
) -> _LaunchConfig:
    gpu, kinds, levels = hardware(device), formula.kinds, len(formula.reductions)
    # Forward is persistent too if each group has parameters of its own: loading them costs more than a tile.
    persistent = "per_group" in kinds or (backward and bool(kinds or levels))
    vectors = sum(kind not in SCALARS for kind in kinds)
    tiling = _tiling(width, levels, vectors, read_bytes, persistent, backward, gpu.nvidia)
    blocks, run = cdiv(width, tiling.block), math.gcd(layout.repeat, tiling.block)
    # A reduction pass is persistent only when indexing a parameter needs an integer division for every few
    # columns, which the loop amortises.
    reduction_tiling = tiling if run < min(layout.repeat, 16) else _Tiling(1, tiling.block, 0, 4)
    one_wave = max(1, gpu.processors * tiling.programs_per_processor // (blocks * layout.groups))
    return _LaunchConfig(
        formula,
        layout,
        tiling,
        reduction_tiling,
        blocks,
        most_programs=one_wave if persistent else 2**31,
        run=run,
        # A weight fixes the width, so the kernel may specialise on it. Any other width can change with the
        # data, as a softmax's over a sequence does, and must not cause a recompilation.
        width=tl.constexpr(width) if kinds[:1] == ("per_column",) else width,
        constants=(formula.function, formula.options, *(*kinds, "", "", "", "")[:4], layout.interleaved, run),
    )


def _launch(
    config: _LaunchConfig, tiling: _Tiling, programs: int, tensors: tuple[Tensor | None, ...],
    strides: tuple[int, int, int], eps: float, offset: float, n_rows: int,
) -> None:  # fmt: skip
    """One launch of `over_rows`. `tensors` are its arguments from `x` to `partial`."""
    groups, _, repeat = config.layout
    launch_cached(
        over_rows, (programs * config.blocks * groups,), tensors,
        *strides, groups, config.blocks, repeat, eps, offset, config.width, n_rows, programs,
        *config.constants, tiling.rows, tiling.block, tiling.stages,
        # The kernel specialises only on the integer type of `n_rows`, so a new length still hits the cache.
        key=(config, strides, n_rows < 2**31), num_warps=tiling.warps,
    )  # fmt: skip


def _reduce_split_rows(
    config: _LaunchConfig, programs: int, x: Tensor, other_inputs: tuple[Tensor | None, ...],
    parameters: Sequence[Tensor | None], strides: tuple[int, int, int], eps: float, offset: float,
    n_rows: int,
) -> list[Tensor | None]:  # fmt: skip
    """Runs a reduction pass for each level. Returns both levels' totals, each as (rows, SLOTS) or None."""
    formula, tiling, width = config.formula, config.reduction_tiling, x.shape[-1]
    totals: list[Tensor | None] = [None, None]
    for level, reduction in enumerate(formula.reductions):
        if level == 0 and formula.estimates_mean and x.itemsize == 2:
            # From the row's first columns. Their number is a power of two, so a constant row's mean is exact.
            start = x.view(-1, width)[:, : power_of_two(width // 128)]
            total = start.sum(1, keepdim=True, dtype=torch.float32)
            totals[0] = total.expand(-1, SLOTS.value) * (width / start.shape[1])
            continue
        by_block = x.new_empty((x.numel() // width, config.blocks, SLOTS.value), dtype=torch.float32)
        no_outputs = (None, None, None, *NO_FP8)
        tensors = (x, *other_inputs, *no_outputs, *parameters, *_FOUR_NONES, *totals, by_block)
        _launch(config, tiling, programs if tiling.stages else n_rows, tensors, strides, eps, offset, n_rows)
        totals[level] = getattr(by_block, reduction)(1)
    return totals


def _new_partial_gradients(
    config: _LaunchConfig, programs: int, x: Tensor, gradients: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """The kernel's `dp0` to `dp3`: an fp32 buffer of partial sums for each gradient that is needed."""
    partials: list[Tensor | None] = [None] * 4
    groups = config.layout.groups
    for i, gradient in enumerate(gradients):
        if gradient is not None:
            kind = config.formula.kinds[i]
            columns = config.blocks if kind in SCALARS else x.shape[-1] // config.run
            shape = (programs, groups * columns) if kind == "per_group" else (programs * groups, columns)
            partials[i] = x.new_empty(shape, dtype=torch.float32)
    return partials


def _sum_partial_gradients(
    kinds: ParamKinds, partials: Sequence[Tensor | None], gradients: Sequence[Tensor | None]
) -> None:
    if kinds[:2] == ("per_column", "per_column") and partials[0] is not None and partials[1] is not None:
        sum_partials(partials[0], gradients[0], partials[1], gradients[1])  # weight and bias in one launch
        kinds, partials, gradients = kinds[2:], partials[2:], gradients[2:]
    for kind, partial, gradient in zip(kinds, partials, gradients):
        if partial is None or gradient is None:
            continue
        if kind in SCALARS:
            partial = partial.view(-1, 1)
        if partial.shape[1] == gradient.numel():
            sum_partials(partial, gradient)
        else:  # several runs of columns share each value
            gradient.view(-1).copy_(partial.view(len(partial), gradient.numel(), -1).sum((0, 2)))


def run_formula(
    formula: Formula, layout: ParamLayout, eps: float, offset: float, x: Tensor,
    parameters: Sequence[Tensor | None], *,
    residual: Tensor | None = None, dy: Tensor | None = None, dsummed: Tensor | None = None,
    y: Tensor | None = None, summed: Tensor | None = None, dx: Tensor | None = None,
    gradients: Sequence[Tensor | None] = (), level0: Tensor | None = None, fp8: Fp8Outputs = NO_FP8,
) -> None:  # fmt: skip
    """Runs the formula over `x`, and fills the outputs that are given. With `dy` it is backward.

    Most ops need only `forward` and `backward` below. This one also offers the kernel's fusions:

    - `residual` is added to x first, and the sum stored in `summed`. In backward `dsummed` is added to dx.
    - `level0` holds the totals of that level's reductions, as (rows, SLOTS), if the caller already has them.
    - `fp8` needs rows that are not split.

    Outputs must be contiguous. `gradients` has an entry for each parameter: its output, or None.
    """
    width, addend = x.shape[-1], dsummed if residual is None else residual
    read_bytes = x.itemsize + (0 if dy is None else dy.itemsize) + (0 if addend is None else addend.itemsize)
    config = _launch_config(formula, layout, width, read_bytes, dy is not None, x.device)
    needs_passes = config.blocks > 1 and level0 is None and formula.reductions
    if needs_passes and residual is not None:  # add once, and not again in each pass
        x, addend, summed = torch.add(x, residual, out=summed), None, None

    x, x_stride = as_rows(x)
    dy, dy_stride = (None, 0) if dy is None else as_rows(dy)
    addend, addend_stride = (None, 0) if addend is None else as_rows(addend)
    others = (addend, None, None) if dy is None else (None, dy, addend)  # residual, dy and dsummed
    strides, n_rows = (x_stride, addend_stride, dy_stride), x.numel() // width // layout.groups
    programs = min(cdiv(n_rows, config.tiling.rows), config.most_programs)
    parameters = ([p if p is None else p.contiguous() for p in parameters] + [None] * 4)[:4]

    totals = [level0, None]
    if needs_passes:
        totals = _reduce_split_rows(config, programs, x, others, parameters, strides, eps, offset, n_rows)
    partials = _new_partial_gradients(config, programs, x, gradients) if gradients else _FOUR_NONES
    tensors = (x, *others, y, summed, dx, *fp8, *parameters, *partials, *totals, None)
    _launch(config, config.tiling, programs, tensors, strides, eps, offset, n_rows)
    if gradients:
        _sum_partial_gradients(formula.kinds, partials, gradients)


def forward(
    formula: Formula, x: Tensor, parameters: Sequence[Tensor | None], settings: RowSettings,
    layout: ParamLayout, y: Tensor,
) -> None:  # fmt: skip
    """Fills `y`. With `formula` bound by `functools.partial`, this is the `forward` of an op's kernel.py."""
    run_formula(formula, layout, settings.eps, settings.offset, x, parameters, y=y)


def backward(
    formula: Formula, x: Tensor, dy: Tensor, parameters: Sequence[Tensor | None], settings: RowSettings,
    layout: ParamLayout, dx: Tensor | None, gradients: Sequence[Tensor | None],
) -> None:  # fmt: skip
    """Fills `dx` and the parameters' `gradients`, except those that are None. It is bound as `forward` is."""
    eps, offset = settings.eps, settings.offset
    run_formula(formula, layout, eps, offset, x, parameters, dy=dy, dx=dx, gradients=gradients)
