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

#: About as many replays pay for one recording. A signature is recorded at this call, or at its second if the
#: one before it had as many: the layers of a model then share each new number of tokens.
RECURRENCES = 8
_MOST_SIGNATURES = 1024
_PLAIN = frozenset((Tensor, torch.nn.Parameter, type(None)))

#: Calls that were "replayed" or "recorded", and the reasons for which a recording was dropped.
outcomes: Counter[str] = Counter()


class _Signature:
    """What is known of one function's calls with equal settings and like tensors."""

    def __init__(self, expected_calls: int) -> None:
        self.calls, self.expected_calls = 0, expected_calls
        self.recorded = False
        #: Returns None, and has done nothing, unless the tensors and the global settings are as recorded.
        self.replay: Callable[[Sequence[Maybe]], Any] | None = None


_signatures: OrderedDict[Any, _Signature] = OrderedDict()
#: By function and settings, the signature of the last call. Its replay is tried before any key is built.
_latest: dict[Any, _Signature] = {}


def bound(function: Callable[[S, Any], Sequence[Maybe]], settings: S, tensors: Sequence[Maybe]) -> Any:
    """`function(settings, tensors)`, bit for bit, with less CPU overhead once like calls recur.

    `function` may allocate, take views, and call PyTorch's ops and ours. What it launches must depend only on
    `settings`, on the tensors' metadata and alignment, and on `global_settings`. A replay runs none of its
    Python, so it has no other side effect. `settings` are kept, and should hold no tensor or module.
    """
    if is_compiling() or is_grad_enabled():
        return function(settings, tensors)
    if count_dispatch_modes() or count_function_modes() or is_jit_tracing() or dynamo_callback():
        return function(settings, tensors)
    latest = _latest.get((function, settings))
    if latest is not None and latest.replay is not None and (results := latest.replay(tensors)) is not None:
        latest.calls += 1
        outcomes["replayed"] += 1
        return results
    return _look_up(function, settings, tensors, latest)


def _look_up(function: Any, settings: Any, tensors: Sequence[Maybe], latest: _Signature | None) -> Any:
    present = [t for t in tensors if t is not None]
    if not present or not _PLAIN.issuperset(map(type, tensors)) or present[0].is_meta:
        return function(settings, tensors)
    key = (function, settings, global_settings(present[0].device.type), _facts(tensors))
    signature = _signatures.get(key)
    if signature is None:
        # A call that is alone of its kind, such as the first layer's, says nothing about the others.
        expected = 0 if latest is None else latest.calls if latest.calls > 1 else latest.expected_calls
        signature = _signatures[key] = _Signature(expected)
        if len(_signatures) > _MOST_SIGNATURES:
            _signatures.popitem(last=False)
    if len(_latest) >= _MOST_SIGNATURES:
        _latest.clear()
    _latest[function, settings] = signature
    signature.calls += 1

    if signature.replay is not None and (results := signature.replay(tensors)) is not None:
        outcomes["replayed"] += 1
        return results
    due = min(2, RECURRENCES) if signature.expected_calls >= RECURRENCES else RECURRENCES
    if signature.recorded or signature.calls < due:
        return function(settings, tensors)
    with Recorder(tensors) as recorder:
        results = function(settings, tensors)
    signature.replay, signature.recorded = recorder.replay_of(results), True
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
    _signatures.clear()
    _latest.clear()
