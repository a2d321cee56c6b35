"""RMSNorm and LayerNorm: the public functions, and the registered ops that planned layers also call.

A small norm is bound by CPU overhead, so the usual call takes as few Python steps as it can.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core import checks
from ...core.autograd import (
    autocast_dtype,
    dense_like,
    first_derivative_only,
    function_inputs,
    gradient_like,
    needs_grad,
)
from ...core.registry import kernel_op
from ...core.sharding import is_dtensor, run_on_shards
from .reference import NormSettings, rounding

CASTING_MODES = ("llama", "gemma", "none")


def _check_vector(name: str, vector: Tensor, x: Tensor) -> None:
    checks.floating(name, vector, ("x", x))
    if vector.shape != (x.shape[-1],):  # slicing a `torch.Size` is slow, so only a refusal does it
        checks.shape(name, vector, x.shape[-1:], "the last dimension of x")


class NormSpec(NamedTuple):
    """The arguments of an RMSNorm or a LayerNorm other than its input, not yet checked."""

    weight: Any  # a tensor or None, as is the bias
    bias: Any
    eps: float
    offset: float
    center: bool  # LayerNorm and not RMSNorm
    casting_mode: str  # see `rms_norm`
    follows_autocast: bool = False  # return fp32 under a GPU's autocast, as `F.layer_norm` does

    def settings(self, x: Tensor, dtype: torch.dtype) -> NormSettings:
        """Checks the arguments against the shape and the device of `x`, and resolves the casting mode.

        `dtype` is that of what is normalised: of `x`, or of its sum with a residual.
        """
        weight, bias, eps, offset, center, casting_mode, follows_autocast = self
        checks.has_features("x", x)
        checks.one_of("casting_mode", casting_mode, CASTING_MODES)
        if weight is not None:
            _check_vector("weight", weight, x)
        if bias is not None:
            _check_vector("bias", bias, x)
        dtype, round_first = rounding(dtype, weight, casting_mode)
        if follows_autocast and not x.is_cpu and autocast_dtype(x) is not None:
            dtype = torch.float32
        eps, offset = checks.number("eps", eps, 0), checks.number("offset", offset)
        return NormSettings(dtype, round_first, eps, offset, center)


def new_sum(x: Tensor, residual: Tensor | None) -> Tensor | None:
    """A buffer for x + residual, or None without a residual."""
    return None if residual is None else dense_like(x, torch.promote_types(x.dtype, residual.dtype))


@kernel_op("norm", "forward")
def forward(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, settings: NormSettings
) -> tuple[Tensor, Tensor | None]:
    """y = norm(x + residual), and x + residual. Without a residual, norm(x) and None."""
    return dense_like(x, settings.dtype), new_sum(x, residual)


@kernel_op("norm", "backward")
def backward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    dy: Tensor,
    dsummed: Tensor | None,
    settings: NormSettings,
    needs: list[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """dx, dweight, dbias and a recomputed y: each of them if its flag in `needs` is set, and otherwise None.

    After a forward with a residual, `x` is the sum, and `dsummed` the sum's gradient, which is added to dx.
    """
    dx, dweight, dbias, y = map(gradient_like, (x, weight, bias, dy), needs)
    return dx, dweight, dbias, y


class _NormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, settings: NormSettings
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.settings = settings
        return forward(x, None, weight, bias, settings)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        first_derivative_only("layer_norm" if ctx.settings.center else "rms_norm")
        # The last flag is that of `settings`, so it is False: y is not recomputed, and None takes its place.
        return backward(*ctx.saved_tensors, dy, None, ctx.settings, ctx.needs_input_grad)


def norm(x: Tensor, spec: NormSpec) -> Tensor:
    """Either norm of `x`, with its checks and autograd."""
    weight, bias = spec.weight, spec.bias
    if is_dtensor(x):
        vectors = {"weight": weight, "bias": bias}
        return run_on_shards(lambda x, w, b: norm(x, NormSpec(w, b, *spec[2:])), {"x": x}, vectors, True)
    checks.floating("x", x)
    if not x.is_contiguous() and x.dim() > 2 and x.transpose(-2, -3).is_contiguous():
        # Attention's (batch, heads, tokens, features) view of a projection's output. Normalising the rows in
        # memory order avoids a copy, and gives the result the same strides.
        return norm(x.transpose(-2, -3), spec).transpose(-2, -3)
    settings = spec.settings(x, x.dtype)
    if needs_grad(x) or needs_grad(weight) or needs_grad(bias):
        return _NormFunction.apply(*function_inputs(x, weight, bias), settings)
    return forward(x, None, weight, bias, settings)[0]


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
    return norm(x, NormSpec(weight, None, eps, offset, False, casting_mode))


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`F.layer_norm` over the last dimension, in fp32 throughout, rounded once at the end."""
    return norm(x, NormSpec(weight, bias, eps, 0.0, True, "gemma", follows_autocast=True))
