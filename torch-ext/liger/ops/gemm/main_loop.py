"""The main loop that this folder's GEMM kernels share: persistent, software-pipelined, and in plain Triton.

Each program runs a single flat loop over the steps of all its tiles, not a loop over k inside a loop over
tiles. Triton can then pipeline across tiles: the first loads of the next tile are in flight while the
epilogue of the current one runs.

`main_loop` states the contract of an epilogue. Here is a whole file for this folder, which computes
out = relu(a @ w.T + bias) in 16 bits on Hopper:

    from typing import NamedTuple

    import triton
    import triton.language as tl

    from ...core.kernels.launch import cdiv
    from .epilogues import split_columns
    from .launch import descriptor, launch_tiles, output_descriptor, weights_descriptor
    from .loaders import RowsAndWeights, load_rows_and_weights
    from .main_loop import main_loop
    from .schedule import HOPPER, TileSchedule, k_steps, program_steps

    @triton.jit
    def _relu_and_store(args, tile, acc, T: tl.constexpr, C: tl.constexpr):
        out, bias = args  # a descriptor and a pointer
        pieces = split_columns(acc, T.epilogue_n)
        for i in tl.static_range(len(pieces)):
            first = tile.col + i * T.epilogue_n
            cols = first + tl.arange(0, T.epilogue_n)
            u = pieces[i] + tl.load(bias + cols, cols < out.shape[1], other=0.0).to(tl.float32)[None, :]
            out.store([tile.row, first], tl.maximum(u, 0.0).to(out.dtype))

    @triton.jit
    def _relu_gemm(a, weights, out, bias, T: tl.constexpr, C: tl.constexpr):  # descriptors come first
        s = TileSchedule(tl.cdiv(out.shape[0], T.m), tl.cdiv(out.shape[1], T.n), k_steps(a, T))
        operands = RowsAndWeights(a, weights, None, None)
        main_loop(s, program_steps(s), load_rows_and_weights, operands, _relu_and_store, (out, bias), T, C)

    class Constants(NamedTuple):
        transposed: bool = True  # `load_rows_and_weights` reads it: w is (n, k), as in `nn.Linear`

    def relu_gemm(a, w, bias, out):
        t = HOPPER
        inputs = descriptor(a, t.m, t.k), weights_descriptor(w.T[None], t, transposed=True)
        descriptors = (*inputs, output_descriptor(out, t.m, t.epilogue_n))
        tiles = cdiv(len(a), t.m) * cdiv(len(w), t.n)
        launch_tiles(_relu_gemm, out, tiles, t, Constants(), descriptors, (bias.contiguous(),))
"""

from __future__ import annotations

import triton
import triton.language as tl

from .schedule import OutputTile, TileSchedule, tile_at


@triton.jit
def _accumulate(acc: tl.tensor, a: tl.tensor, b: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """acc + a @ b."""
    if T.precision == "ieee":
        # Each block's product is summed on its own and then added, or a long fp32 reduction would collect
        # more rounding error than cuBLAS's. Triton would fold a plain `+` back into the dot.
        acc = tl.fma(tl.dot(a, b, input_precision=T.precision), 1.0, acc)
    else:
        acc = tl.dot(a, b, acc, input_precision=T.precision)
    return acc


@triton.jit
def main_loop(
    schedule: TileSchedule, steps: tl.tensor,
    LOAD: tl.constexpr, load_args: tl.tuple,
    EPILOGUE: tl.constexpr, epilogue_args: tl.tuple,
    T: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """Computes this program's output tiles, and calls EPILOGUE on each.

    `steps` is `program_steps(schedule)`, or `program_steps_of_ragged_sums`. T is the `GemmTiling`, and C a
    named tuple of the kernel's own compile-time constants, or None. LOAD and EPILOGUE are `@triton.jit`
    functions. The loop passes `load_args`, `epilogue_args` and C through without looking at them; the first
    two are usually named tuples that the kernel builds, in which None switches a feature off.

    `LOAD(load_args, tile, k, T, C)` returns the (T.m, T.k) block of A and the (T.k, T.n) block of B at offset
    `k` of the reduction. Beyond the reduction's end, their product must be zero.

    `EPILOGUE(epilogue_args, tile, acc, T, C)` is called once for each finished tile. It returns nothing, and
    does all the storing. This module's docstring has an example.

    What an epilogue can rely on, and has to mind:

    - `acc` is (T.m, T.n), fp32 and in registers. `acc[0, 0]` is the output element (`tile.row`, `tile.col`).
      Under split-K it is only one part of the sum, so the epilogue has to be linear.
    - Tiles overhang the output's edges. A descriptor clips stores and reads zeros there; pointer accesses
      need masks, and int64 offsets.
    - An output's rows must start on 16-byte boundaries, which `output_descriptor` checks. For other widths,
      write to `aligned(out)` and copy the result back, as `ragged_kernel.py` does.
    - Each descriptor that it loads or stores is staged in shared memory, next to the pipeline's buffers. So
      take `acc` in pieces from `split_columns`, and if that still does not fit, lower `epilogue_n` or
      `stages`. `tests/support/offline.py` prints shared memory and spills without a GPU.
    - Tiles finish in no particular order and on different programs. To reduce over a row, store one partial
      result for each tile and sum them in a second kernel, as `logits_kernel.py` does.
    - Loop with `tl.static_range` only: Triton pipelines innermost loops, which this one has to remain.
    """
    index, steps_left = tl.program_id(0) - tl.num_programs(0), 0
    row, col, part, owner, k = 0, 0, 0, 0, 0
    acc = tl.full((T.m, T.n), 0.0, tl.float32)
    for _ in range(steps):
        if steps_left == 0:
            index += tl.num_programs(0)
            row, col, part, owner, k, steps_left = tile_at(schedule, index, T)
        a, b = LOAD(load_args, OutputTile(row, col, part, owner), k, T, C)
        acc = _accumulate(acc, a, b, T)
        # Tested before the decrement, so that the pipeliner can move the decrement ahead with the loads.
        if steps_left == 1:
            EPILOGUE(epilogue_args, OutputTile(row, col, part, owner), acc, T, C)
            acc = tl.zeros_like(acc)
        k += T.k
        steps_left -= 1
