"""FP8 copies of weights that do not change, so that no pass has to cast them."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...core.autograd import needs_grad
from ...core.tensors import Maybe
from ...core.torch_private import is_unwritten, outside_checkpoints, version_if_known, watch_for_writes
from ...ops.fp8 import op as fp8
from ...ops.fp8.reference import Scaled


class Copies(NamedTuple):
    """Of the weights of one input's projections. Each takes a byte for a parameter."""

    stacked: Scaled
    transposed: Scaled


#: For each storage, an object that is replaced whenever it may have been written. Several stores can share a
#: weight, and the first to see a write renews the mark that the others would have looked for.
_states: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()


def _state(weight: Tensor) -> object:
    storage = weight.untyped_storage()
    if not is_unwritten(weight) or storage not in _states:
        _states[storage] = object()
        watch_for_writes(weight)
    return _states[storage]


def can_be_copied(weight: Tensor) -> bool:
    """Whether a write to its storage can be noticed, and is a write to this weight."""
    if weight.untyped_storage().nbytes() != weight.nbytes:
        return False
    _state(weight)
    return is_unwritten(weight)


def _stamp(weight: Tensor) -> tuple[Any, ...]:
    return _state(weight), version_if_known(weight), weight.shape, weight.stride(), weight.dtype


class _StandIns(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        return tuple([weight.new_empty_strided(weight.shape, (0, 0)) for weight in weights])

    @staticmethod
    def backward(ctx: Any, *gradients: Maybe) -> Any:
        return gradients


def stand_ins(weights: Sequence[Tensor]) -> list[Maybe]:
    """What takes the place of weights with copies: None, or an empty tensor that passes its gradient on.

    A launch takes the address of every tensor that it is given, which would count as a write.
    """
    trained = [weight for weight in weights if needs_grad(weight)]
    made = iter(_StandIns.apply(*trained) if trained else ())
    return [next(made) if needs_grad(weight) else None for weight in weights]


def _as_parameters(scaled: Any) -> Scaled:
    """Which those who offload saved activations leave on the device."""
    return Scaled(*(nn.Parameter(tensor, requires_grad=False) for tensor in scaled))


class _Entry(NamedTuple):
    stamps: list[Any]
    storages: list[weakref.ref[Any]]  # whose callbacks drop the entry
    copies: Copies
    trained: bool


class Store:
    """A layer's copies. Each serves until its weights are written, and is freed with their memory."""

    def __init__(self) -> None:
        self._entries: dict[Any, _Entry] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Store:
        return Store()

    def __contains__(self, key: Any) -> bool:
        return key in self._entries

    def find(self, key: Any, weights: Sequence[Tensor]) -> Copies | None:
        """Outdated copies are dropped."""
        entry = self._entries.get(key)
        if entry is not None and entry.stamps == [_stamp(weight) for weight in weights]:
            return entry.copies
        self.drop(key)
        return None

    def make(self, key: Any, weights: Sequence[Tensor]) -> Copies:
        stamps, (first, *others) = [_stamp(weight) for weight in weights], weights
        with torch.no_grad(), outside_checkpoints():
            stacked = _as_parameters(fp8.stack(first, others, True))
            transposed = _as_parameters(fp8.transposed_stack(first, others, stacked.scales.amax()))
        for weight in weights:  # the casts took its address, but only to read
            watch_for_writes(weight)
        store = weakref.ref(self)

        def freed(_: Any) -> None:
            if (alive := store()) is not None:
                alive.drop(key)

        self._entries[key] = _Entry(
            stamps,
            [weakref.ref(weight.untyped_storage(), freed) for weight in weights],
            Copies(stacked, transposed),
            any(weight.requires_grad for weight in weights),
        )
        return self._entries[key].copies

    def drop(self, key: Any) -> None:
        self._entries.pop(key, None)

    def drop_trained(self) -> None:
        self._entries = {key: entry for key, entry in self._entries.items() if not entry.trained}
