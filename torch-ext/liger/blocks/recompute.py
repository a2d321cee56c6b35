"""Saved-tensor hooks that make other code, such as attention, recompute tensors instead of saving them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.torch_private import allows_saved_tensors_hooks, base_of, has_saved_tensors_hooks, version_of

# With smaller tensors a step is bound by CPU overhead, to which the hooks and the launches would add.
_MIN_BYTES = 32 << 20


class _ToRecompute(NamedTuple):
    """What is saved in place of one of the tensors, or of a view of it."""

    position: int
    view: tuple[torch.Size, tuple[int, ...], Any] | None  # the arguments of `as_strided`


def recomputing_hooks(
    tensors: Sequence[Tensor], recompute: Callable[[Any], Sequence[Tensor]]
) -> torch.autograd.graph.saved_tensors_hooks | None:
    """Hooks under which autograd does not keep `tensors` or their views. Other tensors are saved as usual.

    In backward, `recompute` gets the autograd node that made the tensors, and returns them again. The result
    is None for small tensors, under `torch.compile`, and where a checkpoint or an offloader has hooks.
    """
    if (
        torch.compiler.is_compiling()
        or tensors[0].nbytes < _MIN_BYTES
        or not tensors[0].requires_grad
        or has_saved_tensors_hooks()
        or not allows_saved_tensors_hooks()
    ):
        return None
    node = tensors[0].grad_fn
    # Autograd keeps the hooks alive with what it saves, so they may hold only weak references to the tensors.
    by_id = {id(t): (weakref.ref(t), version_of(t), i) for i, t in enumerate(tensors)}
    dropped: set[int] = set()  # the positions of those that autograd has tried to save
    ready: dict[int, Tensor] = {}  # recomputed along with another one, and not yet asked for

    def pack(t: Tensor) -> _ToRecompute | tuple[Tensor, int]:
        base = base_of(t)
        reference, version, i = by_id.get(id(base)) or (None, None, -1)
        if reference is None or reference() is not base or version_of(t) != version or t.dtype != base.dtype:
            return t.detach(), version_of(t)
        dropped.add(i)
        return _ToRecompute(i, None if t is base else (t.shape, t.stride(), t.storage_offset()))

    def unpack(packed: _ToRecompute | tuple[Tensor, int]) -> Tensor:
        if isinstance(packed, _ToRecompute):
            position, view = packed
            if position not in ready:
                ready.update((i, t) for i, t in enumerate(recompute(node)) if i in dropped)
            return ready.pop(position) if view is None else ready.pop(position).as_strided(*view)
        tensor, version = packed
        if version_of(tensor) != version:  # autograd leaves this check to the hooks
            raise RuntimeError(
                f"A tensor of shape {tuple(tensor.shape)} that attention needs for its gradient "
                "has been modified by an inplace operation"
            )
        return tensor

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
