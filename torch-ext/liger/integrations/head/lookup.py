"""Looks up the head that a transformers model declares, and the hooks and modules around a head."""

from __future__ import annotations

from typing import Any

from torch import nn

from ...core import torch_private
from .. import accelerate_private, swaps


def hooks_around(head: nn.Module) -> list[Any]:
    """The head's forward and backward hooks, and the hook with which `device_map` wraps its `forward`."""
    placement = accelerate_private.placement_hook(head)
    hooks = [hook for table in torch_private.hooks_of(head) for hook in table.values()]
    return hooks if placement is None else [*hooks, placement]


def output_embeddings(model: Any) -> Any:
    """`model.get_output_embeddings()`, bypassing the patch that `trl_reporting.py` puts on that method."""
    ours = swaps.has_swap(model, "get_output_embeddings")
    return type(model).get_output_embeddings(model) if ours else model.get_output_embeddings()


def head_of(model: nn.Module) -> nn.Module:
    """The module that computes a transformers model's logits in its next call."""
    return active_head(output_embeddings(model))


def active_head(head: Any) -> nn.Module:
    """The module that a call of `head` runs: itself, unless it is PEFT's wrapper for `modules_to_save`.

    That wrapper keeps a copy of the head for each adapter, and calls the active one.
    """
    if head is None or "modules_to_save" not in torch_private.children_of(head) or hooks_around(head):
        return head
    active = [name for name in head.active_adapters if name in head.modules_to_save]
    return head.modules_to_save[active[0]] if active and not head.disable_adapters else head.original_module


def path_of_head(model: nn.Module) -> str:
    """The name of the output embeddings among `named_modules()`, or "" if they are not a submodule."""
    head = output_embeddings(model)
    return next((name for name, module in model.named_modules() if module is head), "")


def ancestor_paths(path: str) -> tuple[str, ...]:
    """The paths of the modules between a model and the one at `path`."""
    names = path.split(".")
    return tuple(".".join(names[:length]) for length in range(1, len(names)))
