"""Recognises an RMSNorm or a LayerNorm: its eps, the offset on its weight, and its rounding order."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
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
from .verdict import resolve_recipe, verdict

OPERATIONS = probe.ARITHMETIC | {
    *"mean sum var std norm linalg_vector_norm sqrt rsqrt reciprocal layer_norm rms_norm".split()
}
#: Marks a norm that must clone its input: backward reads it, and the parent module may overwrite it.
COPIES_INPUT = "_liger_copies_input"


def weight_and_bias(module: nn.Module) -> tuple[Tensor | None, Tensor | None]:
    return getattr(module, "weight", None), getattr(module, "bias", None)


def _normalized_shape(module: nn.Module) -> Sequence[int]:
    """The shape of the parameters. A norm with none and no stated shape takes any width, so use 96."""
    shapes = [shape_of(v) for v in weight_and_bias(module) if v is not None]
    return shapes[0] if shapes else getattr(module, "normalized_shape", (96,))


def width(module: nn.Module) -> int:
    return _normalized_shape(module)[0]


def is_candidate(module: nn.Module) -> bool:
    name = type(module).__name__
    if children_of(module):
        return name.endswith(("RMSNorm", "LayerNorm"))
    has_eps = any("eps" in key and isinstance(value, float) for key, value in vars(module).items())
    return "RMSNorm" in name or "LayerNorm" in name or has_eps


def eps_candidates(trial: probe.Trial) -> list[float]:
    """The constants of the trial's last run that may have been eps."""
    added = (trial.constants.get(name, ()) for name in ("add", "layer_norm", "rms_norm", "group_norm"))
    return sorted({number for numbers in added for number in numbers if 0 <= number < 1}) or [0.0]


def recognise(module: nn.Module, _: Guard | None = None) -> NormRecipe | str:
    state = [name for name, _ in itertools.chain(module.named_parameters(), module.named_buffers())]
    others = [name for name in (*state, *children_of(module)) if name not in ("weight", "bias")]
    if others:
        return f"it holds {others[0]} beside a weight and a bias"
    shape = _normalized_shape(module)
    if not isinstance(shape, (tuple, list)) or len(shape) != 1:
        return f"it norms over the shape {shape}, not over the last dimension"
    if probe.input_count(module) != 1:
        return "its forward takes more than one input"
    casts = False

    def in_trial(trial: probe.Trial) -> NormRecipe | str:
        """Carry `casts_under_autocast` over from the CPU trials to those on the pretended GPU.

        A cast for CUDA's autocast does nothing to a trial's CPU tensors, so it cannot be observed there.
        """
        nonlocal casts
        if isinstance(found := _probe(module, trial), str):
            return found
        casts |= found.casts_under_autocast
        return found._replace(casts_under_autocast=True, follows_autocast=False) if casts else found

    return probe.run_trials(in_trial, OPERATIONS)


def _reference(recipe: NormRecipe, sandboxed: nn.Module, x: Tensor) -> Tensor:
    operands = recipe.to_norm(*weight_and_bias(sandboxed), x.dtype)
    return reference.norm(x, operands.weight, operands.bias, operands.settings(x, x.dtype))


def _probe(module: nn.Module, trial: probe.Trial) -> NormRecipe | str:
    sandboxed = trial.sandbox_copy(module)
    x = trial.rows_of_all_magnitudes(width(module))
    weight, bias = (None if v is None else trial.noise(width(module)) for v in weight_and_bias(module))
    leaves = [t.requires_grad_() for t in (x, weight, bias) if t is not None]

    def with_dtype(dtype: torch.dtype) -> nn.Module:
        weights = {"weight": weight, "bias": bias}
        return trial.with_weights(
            sandboxed, **{name: v if v is None else v.to(dtype) for name, v in weights.items()}
        )

    def theirs(x: Tensor, dtype: torch.dtype, use_autocast: bool = False) -> Tensor:
        return trial.run(with_dtype(dtype), sandboxed, [x], use_autocast)

    # First the mathematics, in fp32.
    expected = probe.outputs_and_grads([theirs(x, torch.float32)], leaves)
    for eps, offset, center in itertools.product([*eps_candidates(trial), None], (0, 1), (False, True)):
        recipe = NormRecipe(eps, offset, center)
        if probe.agree(expected, probe.outputs_and_grads([_reference(recipe, sandboxed, x)], leaves)):
            break
    else:
        return "it computes something other than an RMSNorm or a LayerNorm"
    casts = not probe.agree(expected[:1], [theirs(x, torch.float32, use_autocast=True)])
    follows = trial.last_operation == "layer_norm" and trial.last_under_autocast
    recipe = recipe._replace(follows_autocast=follows, casts_under_autocast=casts)

    # Then the rounding order, from each mix of 16-bit and fp32 inputs and parameters.
    cases = []
    for x_dtype, dtype in (
        (trial.half, trial.half),
        (trial.half, torch.float32),
        (torch.float32, trial.half),
    ):
        try:
            cases.append((x.to(x_dtype), dtype, theirs(x.to(x_dtype), dtype)))
        except RuntimeError:  # PyTorch's own norms refuse some mixes, so no model relies on those
            if x_dtype == dtype:
                raise
    for casts_to_weight, rounds_offset, mode in itertools.product(
        (False, True), (False, True)[: 1 + offset], CASTING_MODES
    ):
        recipe = recipe._replace(
            casting_mode=mode, rounds_offset=rounds_offset, casts_to_weight=casts_to_weight
        )
        if all(
            probe.agree([y], [_reference(recipe, with_dtype(dtype), x)], 0.02)
            if recipe.serves(x, weight_and_bias(with_dtype(dtype))[0])
            else y.dtype == dtype
            for x, dtype, y in cases
        ):
            return recipe
    return "it rounds in an order that no casting mode has"


def recipe_of(module: nn.Module) -> NormRecipe | str:
    return verdict(module, recognise)


def op_of(module: nn.Module, found: NormRecipe | str) -> str:
    center = "LayerNorm" in type(module).__name__ if isinstance(found, str) else found.center
    return "layer_norm" if center else "rms_norm"


def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    """Replaces a norm's `forward`. The input may come by position or under any keyword."""
    recipe, inputs = untraced(resolve_recipe, module, recipe_of, op_of), (*args, *kwargs.values())
    if not isinstance(recipe, str):
        weight, bias = weight_and_bias(module)
        if len(inputs) == 1 and isinstance(x := inputs[0], Tensor) and recipe.serves(x, weight):
            return norm(
                x.clone() if COPIES_INPUT in vars(module) else x, recipe.to_norm(weight, bias, x.dtype)
            )
        activity.note(module, op_of(module, recipe), "our op does not round as it does in these dtypes")
    return type(module).forward(module, *args, **kwargs)
