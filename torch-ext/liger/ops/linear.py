"""A model's projections inside our ops: when that is the same as calling them, and their GEMMs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.autograd import autocast_dtype
from ..core.modules import can_skip, is_plain
from ..core.registry import op


def parameters(modules: Sequence[Any], dtype: torch.dtype, beside: Tensor) -> list[Any] | None:
    """The weights and biases as they would meet an input of `dtype`, if all modules are bare `Linear`s."""
    cast, device, found = autocast_dtype(beside), beside.device, []
    for module in modules:
        if type(module) is not nn.Linear or "forward" in vars(module) or not can_skip(module):
            return None
        found += [module.weight, module.bias]
    for t in found:
        if t is not None and not (is_plain(t) and t.device == device and (cast or t.dtype == dtype)):
            return None
    return found if cast is None else [None if t is None else t.to(cast) for t in found]


def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For a `Function`, whose output could not be changed in place if it were a view."""
    y = F.linear(x, weight, bias)
    return y.detach() if torch.compiler.is_compiling() or y._is_view() else y


def rows(x: Any) -> Any:
    """As a matrix. Every view costs the host microseconds, so the functions below take such."""
    if x is None:
        return None
    return x[None] if x.dim() == 1 else x.flatten(0, -2)


def parameter_gradients(x: Any, dy: Any, needs: Sequence[bool]) -> tuple[Tensor | None, Tensor | None]:
    return dy.t().mm(x) if needs[0] else None, dy.sum(0) if needs[1] else None


@op("linear_input_gradient", lambda dy, weight, *_: dy.new_empty((dy.shape[0], weight.shape[1])))
def input_gradient(dy: Tensor, weight: Tensor, dys: list[Tensor], weights: list[Tensor]) -> Tensor:
    """Σ dy @ weight over projections of one input, added up inside the GEMMs. The compiler would copy."""
    dx = torch.mm(dy, weight, out=dy.new_empty(dy.shape[0], weight.shape[1]))  # autocast leaves `out` alone
    for dy, weight in zip(dys, weights):
        dx.addmm_(dy, weight)
    return dx


class Ahead(NamedTuple):
    """Goes to a module in the place of its input, with what some of its projections make of that, by name."""

    x: Tensor
    results: dict[str, Tensor]


def opened(x: Any) -> tuple[Tensor, dict[str, Tensor]]:
    return (x.x, x.results) if isinstance(x, Ahead) else (x, {})


def call(owner: nn.Module, name: str, x: Tensor, results: dict[str, Tensor]) -> Tensor:
    """`owner.name(x)`, which the op that made `x` may have computed already."""
    return results.pop(name) if name in results else getattr(owner, name)(x)
