"""The error of each GEMM by itself, on the operands that SmolLM2-135M has in an fp32 step.

A whole model's gradient also carries the errors of all other layers, which would hide what a choice of scales
costs. Projections that share an input count as one.
"""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..measure import error
from ..trainer import processes
from ..trainer.processes import Channel, Job
from ..trainer.runs import Options
from ..trainer.table import Table
from . import pretrained, recipes, training
from .recipes import FP8, ROWWISE, TENSORWISE

PRODUCTS = ("y", "dX", "dW")
Operands = tuple[Tensor, list[Tensor], list[Tensor]]  # x, the weights, and their outputs' gradients
Results = tuple[list[Tensor], list[Tensor], list[Tensor]]  # in the order of PRODUCTS


def _operands(model: Any, ids: Tensor) -> Iterator[Operands]:
    """Runs one step, and yields the bf16 operands of each group of projections that share an input."""
    groups: dict[Tensor, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def note(module: Any, inputs: tuple[Tensor], y: Tensor) -> None:
        groups[inputs[0]].append((module.weight, y))
        y.retain_grad()

    for module in model.model.layers.requires_grad_(False).modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(note)
    training.loss_of(model, ids, autocast=False).backward()

    def matrix(x: Any) -> Tensor:
        return x.detach().flatten(0, -2).bfloat16()

    for x, members in groups.items():
        yield matrix(x), [matrix(weight) for weight, _ in members], [matrix(y.grad) for _, y in members]


def _by_modules(x: Tensor, weights: list[Tensor], dys: list[Tensor], recipe: str | None) -> Results:
    """y, dX and dW from `nn.Linear`s under a torchao recipe, or in fp32 if `recipe` is None."""
    dtype = torch.float32 if recipe is None else x.dtype
    x, linears = x.to(dtype, copy=True).requires_grad_(), nn.ModuleList()
    for weight in weights:
        linears.append(nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta"))
        linears[-1].weight = nn.Parameter(weight.to(dtype))
    if recipe is not None:
        recipes.to_float8(linears, recipe, emulate=True)
    ys = [linear(x) for linear in linears]
    dx, *dweights = torch.autograd.grad(ys, [x, *linears.parameters()], [dy.to(dtype) for dy in dys])
    return [y.detach() for y in ys], [dx], dweights


def _ours(x: Tensor, weights: list[Tensor], dys: list[Tensor]) -> Results:
    """y, dX and dW from our FP8 ops."""
    op, widths = recipes.package().ops.fp8.op, [len(weight) for weight in weights]
    x8, dy8, stacked = op.cast(x, []), op.cast(dys[0], dys[1:]), op.cast(torch.cat(weights), [])
    transposed = op.transposed_stack(weights[0], weights[1:], stacked.scales.amax())
    return (
        op.multiply(*x8, stacked, None, x.dtype).split(widths, 1),
        [op.multiply(*dy8, transposed, None, x.dtype)],
        op.weight_gradient(*dy8, x8, x.dtype).split(widths),
    )


def _work(tiny: bool, channel: Channel) -> None:
    model, tokens = pretrained.model_and_tokens(tiny)
    errors: dict[str, Any] = {name: defaultdict(list) for name in (FP8, TENSORWISE, ROWWISE)}
    for operands in _operands(model, pretrained.batch_for_gradients(tokens)):
        truths = _by_modules(*operands, None)
        for name, found in errors.items():
            results = _ours(*operands) if name == FP8 else _by_modules(*operands, name)
            for product, values, expected in zip(PRODUCTS, results, truths):
                found[product] += map(error, values, expected)
    channel.record(**errors)


def run(options: Options) -> Iterator[Table]:
    print(f"\nThe relative errors of {', '.join(PRODUCTS)}: the median (the largest)", flush=True)
    job = Job(pretrained.NAME, "", partial(_work, options.tiny), 0)
    [(_, found)] = processes.run([job], options.machine, options.limit)
    for name in (name for name in (FP8, TENSORWISE, ROWWISE) if name in found):
        cells = (f"{statistics.median(errors):.4f} ({max(errors):.4f})" for errors in found[name].values())
        print(f"{name:20}", *cells, flush=True)
    if "error" in found:
        print(f"FAILED: {found['error'][:300]}", flush=True)
    yield {pretrained.NAME: found}
