"""Finds the LM heads of any module, for `any_loss`: the `Linear`s that project onto a vocabulary.

This is a heuristic, but a wrong guess changes no number: the output of a false head is materialized at its
first use. It costs only speed, because a planned layer has to call that module instead of fusing it, and the
report then says that logits were needed.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from torch import nn

from ...core.torch_private import children_of, without_wrappers

#: Matches the names of embeddings of something other than tokens, such as positions.
_NOT_TOKEN_EMBEDDING = re.compile("pos|wpe|type|relative|segment|lang")
_NAMED_HEAD = re.compile(r"(^|[._])heads?($|[._])")
_MIN_VOCAB_SIZE = 8
#: A list item with this many `Linear`s and no token embedding is taken for a transformer block.
_MIN_PROJECTIONS_IN_BLOCK = 4
#: The attributes in which PEFT's layers keep the module that they wrap.
_PEFT_WRAPPED = ("base_layer", "token_adapter", "original_module")


def _projections(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Linear]]:
    """Each `Linear` with its path. A PEFT layer counts as the `Linear` that it wraps."""
    children = children_of(module)
    wrapped = next((children[name] for name in _PEFT_WRAPPED if children.get(name) is not None), None)
    if wrapped is not None:
        yield from _projections(wrapped, path)
    elif isinstance(module, nn.Linear):
        yield path, module
    else:
        for name, child in children.items():
            if child is not None:
                yield from _projections(child, f"{path}.{name}" if path else name)


def _block_prefixes(model: nn.Module) -> list[str]:
    """The paths of the transformer blocks, whose projections may match a small vocabulary by chance."""
    return [
        f"{path}.{name}." if path else f"{name}."
        for path, items in model.named_modules()
        if isinstance(items, (nn.ModuleList, nn.Sequential))
        for name, item in items.named_children()
        if len(list(_projections(item))) >= _MIN_PROJECTIONS_IN_BLOCK and not _vocab_sizes(item)
    ]


def _vocab_sizes(model: nn.Module) -> set[int]:
    return {
        module.num_embeddings
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding)
        and module.num_embeddings >= _MIN_VOCAB_SIZE
        and not _NOT_TOKEN_EMBEDDING.search(name.rpartition(".")[2])
    }


def heads_in(model: nn.Module, declared: str | None) -> list[str]:
    """The paths of the model's heads.

    A `Linear` is a head if its output is as wide as a token embedding is long, and no sibling takes that
    width as input. One with "head" in its path may also be wider, for a padded vocabulary, and may lie inside
    a block. `declared` is the path of a transformers model's output embeddings, which always count.
    """
    vocab_sizes, blocks, projections = (
        _vocab_sizes(model),
        tuple(_block_prefixes(model)),
        dict(_projections(model)),
    )
    consumed = {(path.rpartition(".")[0], linear.in_features) for path, linear in projections.items()}

    def is_head(path: str, width: int) -> bool:
        if declared and f"{path}.".startswith(f"{declared}."):
            return True
        named = _NAMED_HEAD.search(path) is not None
        if not named and path.startswith(blocks):
            return False
        padded = named and width > min(vocab_sizes, default=width)
        return (width in vocab_sizes or padded) and (path.rpartition(".")[0], width) not in consumed

    return [path for path, linear in projections.items() if path and is_head(path, linear.out_features)]


def unwrapped_model(model: nn.Module) -> nn.Module | None:
    """The outermost module that is not a wrapper of PEFT's, PyTorch's or DeepSpeed's, if there is one."""
    for module in map(without_wrappers, model.modules()):
        home = str(getattr(type(module).forward, "__module__", None)).partition(".")[0]
        if isinstance(module, nn.Sequential) or home not in ("peft", "torch", "deepspeed"):
            return module
    return None
