"""Caches the traversals of the model that a trainer repeats in every step, to cut its CPU overhead.

Each step calls `train()` on every module, and lists the parameters to count, clip and zero them. With
adapters even a small model has thousands of modules, and the GPU idles for a quarter of the step. So during
training, the result of a traversal is reused until one of the modules' dictionaries of children or parameters
changes.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ...core.dictionaries import DictSnapshot
from ...core.torch_private import children_of, parameters_of
from .. import swaps

_CACHE = "_liger_traversal"
_IS_TRAINING = operator.attrgetter("training")


class _Traversal:
    """The modules and parameters below one module. It starts out empty."""

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []
        self.parameters: list[tuple[str, nn.Parameter]] = []
        self.train_is_stock = False  # whether each module's `train` is PyTorch's, which only sets a flag
        self._versions = DictSnapshot(())

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """A copy of the model gets no cache."""
        return None

    def refreshed(self, root: nn.Module) -> _Traversal:
        """Return this cache, after traversing `root` again if anything below it has changed."""
        # A `DataParallel` replica shares its original's attributes, so the root has to be checked too.
        if not (self.modules and self.modules[0] is root and self._versions.is_unchanged()):
            self.modules, self.parameters = list(root.modules()), list(nn.Module.named_parameters(root))
            self.train_is_stock = all(
                type(m).train is nn.Module.train and (m is root or "train" not in vars(m))
                for m in self.modules
            )
            self._versions = DictSnapshot(t for m in self.modules for t in (children_of(m), parameters_of(m)))
        return self


def _cache_of(module: nn.Module) -> _Traversal | None:
    return None if torch.compiler.is_compiling() else vars(module).get(_CACHE)


def _named_parameters(
    model: nn.Module, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
) -> Iterator[tuple[str, nn.Parameter]]:
    """Replaces the model's `named_parameters`, through which `parameters()` goes too."""
    stock, cache = nn.Module.named_parameters(model, prefix, recurse, remove_duplicate), _cache_of(model)
    if cache is None or prefix or not (recurse and remove_duplicate):
        yield from stock
    else:
        yield from itertools.islice(stock, 1)  # `model.device` stops here, and skips the cache check
        yield from cache.refreshed(model).parameters[1:]


def _train(layers: nn.Module, mode: bool = True) -> nn.Module:
    """Replaces `train` on a list of layers. It returns early if all of them are in training mode already."""
    cache = _cache_of(layers)
    if (
        mode is True
        and cache is not None
        and cache.refreshed(layers).train_is_stock
        and all(map(_IS_TRAINING, cache.modules))
    ):
        return layers
    return nn.Module.train(layers, mode)


def _outermost_lists(module: nn.Module) -> Iterator[nn.Module]:
    """The `ModuleList`s below `module` that lie in no other."""
    for child in module.children():
        yield from [child] if type(child) is nn.ModuleList else _outermost_lists(child)


def enable(model: nn.Module) -> None:
    """Start caching. A method that the user or the model's class has overridden stays as it is."""
    for module, name, function in (
        (model, "named_parameters", _named_parameters),
        *((layers, "train", _train) for layers in _outermost_lists(model)),
    ):
        if name not in vars(module) and getattr(type(module), name) is getattr(nn.Module, name):
            swaps.put_method(module, name, function)  # type: ignore[arg-type]
        vars(module)[_CACHE] = _Traversal()


def disable(model: nn.Module) -> None:
    """Drop the caches, which keep modules and parameters alive. The patched methods then call PyTorch's."""
    for module in model.modules():
        vars(module).pop(_CACHE, None)
