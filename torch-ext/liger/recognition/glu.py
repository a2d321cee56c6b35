"""Recognises a gated MLP (SwiGLU or GeGLU): its projections, its activation and any constant factors.

The projections are not probed. They are still called as modules, so adapters and quantised layers work.
"""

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
from .verdict import resolve_recipe, verdict

ACTIVATIONS = probe.ARITHMETIC | {
    *"silu gelu sigmoid tanh erf chunk split split_with_sizes tensor_split getitem".split()
}
#: Names of the gate, up and down projections; or of a fused gate-and-up projection, and down.
_USUAL_NAMES = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("gate_up_proj", "down_proj"),
    ("input_linear", "output_linear"),
    ("Wi", "Wo"),
)
#: The hidden and the intermediate size in a probe.
_WIDTH = 64


class GLURecipe(NamedTuple):
    projections: tuple[str, ...]  # the children's names: gate, up and down; or gate-and-up, and down
    activation: str
    gate_factor: float = 1.0
    output_factor: float = 1.0

    def run(self, module: nn.Module, x: Tensor, glu: Callable[..., Tensor] = projected_glu) -> Tensor:
        """Compute the recognised module with our op. A probe passes the reference as `glu`."""
        inner = [getattr(module, name)(x) for name in self.projections[:-1]]
        gate, up = inner if len(inner) == 2 else (inner[0], None)
        if self.gate_factor != 1:
            gate, up = reference.halves(gate, up)
            gate = gate * self.gate_factor
        y = glu(gate, up, self.activation, getattr(module, self.projections[-1]))
        return y if self.output_factor == 1 else y * self.output_factor


def _reference(gate: Tensor, up: Tensor | None, activation: str, down: nn.Module) -> Tensor:
    return down(reference.glu(gate, up, activation))


def _projection_orders(module: nn.Module) -> list[tuple[str, ...]]:
    """Each way in which the children may be gate, up and down: by their names, or else by their sizes."""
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
    return bool(_projection_orders(module))


def _guard(module: nn.Module) -> Guard:
    projections = {name for order in _projection_orders(module) for name in order}
    return Guard(module, follows=lambda path: path.split(".")[0] not in projections)


def recognise(module: nn.Module, _: Guard | None = None) -> GLURecipe | str:
    found: GLURecipe | str = "it has no gate, up and down projections"
    for names in _projection_orders(module):
        for name, _tensor in itertools.chain(module.named_parameters(), module.named_buffers()):
            if name.split(".")[0] not in names:
                return f"it holds {name} beside its projections"
        if probe.input_count(module) != 1:
            return "its forward takes more than one input"
        found = probe.run_trials(functools.partial(_probe, module, names), ACTIVATIONS)
        if not isinstance(found, str):
            break
    return found


def _random_projection(weight: Tensor, x: Tensor) -> Tensor:
    """Stands in for a projection in a probe, be it a Linear, an adapter or a quantised layer."""
    return x @ weight.to(x.dtype)


def _probe(module: nn.Module, names: tuple[str, ...], trial: probe.Trial) -> GLURecipe | str:
    widths = (_WIDTH,) * 3 if len(names) == 3 else (2 * _WIDTH, _WIDTH)
    stand_ins = [
        functools.partial(_random_projection, trial.noise(_WIDTH, width) / _WIDTH**0.5) for width in widths
    ]
    sandboxed = trial.sandbox_copy(module, **dict(zip(names, stand_ins)))
    x = trial.rows_of_all_magnitudes(_WIDTH).requires_grad_()
    expected = probe.outputs_and_grads([trial.run(sandboxed, sandboxed, [x])], [x])

    factors = [1.0, *sorted(trial.constants.get("mul", ()))]
    for gate, output, activation in itertools.product(factors, factors, ("silu", "gelu_tanh", "gelu")):
        recipe = GLURecipe(names, activation, float(gate), float(output))
        ours = functools.partial(recipe.run, sandboxed, glu=_reference)
        if probe.agree(expected, probe.outputs_and_grads([ours(x)], [x])):
            agrees = probe.agree_in_16_bits(trial, sandboxed, sandboxed, ours, [x])
            return recipe if agrees else "it casts in a way that we do not have"
    return "it computes something other than SwiGLU or GeGLU"


def recipe_of(module: nn.Module) -> GLURecipe | str:
    return verdict(module, recognise, _guard)


def op_of(module: nn.Module, found: GLURecipe | str) -> str:
    return "swiglu" if isinstance(found, str) or found.activation == "silu" else "geglu"


def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    """Replaces a gated MLP's `forward`. The input may come by position or under any keyword."""
    recipe = untraced(resolve_recipe, module, recipe_of, op_of)
    if isinstance(recipe, str) or len(args) + len(kwargs) != 1:
        return type(module).forward(module, *args, **kwargs)
    return recipe.run(module, *args, *kwargs.values())


def tiled_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    """`forward` for `tiled_mlp`: it runs over tiles of the tokens, and saves only its input."""
    recipe = untraced(resolve_recipe, module, recipe_of, op_of)
    if isinstance(recipe, str) or len(args) + len(kwargs) != 1:
        return type(module).forward(module, *args, **kwargs)
    return tiled(recipe.run, module, (*args, *kwargs.values())[0], trusts_hooks=False)
