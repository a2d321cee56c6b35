"""Recognises the RMSNorm with a SiLU gate that follows a state-space or linear-attention mixer."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core import activity
from ..core.torch_private import children_of, untraced
from ..ops.glu import reference as reference_glu
from ..ops.glu.op import promoting_glu
from ..ops.norm import reference as reference_norm
from ..ops.norm.op import rms_norm
from . import norm, probe
from .guards import Guard
from .op_monitor import VIEW_OPS
from .verdict import resolve_recipe, verdict

_OPERATIONS = norm.OPERATIONS | VIEW_OPS | {"silu", "sigmoid", "squeeze", "unsqueeze"}


def _reference_norm(x: Tensor, weight: Tensor | None, eps: float, casting_mode: str) -> Tensor:
    rounding = reference_norm.rounding(x.dtype, weight, casting_mode)
    return reference_norm.norm(x, weight, None, reference_norm.NormSettings(*rounding, eps))


class GatedNormRecipe(NamedTuple):
    eps: float
    gate_first: bool  # whether the gate is applied before the norm, or after it
    groups: int  # the number of groups of features, each of which is normalised separately
    promotes: bool  # the result has the promoted dtype of x and the weight, not that of x

    def run(
        self,
        module: Any,
        x: Tensor,
        gate: Tensor,
        glu: Callable[..., Tensor] = promoting_glu,
        rms: Callable[..., Tensor] = rms_norm,
    ) -> Tensor:
        """Compute the recognised module with our ops. A probe passes their references as `glu` and `rms`."""
        weight, eps = module.weight, self.eps
        y = glu(gate, x, "silu") if self.gate_first else x
        if self.groups == 1:
            y = rms(y, weight, eps, casting_mode="none" if self.promotes else "gemma")
        else:
            y = weight * rms(y.unflatten(-1, (self.groups, -1)), None, eps, casting_mode="none").flatten(-2)
        y = y if self.gate_first else glu(gate, y, "silu")
        return y.to(torch.promote_types(x.dtype, weight.dtype) if self.promotes else x.dtype)


def is_candidate(module: nn.Module) -> bool:
    return norm.is_candidate(module) and "gate" in inspect.signature(type(module).forward).parameters


def recognise(module: nn.Module, _: Guard | None = None) -> GatedNormRecipe | str:
    state = dict(itertools.chain(module.named_parameters(), module.named_buffers()))
    if children_of(module) or list(state) != ["weight"] or probe.input_count(module) != 2:
        return "it is not a weight, applied to an input and a gate"
    return probe.run_trials(lambda trial: _probe(module, norm.width(module), trial), _OPERATIONS)


def _probe(module: nn.Module, width: int, trial: probe.Trial) -> GatedNormRecipe | str:
    x, gate, weight = (
        trial.rows_of_all_magnitudes(width),
        2 * trial.noise(*trial.leading, width),
        trial.noise(width),
    )
    leaves = [t.requires_grad_() for t in (x, gate, weight)]
    sandboxed = trial.with_weights(trial.sandbox_copy(module), weight=weight)
    promotes = trial.run(sandboxed, sandboxed, [x.to(trial.half), gate.to(trial.half)]).dtype == torch.float32
    expected = probe.outputs_and_grads([trial.run(sandboxed, sandboxed, [x, gate])], leaves)

    # An integer attribute that divides the width may be the size of a group, or the number of groups.
    sizes = [n for n in vars(module).values() if type(n) is int and n > 0 and width % n == 0]
    counts = sorted({1, *sizes, *(width // n for n in sizes)})
    for eps, groups, gate_first in itertools.product(norm.eps_candidates(trial), counts, (False, True)):
        recipe = GatedNormRecipe(eps, gate_first, groups, promotes)
        ours = functools.partial(recipe.run, sandboxed, glu=reference_glu.glu, rms=_reference_norm)
        if probe.agree(expected, probe.outputs_and_grads([ours(x, gate)], leaves)):
            agrees = probe.agree_in_16_bits(trial, sandboxed, sandboxed, ours, [x, gate])
            return recipe if agrees else "it casts in a way that we do not have"
    return "it computes something other than an RMSNorm with a SiLU gate"


def recipe_of(module: nn.Module) -> GatedNormRecipe | str:
    return verdict(module, recognise)


def op_of(module: nn.Module, found: GatedNormRecipe | str) -> str:
    return "rms_norm"


def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    """Replaces a gated norm's `forward`."""
    recipe = untraced(resolve_recipe, module, recipe_of, op_of)
    if not isinstance(recipe, str):
        inputs = [*args, *(value for name, value in kwargs.items() if name != "gate")]
        inputs += [kwargs["gate"]] if "gate" in kwargs else []
        if len(inputs) == 2 and inputs[1] is not None and inputs[0].shape == inputs[1].shape:
            return recipe.run(module, *inputs)
        activity.note(module, "rms_norm", "it was given no gate of its input's shape")
    return type(module).forward(module, *args, **kwargs)
