"""Spares a trainer's step its walks over the model's modules.

Each step sets every module to training mode, and lists the parameters to count, clip and clear them. With
adapters a small model has thousands of modules, and the device waits for a quarter of the step. So while a
trainer runs, a walk's result is reused for as long as none of the dictionaries that it read has changed.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..core.dictionaries import Versions
from ..core.torch_private import children_of, parameters_of
from . import swaps

_WALK = "_liger_walk"
_TRAINING = operator.attrgetter("training")


class _Walk:
    """What a module had below it. It starts out stale."""

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []
        self.parameters: list[tuple[str, nn.Parameter]] = []
        self.sets_only_flags = False  # whether each one's `train` is PyTorch's
        self._versions = Versions(())

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        return None

    def of(self, root: nn.Module) -> _Walk:
        # A replica has its original's attributes.
        if not (self.modules and self.modules[0] is root and self._versions.hold()):
            self.modules, self.parameters = list(root.modules()), list(nn.Module.named_parameters(root))
            self.sets_only_flags = all(
                type(m).train is nn.Module.train and (m is root or "train" not in vars(m))
                for m in self.modules
            )
            self._versions = Versions(t for m in self.modules for t in (children_of(m), parameters_of(m)))
        return self


def _walk_of(module: nn.Module) -> _Walk | None:
    return None if torch.compiler.is_compiling() else vars(module).get(_WALK)


def _named_parameters(
    model: nn.Module, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
) -> Iterator[tuple[str, nn.Parameter]]:
    stock, walk = nn.Module.named_parameters(model, prefix, recurse, remove_duplicate), _walk_of(model)
    if walk is None or prefix or not (recurse and remove_duplicate):
        yield from stock
    else:
        yield from itertools.islice(stock, 1)  # `model.device` asks for no more
        yield from walk.of(model).parameters[1:]


def _train(layers: nn.Module, mode: bool = True) -> nn.Module:
    walk = _walk_of(layers)
    if (
        mode is True
        and walk is not None
        and walk.of(layers).sets_only_flags
        and all(map(_TRAINING, walk.modules))
    ):
        return layers
    return nn.Module.train(layers, mode)


def _lists_in(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost ones."""
    for child in module.children():
        yield from [child] if type(child) is nn.ModuleList else _lists_in(child)


def remember(model: nn.Module) -> None:
    """Until `forget`, which lets go of the modules and parameters that were seen."""
    for module, name, function in (
        (model, "named_parameters", _named_parameters),
        *((layers, "train", _train) for layers in _lists_in(model)),
    ):
        if name not in vars(module) and getattr(type(module), name) is getattr(nn.Module, name):
            swaps.put(module, name, function)  # type: ignore[arg-type]
        vars(module)[_WALK] = _Walk()


def forget(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(_WALK, None)
