"""Keeps autograd from saving some tensors for ops that are not ours, such as attention."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from .linear import is_plain, saving_is_hooked

# A step with smaller tensors is bound by the host, which pays for the hooks and for the launches.
_LEAST_BYTES = 8 << 20


def recomputed(tensors: Sequence[Tensor], ways: Sequence[Callable[[], Tensor]]) -> Any:
    """A context in which a view of one of `tensors` is saved as the way to compute it again.

    It does nothing under the compiler, or where a checkpoint or an offloader has hooks of its own.
    """
    if (
        torch.compiler.is_compiling()
        or not tensors[0].requires_grad
        or tensors[0].nbytes < _LEAST_BYTES
        or saving_is_hooked()
    ):
        return contextlib.nullcontext()
    # Autograd keeps the hooks beside what it saves, so they may hold neither a tensor nor its memory.
    known = [StorageWeakRef(t.untyped_storage()) for t in tensors]
    versions = [t._version for t in tensors]

    def pack(t: Tensor) -> Any:
        storage = t.untyped_storage()._cdata if is_plain(t) and t.layout == torch.strided else None
        for reference, version, way in zip(known, versions, ways):
            if reference.cdata == storage and t._version == version:
                return way, (t.dtype, t.shape, t.stride(), t.storage_offset())
        return t.detach(), t._version

    def unpack(packed: Any) -> Tensor:
        kept, facts = packed
        if not isinstance(kept, Tensor):
            again = kept()
            return again.new_empty(0, dtype=facts[0]).set_(again.untyped_storage(), facts[3], *facts[1:3])
        if kept._version != facts:  # autograd leaves this check to the hooks
            raise RuntimeError(
                f"A tensor of shape {tuple(kept.shape)} that attention needs for its gradient "
                "has been modified by an inplace operation"
            )
        return kept

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
