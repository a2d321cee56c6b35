"""Keeps autograd from saving some tensors for ops that are not ours, such as attention."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.torch_private import saving_is_hooked

# A step with smaller tensors is bound by the host, which pays for the hooks and for the launches.
_LEAST_BYTES = 8 << 20


def recomputed(tensors: Sequence[Tensor], again: Callable[[], Sequence[Tensor]]) -> Any:
    """A context in which one of `tensors`, or a view of it, is saved as the way to compute them `again`.

    It does nothing under the compiler, or where a checkpoint or an offloader has hooks of its own.
    """
    if (
        torch.compiler.is_compiling()
        or not tensors[0].requires_grad
        or tensors[0].nbytes < _LEAST_BYTES
        or saving_is_hooked()
        or not torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
    ):
        return contextlib.nullcontext()
    # Autograd keeps the hooks beside what it saves, so they may not hold the tensors.
    known = {id(t): (weakref.ref(t), t._version, i) for i, t in enumerate(tensors)}
    saved: set[int] = set()
    waiting: dict[int, Tensor] = {}  # computed for one of them, and due to be asked for next

    def pack(t: Tensor) -> Any:
        base = t if t._base is None else t._base
        reference, version, i = known.get(id(base)) or (None, None, -1)
        if reference is None or reference() is not base or t._version != version or t.dtype != base.dtype:
            return t.detach(), t._version
        saved.add(i)
        return i, None if t is base else (t.shape, t.stride(), t.storage_offset())

    def unpack(packed: Any) -> Tensor:
        kept, facts = packed
        if type(kept) is int:
            if kept not in waiting:
                waiting.update((i, t) for i, t in enumerate(again()) if i in saved)
            return waiting.pop(kept) if facts is None else waiting.pop(kept).as_strided(*facts)
        if kept._version != facts:  # autograd leaves this check to the hooks
            raise RuntimeError(
                f"A tensor of shape {tuple(kept.shape)} that attention needs for its gradient "
                "has been modified by an inplace operation"
            )
        return kept

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
