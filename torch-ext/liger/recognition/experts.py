"""Recognises the experts behind transformers' `ExpertsInterface`.

That interface fixes the two projections and the weighted sum. Only the gate, the activation between the
projections, differs from family to family, so only that is probed.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core.autograd import autocast_dtype
from ..core.modules import has_hooks, is_plain_tensor
from ..core.torch_private import buffers_of, parameters_of
from ..ops.experts.op import mixture
from ..ops.experts.reference import ExpertGate, ExpertLowRank
from . import glu, probe
from .guards import Guard
from .verdict import verdict

_OPERATIONS = glu.ACTIVATIONS | {"clamp", "relu"}


class ExpertsRecipe(NamedTuple):
    gate: ExpertGate
    calls_gate: bool  # whether the module's own gate function runs between our GEMMs
    names: tuple[str, ...]  # of the two weights, and then of their biases if it has any
    transposed: bool  # whether the weights are stored as (experts, in_features, out_features)

    def parameters(self, module: nn.Module) -> list[Any] | str:
        """The two weights as (experts, out, in) and their two biases; or why our op cannot take them."""
        found = [getattr(module, name) for name in self.names]
        for t in found:
            if not is_plain_tensor(t):
                return f"a weight of it is a {type(t).__name__}, not a plain tensor"
            if not t.is_floating_point() or t.itemsize < 2:
                return f"a weight of it is in {t.dtype}"
        weights = [w.mT if self.transposed else w for w in found[:2]]
        return [*weights, *(found[2:] or (None, None))]

    def run(
        self, module: Any, parameters: list[Any], adapters: Sequence[ExpertLowRank | None],
        x: Tensor, index: Tensor, weights: Tensor,
    ) -> Tensor:  # fmt: skip
        """Compute the experts with our op. `index` and `weights` are the router's, of shape (tokens, k)."""
        if autocast_dtype(x) is None and x.dtype != parameters[0].dtype:
            # transformers' own back ends cast x to the weights' dtype too.
            y = self.run(module, parameters, adapters, x.to(parameters[0].dtype), index, weights)
            return y.to(x.dtype)
        own_gate = _gate_of(module) if self.calls_gate else None
        rest: Any = (*parameters, self.gate, own_gate, *adapters)
        if not getattr(module, "has_post_expert_norm", False):
            return mixture(x, index, weights, *rest)
        # The norm comes before the weighted sum, so run each (token, expert) pair as a token of its own.
        pairs, count = index.reshape(-1, 1), parameters[0].shape[0]
        y = mixture(
            x.repeat_interleave(index.shape[-1], 0), pairs, torch.ones_like(pairs, dtype=x.dtype), *rest
        )
        y = module._apply_post_expert_norm(y, pairs[:, 0].clamp(0, count - 1))
        return (y.unflatten(0, index.shape) * (weights * (index != count))[..., None]).sum(1).to(x.dtype)


def _gate_of(module: Any) -> Callable[[Tensor], Tensor]:
    return module._apply_gate if module.has_gate else module.act_fn


def _parameter_names(module: nn.Module) -> list[str]:
    weights = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    return [*weights, *(f"{name}_bias" for name in weights if module.has_bias)]


def is_candidate(module: nn.Module) -> bool:
    return all(name in vars(module) for name in ("has_gate", "has_bias", "is_transposed"))


def _guard(module: nn.Module) -> Guard:
    gate = "_apply_gate" if module.has_gate else "act_fn"
    return Guard(module, (gate, "has_gate", "has_bias"), lambda path: path.split(".")[0] == "act_fn")


def recognise(module: nn.Module, _: Guard | None = None) -> ExpertGate | str:
    if any(name.startswith("act_fn.") for name, _ in module.named_parameters()):
        return "its activation is trained"
    return probe.run_trials(lambda trial: _probe(module, trial), _OPERATIONS)


def _probe(module: nn.Module, trial: probe.Trial) -> ExpertGate | str:
    sandboxed = trial.sandbox_copy(module)
    x = trial.rows_of_all_magnitudes(64).view(-1, 64).requires_grad_()
    expected = probe.outputs_and_grads([trial.run(sandboxed, _gate_of(sandboxed), [x])], [x])
    bounds = {abs(bound) for bound in trial.constants.get("clamp", [math.inf])}
    alphas = [1.0, *sorted(trial.constants.get("mul", ()))]
    for limit, lift, late, alpha, layout, activation in itertools.product(
        bounds if len(bounds) == 1 else (), (0.0, 1.0), (False, True), alphas,
        ("halves", "interleaved") if module.has_gate else ("ungated",),
        ("silu", "gelu_tanh", "gelu", "relu_squared"),
    ):  # fmt: skip
        gate = ExpertGate(activation, layout, float(limit), late, float(alpha), lift)
        if probe.agree(expected, probe.outputs_and_grads([gate(x)], [x])):
            agrees = probe.agree_in_16_bits(trial, sandboxed, _gate_of(sandboxed), gate.__call__, [x])
            return gate if agrees else "its gate casts in a way that we do not have"
    return "its gate is not one of ours"


def recipe_of(module: nn.Module, probes: bool = True) -> ExpertsRecipe | str:
    """The recipe, or why the experts are left alone.

    A gate that our kernels do not have is no such reason: the module's own function then runs between our
    GEMMs. With `probes=False` it always does.
    """
    names = _parameter_names(module)
    for name in itertools.chain(parameters_of(module), buffers_of(module)):
        if "proj" in name and name not in names:
            return f"it holds {name} beside its projections"
    if isinstance(activation := getattr(module, "act_fn", None), nn.Module) and has_hooks(activation):
        return "its act_fn has a hook"  # between our GEMMs, the hook would see padding rows
    gate = verdict(module, recognise, _guard) if probes else None
    if calls_gate := not isinstance(gate, ExpertGate):
        gate = ExpertGate("identity", "halves" if module.has_gate else "ungated", math.inf, False, 1.0, 0.0)
    return ExpertsRecipe(gate, calls_gate, tuple(names), bool(module.is_transposed))
