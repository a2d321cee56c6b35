"""Launches the row kernel for a formula: the tiling, the passes over wide rows, and the partial sums."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ...core.kernels.launch import as_rows, cdiv, hardware, launch_often, power_of_two, warps
from ...core.kernels.tiles import sum_partials
from ...core.tensors import Maybe, dense
from .kernel import SLOTS, over_rows
from .reference import SCALARS, Kind, Kinds, ParamLayout, RowSettings

NO_FP8 = (None,) * 4


@dataclass(frozen=True, eq=False)
class Formula:
    """A Triton function of one tile, as `kernel.py` describes it, and what its launches depend on."""

    function: Any
    kinds: Kinds = ()  # of its parameters
    reductions: tuple[str, ...] = ()  # "sum" or "amax" for each level; a level may use the one before
    options: Any = None  # a named tuple of compile-time constants, which the function gets as OPTIONS
    estimates_mean: bool = False  # level 0 is Σ x, and level 1 corrects an error in it


class _Tiling(NamedTuple):
    rows: int
    block: int
    stages: int  # of the persistent loop's pipeline; with 0, a program takes one tile
    warps: int
    programs_per_processor: int = 1


def _tiling(
    width: int, levels: int, vectors: int, read_bytes: int, persistent: bool, backward: bool, nvidia: bool
) -> _Tiling:
    """`vectors` counts the parameters that take registers. `read_bytes` is one element of every input."""
    widest = 2048 if levels == 0 else 8192 if persistent else 32768
    block = power_of_two(width) if width <= widest else min(widest, 4096)
    if not persistent:
        rows = max(1, 2048 // block)
        return _Tiling(rows, block, 0, warps(rows * block, 16))
    # A second level of reductions doubles the barriers, which are cheaper when fewer warps share a row.
    tile = max(block, 4096 if levels == 1 else 2048)
    # Prefetching tiles hides the barriers, and is worth a fifth of the bandwidth.
    # The tiles are buffered in shared memory, of which AMD has too little and many NVIDIA cards 99 KB.
    # Split rows that cannot be loaded in vectors would spill their addresses.
    buffers = (96 << 10) // (tile * read_bytes) if nvidia and (width <= widest or width % 4 == 0) else 0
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


class _RowPlan(NamedTuple):
    tiling: _Tiling
    reduction_tiling: _Tiling  # of a pass that only reduces split rows
    blocks: int  # into which a row is split
    most_programs: int
    run: int  # neighbouring columns of a block that share each parameter's value
    width: Any
    constants: tuple[Any, ...]  # the kernel's arguments from FORMULA to RUN
    key: object  # stands for this plan among the remembered launches, and is quick to hash


@functools.lru_cache(1024)
def _plan(
    f: Formula, layout: ParamLayout, width: int, read_bytes: int, backward: bool, device: torch.device
) -> _RowPlan:
    machine = hardware(device)
    # Forward is persistent too where loading a group's parameters would cost a program more than one tile.
    persistent = "per_group" in f.kinds or (backward and bool(f.kinds or f.reductions))
    vectors = sum(kind not in SCALARS for kind in f.kinds)
    t = _tiling(width, len(f.reductions), vectors, read_bytes, persistent, backward, machine.nvidia)
    blocks, run = cdiv(width, t.block), math.gcd(layout.repeat, t.block)
    # A reduction pass is persistent only when indexing a parameter needs an integer division for every few
    # columns, which the loop amortises.
    reduction_tiling = t if run < min(layout.repeat, 16) else _Tiling(1, t.block, 0, 4)
    resident = max(1, machine.processors * t.programs_per_processor // (blocks * layout.groups))
    constants = (f.function, f.options, *(*f.kinds, "", "", "", "")[:4], layout.interleaved, run)
    # Only a weight fixes the width. One that changes with the data must not recompile.
    given_width = tl.constexpr(width) if f.kinds[:1] == ("per_column",) else width
    most_programs = resident if persistent else 2**31
    return _RowPlan(t, reduction_tiling, blocks, most_programs, run, given_width, constants, object())


def _sum_partial_gradients(partial: Tensor, out: Tensor, kind: Kind) -> None:
    if kind in SCALARS:
        partial = partial.view(-1, 1)
    if partial.shape[1] == out.numel():
        sum_partials(partial, out)
    else:
        out.view(-1).copy_(partial.view(len(partial), out.numel(), -1).sum((0, 2)))


def run(
    f: Formula, layout: ParamLayout, eps: float, offset: float, x: Tensor, parameters: Sequence[Maybe], *,
    residual: Maybe = None, dy: Maybe = None, dsummed: Maybe = None,
    y: Maybe = None, summed: Maybe = None, dx: Maybe = None, gradients: Sequence[Maybe] = (),
    level0: Maybe = None, fp8: Sequence[Maybe] = NO_FP8,
) -> None:  # fmt: skip
    """Fills the outputs that are given. With `dy` it is backward.

    `level0` holds the results of that level's reductions, as (rows, SLOTS), if the caller has them.
    `fp8` receives the data and the scales of dx, and then of y. It takes rows that are not split.
    """
    width, other = x.shape[-1], dsummed if residual is None else residual
    read_bytes = x.itemsize + (0 if dy is None else dy.itemsize) + (0 if other is None else other.itemsize)
    p = _plan(f, layout, width, read_bytes, dy is not None, x.device)
    all_rows, groups = x.numel() // width, layout.groups
    n_rows, passes = all_rows // groups, f.reductions if p.blocks > 1 and level0 is None else ()
    if residual is not None and passes:
        x, other, summed = torch.add(x, residual, out=summed), None, None
    x, x_stride = as_rows(x)
    dy, dy_stride = (None, 0) if dy is None else as_rows(dy)
    other, other_stride = (None, 0) if other is None else as_rows(other)
    inputs = (x, other, None, None) if dy is None else (x, None, dy, other)
    programs, strides = min(cdiv(n_rows, p.tiling.rows), p.most_programs), (x_stride, other_stride, dy_stride)
    four = (*map(dense, parameters), None, None, None, None)[:4]
    levels = [level0, None]

    def launch(
        t: _Tiling,
        programs: int,
        outputs: Sequence[Maybe],
        partial_gradients: Sequence[Maybe],
        partial: Maybe,
    ) -> None:
        launch_often(
            over_rows, (programs * p.blocks * groups,),
            (*inputs, *outputs, *four, *partial_gradients, *levels, partial),
            *strides, groups, p.blocks, layout.repeat, eps, offset, p.width, n_rows, programs,
            *p.constants, t.rows, t.block, t.stages, key=(p.key, strides, n_rows), num_warps=t.warps,
        )  # fmt: skip

    for level, reduction in enumerate(passes):
        if level == 0 and f.estimates_mean and x.itemsize == 2:  # from the row's start, which spares a pass
            start = x.view(-1, width)[:, : power_of_two(width // 128)]  # so a constant row stays exact
            total = start.sum(1, keepdim=True, dtype=torch.float32)
            levels[0] = total.expand(-1, SLOTS.value) * (width / start.shape[1])
            continue
        t, by_block = p.reduction_tiling, x.new_empty((all_rows, p.blocks, SLOTS.value), dtype=torch.float32)
        launch(t, programs if t.stages else n_rows, (None,) * 7, (None,) * 4, by_block)
        levels[level] = getattr(by_block, reduction)(1)
    partials: list[Any] = [None] * 4
    for i, gradient in enumerate(gradients):
        if gradient is not None:
            columns = p.blocks if f.kinds[i] in SCALARS else width // p.run
            shape = (
                (programs, groups * columns) if f.kinds[i] == "per_group" else (programs * groups, columns)
            )
            partials[i] = x.new_empty(shape, dtype=torch.float32)
    launch(p.tiling, programs, (y, summed, dx, *fp8), partials, None)
    for partial, gradient, kind in zip(partials, gradients, f.kinds):
        if gradient is not None:
            _sum_partial_gradients(partial, gradient, kind)


def forward(
    f: Formula, x: Tensor, parameters: Sequence[Maybe], s: RowSettings, layout: ParamLayout, y: Tensor
) -> None:
    run(f, layout, s.eps, s.offset, x, parameters, y=y)


def backward(
    f: Formula, x: Tensor, dy: Tensor, parameters: Sequence[Maybe], s: RowSettings, layout: ParamLayout,
    dx: Maybe, gradients: Sequence[Maybe],
) -> None:  # fmt: skip
    run(f, layout, s.eps, s.offset, x, parameters, dy=dy, dx=dx, gradients=gradients)
