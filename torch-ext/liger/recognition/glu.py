"""Recognises a gated MLP: its projections, its activation and any constant factors."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core.modules import has_hooks
from ..ops import linear
from ..ops.glu import reference
from ..ops.glu.op import projected_glu
from . import probe

#: Gate, up and down; or gate and up packed into one, and down.
_PROJECTIONS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("gate_up_proj", "down_proj"),
    ("input_linear", "output_linear"),
)
_WIDTH = 64


class Recipe(NamedTuple):
    projections: tuple[str, ...]
    activation: str
    factors: tuple[str | None, str | None]  # the attributes that multiply the gate and the result
    skipped: tuple[tuple[str, type], ...]  # the children that our forward does not call
    numbers: tuple[tuple[str, float], ...] = ()  # others that it or those children held, as a dropout's rate

    def holds_for(self, module: nn.Module) -> bool:
        """False once a skipped child has got a hook or is of another kind, or a number has changed."""
        return all(
            type(getattr(module, name)) is cls and not has_hooks(getattr(module, name))
            for name, cls in self.skipped
        ) and all(operator.attrgetter(path)(module) == value for path, value in self.numbers)

    def run(self, module: nn.Module, x: Tensor, glu: Callable[..., Tensor] = projected_glu) -> Tensor:
        """The recognised module, on our op."""
        x, ahead = linear.opened(x)
        inner = [linear.call(module, name, x, ahead) for name in self.projections[:-1]]
        gate, up = inner if len(inner) == 2 else (inner[0], None)
        if self.factors[0] is not None:
            gate, up = reference.halves(gate, up)
            gate = gate * getattr(module, self.factors[0])
        y = glu(gate, up, self.activation, getattr(module, self.projections[-1]))
        return y if self.factors[1] is None else y * getattr(module, self.factors[1])


class _Mixer(nn.Module):
    """Stands in for a projection, whatever that is: a Linear, an adapter or a quantised layer."""

    def __init__(self, generator: torch.Generator, outputs: int) -> None:
        super().__init__()
        self.weight = probe.noise(generator, _WIDTH, outputs) / _WIDTH**0.5

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight


def _reference(gate: Tensor, up: Tensor | None, activation: str, down: nn.Module) -> Tensor:
    return down(reference.glu(gate, up, activation))


def _projections(module: nn.Module) -> tuple[str, ...]:
    return next((names for names in _PROJECTIONS if all(name in module._modules for name in names)), ())


def is_candidate(module: nn.Module) -> bool:
    return bool(_projections(module))


def recognise(module: nn.Module) -> Recipe | str:
    names = _projections(module)
    if not names:
        return "it has no gate, up and down projections"
    for name, _ in itertools.chain(module.named_parameters(), module.named_buffers()):
        if name.split(".")[0] not in names:
            return f"it holds {name} beside its projections"
    if probe.inputs(module) != 1:
        return "its forward takes more than one input"
    return probe.isolated(lambda generator: _probe(module, names, generator))


def _probe(module: nn.Module, names: tuple[str, ...], generator: torch.Generator) -> Recipe | str:
    widths = (_WIDTH,) * 3 if len(names) == 3 else (2 * _WIDTH, _WIDTH)
    twin = probe.specimen(module, **{name: _Mixer(generator, width) for name, width in zip(names, widths)})
    x = probe.rows_of_every_size(generator, _WIDTH).requires_grad_()
    expected = probe.behaviour([twin(x)], [x])

    skipped = tuple((name, type(child)) for name, child in module.named_children() if name not in names)
    numbers: list[Any] = [None, *(name for name, value in vars(module).items() if type(value) is float)]
    for factors, activation in itertools.product(
        itertools.product(numbers, repeat=2), ("silu", "gelu_tanh", "gelu")
    ):
        recipe = Recipe(names, activation, (factors[0], factors[1]), skipped)
        if probe.agree(expected, probe.behaviour([recipe.run(twin, x, _reference)], [x])):
            owners = {"": module, **{f"{name}.": getattr(module, name) for name, _ in skipped}}
            held = {
                prefix + name: value
                for prefix, owner in owners.items()
                for name, value in vars(owner).items()
                if type(value) is float or (type(value) is int and value == 0)
            }
            return recipe._replace(numbers=tuple(item for item in held.items() if item[0] not in factors))
    return "it computes something other than SwiGLU or GeGLU"
