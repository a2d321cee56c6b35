"""Routes the fused head of TRL's trainers to our ops. Those trainers never call a model's loss function.

They reach the head through two `autograd.Function`s, each by a global name in one module. We monkeypatch
those two names, for the whole process, with proxies that call `trl_heads.py`. Everything around them stays
TRL's own, the objectives and the metrics included.
"""

from __future__ import annotations

import importlib
import inspect
import sys
import warnings
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn

from ..core import activity
from . import trl_heads
from .trl_private import DIVERGENCE, LOG_PROBS, PatchPoint

_TESTED_VERSION = "1.20"

#: The models that TRL has asked for their heads since its last call of a fused head. The call itself brings
#: only tensors, so this is how it is known whose they are. `head/trl_reporting.py` adds to the set.
awaiting_call: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def record(model: nn.Module, op: str, reason: str | None) -> None:
    """Record for `liger.report` what ran for `model`, as a training step only if the model is training.

    TRL fetches a teacher's head with gradients enabled, which would otherwise count as training.
    """
    with torch.set_grad_enabled(model.training):
        activity.record(model, op, reason)


def _record_awaited(reason: str | None) -> None:
    """Record the outcome of this call for the models in `awaiting_call`, and empty that set."""
    while not torch.compiler.is_compiling() and awaiting_call:
        record(awaiting_call.pop(), "fused_linear_cross_entropy", reason)


class _Routing:
    """Which trainers' calls go to our head. The proxies are installed for as long as there are any."""

    all_trainers = False  # set by `apply_to_trl`
    trainers: ClassVar[weakref.WeakSet[Any]] = weakref.WeakSet()  # those that `apply` was given


#: The attribute that marks the models of a trainer that `apply` was given.
UNDER_TRAINER = "_liger_under_trainer"


class _FunctionProxy:
    """Takes the place of one of TRL's `autograd.Function`s, of which TRL uses only `apply`."""

    def __init__(self, ours: Callable[..., Any], stock: Any) -> None:
        self.ours, self.stock = ours, stock

    def apply(self, *args: Any) -> Any:
        if not (_Routing.all_trainers or torch.compiler.is_compiling() or awaiting_call):
            return self.stock.apply(*args)
        try:
            result = self.ours(*args)
        except trl_heads.UnsupportedCall as reason:
            _record_awaited(f"TRL's own head ran, because of {reason}")
            warnings.warn(f"liger leaves this call to TRL's own head, because of {reason}", stacklevel=2)
        else:
            _record_awaited(None)
            return result
        return self.stock.apply(*args)


_REPLACEMENTS: dict[PatchPoint, Callable[..., Any]] = {
    LOG_PROBS: trl_heads.log_probs,
    DIVERGENCE: trl_heads.divergence,
}


def is_ours(patch_point: PatchPoint, model: nn.Module) -> bool:
    """Whether TRL's call for this model will reach our head."""
    installed = isinstance(
        getattr(sys.modules.get(patch_point.module), patch_point.name, None), _FunctionProxy
    )
    return installed and (_Routing.all_trainers or UNDER_TRAINER in vars(model))


def _stock_function(patch_point: PatchPoint) -> Any:
    """TRL's own `autograd.Function`. Raises a `RuntimeError` if it is missing or takes other arguments."""
    import trl

    module, name = patch_point.module, patch_point.name
    try:
        found = getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        found = None
    found = getattr(found, "stock", found)
    expected = ["ctx", *inspect.signature(_REPLACEMENTS[patch_point]).parameters]
    if found is None or list(inspect.signature(found.forward).parameters) != expected:
        raise RuntimeError(
            f"TRL {trl.__version__} has no {module}.{name} with the arguments that liger serves; "
            f"install TRL {_TESTED_VERSION}, or leave out apply_to_trl() to train on TRL's own head"
        )
    return found


def _install() -> None:
    """Replace both functions, or neither if one of them cannot be."""
    proxies = {
        patch_point: _FunctionProxy(ours, _stock_function(patch_point))
        for patch_point, ours in _REPLACEMENTS.items()
    }
    for patch_point, proxy in proxies.items():
        setattr(importlib.import_module(patch_point.module), patch_point.name, proxy)


def _remove_if_unused() -> None:
    for patch_point in () if _Routing.all_trainers or _Routing.trainers else _REPLACEMENTS:
        setattr(importlib.import_module(patch_point.module), patch_point.name, _stock_function(patch_point))


def attach(trainer: Any) -> None:
    """Like `apply_to_trl`, but only for the models that are marked with `UNDER_TRAINER`."""
    _install()
    _Routing.trainers.add(trainer)


def detach(trainer: Any) -> None:
    """Undo `attach`."""
    if trainer in _Routing.trainers:
        _Routing.trainers.remove(trainer)
        _remove_if_unused()


def apply_to_trl() -> None:
    """Make all TRL trainers in this process use our fused head, whether they exist yet or not.

    This changes only the head: call `apply` for the rest of a model. A call that our head does not support
    falls back to TRL's, with a warning. If the installed TRL has no fused head that ours can replace, this
    raises a `RuntimeError` and changes nothing.
    """
    _install()
    _Routing.all_trainers = True


def revert_trl() -> None:
    """Undo `apply_to_trl`. A trainer that `apply` was given keeps our head."""
    _Routing.all_trainers = False
    _remove_if_unused()
