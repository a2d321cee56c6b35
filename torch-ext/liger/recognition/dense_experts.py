"""Recognises a *dense block*, which runs every token through every expert.

It computes `shared(x) + Σ expert_e(score_e * x)`. An expert is a gated MLP without biases, so its value and
its derivative at zero are both zero. A (token, expert) pair whose score is zero thus adds nothing to the
result or to any gradient, and only the other pairs need to run. `router.py` proves that most scores are zero.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..core.torch_private import buffers_of, parameters_of
from ..ops.experts.reference import ExpertGate
from . import experts, glu, probe, router
from .guards import Guard, shape_of
from .op_monitor import CAST_OPS, NotRecognised, flat_items
from .verdict import verdict

_RESHAPES = frozenset(
    "view view_as reshape flatten unflatten transpose permute unsqueeze contiguous T mT".split()
)
_STACK_OPERATIONS = (glu.ACTIVATIONS - {"getitem"}) | _RESHAPES | {"bmm", "matmul"}
_BLOCK_OPERATIONS = CAST_OPS | _RESHAPES | {"repeat", "expand", "mul", "add", "sum"}
#: The probes' intermediate size. They keep the real hidden size and number of experts, because the module's
#: code reads those from its attributes.
_INNER = 8

# The experts: a batch of gated MLPs, over rows that are sorted by expert


def is_stack(module: nn.Module) -> bool:
    """Whether the module looks like a *stack*: the weights of all experts, in two 3-D parameters."""
    weights = [t for t in parameters_of(module).values() if t is not None]
    return (
        len(weights) == 2 and all(len(shape_of(t)) == 3 for t in weights) and not experts.is_candidate(module)
    )


class StackSizes(NamedTuple):
    experts: int
    hidden: int


def sizes_of(stack: nn.Module, recipe: experts.ExpertsRecipe) -> StackSizes:
    shape = shape_of(getattr(stack, recipe.names[0]))
    return StackSizes(shape[0], shape[1 if recipe.transposed else 2])


def _recognise_stack(module: nn.Module, _: Guard | None = None) -> experts.ExpertsRecipe | str:
    shapes = {name: shape_of(t) for name, t in module.named_parameters()}
    if len(shapes) != 2 or list(module.buffers()) or probe.input_count(module) != 1:
        return "it holds more than two weights, or takes more than one input"
    for names, transposed in itertools.product(itertools.permutations(shapes), (False, True)):
        up, down = ((e, b, a) if transposed else (e, a, b) for e, a, b in map(shapes.__getitem__, names))
        if up == (down[0], 2 * down[2], down[1]):
            recipe = experts.ExpertsRecipe(ExpertGate(), False, names, transposed)
            return probe.run_trials(functools.partial(_probe_stack, module, recipe), _STACK_OPERATIONS)
    return "its weights are not those of gated MLPs"


def _stack_reference(sandboxed: nn.Module, recipe: experts.ExpertsRecipe, x: Tensor) -> Tensor:
    up, down = (w.mT if recipe.transposed else w for w in (getattr(sandboxed, name) for name in recipe.names))
    return (recipe.gate(x.view(len(up), -1, x.shape[1]) @ up.mT) @ down.mT).view(x.shape)


def _probe_stack(
    module: nn.Module, recipe: experts.ExpertsRecipe, trial: probe.Trial
) -> experts.ExpertsRecipe | str:
    count, hidden = sizes_of(module, recipe)
    trial.token_counts, sandboxed = {3, 3 * count}, trial.sandbox_copy(module)
    x = trial.noise(3 * count, hidden).requires_grad_()
    weights = trial.noise(count, 2 * _INNER, hidden) / hidden**0.5, trial.noise(count, hidden, _INNER)
    weights_by_name = {name: w.mT if recipe.transposed else w for name, w in zip(recipe.names, weights)}
    expected = probe.outputs_and_grads(
        [trial.run(trial.with_weights(sandboxed, **weights_by_name), sandboxed, [x])], [x]
    )
    for activation in ("silu", "gelu_tanh", "gelu"):
        ours = functools.partial(
            _stack_reference, sandboxed, found := recipe._replace(gate=ExpertGate(activation))
        )
        if probe.agree(expected, probe.outputs_and_grads([ours(x)], [x])):
            trial.with_weights(sandboxed, **{name: w.to(trial.half) for name, w in weights_by_name.items()})
            agrees = probe.agree_in_16_bits(trial, sandboxed, sandboxed, ours, [x])
            return found if agrees else "it casts in a way that we do not have"
    return "it computes something other than SwiGLU or GeGLU"


def stack_recipe_of(module: nn.Module) -> experts.ExpertsRecipe | str:
    return verdict(module, _recognise_stack)


# The block around them


class Roles(NamedTuple):
    """The names of the block's children."""

    router: str
    experts: str
    shared: str


class DenseBlockRecipe(NamedTuple):
    roles: Roles
    routing: router.RouterRecipe
    keeps_shape: bool = False  # whether the result has the input's shape, and not one row for each token
    extras: tuple[int, ...] | None = None  # the router's outputs that it returns too; None without a tuple

    def run(
        self, block: nn.Module, x: Tensor, mix: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor | tuple[Tensor, ...]:
        """Compute the block on the chosen pairs only. `mix(rows, index)` runs each row through its expert."""
        tokens, routing = x.reshape(-1, x.shape[-1]), self.routing
        routed = getattr(block, self.roles.router)(tokens)
        routed = (routed,) if routing.results is None else routed
        scores = routed[routing.position]
        index = scores.detach().abs().topk(routing.top_k).indices
        pairs = tokens[:, None] * scores.gather(1, index)[..., None]
        mixed = mix(pairs.flatten(0, 1), index.view(-1, 1))
        mixed = mixed if routing.top_k == 1 else mixed.view(pairs.shape).sum(1)
        shared = getattr(block, self.roles.shared)(tokens)
        y = (shared + mixed).to(shared.dtype)
        y = y.view(x.shape) if self.keeps_shape else y
        return y if self.extras is None else (y, *[routed[position] for position in self.extras])


class _StandIns:
    """Cheap replacements for the block's three children, while the block's own code is probed.

    Each works token by token. None is linear, so the probe can tell on which side of a child a factor stands.
    """

    def __init__(self, recipe: DenseBlockRecipe, hidden: int, trial: probe.Trial) -> None:
        self.routing, self.calls = recipe.routing, 0
        count, results = self.routing.experts, self.routing.results or 1
        self.gates = trial.noise(results, hidden, count) / hidden**0.5
        self.gains, self.gain = trial.noise(count, hidden), trial.noise(hidden)

    def router(self, x: Tensor) -> Tensor | tuple[Tensor, ...]:
        self._count_call(x)
        results = tuple(torch.sigmoid(x @ gate.to(x.dtype)) for gate in self.gates)
        return results[0] if self.routing.results is None else results

    def experts(self, rows: Tensor) -> Tensor:
        """Returns fp32, which the experts' sum has under CUDA's autocast. That reveals the block's casts."""
        self._count_call(rows)
        return (rows.view(len(self.gains), -1, rows.shape[1]) * self.gains[:, None]).tanh().view(rows.shape)

    def mix(self, rows: Tensor, index: Tensor) -> Tensor:
        return (rows * self.gains[index[:, 0]]).tanh()

    def shared(self, x: Tensor) -> Tensor:
        self._count_call(x)
        return x * (x * self.gain.to(x.dtype)).sigmoid()

    def _count_call(self, x: Tensor) -> None:
        self.calls += 1
        if x.dim() != 2:
            raise NotRecognised("it gives a child something other than one row for each token")


class _BlockRecogniser(NamedTuple):
    """Recognises the blocks that have these children. It is a tuple so that it can be a cache key."""

    recipe: DenseBlockRecipe
    hidden: int

    def __call__(self, module: nn.Module, _: Guard | None = None) -> DenseBlockRecipe | str:
        if parameters_of(module) or buffers_of(module) or probe.input_count(module) != 1:
            return "it holds or takes more than its children do"
        return probe.run_trials(functools.partial(self._probe, module), _BLOCK_OPERATIONS)

    def _probe(self, module: nn.Module, trial: probe.Trial) -> DenseBlockRecipe | str:
        """Probe with a nonzero score for every expert.

        The block's own code is a polynomial in its children's results, so one random input is enough.
        """
        roles, routing = self.recipe.roles, self.recipe.routing
        children = _StandIns(self.recipe, self.hidden, trial)
        sandboxed = trial.sandbox_copy(
            module, **dict(zip(roles, (children.router, children.experts, children.shared)))
        )
        trial.token_counts = {2, 3, 6, 6 * routing.experts}
        x = trial.noise(*trial.leading, self.hidden).requires_grad_()
        result = trial.run(sandboxed, sandboxed, [x])
        (y, *other_outputs), calls = flat_items(result), children.calls
        routed = flat_items(children.router(x.view(-1, self.hidden)))
        extras = tuple(
            i for t in other_outputs for i, known in enumerate(routed) if probe.agree([t], [known])
        )
        is_flat = type(result) is tuple and len(result) == 1 + len(extras) == 1 + len(other_outputs)
        if calls != 2 * len(roles) or not (is_flat or result is y):  # `Trial.run` runs twice
            return "it does not call each child once, or returns more than its sum and its router's results"
        found = DenseBlockRecipe(roles, routing, y.dim() > 2, extras if is_flat else None)
        dense = found._replace(routing=routing._replace(top_k=routing.experts))

        def ours(x: Tensor) -> list[Tensor]:
            return flat_items(dense.run(sandboxed, x, children.mix))

        if not probe.agree(
            probe.outputs_and_grads([y, *other_outputs], [x]), probe.outputs_and_grads(ours(x), [x])
        ):
            return "it computes something other than the sum of its experts on scaled tokens"
        agrees = probe.agree_in_16_bits(
            trial, sandboxed, lambda x: flat_items(sandboxed(x))[0], lambda x: ours(x)[0], [x]
        )
        return found if agrees else "it casts in a way that we do not have"


def _guard(module: nn.Module) -> Guard:
    return Guard(module, follows=lambda path: False)


def recipe_of(
    block: nn.Module, roles: Roles, routing: router.RouterRecipe, hidden: int
) -> DenseBlockRecipe | str:
    return verdict(block, _BlockRecogniser(DenseBlockRecipe(roles, routing), hidden), _guard)  # type: ignore[arg-type]
