"""A cache of the FP8 casts of weights that do not change, so that no pass has to cast them again.

A stale copy would give wrong results silently. So each use checks the weight's version counter, and the
copy-on-write mark of `watch_for_writes`, which also shows a write through `weight.data`.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...core.autograd import needs_grad
from ...core.torch_private import is_unwritten, outside_checkpoints, version_if_known, watch_for_writes
from ...ops.fp8 import op as fp8
from ...ops.fp8.reference import Fp8Matrix


class WeightCopies(NamedTuple):
    """The stacked weights of a group of projections, in FP8. Each field takes one byte for a parameter."""

    stacked: Fp8Matrix  # for forward
    transposed: Fp8Matrix  # for dx


#: For each storage, a token that is replaced whenever the storage may have been written. The mark alone is
#: not enough: several caches can share a weight, and the first to see a write renews the mark for all.
_write_tokens: weakref.WeakKeyDictionary[torch.UntypedStorage, object] = weakref.WeakKeyDictionary()


def _write_token(weight: Tensor) -> object:
    storage = weight.untyped_storage()
    if not is_unwritten(weight) or storage not in _write_tokens:
        _write_tokens[storage] = object()
        watch_for_writes(weight)
    return _write_tokens[storage]


def can_be_copied(weight: Tensor) -> bool:
    """Whether writes to the weight can be detected: it has a storage to itself, which accepts the mark."""
    if weight.untyped_storage().nbytes() != weight.nbytes:
        return False
    _write_token(weight)
    return is_unwritten(weight)


def _fingerprint(weight: Tensor) -> Hashable:
    """A value that stays equal for as long as a copy of the weight is valid."""
    return _write_token(weight), version_if_known(weight), weight.shape, weight.stride(), weight.dtype


class _GradientProxies(torch.autograd.Function):
    """For each weight, a tensor of its shape with one element of memory, which passes its gradient on."""

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple([weight.new_empty_strided(weight.shape, (0, 0)) for weight in weights])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return gradients


def gradient_proxies(weights: Sequence[Tensor]) -> list[Tensor | None]:
    """What a segment gets in place of weights that have copies: a proxy if one is trained, and else None.

    It must not get the weights. A bound launch takes the data pointer of every input, and that would remove
    the copy-on-write mark.
    """
    trained = [weight for weight in weights if needs_grad(weight)]
    proxies = iter(_GradientProxies.apply(*trained) if trained else ())
    return [next(proxies) if needs_grad(weight) else None for weight in weights]


def _as_parameters(scaled: Sequence[Tensor]) -> Fp8Matrix:
    """Activation offloaders leave a saved tensor on the device if it is an `nn.Parameter`."""
    return Fp8Matrix(*(nn.Parameter(tensor, requires_grad=False) for tensor in scaled))


class _CachedCopies(NamedTuple):
    fingerprints: list[Hashable]
    storages: list[weakref.ref[torch.UntypedStorage]]  # held for their callbacks, which drop this entry
    copies: WeightCopies
    trained: bool


class CopyCache:
    """One layer's FP8 copies. An entry is valid until one of its weights is written, and is freed with it."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _CachedCopies] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> CopyCache:
        return CopyCache()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def find(self, key: Hashable, weights: Sequence[Tensor]) -> WeightCopies | None:
        """The copies under `key`, if they are still those of `weights`. Stale ones are dropped."""
        entry = self._entries.get(key)
        if entry is not None and entry.fingerprints == [_fingerprint(weight) for weight in weights]:
            return entry.copies
        self.drop(key)
        return None

    def make(self, key: Hashable, weights: Sequence[Tensor]) -> WeightCopies:
        """Casts the weights, and caches the result under `key`."""
        fingerprints, (first, *others) = [_fingerprint(weight) for weight in weights], weights
        with torch.no_grad(), outside_checkpoints():
            stacked = _as_parameters(fp8.stack(first, others, True))
            transposed = _as_parameters(fp8.transposed_stack(first, others, stacked.scales.amax()))
        for weight in weights:  # the casts only read it, but taking its data pointer has removed the mark
            watch_for_writes(weight)
        weak_self = weakref.ref(self)

        def on_weight_freed(_: object) -> None:
            if (cache := weak_self()) is not None:
                cache.drop(key)

        self._entries[key] = _CachedCopies(
            fingerprints,
            [weakref.ref(weight.untyped_storage(), on_weight_freed) for weight in weights],
            WeightCopies(stacked, transposed),
            any(weight.requires_grad for weight in weights),
        )
        return self._entries[key].copies

    def drop(self, key: Hashable) -> None:
        self._entries.pop(key, None)

    def drop_trained(self) -> None:
        """Drops the copies of trainable weights, which an optimizer's step is about to change."""
        self._entries = {key: entry for key, entry in self._entries.items() if not entry.trained}
