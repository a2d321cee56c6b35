"""Recognises a block that runs every token through every expert: `shared(x) + Σ expert_e(score_e * x)`.

An expert is a gated MLP without biases, so its value and its derivative at zero are both zero. A pair whose
score is zero thus adds nothing to the result or to any gradient, and only the other pairs need to run.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core.torch_private import buffers_of, parameters_of
from ..ops.experts.reference import Gate
from . import experts, glu, probe, router
from .guards import Guard, shape_of
from .recorder import CASTS, Unaccounted, leaves
from .verdict import verdict

_LAYOUT = frozenset(
    "view view_as reshape flatten unflatten transpose permute unsqueeze contiguous T mT".split()
)
_OF_EXPERTS = (glu.ACTIVATIONS - {"getitem"}) | _LAYOUT | {"bmm", "matmul"}
_OF_BLOCK = CASTS | _LAYOUT | {"repeat", "expand", "mul", "add", "sum"}
#: The probes keep the real hidden size and number of experts, which the code reads from its settings.
_INNER = 8

# The experts: a batch of gated MLPs, over rows that are sorted by expert


def is_stack(module: nn.Module) -> bool:
    held = [t for t in parameters_of(module).values() if t is not None]
    return len(held) == 2 and all(len(shape_of(t)) == 3 for t in held) and not experts.is_candidate(module)


def sizes_of(stack: nn.Module, recipe: experts.Recipe) -> tuple[int, int]:
    """The number of experts, and the hidden size."""
    shape = shape_of(getattr(stack, recipe.names[0]))
    return shape[0], shape[1 if recipe.transposed else 2]


def _recognise_stack(module: nn.Module, _: Guard | None = None) -> experts.Recipe | str:
    shapes = {name: shape_of(t) for name, t in module.named_parameters()}
    if len(shapes) != 2 or list(module.buffers()) or probe.inputs(module) != 1:
        return "it holds more than two weights, or takes more than one input"
    for names, transposed in itertools.product(itertools.permutations(shapes), (False, True)):
        up, down = ((e, b, a) if transposed else (e, a, b) for e, a, b in map(shapes.__getitem__, names))
        if up == (down[0], 2 * down[2], down[1]):
            recipe = experts.Recipe(Gate(), False, names, transposed)
            return probe.confirmed(functools.partial(_probe_stack, module, recipe), _OF_EXPERTS)
    return "its weights are not those of gated MLPs"


def _batched(twin: Any, recipe: experts.Recipe, x: Tensor) -> Tensor:
    up, down = (w.mT if recipe.transposed else w for w in (getattr(twin, name) for name in recipe.names))
    return (recipe.gate(x.view(len(up), -1, x.shape[1]) @ up.mT) @ down.mT).view(x.shape)


def _probe_stack(module: nn.Module, recipe: experts.Recipe, trial: probe.Trial) -> experts.Recipe | str:
    count, hidden = sizes_of(module, recipe)
    trial.token_counts, twin = {3, 3 * count}, trial.specimen(module)
    x = trial.noise(3 * count, hidden).requires_grad_()
    weights = trial.noise(count, 2 * _INNER, hidden) / hidden**0.5, trial.noise(count, hidden, _INNER)
    held = {name: w.mT if recipe.transposed else w for name, w in zip(recipe.names, weights)}
    expected = probe.behaviour([trial.run(trial.holding(twin, **held), twin, [x])], [x])
    for activation in ("silu", "gelu_tanh", "gelu"):
        ours = functools.partial(_batched, twin, found := recipe._replace(gate=Gate(activation)))
        if probe.agree(expected, probe.behaviour([ours(x)], [x])):
            trial.holding(twin, **{name: w.to(trial.half) for name, w in held.items()})
            agrees = probe.agree_in_16_bits(trial, twin, twin, ours, [x])
            return found if agrees else "it casts in a way that we do not have"
    return "it computes something other than SwiGLU or GeGLU"


def stack_recipe_of(module: nn.Module) -> experts.Recipe | str:
    return verdict(module, _recognise_stack)


# The block around them


class Roles(NamedTuple):
    """The names of the block's children."""

    router: str
    experts: str
    shared: str


class Recipe(NamedTuple):
    roles: Roles
    routing: router.Recipe
    keeps_shape: bool = False  # whether the result has the input's shape, and not one row for each token
    extras: tuple[int, ...] | None = None  # the router's results that follow it; None if it is no tuple

    def run(self, block: nn.Module, x: Tensor, mix: Callable[[Tensor, Tensor], Tensor]) -> Any:
        """The recognised block. `mix(rows, index)` runs each row through the one expert that it names."""
        tokens, routing = x.reshape(-1, x.shape[-1]), self.routing
        routed = getattr(block, self.roles.router)(tokens)
        routed = (routed,) if routing.results is None else routed
        scores = routed[routing.position]
        index = scores.detach().abs().topk(routing.choices).indices
        pairs = tokens[:, None] * scores.gather(1, index)[..., None]
        mixed = mix(pairs.flatten(0, 1), index.view(-1, 1))
        mixed = mixed if routing.choices == 1 else mixed.view(pairs.shape).sum(1)
        shared = getattr(block, self.roles.shared)(tokens)
        y = (shared + mixed).to(shared.dtype)
        y = y.view(x.shape) if self.keeps_shape else y
        return y if self.extras is None else (y, *[routed[position] for position in self.extras])


class _StandIns:
    """For the children. Each treats a token by itself, and none is linear, so no factor can pass one."""

    def __init__(self, recipe: Recipe, hidden: int, trial: probe.Trial) -> None:
        self.routing, self.calls = recipe.routing, 0
        count, results = self.routing.experts, self.routing.results or 1
        self.gates = trial.noise(results, hidden, count) / hidden**0.5
        self.gains, self.gain = trial.noise(count, hidden), trial.noise(hidden)

    def router(self, x: Tensor) -> Any:
        self._note(x)
        results = tuple(torch.sigmoid(x @ gate.to(x.dtype)) for gate in self.gates)
        return results[0] if self.routing.results is None else results

    def experts(self, rows: Tensor) -> Tensor:
        """In fp32, as their sum is under CUDA's autocast. That shows which dtype the block's result takes."""
        self._note(rows)
        return (rows.view(len(self.gains), -1, rows.shape[1]) * self.gains[:, None]).tanh().view(rows.shape)

    def mix(self, rows: Tensor, index: Tensor) -> Tensor:
        return (rows * self.gains[index[:, 0]]).tanh()

    def shared(self, x: Tensor) -> Tensor:
        self._note(x)
        return x * (x * self.gain.to(x.dtype)).sigmoid()

    def _note(self, x: Tensor) -> None:
        self.calls += 1
        if x.dim() != 2:
            raise Unaccounted("it gives a child something other than one row for each token")


class _Block(NamedTuple):
    """Recognises the blocks that have these children."""

    recipe: Recipe
    hidden: int

    def __call__(self, module: nn.Module, _: Guard | None = None) -> Recipe | str:
        if parameters_of(module) or buffers_of(module) or probe.inputs(module) != 1:
            return "it holds or takes more than its children do"
        return probe.confirmed(functools.partial(self._probe, module), _OF_BLOCK)

    def _probe(self, module: nn.Module, trial: probe.Trial) -> Recipe | str:
        """With a score for every expert. The block is a polynomial, so one random input speaks for all."""
        roles, routing = self.recipe[:2]
        children = _StandIns(self.recipe, self.hidden, trial)
        twin = trial.specimen(
            module, **dict(zip(roles, (children.router, children.experts, children.shared)))
        )
        trial.token_counts = {2, 3, 6, 6 * routing.experts}
        x = trial.noise(*trial.leading, self.hidden).requires_grad_()
        result = trial.run(twin, twin, [x])
        (y, *further), calls = leaves(result), children.calls
        routed = leaves(children.router(x.view(-1, self.hidden)))
        extras = tuple(i for t in further for i, known in enumerate(routed) if probe.agree([t], [known]))
        is_flat = type(result) is tuple and len(result) == 1 + len(extras) == 1 + len(further)
        if calls != 2 * len(roles) or not (is_flat or result is y):  # `run` calls it twice
            return "it does not call each child once, or returns more than its sum and its router's results"
        found = Recipe(roles, routing, y.dim() > 2, extras if is_flat else None)
        dense = found._replace(routing=routing._replace(choices=routing.experts))

        def ours(x: Tensor) -> list[Tensor]:
            return leaves(dense.run(twin, x, children.mix))

        if not probe.agree(probe.behaviour([y, *further], [x]), probe.behaviour(ours(x), [x])):
            return "it computes something other than the sum of its experts on scaled tokens"
        agrees = probe.agree_in_16_bits(trial, twin, lambda x: leaves(twin(x))[0], lambda x: ours(x)[0], [x])
        return found if agrees else "it casts in a way that we do not have"


def _guard(module: nn.Module) -> Guard:
    return Guard(module, follows=lambda path: False)


def recipe_of(block: nn.Module, roles: Roles, routing: router.Recipe, hidden: int) -> Recipe | str:
    return verdict(block, _Block(Recipe(roles, routing), hidden), _guard)  # type: ignore[arg-type]
