"""Recognises a GroupNorm, a PolyNorm, a dynamic tanh or a squared ReLU."""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import functional
from ..core import activity
from ..core.modules import is_defined_in
from ..core.sharding import is_dtensor
from ..core.torch_private import children_of, untraced
from . import norm, probe
from .guards import Guard, shape_of
from .verdict import noted, verdict


class _Formula(NamedTuple):
    classes: str  # a pattern for the names of those that may compute it
    operations: frozenset[str]
    has_eps: bool


#: By the switch of `apply`, which is also the op's name in `functional`.
_FORMULAS = {
    "group_norm": _Formula("GroupNorm", frozenset(["group_norm"]), True),
    "poly_norm": _Formula("PolyNorm", norm.OPERATIONS | {"getitem", "unbind"}, True),
    "dyt": _Formula("DyT|DynamicTanh", probe.ARITHMETIC | {"tanh"}, False),
    "relu_squared": _Formula("ReLUSquared|SquaredReLU", probe.ARITHMETIC | {"relu"}, False),
}


class Recipe(NamedTuple):
    op: str
    eps: float | None
    vectors: tuple[str, ...]  # the module's parameters, in the order of the op's
    promotes: bool = False  # the result has the promoted dtype of x and the parameters, not the op's own

    def run(self, module: Any, x: Tensor) -> Tensor:
        """The recognised module, on our op."""
        parameters = [getattr(module, name) for name in self.vectors]
        groups = (module.num_groups,) if self.op == "group_norm" else ()
        y = getattr(functional, self.op)(
            x, *groups, *parameters, **({} if self.eps is None else {"eps": self.eps})
        )
        if self.op in ("group_norm", "relu_squared"):
            return y
        return y.to(torch.promote_types(x.dtype, parameters[-1].dtype) if self.promotes else x.dtype)


def op_of(module: nn.Module, found: Any = None) -> str:
    """By the name of its class; empty if it is none of these."""
    return next((op for op, f in _FORMULAS.items() if re.search(f.classes, type(module).__name__)), "")


def is_candidate(module: nn.Module) -> bool:
    return not children_of(module) and bool(op_of(module))


def recognise(module: nn.Module, _: Guard | None = None) -> Recipe | str:
    op, held = op_of(module), dict(module.named_parameters())
    vectors = tuple(name for name in ("alpha", "weight", "gamma", "bias", "beta") if name in held)
    if not op or len(vectors) != len(held) or list(module.buffers()) or probe.inputs(module) != 1:
        return "it holds or takes more than our op does"
    if op == "group_norm" and not is_defined_in(type(module).forward, nn.GroupNorm.__module__, "forward"):
        return "its forward is not PyTorch's, and may depend on the number of dimensions"
    return probe.confirmed(
        functools.partial(_probe, module, Recipe(op, None, vectors)), _FORMULAS[op].operations
    )


def _probe(module: nn.Module, recipe: Recipe, trial: probe.Trial) -> Recipe | str:
    twin = trial.specimen(module)
    vectors = [trial.noise(1, *shape_of(getattr(module, name)))[0] for name in recipe.vectors]
    width = vectors[1].shape[0] if recipe.op == "dyt" else getattr(module, "num_channels", 24)
    x = trial.rows_of_every_size(width) / 100
    x = x.mT.contiguous() if recipe.op == "group_norm" else x

    def behaviour(function: Any) -> list[Tensor]:
        """In float64, where an op runs on its reference wherever Triton is."""
        leaves = [t.double().requires_grad_() for t in (x, *vectors)]
        trial.holding(twin, **dict(zip(recipe.vectors, leaves[1:])))
        return [t.float().flatten() for t in probe.behaviour([function(leaves[0])], leaves)]

    expected = behaviour(lambda x: trial.run(twin, twin, [x]))
    epsilons: list[Any] = norm.epsilons(trial) if _FORMULAS[recipe.op].has_eps else [None]
    for eps in epsilons:
        recipe = recipe._replace(eps=eps)
        if probe.agree(expected, behaviour(functools.partial(recipe.run, twin))):
            break
    else:
        return f"it computes something other than {recipe.op}"
    if recipe.op == "group_norm":
        return recipe
    trial.holding(twin, **dict(zip(recipe.vectors, vectors)))
    return recipe._replace(promotes=trial.run(twin, twin, [x.to(trial.half)]).dtype == torch.float32)


def recipe_of(module: nn.Module) -> Recipe | str:
    return verdict(module, recognise)


def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    """Stands in for a recognised module's own `forward`, whatever that calls its input."""
    recipe, inputs = untraced(noted, module, recipe_of, op_of), (*args, *kwargs.values())
    if not isinstance(recipe, str) and len(inputs) == 1:
        x = inputs[0]
        if not is_dtensor(x) and x.is_floating_point() and (recipe.op != "group_norm" or x.is_contiguous()):
            return recipe.run(module, x)
        activity.note(module, recipe.op, "its input is a DTensor, channels last, or not floating-point")
    return type(module).forward(module, *args, **kwargs)
