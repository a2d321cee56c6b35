"""Gives a script's small temporaries one allocation, in which kernels find them by their offsets."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch

from .script import Script, Step

#: The most by which the shared allocation raises the peak of memory.
MOST_BYTES = 8 << 20
_ALIGNMENT = 512  # that of PyTorch's CUDA allocator


class Temporary(NamedTuple):
    """An allocation that only kernels use. The first step to use it sets the variable `address`."""

    nbytes: int
    address: str


def _offsets(temporaries: Mapping[str, Temporary], uses: Mapping[str, list[int]]) -> dict[str, int]:
    """Smallest first, each gets the lowest offset that is free from its first use to its last, if it fits."""
    offsets: dict[str, int] = {}
    for name in sorted(uses, key=lambda name: temporaries[name].nbytes):
        offset, nbytes = 0, temporaries[name].nbytes
        for other in sorted(offsets, key=offsets.__getitem__):
            meets = uses[other][0] <= uses[name][-1] and uses[name][0] <= uses[other][-1]
            if meets and offsets[other] < offset + nbytes:
                end = offsets[other] + temporaries[other].nbytes
                offset = max(offset, end + -end % _ALIGNMENT)
        if offset + nbytes <= MOST_BYTES:
            offsets[name] = offset
    return offsets


def sharing_scratch(script: Script, temporaries: Mapping[str, Temporary]) -> list[Step]:
    """The script's steps, rewritten. The allocations that are replaced remain as dead steps."""
    uses: dict[str, list[int]] = {}
    for index, step in enumerate(script.steps):
        for name in step.uses:
            if name in temporaries:
                uses.setdefault(name, []).append(index)
    offsets = _offsets(temporaries, uses)
    if len(offsets) < 2:
        return script.steps

    steps = [
        step._replace(uses=["scratch" if name in offsets else name for name in step.uses])
        for step in script.steps
    ]
    for name, offset in offsets.items():
        steps[uses[name][0]] = Step(
            f"{temporaries[name].address} = scratch_address + {script.constant(offset)}", ()
        )
    nbytes = max(offset + temporaries[name].nbytes for name, offset in offsets.items())
    layout = script.constant(((nbytes,), (1,), torch.uint8))
    allocation = Step(
        f"scratch = allocate(*{layout}); scratch_address = scratch.data_ptr()", (), ("scratch",)
    )
    steps.insert(min(uses[name][0] for name in offsets), allocation)
    return steps
