"""Recognises the RMSNorm with a SiLU gate that follows a state-space or linear-attention mixer."""

from __future__ import annotations

import inspect
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ops.glu import reference as reference_glu
from ..ops.glu.op import promoting_glu
from ..ops.norm import reference as reference_norm
from ..ops.norm.op import rms_norm
from . import norm, probe


def _reference_norm(x: Tensor, weight: Tensor | None, eps: float, casting_mode: str) -> Tensor:
    rounding = reference_norm.rounding(x.dtype, weight, casting_mode)
    return reference_norm.norm(x, weight, None, reference_norm.NormSettings(*rounding, eps))


class Recipe(NamedTuple):
    eps: str
    gate_first: bool
    groups: int  # of features that are normed apart
    promotes: bool  # the result has the promoted dtype of x and the weight, not that of x

    def run(
        self, module: Any, x: Tensor, gate: Tensor, glu: Any = promoting_glu, rms: Any = rms_norm
    ) -> Tensor:
        """The recognised module, on our ops."""
        weight, eps = module.weight, getattr(module, self.eps)
        y = glu(gate, x, "silu") if self.gate_first else x
        if self.groups == 1:
            y = rms(y, weight, eps, casting_mode="none" if self.promotes else "gemma")
        else:
            y = weight * rms(y.unflatten(-1, (self.groups, -1)), None, eps, casting_mode="none").flatten(-2)
        y = y if self.gate_first else glu(gate, y, "silu")
        return y.to(torch.promote_types(x.dtype, weight.dtype) if self.promotes else x.dtype)


def is_candidate(module: nn.Module) -> bool:
    return norm.is_candidate(module) and "gate" in inspect.signature(type(module).forward).parameters


def recognise(module: nn.Module) -> Recipe | str:
    state = dict(itertools.chain(module.named_parameters(), module.named_buffers()))
    names = norm.eps_names(module)
    if module._modules or list(state) != ["weight"] or len(names) != 1 or probe.inputs(module) != 2:
        return "it is not a weight and an eps, applied to an input and a gate"
    return probe.isolated(lambda generator: _probe(module, names[0], norm.width(module), generator))


def _probe(module: nn.Module, eps: str, width: int, generator: torch.Generator) -> Recipe | str:
    twin = probe.specimen(module)
    x, gate = probe.rows_of_every_size(generator, width), 2 * probe.noise(generator, 2, 3, width)
    weight = vars(twin)["weight"] = probe.noise(generator, width)
    leaves = [t.requires_grad_() for t in (x, gate, weight)]
    expected = probe.behaviour([twin(x, gate)], leaves)
    promotes = twin(x.bfloat16(), gate.bfloat16()).dtype == torch.float32

    sizes = [n for n in vars(module).values() if type(n) is int and n > 0 and width % n == 0]
    for groups, gate_first in itertools.product(
        sorted({1, *sizes, *(width // n for n in sizes)}), (False, True)
    ):
        recipe = Recipe(eps, gate_first, groups, promotes)
        ours = recipe.run(twin, x, gate, reference_glu.glu, _reference_norm)
        if probe.agree(expected, probe.behaviour([ours], leaves)):
            return recipe
    return "it computes something other than an RMSNorm with a SiLU gate"
