"""Keeps what was recognised on the module, for as long as what it was found from is unchanged."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import nn

from ..core import activity
from ..core.modules import foreign_forward, has_hooks
from ..core.torch_private import has_global_hooks, is_module_call_patched
from .guards import Guard

_VERDICTS = "_liger_verdicts"
#: A module that needs recognising this often changes with each step, which would cost more than our op gains.
_MOST_CHANGES = 64
_MOST_SHARED = 1024

Recognise = Callable[[Any, Guard], Any]


class _Verdict(NamedTuple):
    state: dict[str, Any]  # the module's `__dict__`, which tells it from its shallow copies
    guard: Guard
    found: Any
    changes: int


class _Verdicts(dict[Recognise, _Verdict]):
    def __reduce__(self) -> Any:
        """A guard refers to one module, so a copy or a pickle starts without any."""
        return dict, ()


#: A model's layers are alike, so most modules are answered from here.
_shared: dict[Hashable, Any] = {}


def _recognised(root: Any, guard: Guard, recognise: Recognise) -> Any:
    if guard.unseen is not None:
        return guard.unseen
    found = recognise(root, guard)
    if guard.holds():
        return found
    guard.restore()
    return "it writes to something outside itself"


def remembered(key: Hashable, find: Callable[[], Any]) -> Any:
    """`find()`, or what that gave for an equal key, which has to hold all that the result is made from."""
    if key not in _shared:
        if len(_shared) >= _MOST_SHARED:
            _shared.clear()
        _shared[key] = find()
    return _shared[key]


def shared(root: Any, guard: Guard, recognise: Recognise) -> Any:
    """`recognise(root, guard)`, or its result for the same code and settings, which is all constants."""
    return remembered((recognise, guard.key), lambda: _recognised(root, guard, recognise))


def forget_shared() -> None:
    _shared.clear()


def _current(
    module: nn.Module, recognise: Recognise, collect: Callable[[Any], Guard], shares: bool
) -> _Verdict:
    state = vars(module)
    verdicts = state.get(_VERDICTS, {})
    last = verdicts.get(recognise)
    if last is not None and last.state is state and (last.changes > _MOST_CHANGES or last.guard.holds()):
        return last
    guard, changes = collect(module), 0 if last is None else last.changes
    changes += not shares or (recognise, guard.key) not in _shared
    if changes > _MOST_CHANGES:
        found = "its code or its settings keep changing"
        warnings.warn(f"liger leaves {type(module).__name__} as it is: {found}", stacklevel=2)
    else:
        found = shared(module, guard, recognise) if shares else _recognised(module, guard, recognise)
    verdict = _Verdict(state, guard, found, changes)
    state[_VERDICTS] = _Verdicts({**verdicts, recognise: verdict})
    return verdict


def verdict(module: nn.Module, recognise: Recognise, collect: Callable[[Any], Guard] = Guard) -> Any:
    """The module's recipe, or why it has none. Our op skips the children that `collect` follows."""
    current = _current(module, recognise, collect, True)
    for child in current.guard.followed:
        if has_hooks(child) or has_global_hooks() or is_module_call_patched():
            return f"its {type(child).__name__} has a hook"
        if "forward" in vars(child) and foreign_forward(child):
            return f"the forward of its {type(child).__name__} has been replaced"
    return current.found


def own_verdict(module: nn.Module, recognise: Recognise, collect: Callable[[Any], Guard]) -> Any:
    """`verdict`, for a result that refers to the model's own objects and so cannot be shared."""
    return _current(module, recognise, collect, False).found


def confirm(module: nn.Module, recipe_of: Callable[[Any], Any]) -> Any:
    """`recipe_of(module)`. A layer from the loader has had no report, so it warns of a first refusal."""
    first = not vars(module).get(_VERDICTS)
    found = recipe_of(module)
    if first and isinstance(found, str):
        warnings.warn(f"liger leaves {type(module).__name__} as it is: {found}", stacklevel=2)
    return found


def noted(module: nn.Module, recipe_of: Callable[[Any], Any], op_of: Callable[[Any, Any], str]) -> Any:
    """`confirm` for a call that is about to run, noted for the report."""
    found = confirm(module, recipe_of)
    activity.record(module, op_of(module, found), found if isinstance(found, str) else None)
    return found


def guards_of(module: nn.Module) -> list[Guard]:
    """Those of its verdicts that hold now. The others' were not asked for."""
    return [v.guard for v in vars(module).get(_VERDICTS, {}).values() if v.guard.holds()]
