"""Finds the projections onto a vocabulary, in any module.

A wrong guess changes no number: what is no head has its result computed at the first use. But a planned layer
has to call it, and the report says that logits were needed.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from ...core.torch_private import children_of, without_wrappers

#: Embeddings of something other than tokens.
_NO_VOCABULARY = re.compile("pos|wpe|type|relative|segment|lang")
_NAMED_HEAD = re.compile(r"(^|[._])heads?($|[._])")
_SMALLEST_VOCABULARY = 8
_PROJECTIONS_OF_A_LAYER = 4
#: Where PEFT's layers keep what they wrap.
_WRAPPED = ("base_layer", "token_adapter", "original_module")


def _projections(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Linear]]:
    """An adapter's layer counts as the `Linear` that it wraps."""
    children = children_of(module)
    wrapped = next((children[name] for name in _WRAPPED if children.get(name) is not None), None)
    if wrapped is not None:
        yield from _projections(wrapped, path)
    elif isinstance(module, nn.Linear):
        yield path, module
    else:
        for name, child in children.items():
            if child is not None:
                yield from _projections(child, f"{path}.{name}" if path else name)


def _layers(model: nn.Module) -> list[str]:
    """The paths of the blocks in its lists. Their projections are as wide as a small vocabulary by chance."""
    return [
        f"{path}.{name}." if path else f"{name}."
        for path, items in model.named_modules()
        if isinstance(items, (nn.ModuleList, nn.Sequential))
        for name, item in items.named_children()
        if len(list(_projections(item))) >= _PROJECTIONS_OF_A_LAYER and not _vocabularies(item)
    ]


def _vocabularies(model: nn.Module) -> set[int]:
    return {
        module.num_embeddings
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding)
        and module.num_embeddings >= _SMALLEST_VOCABULARY
        and not _NO_VOCABULARY.search(name.rpartition(".")[2])
    }


def heads_in(model: nn.Module, declared: str | None) -> list[str]:
    """The paths of those that are as wide as an embedding is long, unless a neighbour reads that width.

    `declared` is the path of what a transformers model calls its output embeddings.
    """
    vocabularies, layers, projections = _vocabularies(model), tuple(_layers(model)), dict(_projections(model))
    read = {(path.rpartition(".")[0], linear.in_features) for path, linear in projections.items()}

    def is_head(path: str, width: int) -> bool:
        if declared and f"{path}.".startswith(f"{declared}."):
            return True
        named = _NAMED_HEAD.search(path) is not None
        if not named and path.startswith(layers):
            return False
        padded = named and width > min(vocabularies, default=width)
        return (width in vocabularies or padded) and (path.rpartition(".")[0], width) not in read

    return [path for path, linear in projections.items() if path and is_head(path, linear.out_features)]


def outermost(model: nn.Module) -> Any:
    """The model itself, inside the wrappers of PEFT, PyTorch and DeepSpeed."""
    for module in map(without_wrappers, model.modules()):
        home = str(getattr(type(module).forward, "__module__", None)).partition(".")[0]
        if isinstance(module, nn.Sequential) or home not in ("peft", "torch", "deepspeed"):
            return module
    return None
