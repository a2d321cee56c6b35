"""Proves that a router's scores are zero for all but the top k experts of each token.

The router is still called, so how it ranks the experts does not matter. The proof follows its operations: it
starts at a constant tensor, into which the router scatters at the indices of a `topk`, and goes on through
the functions that keep the other entries constant.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core.torch_private import children_of
from . import probe
from .guards import Guard, shape_of
from .op_monitor import CAST_OPS, NotRecognised, Operation, OpMonitor, flat_items
from .sandbox import Snapshot, autocast
from .verdict import verdict

_TOKENS = 131  # a prime, so that it is unlikely to equal one of the router's own sizes
_NOT_SPARSE = "its scores may be other than zero for any number of experts"


class RouterRecipe(NamedTuple):
    results: int | None  # the length of the tuple that it returns; None if it returns the scores alone
    position: int  # of the scores in that tuple
    experts: int  # their number
    top_k: int  # at most this many scores of a token are not zero


class _TopKIndices(NamedTuple):
    """The indices from a `topk` along the rows, with k = `width`."""

    width: int


class _Sparse(NamedTuple):
    """A matrix in each of whose rows at most `others` entries differ from `fill`."""

    fill: float
    others: int


def _argument(operation: Operation, position: int, name: str) -> Any:
    return operation.args[position] if position < len(operation.args) else operation.kwargs.get(name)


class _SparsityMonitor(OpMonitor):
    """Attaches a `_Sparse` or a `_TopKIndices` to each tensor of which that is known."""

    def _fact_about(self, value: object) -> _Sparse | _TopKIndices | None:
        return self.value_of(value) if isinstance(value, Tensor) else None

    def _fact_about_result(self, operation: Operation) -> _Sparse | None:
        """What is known of the operation's result, from what is known of its operands."""
        name, first = operation.name, self._fact_about(_argument(operation, 0, "input"))
        if name in ("full_like", "zeros_like"):
            fill = 0 if name == "zeros_like" else _argument(operation, 1, "fill_value")
            return _Sparse(fill, 0) if type(fill) in (int, float) and fill in (0, -math.inf) else None
        if not isinstance(first, _Sparse):
            return None
        along_rows = _argument(operation, 1, "dim")
        along_rows = type(along_rows) is int and along_rows in (1, -1)
        if name == "scatter" and along_rows:
            index = self._fact_about(_argument(operation, 2, "index"))
            return (
                _Sparse(first.fill, first.others + index.width) if isinstance(index, _TopKIndices) else None
            )
        if first.fill == -math.inf and (
            name == "sigmoid" or (name == "softmax" and along_rows and first.others)
        ):
            return _Sparse(0, first.others)
        return first if name in CAST_OPS else None

    def handle(self, operation: Operation) -> Any:
        derived = self._fact_about_result(operation)
        if operation.in_place and (operation.name != "scatter" or derived is None):
            raise NotRecognised(f"it changes a tensor in place ({operation.name})")
        result = operation.run()
        if not all(isinstance(item, Tensor) for item in flat_items(result)):  # the code could branch on it
            raise NotRecognised(f"it reads or writes single values ({operation.name})")
        if operation.name == "topk" and _argument(operation, 2, "dim") in (None, 1, -1):
            self.track(result[1], _TopKIndices(result[1].shape[-1]))
        elif derived is not None and result.dim() == 2 and result.is_floating_point():
            self.track(result, derived)
        return result


def _run(module: nn.Module, trial: probe.Trial, dtype: torch.dtype, use_autocast: bool) -> RouterRecipe | str:
    weights = {name: trial.noise(*shape_of(t)).to(dtype) for name, t in module.named_parameters()}
    sandboxed = trial.with_weights(trial.sandbox_copy(module), **weights)
    x = trial.noise(_TOKENS, weights["weight"].shape[-1]).to(dtype)
    with autocast(trial.half if use_autocast else None), torch.set_grad_enabled(trial.training):
        snapshot, monitor = Snapshot(sandboxed), _SparsityMonitor((_TOKENS,), trial.device)
        with monitor:
            result = sandboxed(x)
    snapshot.check()
    trial.asked_device |= monitor.asked_device
    results = result if type(result) is tuple else (result,)
    for position, scores in enumerate(results if all(isinstance(t, Tensor) for t in results) else ()):
        known = monitor.value_of(scores)
        if isinstance(known, _Sparse) and known.fill == 0 and 0 < known.others <= scores.shape[1]:
            return RouterRecipe(
                len(results) if results is result else None, position, scores.shape[1], known.others
            )
    return _NOT_SPARSE


def _probe(module: nn.Module, trial: probe.Trial) -> RouterRecipe | str:
    settings = (torch.float32, False), (trial.half, False), (torch.float32, True)
    first, *others = (_run(module, trial, *setting) for setting in settings)
    return first if all(other == first for other in others) else "what it computes depends on the dtype"


def is_candidate(module: nn.Module) -> bool:
    return not children_of(module) and isinstance(getattr(module, "weight", None), Tensor)


def recognise(module: nn.Module, _: Guard | None = None) -> RouterRecipe | str:
    if list(module.buffers()) or probe.input_count(module) != 1:
        return "it holds a buffer, or takes more than one input"
    return probe.run_trials(functools.partial(_probe, module), ())


def recipe_of(module: nn.Module) -> RouterRecipe | str:
    return verdict(module, recognise)
