"""How up to three adapters, such as those of q, k and v, share one launch.

Every kernel has three *slots* of arguments. Unused slots repeat the first adapter and get no programs, so
groups of one, two and three adapters share the same compiled kernel.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import triton
import triton.language as tl
from torch import Tensor

from .reference import Contraction, Expansion, padded

_Job = TypeVar("_Job", Contraction, Expansion)
_Value = TypeVar("_Value")

SLOTS = 3


class LowRankTiling(NamedTuple):
    """A tile of a wide matrix, and the launch parameters."""

    rows: int
    columns: int
    warps: int
    stages: int = 1
    #: For a persistent kernel, the programs resident on each SM.
    programs_per_processor: int = 1


def _batch_key(job: Contraction | Expansion, is_b: bool) -> Hashable:
    """What a launch's jobs must share: which tensors exist, their dtypes, the padded rank and the dropout."""
    dtypes = [field.dtype if isinstance(field, Tensor) else field is None for field in job]
    return *dtypes, padded(job.weight.shape[is_b]), job.mask and job.mask.threshold


def batches(jobs: Sequence[_Job], is_b: bool) -> Iterator[list[_Job]]:
    """The jobs in batches that can share a launch."""
    alike: dict[Hashable, list[_Job]] = {}
    for job in jobs:
        alike.setdefault(_batch_key(job, is_b), []).append(job)
    for same in alike.values():
        for start in range(0, len(same), SLOTS):
            yield same[start : start + SLOTS]


def fill_slots(values: Sequence[_Value]) -> tuple[_Value, ...]:
    """A value for each slot: unused slots repeat the first."""
    return (*values, *[values[0]] * (SLOTS - len(values)))


@triton.jit
def pick(slot: tl.tensor, values: tl.tuple) -> tl.tensor:
    """values[slot], for a slot that is known only at run time."""
    return tl.where(slot == 0, values[0], tl.where(slot == 1, values[1], values[2]))


@triton.jit
def first_blocks(widths: tl.tuple, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The slots' column blocks are numbered consecutively. Returns the first block of slots 1 and 2."""
    second = (widths[0] + COLUMNS - 1) // COLUMNS
    return second, second + (widths[1] + COLUMNS - 1) // COLUMNS


@triton.jit
def locate_block(block: tl.tensor, widths: tl.tuple, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A block's slot, and that slot's first block."""
    second, third = first_blocks(widths, COLUMNS)
    slot = (block >= second).to(tl.int32) + (block >= third).to(tl.int32)
    return slot, pick(slot, (0, second, third))


@triton.jit
def weight_offsets(
    cols: tl.tensor, ranks: tl.tensor, width: tl.tensor, rank: tl.tensor, IS_B: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Offsets into B, which is (width, rank), or into A, which is (rank, width), and their bounds mask."""
    return cols * rank + ranks if IS_B else ranks * width + cols, (cols < width) & (ranks < rank)
