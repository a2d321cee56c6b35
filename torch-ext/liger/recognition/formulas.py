"""Recognises the modules that are one short formula: GroupNorm, PolyNorm, dynamic tanh and squared ReLU."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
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
from .verdict import resolve_recipe, verdict


class _Formula(NamedTuple):
    classes: str  # a regular expression for the names of the candidate classes
    operations: frozenset[str]  # those that its code may use
    has_eps: bool


#: Keyed by the switch of `apply`, which is also the op's name in `functional`.
_FORMULAS = {
    "group_norm": _Formula("GroupNorm", frozenset(["group_norm"]), True),
    "poly_norm": _Formula("PolyNorm", norm.OPERATIONS | {"getitem", "unbind"}, True),
    "dyt": _Formula("DyT|DynamicTanh", probe.ARITHMETIC | {"tanh"}, False),
    "relu_squared": _Formula("ReLUSquared|SquaredReLU", probe.ARITHMETIC | {"relu"}, False),
}


class FormulaRecipe(NamedTuple):
    op: str
    eps: float | None
    parameter_names: tuple[
        str, ...
    ]  # the names of the module's parameters, in the order of the op's arguments
    promotes: bool = False  # the result has the promoted dtype of x and the parameters, not the op's own

    def run(self, module: nn.Module, x: Tensor) -> Tensor:
        """Compute the recognised module with our op."""
        parameters = [getattr(module, name) for name in self.parameter_names]
        groups = (module.num_groups,) if self.op == "group_norm" else ()
        y = getattr(functional, self.op)(
            x, *groups, *parameters, **({} if self.eps is None else {"eps": self.eps})
        )
        if self.op in ("group_norm", "relu_squared"):
            return y
        return y.to(torch.promote_types(x.dtype, parameters[-1].dtype) if self.promotes else x.dtype)


def op_of(module: nn.Module, found: FormulaRecipe | str | None = None) -> str:
    """The op that the module's class name suggests, or an empty string."""
    return next((op for op, f in _FORMULAS.items() if re.search(f.classes, type(module).__name__)), "")


def is_candidate(module: nn.Module) -> bool:
    return not children_of(module) and bool(op_of(module))


def recognise(module: nn.Module, _: Guard | None = None) -> FormulaRecipe | str:
    op, parameters = op_of(module), dict(module.named_parameters())
    names = tuple(name for name in ("alpha", "weight", "gamma", "bias", "beta") if name in parameters)
    if not op or len(names) != len(parameters) or list(module.buffers()) or probe.input_count(module) != 1:
        return "it holds or takes more than our op does"
    if op == "group_norm" and not is_defined_in(type(module).forward, nn.GroupNorm.__module__, "forward"):
        return "its forward is not PyTorch's, and may depend on the number of dimensions"
    return probe.run_trials(
        functools.partial(_probe, module, FormulaRecipe(op, None, names)), _FORMULAS[op].operations
    )


def _probe(module: nn.Module, recipe: FormulaRecipe, trial: probe.Trial) -> FormulaRecipe | str:
    sandboxed = trial.sandbox_copy(module)
    vectors = [trial.noise(1, *shape_of(getattr(module, name)))[0] for name in recipe.parameter_names]
    width = vectors[1].shape[0] if recipe.op == "dyt" else getattr(module, "num_channels", 24)
    x = trial.rows_of_all_magnitudes(width) / 100
    x = x.mT.contiguous() if recipe.op == "group_norm" else x

    def evaluate(function: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Outputs and gradients in float64, where our op runs its PyTorch reference and no kernel."""
        leaves = [t.double().requires_grad_() for t in (x, *vectors)]
        trial.with_weights(sandboxed, **dict(zip(recipe.parameter_names, leaves[1:])))
        return [t.float().flatten() for t in probe.outputs_and_grads([function(leaves[0])], leaves)]

    expected = evaluate(lambda x: trial.run(sandboxed, sandboxed, [x]))
    for eps in norm.eps_candidates(trial) if _FORMULAS[recipe.op].has_eps else [None]:
        recipe = recipe._replace(eps=eps)
        if probe.agree(expected, evaluate(functools.partial(recipe.run, sandboxed))):
            break
    else:
        return f"it computes something other than {recipe.op}"
    if recipe.op == "group_norm":
        return recipe
    trial.with_weights(sandboxed, **dict(zip(recipe.parameter_names, vectors)))
    return recipe._replace(
        promotes=trial.run(sandboxed, sandboxed, [x.to(trial.half)]).dtype == torch.float32
    )


def recipe_of(module: nn.Module) -> FormulaRecipe | str:
    return verdict(module, recognise)


def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    """Replaces a recognised module's `forward`. The input may come by position or under any keyword."""
    recipe, inputs = untraced(resolve_recipe, module, recipe_of, op_of), (*args, *kwargs.values())
    if not isinstance(recipe, str) and len(inputs) == 1:
        x = inputs[0]
        if not is_dtensor(x) and x.is_floating_point() and (recipe.op != "group_norm" or x.is_contiguous()):
            return recipe.run(module, x)
        activity.note(module, recipe.op, "its input is a DTensor, channels last, or not floating-point")
    return type(module).forward(module, *args, **kwargs)
