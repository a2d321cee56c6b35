"""Runs only the chosen pairs of a block that sends every token to every expert, as Llama 4's does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core.torch_private import children_of
from ..recognition import dense_experts as known
from ..recognition import experts as known_experts
from ..recognition import router as known_router
from . import expert_adapters
from .expert_adapters import Adapter, nest_of
from .transformers_private import has_other_hooks


class Recipe(NamedTuple):
    block: known.Recipe
    experts: known_experts.Recipe
    adapters: tuple[Adapter, ...] = ()

    def run(self, block: nn.Module, x: Tensor) -> Any:
        nest = nest_of(getattr(block, self.block.roles.experts))
        parameters, adapters = expert_adapters.operands(nest, self.experts, self.adapters)

        def mix(rows: Tensor, index: Tensor) -> Tensor:
            weights = torch.ones_like(index, dtype=rows.dtype)
            return self.experts.run(nest[-1], parameters, adapters, rows, index, weights)

        return self.block.run(block, x, mix)


def roles_of(module: nn.Module) -> known.Roles | None:
    """If its children are a router, a stack of experts and one more, each perhaps inside PEFT's wrappers."""
    children = children_of(module)
    if len(children) != 3 or None in children.values() or isinstance(module, (nn.Sequential, nn.ModuleList)):
        return None
    bases = {name: nest_of(child)[-1] for name, child in children.items()}
    stacks = [name for name, base in bases.items() if known.is_stack(base)]
    routers = [name for name, base in bases.items() if stacks and known_router.is_candidate(base)]
    if len(stacks) != 1 or len(routers) != 1:
        return None
    (shared,) = children.keys() - {*stacks, *routers}
    return known.Roles(routers[0], stacks[0], shared)


def _routing(router: nn.Module) -> known_router.Recipe | str:
    """An adapter on its weight changes the scores, but not how many of them are zero."""
    nest = nest_of(router)
    if any(has_other_hooks(m) or expert_adapters.has_other_forward(m) for m in nest):
        return "its router has a hook, or a forward of its own"
    if reason := next(filter(None, map(expert_adapters.why_patched, nest[:-1])), None):
        return reason
    found = known_router.recipe_of(nest[-1])
    return f"its router is not known to be sparse: {found}" if isinstance(found, str) else found


def recipe_of(block: nn.Module) -> Recipe | str:
    """Without its adapters."""
    roles, children = roles_of(block), children_of(block)
    if roles is None:
        return "its children are not a router, experts and a shared expert"
    stack = nest_of(children[roles.experts])[-1]
    if isinstance(experts := known.stack_recipe_of(stack), str):
        return f"its experts are not ours: {experts}"
    if isinstance(routing := _routing(children[roles.router]), str):
        return routing
    count, hidden = known.sizes_of(stack, experts)
    if count != routing.experts:
        return "it holds only some of its router's experts"
    found = known.recipe_of(block, roles, routing, hidden)
    return found if isinstance(found, str) else Recipe(found, experts)


def recipe_for_call(block: nn.Module, device: torch.device, ours: Callable[..., Any]) -> Recipe | str:
    if isinstance(found := recipe_of(block), str):
        return found
    nest = nest_of(children_of(block)[found.block.roles.experts])
    adapters = expert_adapters.why_called(nest, ours) or expert_adapters.describe(nest, found.experts, device)
    return adapters if isinstance(adapters, str) else found._replace(adapters=adapters)
