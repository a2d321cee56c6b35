"""The public function of hyper-connections and its three steps, with checks, for any leading dimensions."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ...core import checks
from ...core.autograd import function_inputs
from ...core.tensors import wide_dtype
from .mix import MixStreams
from .reference import HyperSettings
from .weights import MixingWeights


def _flatten_tokens(t: Tensor, dims: int) -> Tensor:
    """`t` with one leading dimension for the tokens, before its last `dims`."""
    return t[None] if t.dim() == dims else t.flatten(0, -dims - 1)


def _check_streams(x: Tensor) -> None:
    checks.floating("x", x)
    if x.dim() < 2 or x.shape[-2] == 0:
        raise ValueError(f"x has shape {tuple(x.shape)}, expected (..., streams, features)")


def _checked_weight(x: Tensor, name: str, value: Tensor, dims: int) -> Tensor:
    """A mixing weight in fp32, with its tokens flattened. A token's is (n,) or (n, n), as `dims` says."""
    checks.floating(name, value, ("x", x))
    checks.shape(name, value, (*x.shape[:-2], *(x.shape[-2],) * dims), "by the tokens and the streams of x")
    return _flatten_tokens(value, dims).to(wide_dtype(x.dtype))


def checked_options(
    iterations: int, eps: float, pre_eps: float, sinkhorn_eps: float, post_scale: float
) -> HyperSettings:
    checks.number("iterations", checks.integer("iterations", iterations), 1)
    return HyperSettings(
        iterations,
        checks.number("eps", eps, 0),
        checks.number("pre_eps", pre_eps, 0),
        checks.number("sinkhorn_eps", sinkhorn_eps, 0),
        checks.number("post_scale", post_scale),
    )


def before_layer(
    x: Tensor, phi: Tensor, bias: Tensor, scales: Tensor, options: HyperSettings, collapses: bool
) -> list[Tensor]:
    """The step before the layer. Returns pre, post and residual.

    With `collapses` there follow the layer's input, and the alias of x that `expand` should get.
    """
    _check_streams(x)
    (n, width), logits = x.shape[-2:], x.shape[-2] * (x.shape[-2] + 2)
    for name, value, shape in (("phi", phi, (n * width, logits)), ("bias", bias, (logits,))):
        checks.floating(name, value, ("x", x))
        checks.shape(name, value, shape, f"x has {n} streams of {width} features")
    checks.floating("scales", scales, ("x", x))
    checks.shape("scales", scales, (3,), "those of pre, post and residual")
    results = MixingWeights.apply(
        *function_inputs(_flatten_tokens(x, 2), phi, bias, scales), options, collapses
    )
    return [t.view(x.shape[:-2] + t.shape[1:]) for t in results]


def collapse(x: Tensor, pre: Tensor) -> Tensor:
    """The layer's input from given weights: Σᵢ pre[i] x[i]."""
    _check_streams(x)
    weights = _checked_weight(x, "pre", pre, 1)[:, None]
    return MixStreams.apply(_flatten_tokens(x, 2), None, weights, True).view(x.shape[:-2] + x.shape[-1:])


def expand(x: Tensor, y: Tensor, post: Tensor, residual: Tensor) -> Tensor:
    """The step after the layer, whose output is `y`. Stream j becomes Σᵢ residual[j, i] x[i] + post[j] y."""
    _check_streams(x)
    checks.floating("the layer's output", y, ("x", x))
    checks.shape("the layer's output", y, (*x.shape[:-2], x.shape[-1]), "one stream of x")
    columns = _checked_weight(x, "residual", residual, 2), _checked_weight(x, "post", post, 1)[..., None]
    weights = torch.cat(columns, 2)
    return MixStreams.apply(_flatten_tokens(x, 2), _flatten_tokens(y, 1), weights, False).view(x.shape)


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
    options = checked_options(iterations, eps, pre_eps, sinkhorn_eps, post_scale)
    _, post, residual, collapsed, x = before_layer(x, phi, bias, scales, options, True)
    return expand(x, layer(collapsed), post, residual)
