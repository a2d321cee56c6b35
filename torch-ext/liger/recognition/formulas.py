"""Recognises a GroupNorm, a PolyNorm, a dynamic tanh or a squared ReLU."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import functional as formulas
from ..core.sharding import is_dtensor
from . import norm, probe
from .verdict import verdict

#: A switch of `apply` -> the names of the classes that may be that op.
_NAMES = {
    "group_norm": "GroupNorm",
    "poly_norm": "PolyNorm",
    "dyt": "DyT|DynamicTanh",
    "relu_squared": "ReLUSquared|SquaredReLU",
}


class Recipe(NamedTuple):
    op: str
    eps: str | None
    vectors: tuple[str, ...]  # the module's parameters, in the order of the op's
    promotes: bool = False  # the result has the promoted dtype of x and the parameters, not the op's own

    def run(self, module: Any, x: Tensor) -> Tensor:
        """The recognised module, on our op."""
        parameters = [getattr(module, name) for name in self.vectors]
        if is_dtensor(x) or (self.op == "group_norm" and not x.is_contiguous()):  # channels last stays so
            return type(module).forward(module, x)
        groups = (module.num_groups,) if self.op == "group_norm" else ()
        eps = {} if self.eps is None else {"eps": getattr(module, self.eps)}
        y = getattr(formulas, self.op)(x, *groups, *parameters, **eps)
        if self.op in ("group_norm", "relu_squared"):
            return y
        return y.to(torch.promote_types(x.dtype, parameters[-1].dtype) if self.promotes else x.dtype)


def candidate_for(module: nn.Module) -> str | None:
    name = type(module).__name__
    return (
        None
        if module._modules
        else next((op for op, names in _NAMES.items() if re.search(names, name)), None)
    )


def recognise(module: nn.Module) -> Recipe | str:
    names, held = norm.eps_names(module), dict(module.named_parameters())
    vectors = tuple(name for name in ("alpha", "weight", "gamma", "bias", "beta") if name in held)
    if len(vectors) != len(held) or list(module.buffers()) or len(names) > 1 or probe.inputs(module) != 1:
        return "it holds or takes more than our op does"
    if candidate_for(module) == "group_norm" and type(module).forward is not nn.GroupNorm.forward:
        return "its forward is not PyTorch's, and may depend on the number of dimensions"
    recipe = Recipe(str(candidate_for(module)), names[0] if names else None, vectors)
    return probe.isolated(lambda generator: _probe(module, recipe, generator))


def _probe(module: nn.Module, recipe: Recipe, generator: torch.Generator) -> Recipe | str:
    twin: Any = probe.specimen(module)
    vectors = [probe.noise(generator, 1, *probe.shape(getattr(module, name)))[0] for name in recipe.vectors]
    width = vectors[1].shape[0] if recipe.op == "dyt" else getattr(module, "num_channels", 24)
    x = probe.rows_of_every_size(generator, width) / 100
    x = x.mT if recipe.op == "group_norm" else x

    def behaviour(function: Any, dtype: torch.dtype) -> list[Tensor]:
        leaves = [t.to(dtype).clone().requires_grad_() for t in (x, *vectors)]
        vars(twin).update(zip(recipe.vectors, leaves[1:]))
        return [t.float().flatten() for t in probe.behaviour([function(leaves[0])], leaves)]

    # In float64 an op runs on its reference, wherever Triton is.
    if not probe.agree(
        behaviour(twin, torch.float64), behaviour(lambda x: recipe.run(twin, x), torch.float64)
    ):
        return f"it computes something other than {recipe.op}"
    vars(twin).update(zip(recipe.vectors, vectors))
    return recipe._replace(promotes=recipe.op != "group_norm" and twin(x.bfloat16()).dtype == torch.float32)


def forward(module: nn.Module, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """Stands in for a recognised module's own, whatever that calls its input."""
    return verdict(module, recognise).run(module, *args, *kwargs.values())
