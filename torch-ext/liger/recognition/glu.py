"""Recognises a gated MLP and its activation."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ops.glu import glu
from ..reference import glu as reference
from . import probe

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_WIDTH = 64


class Recipe(NamedTuple):
    activation: str
    skipped: tuple[tuple[str, type], ...]  # the children that our forward does not call

    def holds_for(self, module: nn.Module) -> bool:
        """False once a skipped child has got a hook, or was exchanged for another kind."""
        return all(
            type(getattr(module, name)) is cls and not probe.has_hooks(getattr(module, name))
            for name, cls in self.skipped
        )

    def run(self, module: Any, x: Tensor) -> Tensor:
        """The recognised module, on our op."""
        gate, up = module.gate_proj(x), module.up_proj(x)
        if gate.dtype != up.dtype:  # some adapters answer in fp32 under autocast
            dtype = torch.promote_types(gate.dtype, up.dtype)
            gate, up = gate.to(dtype), up.to(dtype)
        return module.down_proj(glu(gate, up, self.activation))


class _Mixer(nn.Module):
    """Stands in for a projection, whatever that is: a Linear, an adapter or a quantised layer."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self.weight = probe.noise(generator, _WIDTH, _WIDTH) / _WIDTH**0.5

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight


def is_candidate(module: nn.Module) -> bool:
    return "down_proj" in module._modules and not {"gate_proj", "gate_up_proj"}.isdisjoint(module._modules)


def recognise(module: nn.Module) -> Recipe | str:
    if not all(name in module._modules for name in PROJECTIONS):
        return "it has no separate gate_proj, up_proj and down_proj"
    for name, _ in itertools.chain(module.named_parameters(), module.named_buffers()):
        if name.split(".")[0] not in PROJECTIONS:
            return f"it holds {name} beside its projections"
    if not probe.takes_one_input(module):
        return "its forward takes more than one input"
    return probe.isolated(lambda generator: _probe(module, generator))


def _probe(module: nn.Module, generator: torch.Generator) -> Recipe | str:
    gate, up, down = mixers = [_Mixer(generator) for _ in PROJECTIONS]
    twin = probe.specimen(module, **dict(zip(PROJECTIONS, mixers)))
    x = probe.rows_of_every_size(generator, _WIDTH).requires_grad_()
    expected = probe.behaviour([twin(x)], [x])
    for activation in ("silu", "gelu_tanh", "gelu"):
        if probe.agree(expected, probe.behaviour([down(reference.glu(gate(x), up(x), activation))], [x])):
            return Recipe(
                activation,
                tuple(
                    (name, type(child)) for name, child in module.named_children() if name not in PROJECTIONS
                ),
            )
    return "it computes something other than SwiGLU or GeGLU"
