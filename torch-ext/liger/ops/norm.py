"""RMSNorm and LayerNorm."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..reference.norm import rounding
from . import checks
from .dispatch import autocast_dtype, distinct, first_derivative_only, gradient_like, kernel_op, tracks
from .sharding import by_rows, is_dtensor

CASTING_MODES = ("llama", "gemma", "none")


@kernel_op(
    "norm",
    "forward",
    "(Tensor x, Tensor? weight, Tensor? bias, float eps, float offset, bool center, bool round_first,"
    " ScalarType dtype) -> Tensor",
)
def _forward(x: Tensor, *arguments: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=arguments[-1])


@kernel_op(
    "norm",
    "backward",
    "(Tensor x, Tensor? weight, Tensor? bias, Tensor dy, float eps, float offset, bool center,"
    " bool[] needs) -> (Tensor?, Tensor?, Tensor?)",
)
def _backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    return tuple(map(gradient_like, arguments[:3], arguments[-1]))


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, *settings: Any) -> Any:
        ctx.save_for_backward(x, weight, bias)
        ctx.settings = settings[:3]
        return _forward(x, weight, bias, *settings)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        first_derivative_only("layer_norm" if ctx.settings[2] else "rms_norm")
        gradients = _backward(*ctx.saved_tensors, dy, *ctx.settings, ctx.needs_input_grad[:3])
        return *gradients, None, None, None, None, None


def norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    offset: float,
    center: bool,
    casting_mode: str,
    follows_autocast: bool = False,
) -> Tensor:
    """Either norm. `follows_autocast` gives fp32 where autocast gives it to `F.layer_norm`."""
    if is_dtensor(x):
        options = (eps, offset, center, casting_mode, follows_autocast)
        return by_rows(
            lambda x, w, b: norm(x, w, b, *options), {"x": x}, {"weight": weight, "bias": bias}, True
        )
    checks.floating("x", x)
    checks.has_features("x", x)
    checks.one_of("casting_mode", casting_mode, CASTING_MODES)
    for name, vector in (("weight", weight), ("bias", bias)):
        if vector is not None:
            checks.floating(name, vector, ("x", x))
            checks.shape(name, vector, x.shape[-1:], "the last dimension of x")
    round_first, dtype = rounding(x, weight, casting_mode)
    if follows_autocast and not x.is_cpu and autocast_dtype(x) is not None:
        dtype = torch.float32
    settings = (checks.number("eps", eps, 0), checks.number("offset", offset), center, round_first, dtype)

    x, weight, bias = distinct(x, weight, bias)
    run = _Norm.apply if tracks(x) or tracks(weight) or tracks(bias) else _forward
    if x.dim() > 2 and not x.is_contiguous() and x.transpose(-2, -3).is_contiguous():
        # Attention's heads-first view: norm the rows where they lie, and keep their layout.
        return run(x.transpose(-2, -3), weight, bias, *settings).transpose(-2, -3)
    return run(x, weight, bias, *settings)


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    casting_mode: str = "llama",
) -> Tensor:
    """`x / sqrt(mean(x²) + eps) * (offset + weight)` over the last dimension.

    The statistics are in fp32 in every mode. `casting_mode` says where the result is rounded:
    "llama" rounds to the dtype of `x` before the weight, "gemma" after it, and "none" only to
    the promoted dtype of `x` and `weight`. Without a weight, `offset` has no effect.
    """
    return norm(x, weight, None, eps, offset, False, casting_mode)


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`F.layer_norm` over the last dimension, in fp32 throughout, rounded once at the end."""
    return norm(x, weight, bias, eps, 0.0, True, "gemma", follows_autocast=True)
