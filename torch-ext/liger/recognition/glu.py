"""Recognises a gated MLP: its projections, its activation and any constant factors."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..blocks.mlp import projected_glu
from ..blocks.tiled import tiled
from ..core.torch_private import children_of, untraced
from ..ops.glu import reference
from . import probe
from .guards import Guard
from .verdict import noted, verdict

ACTIVATIONS = probe.ARITHMETIC | {
    *"silu gelu sigmoid tanh erf chunk split split_with_sizes tensor_split getitem".split()
}
#: Gate, up and down; or gate and up packed into one, and down. Under other names, their sizes tell.
_USUAL_NAMES = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("gate_up_proj", "down_proj"),
    ("input_linear", "output_linear"),
    ("Wi", "Wo"),
)
_WIDTH = 64


class Recipe(NamedTuple):
    projections: tuple[str, ...]
    activation: str
    gate_factor: float = 1.0
    output_factor: float = 1.0

    def run(self, module: nn.Module, x: Tensor, glu: Callable[..., Tensor] = projected_glu) -> Tensor:
        """The recognised module, on our op."""
        inner = [getattr(module, name)(x) for name in self.projections[:-1]]
        gate, up = inner if len(inner) == 2 else (inner[0], None)
        if self.gate_factor != 1:
            gate, up = reference.halves(gate, up)
            gate = gate * self.gate_factor
        y = glu(gate, up, self.activation, getattr(module, self.projections[-1]))
        return y if self.output_factor == 1 else y * self.output_factor


def _reference(gate: Tensor, up: Tensor | None, activation: str, down: nn.Module) -> Tensor:
    return down(reference.glu(gate, up, activation))


def _orders(module: nn.Module) -> list[tuple[str, ...]]:
    """The ways in which its children may be gate, up and down."""
    children = children_of(module)
    named: list[tuple[str, ...]] = [
        names for names in _USUAL_NAMES if all(name in children for name in names)
    ]
    sizes = {
        n: (c.in_features, c.out_features)
        for n, c in children.items()
        if all(isinstance(getattr(c, size, None), Integral) for size in ("in_features", "out_features"))
    }
    if named or len(sizes) not in (2, 3):
        return named[:1]

    def fits(names: tuple[str, ...]) -> bool:
        inner, hidden = sizes[names[-1]]
        before = (hidden, inner if len(names) == 3 else 2 * inner)
        return inner > hidden and all(sizes[name] == before for name in names[:-1])

    return list(filter(fits, itertools.permutations(sizes)))


def is_candidate(module: nn.Module) -> bool:
    return bool(_orders(module))


def _guard(module: nn.Module) -> Guard:
    projections = {name for order in _orders(module) for name in order}
    return Guard(module, follows=lambda path: path.split(".")[0] not in projections)


def recognise(module: nn.Module, _: Guard | None = None) -> Recipe | str:
    found: Recipe | str = "it has no gate, up and down projections"
    for names in _orders(module):
        for name, _tensor in itertools.chain(module.named_parameters(), module.named_buffers()):
            if name.split(".")[0] not in names:
                return f"it holds {name} beside its projections"
        if probe.inputs(module) != 1:
            return "its forward takes more than one input"
        found = probe.confirmed(functools.partial(_probe, module, names), ACTIVATIONS)
        if not isinstance(found, str):
            break
    return found


def _mixer(weight: Tensor, x: Tensor) -> Tensor:
    """Stands in for a projection, whatever that is: a Linear, an adapter or a quantised layer."""
    return x @ weight.to(x.dtype)


def _probe(module: nn.Module, names: tuple[str, ...], trial: probe.Trial) -> Recipe | str:
    widths = (_WIDTH,) * 3 if len(names) == 3 else (2 * _WIDTH, _WIDTH)
    mixers = [functools.partial(_mixer, trial.noise(_WIDTH, width) / _WIDTH**0.5) for width in widths]
    twin = trial.specimen(module, **dict(zip(names, mixers)))
    x = trial.rows_of_every_size(_WIDTH).requires_grad_()
    expected = probe.behaviour([trial.run(twin, twin, [x])], [x])

    factors = [1.0, *sorted(trial.constants.get("mul", ()))]
    for gate, output, activation in itertools.product(factors, factors, ("silu", "gelu_tanh", "gelu")):
        recipe = Recipe(names, activation, float(gate), float(output))
        ours = functools.partial(recipe.run, twin, glu=_reference)
        if probe.agree(expected, probe.behaviour([ours(x)], [x])):
            agrees = probe.agree_in_16_bits(trial, twin, twin, ours, [x])
            return recipe if agrees else "it casts in a way that we do not have"
    return "it computes something other than SwiGLU or GeGLU"


def recipe_of(module: nn.Module) -> Recipe | str:
    return verdict(module, recognise, _guard)


def op_of(module: nn.Module, found: Recipe | str) -> str:
    return "swiglu" if isinstance(found, str) or found.activation == "silu" else "geglu"


def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    """Stands in for a gated MLP's own `forward`, whatever that calls its input."""
    recipe = untraced(noted, module, recipe_of, op_of)
    if isinstance(recipe, str) or len(args) + len(kwargs) != 1:
        return type(module).forward(module, *args, **kwargs)
    return recipe.run(module, *args, *kwargs.values())


def tiled_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    recipe = untraced(noted, module, recipe_of, op_of)
    if isinstance(recipe, str) or len(args) + len(kwargs) != 1:
        return type(module).forward(module, *args, **kwargs)
    return tiled(recipe.run, module, (*args, *kwargs.values())[0], trusts_hooks=False)
