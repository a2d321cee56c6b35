"""Row scaling in Triton. `reference.py` defines it."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ...core.kernels.launch import as_rows, cdiv, hardware, launch_cached, power_of_two
from ...core.kernels.tiles import indices, load_tile


@triton.jit(do_not_specialize=["n_rows", "factor_stride"], do_not_specialize_on_alignment=["factor"])
def _scale_rows(
    x: tl.tensor,
    factor: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    factor_stride: tl.tensor,
    n_rows: tl.tensor,
    SKIP_IF_ONE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """out[row] = x[row] * factor[row], and exactly 0 where the factor is 0.

    Reads x once and writes out once. The kernel is persistent, so that with SKIP_IF_ONE and a factor of 1
    only a few programs are launched, and they exit without touching x.
    """
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    tiles = tl.cdiv(n_rows, ROWS) * blocks
    if SKIP_IF_ONE:
        tiles = tl.where(tl.load(factor) == 1, 0, tiles)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        rows = indices(tl.cast(tile // blocks, tl.int64), ROWS)
        cols = tile % blocks * BLOCK + tl.arange(0, BLOCK)
        mask = (rows < n_rows)[:, None] & (cols < WIDTH)[None, :]
        f = tl.load(factor + rows * factor_stride, rows < n_rows).to(tl.float32)[:, None]
        scaled = tl.where(f == 0, 0.0, load_tile(x, x_stride, rows, cols, mask) * f)
        tl.store(out + rows[:, None] * WIDTH + cols[None, :], scaled, mask)


def scale_rows(x: Tensor, factor: Tensor, out: Tensor) -> None:
    """`factor` is a 0-d tensor or has one entry for each row. `out` is contiguous, and may be `x`.

    Scaling in place by a 0-d factor of 1, the usual upstream gradient of a loss, moves no data.
    """
    scalar = factor.dim() == 0
    skip_if_one = scalar and out is x
    width = x.shape[-1]
    n_rows = x.numel() // width
    x, stride = as_rows(x)
    block = min(power_of_two(width), 4096)
    rows = 4096 // block
    programs = min(cdiv(n_rows, rows) * cdiv(width, block), 16 * hardware(x.device).processors)
    launch_cached(
        _scale_rows, (programs,),
        (x, factor, out), stride, 0 if scalar else factor.stride(0), n_rows,
        skip_if_one, width, rows, block, num_warps=4,
    )  # fmt: skip
