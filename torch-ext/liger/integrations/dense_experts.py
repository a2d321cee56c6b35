"""Runs a dense block, such as Llama 4's, on only the (token, expert) pairs that its router has chosen.

This joins the recipes of the block, its experts and its router, from `recognition/`, with PEFT's adapters.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core.torch_private import children_of
from ..recognition import dense_experts as block_recognition
from ..recognition import router as router_recognition
from ..recognition.experts import ExpertsRecipe
from . import expert_adapters
from .expert_adapters import ExpertAdapter, wrapper_chain
from .transformers_private import has_other_hooks


class SparseRun(NamedTuple):
    """All that is needed to run a dense block on our op."""

    block: block_recognition.DenseBlockRecipe
    experts: ExpertsRecipe
    adapters: tuple[ExpertAdapter, ...] = ()

    def run(self, block: nn.Module, x: Tensor) -> Tensor | tuple[Tensor, ...]:
        chain = wrapper_chain(getattr(block, self.block.roles.experts))
        parameters, adapters = expert_adapters.operands(chain, self.experts, self.adapters)

        def mix(rows: Tensor, index: Tensor) -> Tensor:
            weights = torch.ones_like(index, dtype=rows.dtype)
            return self.experts.run(chain[-1], parameters, adapters, rows, index, weights)

        return self.block.run(block, x, mix)


def roles_of(module: nn.Module) -> block_recognition.Roles | None:
    """The roles if the children are a router, a stack of experts and one more. PEFT may wrap each of them."""
    children = children_of(module)
    if len(children) != 3 or None in children.values() or isinstance(module, (nn.Sequential, nn.ModuleList)):
        return None
    bases = {name: wrapper_chain(child)[-1] for name, child in children.items()}
    stacks = [name for name, base in bases.items() if block_recognition.is_stack(base)]
    routers = [name for name, base in bases.items() if stacks and router_recognition.is_candidate(base)]
    if len(stacks) != 1 or len(routers) != 1:
        return None
    (shared,) = children.keys() - {*stacks, *routers}
    return block_recognition.Roles(routers[0], stacks[0], shared)


def _routing(router: nn.Module) -> router_recognition.RouterRecipe | str:
    """The router's recipe. An adapter on its weight changes the scores, but not how many of them are zero."""
    chain = wrapper_chain(router)
    if any(has_other_hooks(m) or expert_adapters.has_other_forward(m) for m in chain):
        return "its router has a hook, or a forward of its own"
    if reason := next(filter(None, map(expert_adapters.why_patched, chain[:-1])), None):
        return reason
    found = router_recognition.recipe_of(chain[-1])
    return f"its router is not known to be sparse: {found}" if isinstance(found, str) else found


def recipe_of(block: nn.Module) -> SparseRun | str:
    """How to run the block, still without its adapters; or why it is left."""
    roles, children = roles_of(block), children_of(block)
    if roles is None:
        return "its children are not a router, experts and a shared expert"
    stack = wrapper_chain(children[roles.experts])[-1]
    if isinstance(experts := block_recognition.stack_recipe_of(stack), str):
        return f"its experts are not ours: {experts}"
    if isinstance(routing := _routing(children[roles.router]), str):
        return routing
    count, hidden = block_recognition.sizes_of(stack, experts)
    if count != routing.experts:
        return "it holds only some of its router's experts"
    found = block_recognition.recipe_of(block, roles, routing, hidden)
    return found if isinstance(found, str) else SparseRun(found, experts)


def recipe_for_call(block: nn.Module, device: torch.device, ours: Callable[..., Any]) -> SparseRun | str:
    """`recipe_of`, with the adapters that are active now. `ours` is the `forward` that we swap in."""
    if isinstance(found := recipe_of(block), str):
        return found
    chain = wrapper_chain(children_of(block)[found.block.roles.experts])
    adapters = expert_adapters.why_calls_are_needed(chain, ours) or expert_adapters.describe(
        chain, found.experts, device
    )
    return adapters if isinstance(adapters, str) else found._replace(adapters=adapters)
