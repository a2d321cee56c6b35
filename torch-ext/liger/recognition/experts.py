"""Recognises the experts behind transformers' `ExpertsInterface`, which leaves only their gate open."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core.autograd import autocast_dtype
from ..core.modules import has_hooks, is_plain
from ..ops.experts.op import mixture
from ..ops.experts.reference import Gate
from . import probe


class Recipe(NamedTuple):
    activation: str | None  # None for a gate that is not one of ours, which is then called
    layout: str
    limit: str | None  # this and `alpha` name attributes, whose values are read at each call
    late: bool
    alpha: str | None
    lift: float
    skipped: tuple[tuple[str, type], ...] = ()

    def gate(self, module: nn.Module) -> Gate:
        limit = math.inf if self.limit is None else float(getattr(module, self.limit))
        alpha = 1.0 if self.alpha is None else float(getattr(module, self.alpha))
        return Gate(self.activation or "identity", self.layout, limit, self.late, alpha, self.lift)

    def parameters(self, module: Any) -> list[Any] | str:
        """The two weights and their biases, or why this call is not ours."""
        for name, cls in self.skipped:
            if type(getattr(module, name)) is not cls or has_hooks(getattr(module, name)):
                return f"its {name} has a hook or has been exchanged"
        found = [getattr(module, name) for name in _names(module)]
        for t in found:
            if not is_plain(t):
                return f"a weight of it is a {type(t).__name__}, not a plain tensor"
        weights = [w.mT if module.is_transposed else w for w in found[:2]]
        return [*weights, *(found[2:] or (None, None))]

    def run(self, module: Any, parameters: list[Any], x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        """The recognised module, on our op. transformers' own back ends cast x to the weights' dtype too."""
        if autocast_dtype(x) is None and x.dtype != parameters[0].dtype:
            return self.run(module, parameters, x.to(parameters[0].dtype), index, weights).to(x.dtype)
        own = None if self.activation else _gate_of(module)
        rest: Any = (*parameters, self.gate(module), own)
        if not getattr(module, "has_post_expert_norm", False):
            return mixture(x, index, weights, *rest)
        # The norm needs each pair's result by itself.
        pairs, count = index.reshape(-1, 1), parameters[0].shape[0]
        y = mixture(
            x.repeat_interleave(index.shape[-1], 0), pairs, torch.ones_like(pairs, dtype=x.dtype), *rest
        )
        y = module._apply_post_expert_norm(y, pairs[:, 0].clamp(0, count - 1))
        return (y.unflatten(0, index.shape) * (weights * (index != count))[..., None]).sum(1).to(x.dtype)


def _gate_of(module: Any) -> Any:
    return module._apply_gate if module.has_gate else module.act_fn


def _names(module: Any) -> list[str]:
    weights = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    return [*weights, *(f"{name}_bias" for name in weights if module.has_bias)]


def is_candidate(module: nn.Module) -> bool:
    return all(name in vars(module) for name in ("has_gate", "has_bias", "is_transposed"))


def recognise(module: Any) -> Recipe | str:
    held = itertools.chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
    for name in (name for name, _ in held if "proj" in name and name not in _names(module)):
        return f"it holds {name} beside its projections"
    found = probe.isolated(lambda generator: _probe(module, generator))
    called = Recipe(None, "halves" if module.has_gate else "ungated", None, False, None, 0.0)
    return called if isinstance(found, str) else found


def _probe(module: Any, generator: torch.Generator) -> Recipe | str:
    twin: Any = probe.specimen(module)
    x = probe.rows_of_every_size(generator, 64).flatten(0, 1).requires_grad_()
    if any(name.startswith("act_fn.") for name, _ in module.named_parameters()):
        return "its activation is trained"
    expected = probe.behaviour([_gate_of(twin)(x)], [x])
    numbers = [name for name, value in vars(module).items() if type(value) in (int, float) and value > 0]
    limits, alphas = ([None, *(name for name in numbers if word in name)] for word in ("limit", "alpha"))
    skipped = tuple((name, type(child)) for name, child in module.named_children() if name == "act_fn")
    for lift, late, alpha, layout, activation, limit in itertools.product(
        (0.0, 1.0), (False, True), alphas, ("halves", "interleaved") if module.has_gate else ("ungated",),
        ("silu", "gelu_tanh", "gelu", "relu_squared"), limits,
    ):  # fmt: skip
        recipe = Recipe(activation, layout, limit, late, alpha, lift, skipped)
        if probe.agree(expected, probe.behaviour([recipe.gate(twin)(x)], [x])):
            return recipe
    return "its gate is not one of ours"
