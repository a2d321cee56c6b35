"""Bound launches: a function's launches are recorded once for a signature, and replayed from then on."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from .recorder import Recorder
from .tensors import Maybe
from .torch_private import (
    count_dispatch_modes,
    count_function_modes,
    dynamo_callback,
    global_settings,
    is_jit_tracing,
)

S = TypeVar("S", bound=Hashable)
T = TypeVar("T")

#: About as many replays pay for one recording. A shape is recorded at this call, or at its second if the one
#: before it had as many calls: the layers of a model then share each new number of tokens.
RECURRENCES = 12
_MOST_ENTRIES = 1024
_PLAIN = frozenset((Tensor, torch.nn.Parameter, type(None)))

#: Calls that were "replayed" or "recorded", and the reasons for which a recording was dropped.
outcomes: Counter[str] = Counter()


#: Returns None, and has done nothing, unless the tensors and the global settings are as they were recorded.
Replay = Callable[[Sequence[Maybe]], Any]


class _Shape:
    """The calls of one function with equal settings and the same shape of the first tensor."""

    def __init__(self, expected_calls: int) -> None:
        self.calls, self.expected_calls = 0, expected_calls
        self.replay: Replay | None = None  # the last one that was used


class _Signature:
    """Those of them that agree in all that a replay checks. Building this key is slow."""

    def __init__(self) -> None:
        self.calls, self.recorded = 0, False
        self.replay: Replay | None = None


_latest: OrderedDict[Any, _Shape] = OrderedDict()  # by function and settings
_shapes: OrderedDict[Any, _Shape] = OrderedDict()
_signatures: OrderedDict[Any, _Signature] = OrderedDict()


def is_observed() -> bool:
    """Whether a mode, a tracer or Dynamo has to see each op, which it would not in a replay."""
    return bool(count_dispatch_modes() or count_function_modes() or is_jit_tracing() or dynamo_callback())


def bound(function: Callable[[S, Any], Sequence[Maybe]], settings: S, tensors: Sequence[Maybe]) -> Any:
    """`function(settings, tensors)`, bit for bit, with less CPU overhead once like calls recur.

    `function` may allocate, take views, and call PyTorch's ops and ours. What it launches must depend only on
    `settings`, on the tensors' metadata and alignment, and on `global_settings`. A replay runs none of its
    Python, so it has no other side effect. `settings` are kept, and should hold no tensor or module. The
    first tensor should be one whose shape follows the number of tokens.
    """
    if is_compiling() or is_grad_enabled() or is_observed():
        return function(settings, tensors)
    latest = _latest.get((function, settings))
    if latest is not None and latest.replay is not None and (results := latest.replay(tensors)) is not None:
        latest.calls += 1
        outcomes["replayed"] += 1
        return results
    return _look_up(function, settings, tensors, latest)


def _put(cache: OrderedDict[Any, T], key: Any, value: T) -> T:
    cache[key] = value
    if len(cache) > _MOST_ENTRIES:
        cache.popitem(last=False)
    return value


def _look_up(function: Any, settings: Any, tensors: Sequence[Maybe], latest: _Shape | None) -> Any:
    first = next((t for t in tensors if t is not None), None)
    if first is None or not _PLAIN.issuperset(map(type, tensors)) or first.is_meta:
        return function(settings, tensors)
    key = (function, settings, first.shape)
    shape = _shapes.get(key) or _put(_shapes, key, _Shape(0 if latest is None else latest.calls))
    shape.calls += 1
    _put(_latest, (function, settings), shape)
    if shape.calls < RECURRENCES - 1 and shape.expected_calls < RECURRENCES:
        return function(settings, tensors)

    full_key = (function, settings, global_settings(first.device.type), _facts(tensors))
    signature = _signatures.get(full_key) or _put(_signatures, full_key, _Signature())
    signature.calls += 1
    if signature.replay is not None and (results := signature.replay(tensors)) is not None:
        shape.replay = signature.replay
        outcomes["replayed"] += 1
        return results
    if signature.recorded or signature.calls < min(2, RECURRENCES):
        return function(settings, tensors)
    with Recorder(tensors) as recorder:
        results = function(settings, tensors)
    shape.replay = signature.replay = recorder.replay_of(results)
    signature.recorded = True
    outcomes[recorder.refusal or "recorded"] += 1
    return results


def _facts(tensors: Sequence[Maybe]) -> tuple[Any, ...]:
    """All that a replay checks of them. A tensor that is given twice stands for its first position."""
    first: dict[int, int] = {}
    return tuple(
        [
            None
            if t is None
            else (
                first.setdefault(id(t), position), type(t), t.shape, t.stride(), t.dtype, t.get_device(),
                t.requires_grad, t.data_ptr() % 16,
            )
            for position, t in enumerate(tensors)
        ]
    )  # fmt: skip


def forget() -> None:
    """Drop every recording, as is needed after patching what a recorded function calls."""
    for cache in (_latest, _shapes, _signatures):
        cache.clear()
