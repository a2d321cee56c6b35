"""Keeps autograd from saving some tensors for ops that are not ours, such as attention."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.torch_private import base_of, saving_can_be_hooked, saving_is_hooked, version_of

# A step with smaller tensors is bound by the host, which pays for the hooks and for the launches.
_LEAST_BYTES = 32 << 20


def recomputed(tensors: Sequence[Tensor], again: Callable[[Any], Sequence[Tensor]]) -> Any:
    """A context in which one of `tensors`, or a view of it, is saved as the way to compute them again.

    `again` gets the autograd node that made them. There is no context under the compiler, or where a
    checkpoint or an offloader has hooks of its own.
    """
    if (
        torch.compiler.is_compiling()
        or tensors[0].nbytes < _LEAST_BYTES
        or not tensors[0].requires_grad
        or saving_is_hooked()
        or not saving_can_be_hooked()
    ):
        return None
    node = tensors[0].grad_fn
    # Autograd keeps the hooks beside what it saves, so they may not hold the tensors.
    known = {id(t): (weakref.ref(t), version_of(t), i) for i, t in enumerate(tensors)}
    saved: set[int] = set()
    waiting: dict[int, Tensor] = {}  # computed for one of them, and due to be asked for next

    def pack(t: Tensor) -> Any:
        base = base_of(t)
        reference, version, i = known.get(id(base)) or (None, None, -1)
        if reference is None or reference() is not base or version_of(t) != version or t.dtype != base.dtype:
            return t.detach(), version_of(t)
        saved.add(i)
        return i, None if t is base else (t.shape, t.stride(), t.storage_offset())

    def unpack(packed: Any) -> Tensor:
        kept, facts = packed
        if type(kept) is int:
            if kept not in waiting:
                waiting.update((i, t) for i, t in enumerate(again(node)) if i in saved)
            return waiting.pop(kept) if facts is None else waiting.pop(kept).as_strided(*facts)
        if version_of(kept) != facts:  # autograd leaves this check to the hooks
            raise RuntimeError(
                f"A tensor of shape {tuple(kept.shape)} that attention needs for its gradient "
                "has been modified by an inplace operation"
            )
        return kept

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
