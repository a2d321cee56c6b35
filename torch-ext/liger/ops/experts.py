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

from ..reference import wide_dtype
from ..reference.experts import STRAY, Gate, Routes
from ..reference.ragged import TILE
from . import checks
from .dispatch import autocast_dtype, backend, define, distinct, first_derivative_only, gradient_like
from .head.arguments import flat
from .labels import to_device_of

_GATE = "str activation, str layout, float limit, bool late, float alpha, float lift"


def _allocate_routes(x: Tensor, index: Tensor, experts: int) -> Any:
    tiles = (index.numel() + experts * (TILE - 1) + 1) // TILE
    shapes = (index.shape, (tiles * TILE,), (1,), (experts,), (experts,), (tiles,))
    return tuple(index.new_empty(shape, dtype=torch.int32) for shape in shapes)


def _run_route(x: Tensor, index: Tensor, experts: int) -> Any:
    if index.is_cpu and (stray := (index < 0) | (index.long() > experts)).any():
        raise ValueError(f"index holds {index[stray][0].item()}, expected an expert from 0 to {experts - 1}")
    routes = Routes(*_allocate_routes(x, index, experts))
    for unwritten in (routes.sources, routes.owners):  # past the used rows
        unwritten.fill_(-1)
    backend("experts", x).route(index, routes)
    return tuple(routes)


_route = define(
    "experts_route",
    f"(Tensor x, Tensor index, int experts) -> (Tensor{', Tensor' * 5})",
    _run_route,
    _allocate_routes,
)


class _Rows:
    """The steps over one call's rows, in the dtype of `weight`, on the back end that serves `x`."""

    def __init__(self, x: Tensor, weight: Tensor, routes: list[Tensor]) -> None:
        self.routes, self.like = Routes(*routes), weight
        served = x if self.routes.slots.numel() else self.routes.slots
        self.kernels, self.ragged = backend("experts", served), backend("ragged", served)

    def new(self, width: int) -> Tensor:
        return self.like.new_empty((len(self.routes.sources), width))

    def gathered(self, x: Tensor) -> Tensor:
        rows = self.new(x.shape[1])
        self.kernels.gather(x, self.routes, rows)
        return rows

    def times(self, rows: Tensor, weights: Tensor) -> Tensor:
        out = self.new(weights.shape[2])
        self.ragged.multiply(rows, weights, self.routes.groups(), out[None])
        return out

    def combined(
        self, rows: Tensor, bias: Tensor | None, weights: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        out = rows.new_empty((len(self.routes.slots), rows.shape[1]), dtype=dtype)
        self.kernels.combine(rows, bias, weights, self.routes, out)
        return out

    def weight_gradient(self, dy: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        out = _gradient_of(weight)
        a, b, target = (dy, x, out) if out.is_contiguous() else (x, dy, out.mT)
        self.ragged.outer(a, b, self.routes.groups(), target)
        return out

    def bias_gradient(self, dy: Tensor, weights: Tensor | None) -> Tensor:
        """Each expert's Σ weight * dy, as a product with a narrow matrix."""
        sources = self.routes.sources
        column = sources >= 0
        if weights is not None and weights.numel():
            column = torch.where(column, weights.flatten()[sources.clamp(min=0)], 0)
        out = dy.new_empty((len(self.routes.counts), dy.shape[1], 8))
        self.ragged.outer(dy, self.new(8).copy_(column[:, None]), self.routes.groups(), out)
        return out[..., 0].clone(memory_format=torch.contiguous_format)


def _gradient_of(weight: Tensor) -> Tensor:
    """In the weight's own order, which for some models is the transposed one."""
    transposed = not weight.is_contiguous() and weight.mT.is_contiguous()
    return weight.new_empty(weight.mT.shape).mT if transposed else weight.new_empty(weight.shape)


def _run_up(x: Tensor, weight: Tensor, routes: list[Tensor]) -> Tensor:
    r = _Rows(x, weight, routes)
    inner = r.times(r.gathered(x), weight.mT)
    r.kernels.clear(inner, r.routes)
    return inner


def _run_up_backward(x: Tensor, weight: Tensor, dy: Tensor, routes: list[Tensor], needs: list[bool]) -> Any:
    r = _Rows(x, weight, routes)
    dx = r.combined(r.times(dy, weight), None, None, x.dtype) if needs[0] else None
    return dx, r.weight_gradient(dy, r.gathered(x), weight) if needs[1] else None


def _run_down(
    inner: Tensor, inner_bias: Any, weight: Tensor, bias: Any, weights: Tensor, routes: list[Tensor],
    dtype: torch.dtype, *gate: Any,
) -> Tensor:  # fmt: skip
    r = _Rows(inner, weight, routes)
    active = r.new(weight.shape[2])
    r.kernels.activation(inner, inner_bias, Gate(*gate), r.routes, active)
    return r.combined(r.times(active, weight.mT), bias, weights, dtype)


def _run_down_backward(
    inner: Tensor, inner_bias: Any, weight: Tensor, bias: Any, weights: Tensor, dy: Tensor,
    routes: list[Tensor], needs: list[bool], *gate: Any,
) -> Any:  # fmt: skip
    r = _Rows(inner, weight, routes)
    rows, slots, wide = r.gathered(dy), r.routes.slots, wide_dtype(weight.dtype)
    dinner, active = gradient_like(inner, needs[0] or needs[1]), r.new(weight.shape[2]) if needs[2] else None
    dweights = torch.zeros_like(slots, dtype=wide).masked_fill_(slots == STRAY, math.nan)
    r.kernels.activation_backward(
        inner, inner_bias, Gate(*gate), r.routes, weights, r.times(rows, weight), dinner, active, dweights
    )
    if needs[0]:
        r.kernels.clear(dinner, r.routes)
    if bias is not None and needs[4]:
        with torch.autocast(dy.device.type, enabled=False):
            of_bias = dy.to(wide) @ bias.to(wide).T
        owners = r.routes.owners[slots.clamp(0, len(rows) - 1) // TILE].clamp(min=0).long()
        dweights += torch.where(slots >= 0, of_bias.gather(1, owners), 0)
    return (
        dinner if needs[0] else None,
        r.bias_gradient(dinner, None) if needs[1] else None,  # type: ignore[arg-type]
        r.weight_gradient(rows, active, weight) if active is not None else None,
        r.bias_gradient(rows, weights) if needs[3] else None,
        dweights.to(weights.dtype) if needs[4] else None,
    )


def _fake_down_backward(*arguments: Any) -> Any:
    gradients = list(map(gradient_like, arguments[:5], arguments[7]))
    gradients[2] = _gradient_of(arguments[2]) if arguments[7][2] else None
    return tuple(gradients)


_DOWN = "Tensor inner, Tensor? inner_bias, Tensor weight, Tensor? bias, Tensor weights"
_up = define(
    "experts_up",
    "(Tensor x, Tensor weight, Tensor[] routes) -> Tensor",
    _run_up,
    lambda x, weight, routes: weight.new_empty((routes[1].shape[0], weight.shape[1])),
)
_up_backward = define(
    "experts_up_backward",
    "(Tensor x, Tensor weight, Tensor dy, Tensor[] routes, bool[] needs) -> (Tensor?, Tensor?)",
    _run_up_backward,
    lambda x, weight, dy, routes, needs: (
        gradient_like(x, needs[0]),
        _gradient_of(weight) if needs[1] else None,
    ),
)
_down = define(
    "experts_down",
    f"({_DOWN}, Tensor[] routes, ScalarType dtype, {_GATE}) -> Tensor",
    _run_down,
    lambda *args: args[0].new_empty((args[4].shape[0], args[2].shape[1]), dtype=args[6]),
)
_down_backward = define(
    "experts_down_backward",
    f"({_DOWN}, Tensor dy, Tensor[] routes, bool[] needs, {_GATE}) -> (Tensor?{', Tensor?' * 4})",
    _run_down_backward,
    _fake_down_backward,
)


class _Up(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, *routes: Tensor) -> Any:
        ctx.save_for_backward(x, weight, *routes)
        return _up(x, weight, list(routes))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, weight, *routes = ctx.saved_tensors
        return *_up_backward(x, weight, dy, routes, list(ctx.needs_input_grad[:2])), *[None] * len(routes)


class _Down(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Gate, dtype: torch.dtype, *tensors: Any) -> Any:
        ctx.save_for_backward(*tensors)
        ctx.gate = gate
        return _down(*tensors[:5], list(tensors[5:]), dtype, *gate)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        first_derivative_only("experts")
        tensors, needs = ctx.saved_tensors, list(ctx.needs_input_grad[2:7])
        gradients = _down_backward(*tensors[:5], dy, list(tensors[5:]), needs, *ctx.gate)
        return None, None, *gradients, *[None] * (len(tensors) - 5)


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
    routes = _route(tokens.detach(), index, down.shape[0])
    inner = _Up.apply(tokens, up, *routes)
    if own_gate is not None:  # it must not meet the rows that hold no pair, nor their gradients
        real, owners = routes[1][:, None] >= 0, routes[5].clamp(min=0).repeat_interleave(TILE)
        inner = torch.where(real, inner if up_bias is None else inner + up_bias[owners], 0)
        inner = torch.where(real, own_gate(inner), 0).to(down.dtype).contiguous()
        up_bias, gate = None, Gate("identity", "ungated")
    return _Down.apply(gate, x.dtype, *distinct(inner, up_bias, down, down_bias, weights), *routes).view(
        x.shape
    )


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
