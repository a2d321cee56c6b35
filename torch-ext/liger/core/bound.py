"""Bound launches: record what a function launches once, then replay that without running its Python.

It is like a CUDA graph on the host side. A replay still allocates and launches, so it needs no static memory,
but it skips all checks, heuristics and dispatch. This module decides when to record and caches the replays,
and `replay/` makes them.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from .recorder import LaunchRecorder, Replay
from .torch_private import (
    count_dispatch_modes,
    count_function_modes,
    dynamo_callback,
    global_settings,
    is_jit_tracing,
)

S = TypeVar("S", bound=Hashable)
T = TypeVar("T")

#: A recording costs about as much CPU time as this many replays save, so a shape is recorded at this call.
#: If the previous shape had this many calls, a new one is recorded at its second call already: the layers of
#: a model then share each new number of tokens.
RECORD_AT_CALL = 12
_MAX_CACHE_ENTRIES = 1024
_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter, type(None)))

#: Counts the calls that were "replayed" or "recorded", and the reasons why a recording was dropped.
outcomes: Counter[str] = Counter()


class _ShapeEntry:
    """The calls of one function with equal settings and the same shape of the first tensor: a cheap key."""

    def __init__(self, previous_shape_calls: int) -> None:
        self.calls, self.previous_shape_calls = 0, previous_shape_calls
        self.replay: Replay | None = None  # the one that was used last


class _SignatureEntry:
    """The calls that agree in everything that a replay's guards check. That key is slow to build."""

    def __init__(self) -> None:
        self.calls, self.recorded = 0, False
        self.replay: Replay | None = None  # stays None if the recording was dropped


# Three caches, from the fastest lookup to the most exact. A replay checks its own guards, so the first may
# simply guess that a call is like the previous one.
_latest: OrderedDict[Hashable, _ShapeEntry] = OrderedDict()  # by function and settings
_shapes: OrderedDict[Hashable, _ShapeEntry] = OrderedDict()
_signatures: OrderedDict[Hashable, _SignatureEntry] = OrderedDict()


def is_observed() -> bool:
    """Whether a mode, a tracer or Dynamo has to see each op. A replay would hide the ops from it."""
    return bool(count_dispatch_modes() or count_function_modes() or is_jit_tracing() or dynamo_callback())


def bound(
    function: Callable[[S, Any], Sequence[Tensor | None]], settings: S, tensors: Sequence[Tensor | None]
) -> Any:
    """Returns `function(settings, tensors)` bit for bit, with less CPU overhead once such calls recur.

    `function` may allocate, take views, and call PyTorch's ops and ours. What it launches must depend only on
    `settings`, on the tensors' metadata and alignment, and on `global_settings`. It must have no Python side
    effects, because a replay runs none of its code. `settings` become a cache key, and should hold no tensor
    or module. The first tensor should be one whose shape follows the number of tokens.
    """
    if is_compiling() or is_grad_enabled() or is_observed():
        return function(settings, tensors)
    latest = _latest.get((function, settings))
    if latest is not None and latest.replay is not None and (results := latest.replay(tensors)) is not None:
        latest.calls += 1
        outcomes["replayed"] += 1
        return results
    return _slow_path(function, settings, tensors, latest)


def _insert(cache: OrderedDict[Hashable, T], key: Hashable, value: T) -> T:
    """Adds an entry, and evicts the oldest one if the cache is full."""
    cache[key] = value
    if len(cache) > _MAX_CACHE_ENTRIES:
        cache.popitem(last=False)
    return value


def _slow_path(
    function: Callable[[Any, Any], Any],
    settings: Hashable,
    tensors: Sequence[Tensor | None],
    latest: _ShapeEntry | None,
) -> Any:
    """The latest replay did not fit. Finds another one, records one, or just calls the function."""
    first = next((t for t in tensors if t is not None), None)
    if first is None or not _PLAIN_TYPES.issuperset(map(type, tensors)) or first.is_meta:
        return function(settings, tensors)
    key = (function, settings, first.shape)
    shape = _shapes.get(key) or _insert(_shapes, key, _ShapeEntry(0 if latest is None else latest.calls))
    shape.calls += 1
    _insert(_latest, (function, settings), shape)
    # One call early, because a signature has to be seen twice before it is recorded.
    if shape.calls < RECORD_AT_CALL - 1 and shape.previous_shape_calls < RECORD_AT_CALL:
        return function(settings, tensors)

    full_key = (function, settings, global_settings(first.device.type), _guarded_metadata(tensors))
    signature = _signatures.get(full_key) or _insert(_signatures, full_key, _SignatureEntry())
    signature.calls += 1
    if signature.replay is not None and (results := signature.replay(tensors)) is not None:
        shape.replay = signature.replay
        outcomes["replayed"] += 1
        return results
    if signature.recorded or signature.calls < min(2, RECORD_AT_CALL):
        return function(settings, tensors)
    with LaunchRecorder(tensors) as recorder:
        results = function(settings, tensors)
    shape.replay = signature.replay = recorder.compile(results)
    signature.recorded = True
    outcomes[recorder.failure or "recorded"] += 1
    return results


def _guarded_metadata(tensors: Sequence[Tensor | None]) -> tuple[Hashable, ...]:
    """A key of all that a replay's guards check about the tensors, including which are the same object."""
    first_position: dict[int, int] = {}
    return tuple(
        [
            None
            if t is None
            else (
                first_position.setdefault(id(t), position), type(t), t.shape, t.stride(), t.dtype,
                t.get_device(), t.requires_grad, t.is_neg(), t.data_ptr() % 16,
            )
            for position, t in enumerate(tensors)
        ]
    )  # fmt: skip


def forget() -> None:
    """Drops every recording. Call it after monkeypatching anything that a recorded function calls."""
    for cache in (_latest, _shapes, _signatures):
        cache.clear()
