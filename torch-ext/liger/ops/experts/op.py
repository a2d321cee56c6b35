"""A mixture of experts: each token through the MLPs that its router chose, and their weighted sum.

Only the first projection's result is kept. It is two `Function`s, so that backward can free that result
before it allocates the first projection's gradient.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...core import checks
from ...core.autograd import autocast_dtype, distinct, first_derivative_only
from ...core.tensors import Maybe
from ..gemm.reference import TILE
from ..head.arguments import flat
from ..logits.labels import to_device_of
from . import passes
from .reference import Gate, LowRank, Routes


def _transposed(gradient: Maybe) -> Maybe:
    return None if gradient is None else gradient.mT


class _Up(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, a: Maybe, b: Maybe, *routes: Tensor) -> Any:
        ctx.save_for_backward(x, weight, a, b, *routes)
        return passes.up(x, weight, a, b, Routes(*routes))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        tensors, needs = ctx.saved_tensors, list(ctx.needs_input_grad[:4])
        dx, dweight, da, db = passes.up_backward(*tensors[:4], dy, Routes(*tensors[4:]), needs)
        return dx, dweight, _transposed(da), db, *[None] * (len(tensors) - 4)


class _Down(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Gate, dtype: torch.dtype, *tensors: Any) -> Any:
        ctx.save_for_backward(*tensors)
        ctx.gate = gate
        return passes.down(*tensors[:7], Routes(*tensors[7:]), gate, dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        first_derivative_only("experts")
        tensors, needs = ctx.saved_tensors, list(ctx.needs_input_grad[2:9])
        *gradients, da, db = passes.down_backward(*tensors[:7], dy, Routes(*tensors[7:]), ctx.gate, needs)
        return None, None, *gradients, _transposed(da), db, *[None] * (len(tensors) - 7)


def _factors(adapter: LowRank | None, weight: Tensor) -> tuple[Maybe, Maybe]:
    """Dense, and in the dtype of the weight, which PEFT adds their product to."""
    if adapter is None:
        return None, None
    a, b = (factor.to(weight.dtype, memory_format=torch.contiguous_format).contiguous() for factor in adapter)
    return a, b


def _checked(x: Tensor, gate: Gate, **parameters: Any) -> list[Any]:
    """The two weights and their biases, cast as autocast casts them."""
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
    up_bias: Any,
    down_bias: Any,
    gate: Gate,
    own_gate: Callable[[Tensor], Tensor] | None = None,
    up_adapter: LowRank | None = None,
    down_adapter: LowRank | None = None,
) -> Tensor:
    """`own_gate` is any function of single rows. It takes the place of `gate`, whose layout still counts."""
    checks.floating("x", x)
    checks.has_features("x", x)
    checks.integral("index", index)
    checks.shape(
        "index", index, (*x.shape[:-1], *(index.shape[-1:] or (1,))), "some experts for each token of x"
    )
    checks.floating("weights", weights, ("x", x))
    checks.shape("weights", weights, index.shape, "the shape of index")
    up, down, up_bias, down_bias = _checked(
        x, gate, up_weight=up_weight, down_weight=down_weight, up_bias=up_bias, down_bias=down_bias
    )
    tokens, index, weights = (flat(t) for t in (x, to_device_of(x, index), weights))
    routes = passes.route(tokens.detach(), index, down.shape[0])
    inner = _Up.apply(tokens, up, *_factors(up_adapter, up), *routes)
    if own_gate is not None:  # it must not meet the rows that hold no pair, nor their gradients
        real, owners = routes.sources[:, None] >= 0, routes.owners.clamp(min=0).repeat_interleave(TILE)
        inner = torch.where(real, inner if up_bias is None else inner + up_bias[owners], 0)
        inner = torch.where(real, own_gate(inner), 0).to(down.dtype).contiguous()
        up_bias, gate = None, Gate("identity", "ungated")
    tensors = distinct(inner, up_bias, down, down_bias, weights, *_factors(down_adapter, down))
    return _Down.apply(gate, x.dtype, *tensors, *routes).view(x.shape)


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
    gate = Gate(
        activation, layout, limit, False, checks.positive("alpha", alpha), checks.number("lift", lift)
    )
    if layout == "ungated" and gate != Gate(activation, layout):
        raise ValueError("limit, alpha or lift is given, but layout is 'ungated', which has none of them")
    return mixture(x, index, weights, up_weight, down_weight, up_bias, down_bias, gate)
