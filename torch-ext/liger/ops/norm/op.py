"""RMSNorm and LayerNorm."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core import checks
from ...core.autograd import (
    autocast_dtype,
    dense_like,
    distinct,
    first_derivative_only,
    gradient_like,
    needs_grad,
)
from ...core.registry import kernel_op
from ...core.sharding import by_rows, is_dtensor
from ...core.tensors import Maybe
from .reference import NormSettings, rounding

CASTING_MODES = ("llama", "gemma", "none")


class Norm(NamedTuple):
    """Either norm, without its input."""

    weight: Any
    bias: Any
    eps: float
    offset: float
    center: bool
    casting_mode: str
    follows_autocast: bool = False  # it gives fp32 where autocast gives that to `F.layer_norm`

    def settings(self, x: Tensor, dtype: torch.dtype) -> NormSettings:
        """Checks the norm against rows like `x`, which will be in `dtype`."""
        checks.has_features("x", x)
        checks.one_of("casting_mode", self.casting_mode, CASTING_MODES)
        for name, vector in (("weight", self.weight), ("bias", self.bias)):
            if vector is not None:
                checks.floating(name, vector, ("x", x))
                checks.shape(name, vector, x.shape[-1:], "the last dimension of x")
        dtype, round_first = rounding(dtype, self.weight, self.casting_mode)
        if self.follows_autocast and not x.is_cpu and autocast_dtype(x) is not None:
            dtype = torch.float32
        eps, offset = checks.number("eps", self.eps, 0), checks.number("offset", self.offset)
        return NormSettings(dtype, round_first, eps, offset, self.center)


def new_sum(x: Tensor, residual: Maybe) -> Maybe:
    return None if residual is None else dense_like(x, torch.promote_types(x.dtype, residual.dtype))


@kernel_op("norm", "forward")
def forward(x: Tensor, residual: Maybe, weight: Maybe, bias: Maybe, s: NormSettings) -> tuple[Tensor, Maybe]:
    """y, and the sum that it is the norm of."""
    return dense_like(x, s.dtype), new_sum(x, residual)


@kernel_op("norm", "backward")
def backward(
    x: Tensor, weight: Maybe, bias: Maybe, dy: Tensor, dsummed: Maybe, s: NormSettings, needs: list[bool]
) -> tuple[Maybe, Maybe, Maybe, Maybe]:
    """The three gradients, and y again."""
    dx, dweight, dbias, y = map(gradient_like, (x, weight, bias, dy), needs)
    return dx, dweight, dbias, y


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Maybe, bias: Maybe, s: NormSettings) -> Any:
        ctx.save_for_backward(x, weight, bias)
        ctx.settings = s
        return forward(x, None, weight, bias, s)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        first_derivative_only("layer_norm" if ctx.settings.center else "rms_norm")
        return backward(*ctx.saved_tensors, dy, None, ctx.settings, ctx.needs_input_grad)


def norm(x: Tensor, n: Norm) -> Tensor:
    if is_dtensor(x):
        vectors = {"weight": n.weight, "bias": n.bias}
        return by_rows(lambda x, w, b: norm(x, Norm(w, b, *n[2:])), {"x": x}, vectors, True)
    checks.floating("x", x)
    if x.dim() > 2 and not x.is_contiguous() and x.transpose(-2, -3).is_contiguous():
        # Attention's heads-first view: norm the rows where they lie, and keep their layout.
        return norm(x.transpose(-2, -3), n).transpose(-2, -3)
    settings = n.settings(x, x.dtype)
    if needs_grad(x) or needs_grad(n.weight) or needs_grad(n.bias):
        return _Norm.apply(*distinct(x, n.weight, n.bias), settings)
    return forward(x, None, n.weight, n.bias, settings)[0]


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
    return norm(x, Norm(weight, None, eps, offset, False, casting_mode))


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`F.layer_norm` over the last dimension, in fp32 throughout, rounded once at the end."""
    return norm(x, Norm(weight, bias, eps, 0.0, True, "gemma", follows_autocast=True))
