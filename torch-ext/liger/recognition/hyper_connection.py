"""Recognises the first half of a hyper-connection.

That module takes the residual streams, and returns the `post` weights, the `residual` mixing matrix, and the
streams collapsed into the layer's input. The layer around it expands and mixes the streams in its own code.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core import activity
from ..core.autograd import autocast_dtype
from ..core.modules import is_plain_tensor
from ..core.torch_private import children_of, untraced
from ..ops.hyper_connection.op import before_layer
from ..ops.hyper_connection.reference import HyperSettings
from . import norm, probe
from .guards import Guard, shape_of
from .op_monitor import VIEW_OPS
from .verdict import resolve_recipe, verdict

OP = "hyper_connections"
_OPERATIONS = norm.OPERATIONS | VIEW_OPS | {"linear", "sigmoid", "softmax", "sum", "unbind", "unsqueeze"}


class HyperConnectionRecipe(NamedTuple):
    options: HyperSettings
    names: tuple[str, ...]  # of phi, which is stored as a Linear's weight, of the bias and of the scales

    def run(self, module: nn.Module, x: Tensor) -> tuple[Tensor, ...]:
        """Compute the recognised module with our op."""
        weight, bias, scales = (getattr(module, name) for name in self.names)
        return tuple(before_layer(x, weight.T, bias, scales, self.options, True)[1:4])


def is_candidate(module: nn.Module) -> bool:
    return type(module).__name__.endswith("HyperConnection")


def recognise(module: nn.Module, _: Guard | None = None) -> HyperConnectionRecipe | str:
    shapes = {name: shape_of(parameter) for name, parameter in module.named_parameters()}
    # Sort by size into projection, bias and scales. With one stream the last two tie, and keep their order.
    names = tuple(sorted(shapes, key=lambda name: (-len(shapes[name]), -math.prod(shapes[name]))))
    logits, features = next((shape for shape in shapes.values() if len(shape) == 2), (0, 0))
    # The projection has streams * (streams + 2) outputs.
    streams = round((logits + 1) ** 0.5) - 1
    wanted = [(logits, features), (streams * streams + 2 * streams,), (3,)]
    if [shapes[name] for name in names] != wanted or list(module.buffers()):
        return "it holds other parameters than a projection, a bias and three scales"
    if "parametrizations" in children_of(module):
        return "it has a parametrization, such as an adapter"
    if probe.input_count(module) != 1:
        return "it takes more than the streams"
    # Its projection is a CPU GEMM, whose result can differ in the last bits from one call to the next.
    return probe.run_trials(
        functools.partial(_probe, module, names, streams, features), _OPERATIONS, bitwise_repeatable=False
    )


def _probe(
    module: nn.Module, names: tuple[str, ...], streams: int, features: int, trial: probe.Trial
) -> HyperConnectionRecipe | str:
    """Find the number of Sinkhorn iterations, the three eps and the factor on `post`.

    The second bias puts the logits far apart. That reveals where each eps goes, and keeps the iterations from
    converging, so that their number shows.
    """
    trial.token_counts -= {streams}
    logits, x = streams * (streams + 2), trial.rows_of_all_magnitudes(features).unflatten(-1, (streams, -1))
    weight, scales = (
        trial.noise(logits, features) / features**0.5,
        torch.tensor([1.0, 0.7, 3.0], device="cpu"),
    )
    biases = [2 * trial.noise(logits), 8 * trial.noise(logits)]
    biases[1][:streams] = -14.0
    sandboxed = trial.sandbox_copy(module)

    def evaluate(function: Callable[[Tensor], Sequence[Tensor]], dtype: torch.dtype) -> list[Tensor]:
        found: list[Tensor] = []
        for bias in biases:
            leaves = [
                t.to(dtype).requires_grad_()
                for t in (x.clone(), weight.clone(), bias.clone(), scales.clone())
            ]
            trial.with_weights(sandboxed, **dict(zip(names, leaves[1:])))
            outputs = function(leaves[0])
            found += (
                [*outputs, probe.outputs_and_grads(outputs, leaves)[-2]] if bias is biases[0] else outputs
            )
        return [t.float() for t in found]

    expected = evaluate(lambda x: trial.run(sandboxed, sandboxed, [x]), torch.float32)
    epsilons, factors = (
        sorted({0.0, *norm.eps_candidates(trial)}, reverse=True),
        trial.constants.get("mul") or {1},
    )
    # Any small integer attribute may be the number of Sinkhorn iterations.
    counts = sorted({n for n in vars(module).values() if type(n) is int and 0 < n <= 1000})
    for count, eps, pre_eps, sinkhorn_eps, factor in itertools.product(
        counts, epsilons, epsilons, epsilons, sorted(factors)
    ):
        recipe = HyperConnectionRecipe(HyperSettings(count, eps, pre_eps, sinkhorn_eps, float(factor)), names)
        # In float64 our op runs its PyTorch reference, and launches no kernel.
        if probe.agree(
            expected, evaluate(functools.partial(recipe.run, sandboxed), torch.float64), within=1e-4
        ):
            trial.with_weights(sandboxed, **dict(zip(names, (weight.to(trial.half), biases[0], scales))))
            dtypes = [y.dtype for y in trial.run(sandboxed, sandboxed, [x.to(trial.half)])]
            return (
                recipe if dtypes == [torch.float32, torch.float32, trial.half] else "it casts in another way"
            )
    return "it computes something other than our hyper-connection"


def recipe_of(module: nn.Module) -> HyperConnectionRecipe | str:
    return verdict(module, recognise)


def op_of(module: nn.Module, found: HyperConnectionRecipe | str) -> str:
    return OP


def _why_not_this_call(
    module: nn.Module, recipe: HyperConnectionRecipe, inputs: tuple[Any, ...]
) -> str | None:
    parameters = [getattr(module, name) for name in recipe.names]
    if len(inputs) != 1 or not all(
        is_plain_tensor(t) and t.is_floating_point() for t in (*inputs, *parameters)
    ):
        return "its input or a parameter is not a plain floating-point tensor"
    if inputs[0].dim() != 4 or any(t.itemsize not in (2, 4) for t in (*inputs, *parameters)):
        return "its input is not (batch, tokens, streams, features), or a tensor is in neither 16 nor 32 bits"
    if autocast_dtype(inputs[0]) is not None and parameters[1].dtype != torch.float32:
        return "under autocast, its 16-bit bias gives it weights in 16 bits"
    return None


def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Replaces a recognised module's `forward`."""
    recipe, inputs = untraced(resolve_recipe, module, recipe_of, op_of), (*args, *kwargs.values())
    if not isinstance(recipe, str):
        if (reason := _why_not_this_call(module, recipe, inputs)) is None:
            return recipe.run(module, *inputs)
        activity.note(module, OP, reason)
    return type(module).forward(module, *args, **kwargs)
