"""Recognises an RMSNorm or a LayerNorm, its offset and its rounding order."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from ..blocks.norms import NormRecipe
from ..core import activity
from ..core.torch_private import children_of, untraced
from ..ops.norm import reference
from ..ops.norm.op import CASTING_MODES, norm
from . import probe
from .guards import Guard, shape_of
from .verdict import noted, verdict

OPERATIONS = probe.ARITHMETIC | {
    *"mean sum var std norm linalg_vector_norm sqrt rsqrt reciprocal layer_norm rms_norm".split()
}
#: Set on a norm whose caller may change the input in place afterwards, which backward would need.
COPIES_INPUT = "_liger_copies_input"


def vectors(module: nn.Module) -> tuple[Any, Any]:
    return getattr(module, "weight", None), getattr(module, "bias", None)


def _shape(module: nn.Module) -> Any:
    shapes = [shape_of(v) for v in vectors(module) if v is not None]
    return shapes[0] if shapes else getattr(module, "normalized_shape", (96,))


def width(module: nn.Module) -> int:
    return _shape(module)[0]


def is_candidate(module: nn.Module) -> bool:
    name = type(module).__name__
    if children_of(module):
        return name.endswith(("RMSNorm", "LayerNorm"))
    has_eps = any("eps" in key and isinstance(value, float) for key, value in vars(module).items())
    return "RMSNorm" in name or "LayerNorm" in name or has_eps


def epsilons(trial: probe.Trial) -> list[float]:
    """The numbers in the last run that may have been eps."""
    added = (trial.constants.get(name, ()) for name in ("add", "layer_norm", "rms_norm", "group_norm"))
    return sorted({number for numbers in added for number in numbers if 0 <= number < 1}) or [0.0]


def recognise(module: nn.Module, _: Guard | None = None) -> NormRecipe | str:
    state = [name for name, _ in itertools.chain(module.named_parameters(), module.named_buffers())]
    others = [name for name in (*state, *children_of(module)) if name not in ("weight", "bias")]
    if others:
        return f"it holds {others[0]} beside a weight and a bias"
    shape = _shape(module)
    if not isinstance(shape, (tuple, list)) or len(shape) != 1:
        return f"it norms over the shape {shape}, not over the last dimension"
    if probe.inputs(module) != 1:
        return "its forward takes more than one input"
    casts = False

    def in_trial(trial: probe.Trial) -> NormRecipe | str:
        """A cast for the GPU does nothing to a trial's tensors, so the one seen for the CPU stands for it."""
        nonlocal casts
        if isinstance(found := _probe(module, trial), str):
            return found
        casts |= found.casts_under_autocast
        return found._replace(casts_under_autocast=True, follows_autocast=False) if casts else found

    return probe.confirmed(in_trial, OPERATIONS)


def _reference(recipe: NormRecipe, twin: nn.Module, x: Tensor) -> Tensor:
    n = recipe.of(*vectors(twin), x.dtype)
    return reference.norm(x, n.weight, n.bias, n.settings(x, x.dtype))


def _probe(module: nn.Module, trial: probe.Trial) -> NormRecipe | str:
    twin = trial.specimen(module)
    x = trial.rows_of_every_size(width(module))
    weight, bias = (None if v is None else trial.noise(width(module)) for v in vectors(module))
    leaves = [t.requires_grad_() for t in (x, weight, bias) if t is not None]

    def holding(dtype: torch.dtype) -> nn.Module:
        weights = {"weight": weight, "bias": bias}
        return trial.holding(twin, **{name: v if v is None else v.to(dtype) for name, v in weights.items()})

    def theirs(x: Tensor, dtype: torch.dtype, cast: bool = False) -> Tensor:
        return trial.run(holding(dtype), twin, [x], cast)

    expected = probe.behaviour([theirs(x, torch.float32)], leaves)
    for eps, offset, center in itertools.product([*epsilons(trial), None], (0, 1), (False, True)):
        recipe = NormRecipe(eps, offset, center)
        if probe.agree(expected, probe.behaviour([_reference(recipe, twin, x)], leaves)):
            break
    else:
        return "it computes something other than an RMSNorm or a LayerNorm"
    casts = not probe.agree(expected[:1], [theirs(x, torch.float32, cast=True)])
    follows = trial.last == "layer_norm" and trial.last_under_autocast
    recipe = recipe._replace(follows_autocast=follows, casts_under_autocast=casts)

    trials = []
    for x_dtype, dtype in (
        (trial.half, trial.half),
        (trial.half, torch.float32),
        (torch.float32, trial.half),
    ):
        try:
            trials.append((x.to(x_dtype), dtype, theirs(x.to(x_dtype), dtype)))
        except RuntimeError:  # what PyTorch's own norms refuse, a model cannot be relying on
            if x_dtype == dtype:
                raise
    for casts_to_weight, rounds_offset, mode in itertools.product(
        (False, True), (False, True)[: 1 + offset], CASTING_MODES
    ):
        recipe = recipe._replace(
            casting_mode=mode, rounds_offset=rounds_offset, casts_to_weight=casts_to_weight
        )
        if all(
            probe.agree([y], [_reference(recipe, holding(dtype), x)], 0.02)
            if recipe.serves(x, holding(dtype).weight)
            else y.dtype == dtype
            for x, dtype, y in trials
        ):
            return recipe
    return "it rounds in an order that no casting mode has"


def recipe_of(module: nn.Module) -> NormRecipe | str:
    return verdict(module, recognise)


def op_of(module: nn.Module, found: NormRecipe | str) -> str:
    center = "LayerNorm" in type(module).__name__ if isinstance(found, str) else found.center
    return "layer_norm" if center else "rms_norm"


def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    """Stands in for a norm's own `forward`, whatever that calls its input."""
    recipe, inputs = untraced(noted, module, recipe_of, op_of), (*args, *kwargs.values())
    if not isinstance(recipe, str):
        weight, bias = vectors(module)
        if len(inputs) == 1 and isinstance(x := inputs[0], Tensor) and recipe.serves(x, weight):
            return norm(x.clone() if COPIES_INPUT in vars(module) else x, recipe.of(weight, bias, x.dtype))
        activity.note(module, op_of(module, recipe), "our op does not round as it does in these dtypes")
    return type(module).forward(module, *args, **kwargs)
