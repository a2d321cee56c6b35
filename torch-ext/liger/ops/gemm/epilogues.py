"""What the epilogues share. `main_loop` documents how to write one."""

from __future__ import annotations

import triton
import triton.language as tl

from .schedule import OutputTile


@triton.jit
def split_columns(acc: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The accumulator in pieces of WIDTH columns, from left to right. No value leaves its register."""
    if acc.shape[1] <= WIDTH:
        pieces = (acc,)
    else:
        halves = tl.reshape(acc, (acc.shape[0], 2, acc.shape[1] // 2))
        left, right = tl.split(tl.permute(halves, (0, 2, 1)))
        pieces = split_columns(left, WIDTH) + split_columns(right, WIDTH)
    return pieces


@triton.jit
def store_tile(out: tl.tensor, tile: OutputTile, acc: tl.tensor, T: tl.constexpr, C: tl.constexpr) -> None:
    """The plain epilogue: out = acc, or out += acc.

    `out` is the descriptor of a matrix, or of a stack of matrices that `tile.part` indexes. If the kernel has
    constants, `C.add` says how to add: "tma" by a TMA reduction in L2, which does not wait for the old
    values; "load" by loading them; None overwrites them.
    """
    ADD: tl.constexpr = None if C is None else C.add
    pieces = split_columns(acc, T.epilogue_n)
    for i in tl.static_range(len(pieces)):
        piece, col = pieces[i], tile.col + i * T.epilogue_n
        if len(out.block_shape) == 3:
            piece, offsets = piece.reshape(out.block_shape), [tile.part, tile.row, col]
        else:
            offsets = [tile.row, col]
        if ADD == "tma":
            out.atomic_add(offsets, piece.to(out.dtype))
        else:
            if ADD == "load":
                piece += out.load(offsets).to(tl.float32)
            out.store(offsets, piece.to(out.dtype))
