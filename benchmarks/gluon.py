"""x Wᵀ in Gluon with warp specialisation: the contender against which our plain Triton main loop is measured.

A producer warp loads by TMA into a ring buffer in shared memory. The consumer warps multiply: either all on
one tile (cooperative), or in two warp groups that take turns (ping-pong), so that one group's epilogue
overlaps the other's main loop.
"""

from __future__ import annotations

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

# Gluon is experimental: later releases have renamed these two.
_load = getattr(tma, "async_load", tma.async_copy_global_to_shared)
_store = getattr(tma, "async_store", tma.async_copy_shared_to_global)


# The first row and column of an output tile. Tiles are ordered in bands of 8 tile rows, for reuse in L2.
@gluon.jit
def _corner(index: gl.tensor, x: gl.tensor, w: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    m: gl.constexpr = x.block_type.shape[0]
    n: gl.constexpr = w.block_type.shape[0]
    band = 8 * gl.cdiv(w.shape[0], n)
    top = index // band * 8
    height = gl.minimum(gl.cdiv(x.shape[0], m) - top, 8)
    return (top + index % band % height) * m, index % band // height * n


# Each slot of the ring has two barriers: `full` when its loads have landed, `empty` when it has been read.
@gluon.jit
def _produce(x: gl.tensor, w: gl.tensor, ring: gl.tensor, tiles: gl.tensor) -> None:
    xs, ws, full, empty = ring
    stages: gl.constexpr = xs.shape[0]
    count = 0
    for index in range(gl.program_id(0), tiles, gl.num_programs(0)):
        row, col = _corner(index, x, w)
        for k in range(0, x.shape[1], 64):
            slot = count % stages
            mbarrier.wait(empty.index(slot), count // stages % 2 ^ 1)
            mbarrier.expect(full.index(slot), x.block_type.nbytes + w.block_type.nbytes)
            _load(x, [row, k], full.index(slot), xs.index(slot))
            _load(w, [col, k], full.index(slot), ws.index(slot))
            count += 1


# The main loop and epilogue of consumer GROUP out of GROUPS. `turns` lets one run its main loop at a time.
@gluon.jit
def _consume(
    x: gl.tensor, w: gl.tensor, y: gl.tensor, ring: gl.tensor, turns: gl.tensor, staging: gl.tensor,
    tiles: gl.tensor, GROUP: gl.constexpr, GROUPS: gl.constexpr,
) -> None:  # fmt: skip
    xs, ws, full, empty = ring
    stages: gl.constexpr = xs.shape[0]
    n: gl.constexpr = ws.shape[1]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, n, 16])
    steps, taken = gl.cdiv(x.shape[1], 64), 0
    total = gl.full((128, n), 0.0, gl.float32, layout)
    for index in range(gl.program_id(0) + GROUP * gl.num_programs(0), tiles, GROUPS * gl.num_programs(0)):
        if GROUPS == 2:
            mbarrier.wait(turns.index(GROUP), (taken + GROUP + 1) % 2)
        first = (taken * GROUPS + GROUP) * steps
        for count in range(first, first + steps):
            slot = count % stages
            mbarrier.wait(full.index(slot), count // stages % 2)
            a, b = xs.index(slot), ws.index(slot).permute((1, 0))
            running = hopper.warpgroup_mma(a, b, total, use_acc=count > first, is_async=True)
            total = hopper.warpgroup_mma_wait(1, (running,))
            mbarrier.arrive(empty.index((count + stages - 1) % stages), pred=count > first)
        if GROUPS == 2:
            mbarrier.arrive(turns.index(1 - GROUP))
        total = hopper.warpgroup_mma_wait(0, (total,))
        mbarrier.arrive(empty.index((first + steps - 1) % stages))
        row, col = _corner(index, x, w)
        pieces = gl.split(total.to(y.dtype).reshape((xs.shape[1], 2, n // 2)).permute((0, 2, 1)))
        for half in gl.static_range(2):
            tma.store_wait(0)
            staging.store(pieces[half])
            hopper.fence_async_shared()
            _store(y, [row, col + half * (n // 2)], staging)
        taken += 1
    tma.store_wait(0)


@gluon.jit
def _linear(
    x: gl.tensor, w: gl.tensor, y: gl.tensor, tiles: gl.tensor, STAGES: gl.constexpr, GROUPS: gl.constexpr
) -> None:
    xs = gl.allocate_shared_memory(x.dtype, [STAGES, x.block_type.shape[0], 64], x.layout)
    ws = gl.allocate_shared_memory(w.dtype, [STAGES, w.block_type.shape[0], 64], w.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    turns = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(STAGES):
        mbarrier.init(full.index(i), count=1)
        mbarrier.init(empty.index(i), count=1)
    for i in gl.static_range(2):
        mbarrier.init(turns.index(i), count=1)
    ring = xs, ws, full, empty
    one = gl.allocate_shared_memory(y.dtype, y.block_type.shape, y.layout)
    if GROUPS == 1:
        gl.warp_specialize(
            [(_consume, (x, w, y, ring, turns, one, tiles, 0, 1)), (_produce, (x, w, ring, tiles))], [1], [40]
        )
    else:
        two = gl.allocate_shared_memory(y.dtype, y.block_type.shape, y.layout)
        gl.warp_specialize(
            [
                (_consume, (x, w, y, ring, turns, one, tiles, 0, 2)),
                (_consume, (x, w, y, ring, turns, two, tiles, 1, 2)),
                (_produce, (x, w, ring, tiles)),
            ],
            [4, 1], [232, 40],
        )  # fmt: skip


def linear(x: Tensor, weight: Tensor, y: Tensor, in_turns: bool, processors: int) -> Tensor:
    """Writes x Wᵀ into `y` and returns it, in bf16 on Hopper. `in_turns` selects the ping-pong schedule."""
    n, stages, warps = (128, 6, 4) if in_turns else (256, 4, 8)
    descriptors = [
        TensorDescriptor.from_tensor(matrix, block, gl.NVMMASharedLayout.get_default_for(block, gl.bfloat16))
        for matrix, block in ((x, [128, 64]), (weight, [n, 64]), (y, [128, n // 2]))
    ]
    tiles = -(-len(x) // 128) * -(-len(weight) // n)
    _linear[(min(tiles, processors),)](
        *descriptors, tiles, stages, 1 + in_turns, num_warps=warps, maxnreg=168
    )
    return y
