"""Memory planning for a replay: small temporaries share one scratch buffer, which saves their allocations."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch

from .script import Script, Statement

#: The largest scratch buffer, and so the most by which it raises peak memory.
MAX_BYTES = 8 << 20
_ALIGNMENT = 512  # that of PyTorch's CUDA allocator


class Temporary(NamedTuple):
    """An allocation that only Triton kernels use, so that it needs an address but no tensor."""

    nbytes: int
    address: str  # the variable that holds its address. The first statement to use the temporary sets it.


def _place(temporaries: Mapping[str, Temporary], uses: Mapping[str, list[int]]) -> dict[str, int]:
    """First fit, smallest first: each temporary gets the lowest offset that is free during its lifetime.

    `uses` has the indices of the statements that use each one. Those that do not fit are left out.
    """
    offsets: dict[str, int] = {}
    for name in sorted(uses, key=lambda name: temporaries[name].nbytes):
        offset, nbytes = 0, temporaries[name].nbytes
        for other in sorted(offsets, key=offsets.__getitem__):
            lifetimes_overlap = uses[other][0] <= uses[name][-1] and uses[name][0] <= uses[other][-1]
            if lifetimes_overlap and offsets[other] < offset + nbytes:
                end = offsets[other] + temporaries[other].nbytes
                offset = max(offset, end + -end % _ALIGNMENT)
        if offset + nbytes <= MAX_BYTES:
            offsets[name] = offset
    return offsets


def with_scratch_buffer(script: Script, temporaries: Mapping[str, Temporary]) -> list[Statement]:
    """The script's statements, with the temporaries in one buffer. Their own allocations become dead code."""
    uses: dict[str, list[int]] = {}
    for index, statement in enumerate(script.statements):
        for name in statement.uses:
            if name in temporaries:
                uses.setdefault(name, []).append(index)
    offsets = _place(temporaries, uses)
    if len(offsets) < 2:
        return script.statements

    statements = [
        statement._replace(uses=["scratch" if name in offsets else name for name in statement.uses])
        for statement in script.statements
    ]
    for name, offset in offsets.items():
        code = f"{temporaries[name].address} = scratch_address + {script.constant(offset)}"
        statements[uses[name][0]] = Statement(code, ())
    nbytes = max(offset + temporaries[name].nbytes for name, offset in offsets.items())
    layout = script.constant(((nbytes,), (1,), torch.uint8))
    code = f"scratch = allocate(*{layout}); scratch_address = scratch.data_ptr()"
    statements.insert(min(uses[name][0] for name in offsets), Statement(code, (), ("scratch",)))
    return statements
