"""A mixture of experts: each token goes through the MLPs that its router chose, and their weighted sum.

The only activation that is saved for backward, besides the input, is the first projection's output. The op is
two autograd functions, so that backward frees that output before it allocates the first projection's dW.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...core import checks
from ...core.autograd import autocast_dtype, first_derivative_only, function_inputs
from ..gemm.ragged_reference import TILE
from ..head.arguments import flatten_tokens
from ..logits.labels import to_device_of
from . import passes
from .reference import ExpertGate, ExpertLowRank, Routes


def _transposed(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.mT


class _UpProjection(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, a: Tensor | None, b: Tensor | None, *routes: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x, weight, a, b, *routes)
        return passes.up(x, weight, a, b, Routes(*routes))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        tensors, needs = ctx.saved_tensors, list(ctx.needs_input_grad[:4])
        dx, dweight, da, db = passes.up_backward(*tensors[:4], dy, Routes(*tensors[4:]), needs)
        return dx, dweight, _transposed(da), db, *[None] * (len(tensors) - 4)


class _DownProjection(torch.autograd.Function):
    """`tensors` are the first seven arguments of `passes.down`, and then the `Routes`."""

    @staticmethod
    def forward(ctx: Any, gate: ExpertGate, dtype: torch.dtype, *tensors: Any) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.gate = gate
        return passes.down(*tensors[:7], Routes(*tensors[7:]), gate, dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        first_derivative_only("experts")
        tensors, needs = ctx.saved_tensors, list(ctx.needs_input_grad[2:9])
        *gradients, da, db = passes.down_backward(*tensors[:7], dy, Routes(*tensors[7:]), ctx.gate, needs)
        return None, None, *gradients, _transposed(da), db, *[None] * (len(tensors) - 7)


def _adapter_factors(adapter: ExpertLowRank | None, weight: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """A and B, contiguous and in the weight's dtype, in which PEFT adds their product to the weight."""
    if adapter is None:
        return None, None
    a, b = (factor.to(weight.dtype, memory_format=torch.contiguous_format).contiguous() for factor in adapter)
    return a, b


def _checked_parameters(x: Tensor, gate: ExpertGate, **parameters: Any) -> list[Any]:
    """Checks the two weights and their biases, and returns them cast as autocast would cast them."""
    for name, value in parameters.items():
        if value is not None or "weight" in name:
            checks.floating(name, value, ("x", x))
    up, down = parameters["up_weight"], parameters["down_weight"]
    if down.dim() != 3 or down.shape[0] == 0 or down.shape[1] != x.shape[-1]:
        raise ValueError(
            f"down_weight has shape {tuple(down.shape)}, expected (experts, {x.shape[-1]}, inner): x's width"
        )
    count, hidden, inner = down.shape
    inner *= 1 if gate.layout == "ungated" else 2
    checks.shape("up_weight", up, (count, inner, hidden), "by down_weight")
    for name, width in (("up_bias", inner), ("down_bias", hidden)):
        if parameters[name] is not None:
            checks.shape(name, parameters[name], (count, width), "one for each expert and output")
    dtype = autocast_dtype(x)
    for name, value in () if dtype else parameters.items():
        if value is not None:
            checks.same_dtype(name, value, "x", x)
    return [p if p is None or dtype is None else p.to(dtype) for p in parameters.values()]


def mixture(
    x: Tensor,
    index: Tensor,
    weights: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    gate: ExpertGate,
    own_gate: Callable[[Tensor], Tensor] | None = None,
    up_adapter: ExpertLowRank | None = None,
    down_adapter: ExpertLowRank | None = None,
) -> Tensor:
    """`experts`, with LoRA adapters and any activation.

    `own_gate` is a model's own activation, which may be any function that treats each row separately. It runs
    under autograd in place of `gate`, whose layout still determines the weights' shapes.
    """
    checks.floating("x", x)
    checks.has_features("x", x)
    checks.integral("index", index)
    checks.shape(
        "index", index, (*x.shape[:-1], *(index.shape[-1:] or (1,))), "some experts for each token of x"
    )
    checks.floating("weights", weights, ("x", x))
    checks.shape("weights", weights, index.shape, "the shape of index")
    up, down, up_bias, down_bias = _checked_parameters(
        x, gate, up_weight=up_weight, down_weight=down_weight, up_bias=up_bias, down_bias=down_bias
    )
    tokens, index, weights = (flatten_tokens(t) for t in (x, to_device_of(x, index), weights))
    routes = passes.route(tokens.detach(), index, down.shape[0])
    inner = _UpProjection.apply(tokens, up, *_adapter_factors(up_adapter, up), *routes)
    # Padding rows are masked on both sides, so their contents reach neither it nor its backward.
    if own_gate is not None:
        valid, owners = routes.sources[:, None] >= 0, routes.owners.clamp(min=0).repeat_interleave(TILE)
        inner = torch.where(valid, inner if up_bias is None else inner + up_bias[owners], 0)
        inner = torch.where(valid, own_gate(inner), 0).to(down.dtype).contiguous()
        up_bias, gate = None, ExpertGate("identity", "ungated")
    tensors = function_inputs(inner, up_bias, down, down_bias, weights, *_adapter_factors(down_adapter, down))
    return _DownProjection.apply(gate, x.dtype, *tensors, *routes).view(x.shape)


def experts(
    x: Tensor,
    index: Tensor,
    weights: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    *,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    layout: str = "halves",
    limit: float | None = None,
    alpha: float = 1.0,
    lift: float = 0.0,
) -> Tensor:
    """Each token's `Σ weight * down(gated(up(x)))` over the experts that `index` names, in the dtype of `x`.

    `index` and `weights` are (..., choices), `up_weight` is (experts, 2 inner, hidden) and `down_weight`
    is (experts, hidden, inner). An index equal to the number of experts adds nothing.

    `gated` is `act(alpha * gate) / alpha * (up + lift)`, after gate is clamped to at most `limit` and up
    to ±`limit`. The `layout` of the two is "halves" or "interleaved"; "ungated" experts are `act` alone.
    """
    checks.one_of("activation", activation, ("silu", "gelu_tanh", "gelu", "relu_squared"))
    checks.one_of("layout", layout, ("halves", "interleaved", "ungated"))
    limit = math.inf if limit is None else checks.number("limit", limit, 0)
    gate = ExpertGate(
        activation, layout, limit, False, checks.positive("alpha", alpha), checks.number("lift", lift)
    )
    if layout == "ungated" and gate != ExpertGate(activation, layout):
        raise ValueError("limit, alpha or lift is given, but layout is 'ungated', which has none of them")
    return mixture(x, index, weights, up_weight, down_weight, up_bias, down_bias, gate)
