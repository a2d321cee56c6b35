"""Hyper-connections as two autograd functions: one before the layer, and one after it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...core import checks
from ...core.autograd import dense_like, distinct, first_derivative_only, gradient_like
from ...core.dispatch import backend
from ...core.registry import op
from ...core.tensors import Maybe, wide_dtype
from .reference import Options, Streams, Weights

_NAME = "hyper_connection"
_NOTHING = Streams(None, None)


def _small(x: Tensor, *shape: int) -> Tensor:
    return x.new_empty((x.shape[0], *shape), dtype=wide_dtype(x.dtype))


# Mixing: `weights` has a column for each stream, and one more if there is a `single`.


def _mixed(x: Tensor, single: Maybe, weights: Tensor, collapses: bool) -> Tensor:
    return x.new_empty((x.shape[0], x.shape[2]) if collapses else x.shape)


@op("hyper_connection_mix", _mixed)
def _mix(x: Tensor, single: Maybe, weights: Tensor, collapses: bool) -> Tensor:
    y = _mixed(x, single, weights, collapses)
    outputs = Streams(None, y) if collapses else Streams(y, None)
    backend(_NAME, x).mix(Streams(x, single), weights, outputs, _NOTHING, None)
    return y


def _mix_gradients(
    x: Tensor, single: Maybe, weights: Tensor, dy: Tensor, needs: list[bool]
) -> tuple[Maybe, Maybe, Maybe]:
    return gradient_like(x, needs[0]), gradient_like(single, needs[1]), gradient_like(weights, needs[2])


@op("hyper_connection_mix_backward", _mix_gradients)
def _mix_backward(
    x: Tensor, single: Maybe, weights: Tensor, dy: Tensor, needs: list[bool]
) -> tuple[Maybe, Maybe, Maybe]:
    dx, dsingle, dweights = _mix_gradients(x, single, weights, dy, needs)
    incoming = Streams(dy, None) if dy.dim() == 3 else Streams(None, dy)
    backend(_NAME, x).mix(incoming, weights.mT, Streams(dx, dsingle), Streams(x, single), dweights)
    return dx, dsingle, dweights


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, single: Maybe, weights: Tensor, collapses: bool) -> Any:
        ctx.save_for_backward(x, single, weights)
        return _mix(x, single, weights, collapses)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        first_derivative_only(_NAME)
        return *_mix_backward(*ctx.saved_tensors, dy, list(ctx.needs_input_grad[:3])), None


# The weights


def _new_weights(x: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    n = x.shape[1]
    return _small(x, n), _small(x, n), _small(x, n, n), _small(x, n * n + 2 * n + 1)


@op("hyper_connection_weights", _new_weights)
def _weights(
    x: Tensor, phi: Tensor, bias: Tensor, scales: Tensor, o: Options
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    pre, post, residual, projected = _new_weights(x)
    backend(_NAME, x).weights(x, phi, bias, scales, o, Weights(pre, post, residual), projected)
    return pre, post, residual, projected


def _weights_gradients(x: Tensor, phi: Tensor, *rest: Any) -> tuple[Maybe, Maybe, Tensor]:
    needs = rest[-1]
    return gradient_like(x, needs[0]), gradient_like(phi, needs[1]), _small(x, phi.shape[1] + 3)


@op("hyper_connection_weights_backward", _weights_gradients)
def _weights_backward(
    x: Tensor, phi: Tensor, bias: Tensor, scales: Tensor, projected: Tensor, o: Options,
    dweights: Weights, dcollapsed: Maybe, passing: Maybe, needs: list[bool],
) -> tuple[Maybe, Maybe, Tensor]:  # fmt: skip
    kernels, gradients = backend(_NAME, x), _weights_gradients(x, phi, needs)
    if dcollapsed is not None:
        dpre = dense_like(dweights.pre)
        rows = dpre[:, None]
        kernels.mix(Streams(None, dcollapsed), rows.mT, _NOTHING, Streams(x, None), rows)
        dweights = dweights._replace(pre=dpre.add_(dweights.pre))
    kernels.weights_backward(x, phi, bias, scales, projected, o, dweights, dcollapsed, passing, *gradients)
    return gradients


class _Before(torch.autograd.Function):
    """Gives the three weights, and if it `collapses` the layer's input and x again.

    The gradient that x gets from after the layer then comes through here, so one kernel writes all of dx.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, phi: Tensor, bias: Tensor, scales: Tensor, o: Options, collapses: bool
    ) -> Any:
        pre, post, residual, projected = _weights(x, phi, bias, scales, o)
        ctx.save_for_backward(x, phi, bias, scales, projected)
        ctx.options = o
        if not torch.compiler.is_compiling():  # the compiler always sends zeros
            ctx.set_materialize_grads(False)
        if not collapses:
            return pre, post, residual
        return pre, post, residual, _mix(x, None, pre[:, None], True), x.detach()

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        first_derivative_only(_NAME)
        (x, phi, bias, scales, projected), needs = ctx.saved_tensors, ctx.needs_input_grad
        given = [_small(x, *shape).zero_() if d is None else d for d, shape in zip(incoming, _shapes(x))]
        dcollapsed, passing = incoming[3:] or (None, None)
        dx, dphi, terms = _weights_backward(
            x,
            phi,
            bias,
            scales,
            projected,
            ctx.options,
            Weights(*given),
            dcollapsed,
            passing,
            list(needs[:2]),
        )
        sums = terms.sum(0, dtype=torch.float64 if x.is_cuda and x.itemsize == 4 else None)  # few, and long
        dbias = sums[:-3].to(bias.dtype) if needs[2] else None
        return dx, dphi, dbias, sums[-3:].to(scales.dtype) if needs[3] else None, None, None


def _shapes(x: Tensor) -> tuple[tuple[int, ...], ...]:
    """Of a token's three weights."""
    n = x.shape[-2]
    return (n,), (n,), (n, n)


# The functions, for any leading dimensions


def _by_token(t: Tensor, dims: int) -> Tensor:
    return t[None] if t.dim() == dims else t.flatten(0, -dims - 1)


def _check_streams(x: Tensor) -> None:
    checks.floating("x", x)
    if x.dim() < 2 or x.shape[-2] == 0:
        raise ValueError(f"x has shape {tuple(x.shape)}, expected (..., streams, features)")


def _weight(x: Tensor, name: str, value: Tensor, shape: tuple[int, ...]) -> Tensor:
    checks.floating(name, value, ("x", x))
    checks.shape(name, value, (*x.shape[:-2], *shape), "by the tokens and the streams of x")
    return _by_token(value, len(shape)).to(wide_dtype(x.dtype))


def options(iterations: int, eps: float, pre_eps: float, sinkhorn_eps: float, post_scale: float) -> Options:
    checks.number("iterations", checks.integer("iterations", iterations), 1)
    given = {"eps": eps, "pre_eps": pre_eps, "sinkhorn_eps": sinkhorn_eps}
    epsilons = [checks.number(name, value, 0) for name, value in given.items()]
    return Options(iterations, epsilons[0], epsilons[1], epsilons[2], checks.number("post_scale", post_scale))


def before(x: Tensor, phi: Tensor, bias: Tensor, scales: Tensor, o: Options, collapses: bool) -> list[Tensor]:
    """pre, post and residual. If it `collapses`, then the layer's input, and the x to give to `expand`."""
    _check_streams(x)
    (n, width), logits = x.shape[-2:], x.shape[-2] * (x.shape[-2] + 2)
    for name, value, shape in (("phi", phi, (n * width, logits)), ("bias", bias, (logits,))):
        checks.floating(name, value, ("x", x))
        checks.shape(name, value, shape, f"x has {n} streams of {width} features")
    checks.floating("scales", scales, ("x", x))
    checks.shape("scales", scales, (3,), "those of pre, post and residual")
    results = _Before.apply(*distinct(_by_token(x, 2), phi, bias, scales), o, collapses)
    return [t.view(x.shape[:-2] + t.shape[1:]) for t in results]


def collapse(x: Tensor, pre: Tensor) -> Tensor:
    """Σᵢ pre[i] x[i]."""
    _check_streams(x)
    weights = _weight(x, "pre", pre, _shapes(x)[0])[:, None]
    return _Mix.apply(_by_token(x, 2), None, weights, True).view(x.shape[:-2] + x.shape[-1:])


def expand(x: Tensor, y: Tensor, post: Tensor, residual: Tensor) -> Tensor:
    """Stream o is Σᵢ residual[o, i] x[i] + post[o] y."""
    _check_streams(x)
    checks.floating("the layer's output", y, ("x", x))
    checks.shape("the layer's output", y, (*x.shape[:-2], x.shape[-1]), "one stream of x")
    _, vector, matrix = _shapes(x)
    columns = _weight(x, "residual", residual, matrix), _weight(x, "post", post, vector)[..., None]
    return _Mix.apply(_by_token(x, 2), _by_token(y, 1), torch.cat(columns, 2), False).view(x.shape)


def hyper_connection(
    x: Tensor,
    layer: Callable[[Tensor], Tensor],
    phi: Tensor,
    bias: Tensor,
    scales: Tensor,
    *,
    iterations: int = 20,
    eps: float = 1e-6,
    pre_eps: float = 0.0,
    sinkhorn_eps: float = 1e-6,
    post_scale: float = 2.0,
) -> Tensor:
    """`residual @ x + post * layer(pre @ x)` for the n streams of each token in `x`, (..., n, features).

    The logits of pre, post and residual are `rms_norm(x.flatten(-2)) @ phi`, times their entry of `scales`,
    plus `bias`. pre is `sigmoid + pre_eps`, post is `post_scale * sigmoid`, and residual is a softmax after
    `iterations` of Sinkhorn's normalisation. Those are in fp32, and the result has the dtype of `x`.
    """
    o = options(iterations, eps, pre_eps, sinkhorn_eps, post_scale)
    _, post, residual, collapsed, x = before(x, phi, bias, scales, o, True)
    return expand(x, layer(collapsed), post, residual)
