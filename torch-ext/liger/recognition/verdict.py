"""Caches verdicts. A verdict is a module's recipe, or the reason that it has none, together with a guard.

There are two levels. Each module keeps its own verdicts, which are valid while their guards hold. Behind
those, a global cache shares a result among all modules whose code and settings are equal.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import nn

from ..core import activity
from ..core.modules import has_foreign_forward, has_hooks
from ..core.torch_private import has_global_hooks, is_module_call_patched
from .guards import Guard

_VERDICTS = "_liger_verdicts"
#: A module that has changed this often probably changes in every step. Probing it again each time would cost
#: more than our op gains, so it is left alone for good.
_MAX_CHANGES = 64
_MAX_SHARED = 1024
WRITES_OUTSIDE = "it writes to something outside itself"

#: Takes a module or a function, and its guard. Returns a recipe, or a string that says why there is none.
Recognise = Callable[[Any, Guard], Any]


class _Verdict(NamedTuple):
    state: dict[str, Any]  # the module's `__dict__`: a shallow copy of the module has another
    guard: Guard
    found: Any  # the recipe, or why there is none
    changes: int  # how often the module has had to be probed


class _Verdicts(dict[Recognise, _Verdict]):
    """A module's verdicts, by recogniser."""

    def __reduce__(self) -> tuple[object, ...]:
        """A guard refers to one particular module, so a copy or a pickle starts without verdicts."""
        return dict, ()


#: Results by guard key. A model's layers are alike, so most modules hit this cache and are never probed.
_shared: dict[Hashable, Any] = {}


def _run_recogniser(root: object, guard: Guard, recognise: Recognise) -> Any:
    """Probe `root`. If its code has written to anything guarded, undo that and refuse the module."""
    if guard.why_unguardable is not None:
        return guard.why_unguardable
    found = recognise(root, guard)
    if guard.holds():
        return found
    guard.restore()
    return WRITES_OUTSIDE


def memoised(key: Hashable, find: Callable[[], Any]) -> Any:
    """`find()`, cached globally. `key` must cover everything that the result depends on."""
    if key not in _shared:
        if len(_shared) >= _MAX_SHARED:
            _shared.clear()
        _shared[key] = find()
    return _shared[key]


def shared_verdict(root: object, guard: Guard, recognise: Recognise) -> Any:
    """`recognise(root, guard)`, cached by the guard's key. The result must not refer to `root`."""
    return memoised((recognise, guard.key), lambda: _run_recogniser(root, guard, recognise))


def forget_shared() -> None:
    """Empty the global cache, so that each `apply` probes afresh."""
    _shared.clear()


def _current_verdict(
    module: nn.Module, recognise: Recognise, make_guard: Callable[[Any], Guard], share: bool
) -> _Verdict:
    """The module's stored verdict if its guard holds, and otherwise a new one."""
    state = vars(module)
    verdicts = state.get(_VERDICTS, {})
    last = verdicts.get(recognise)
    if last is not None and last.state is state and (last.changes > _MAX_CHANGES or last.guard.holds()):
        return last
    guard, changes = make_guard(module), 0 if last is None else last.changes
    changes += not share or (recognise, guard.key) not in _shared
    if changes > _MAX_CHANGES:
        found = "its code or its settings keep changing"
        warnings.warn(f"liger leaves {type(module).__name__} as it is: {found}", stacklevel=2)
    else:
        found = (
            shared_verdict(module, guard, recognise) if share else _run_recogniser(module, guard, recognise)
        )
    verdict = _Verdict(state, guard, found, changes)
    state[_VERDICTS] = _Verdicts({**verdicts, recognise: verdict})
    return verdict


def verdict(module: nn.Module, recognise: Recognise, make_guard: Callable[[Any], Guard] = Guard) -> Any:
    """The module's recipe, or why it has none.

    Our op does not call the children that the guard follows, so a hook on one of them is such a reason.
    """
    current = _current_verdict(module, recognise, make_guard, True)
    for child in current.guard.followed:
        if has_hooks(child) or has_global_hooks() or is_module_call_patched():
            return f"its {type(child).__name__} has a hook"
        if "forward" in vars(child) and has_foreign_forward(child):
            return f"the forward of its {type(child).__name__} has been replaced"
    return current.found


def unshared_verdict(module: nn.Module, recognise: Recognise, make_guard: Callable[[Any], Guard]) -> Any:
    """Like `verdict`, for a result that refers to this module's own objects. Hooks are not checked."""
    return _current_verdict(module, recognise, make_guard, False).found


def resolve_recipe(
    module: nn.Module, recipe_of: Callable[[Any], Any], op_of: Callable[[Any, Any], str]
) -> Any:
    """`recipe_of(module)` for a call that is about to run, recorded for `liger.report`.

    A layer that was bound by the Hub's loader has not been through `apply`, so the user has seen no report.
    It warns if its first verdict is a refusal.
    """
    is_first = not vars(module).get(_VERDICTS)
    found = recipe_of(module)
    reason = found if isinstance(found, str) else None
    if is_first and reason is not None:
        warnings.warn(f"liger leaves {type(module).__name__} as it is: {reason}", stacklevel=1)
    activity.record(module, op_of(module, found), reason)
    return found


def valid_guards_of(module: nn.Module) -> list[Guard]:
    """The guards of the module's verdicts that hold now. A stale verdict is one that nobody has asked for."""
    return [v.guard for v in vars(module).get(_VERDICTS, {}).values() if v.guard.holds()]
