"""The smaller ops over rows. They share one kernel and one `Function`, and differ by a formula."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...core import checks
from ...core.autograd import autocast_dtype, dense_like, distinct, first_derivative_only, gradient_like
from ...core.registry import kernel_op
from ...core.tensors import Maybe
from ..norm.op import Norm
from ..norm.reference import NormSettings
from ..rows.reference import ParamLayout


@kernel_op("formulas", "forward")
def _forward(x: Tensor, parameters: list[Maybe], name: str, s: NormSettings, layout: ParamLayout) -> Tensor:
    return dense_like(x, s.dtype)


@kernel_op("formulas", "backward")
def _backward(
    x: Tensor,
    dy: Tensor,
    parameters: list[Maybe],
    name: str,
    s: NormSettings,
    layout: ParamLayout,
    dtype: torch.dtype,
    needs: list[bool],
) -> tuple[Maybe, Maybe, Maybe, Maybe, Maybe]:
    """dx in `dtype`, and the gradients of up to four parameters."""
    d0, d1, d2, d3, *_ = *map(gradient_like, parameters, needs[1:]), None, None, None, None
    return dense_like(x, dtype) if needs[0] else None, d0, d1, d2, d3


class _OverRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[str, NormSettings, ParamLayout], x: Tensor, *parameters: Any) -> Any:
        y = _forward(x, list(parameters), *call)
        ctx.save_for_backward(y if call[0] in ("softmax", "sparsemax") else x, *parameters)
        ctx.call, ctx.dtype = call, x.dtype
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        first_derivative_only(ctx.call[0])
        x, *parameters = ctx.saved_tensors
        gradients = _backward(x, dy, parameters, *ctx.call, ctx.dtype, list(ctx.needs_input_grad[1:]))
        return None, *gradients[: 1 + len(parameters)]


def _run(name: str, s: NormSettings, layout: ParamLayout, x: Tensor, *parameters: Any) -> Tensor:
    return _OverRows.apply((name, s, layout), *distinct(x, *parameters))


def _check(x: Tensor, name: str, value: Tensor | None, shape: Any, because: str) -> None:
    if value is not None:
        checks.floating(name, value, ("x", x))
        checks.shape(name, value, shape, because)


def _scalar(x: Tensor, name: str, value: Tensor) -> Tensor:
    checks.floating(name, value, ("x", x))
    checks.shape(name, value, (1,) if value.dim() else (), "one number")
    return value


def _promoted(*tensors: Tensor | None) -> torch.dtype:
    dtype = torch.bool
    for t in tensors:
        dtype = dtype if t is None else torch.promote_types(dtype, t.dtype)
    return dtype


def _as_autocast_gives(x: Tensor) -> torch.dtype:
    """PyTorch's norms and its softmax answer in fp32 under a GPU's autocast."""
    return torch.float32 if not x.is_cpu and autocast_dtype(x) is not None else x.dtype


def group_norm(
    x: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`F.group_norm` of (batch, channels, ...), in fp32 throughout, rounded once at the end."""
    checks.floating("x", x)
    checks.number("num_groups", checks.integer("num_groups", num_groups), 1)
    if x.dim() < 2 or x.shape[1] % num_groups:
        raise ValueError(f"x has shape {tuple(x.shape)}, expected (batch, a multiple of {num_groups}, ...)")
    for name, vector in (("weight", weight), ("bias", bias)):
        _check(x, name, vector, x.shape[1:2], "the channels of x")
    repeat = x.shape[2:].numel()
    s = NormSettings(_as_autocast_gives(x), eps=checks.number("eps", eps, 0), center=True)
    rows = x.reshape(x.shape[0], num_groups, x.shape[1] // num_groups * repeat)
    return _run("group_norm", s, ParamLayout("gg", num_groups, True, repeat), rows, weight, bias).view(
        x.shape
    )


def modulated_rms_norm(
    x: Tensor,
    weight: Tensor | None,
    scale: Tensor,
    shift: Tensor | None = None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    casting_mode: str = "llama",
) -> Tensor:
    """`rms_norm(x, weight, ...) * (1 + scale) + shift`.

    `scale` and `shift` have x's dimensions. They are the same for all tokens, or differ along the first
    few dimensions, as (batch, 1, features) does; or they are one vector.
    """
    checks.floating("x", x)
    s = Norm(weight, None, eps, offset, False, casting_mode).settings(x, x.dtype)
    checks.floating("scale", scale, ("x", x))
    ones = (1,) * (x.dim() - 1)
    shapes = [x.shape[-1:], *((*x.shape[:i], *ones[i:], x.shape[-1]) for i in range(x.dim()))]
    if not any(scale.shape == shape for shape in shapes):
        expected = ", ".join(str(tuple(shape)) for shape in shapes)
        raise ValueError(f"scale has shape {tuple(scale.shape)}, expected one of {expected}")
    _check(x, "shift", shift, scale.shape, "the shape of scale")
    s = s._replace(dtype=torch.promote_types(s.dtype, _promoted(scale, shift)))
    return _run(
        "modulated_rms_norm", s, ParamLayout("ccgg", scale.shape[:-1].numel()), x, weight, None, scale, shift
    )


def poly_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """`w₀ rms_norm(x³) + w₁ rms_norm(x²) + w₂ rms_norm(x) + bias`, in x's dtype. The bias is one number."""
    checks.floating("x", x)
    checks.has_features("x", x)
    checks.floating("weight", weight)
    _check(x, "weight", weight, (3,), "one for each power")
    s, bias = (
        NormSettings(x.dtype, eps=checks.number("eps", eps, 0)),
        None if bias is None else _scalar(x, "bias", bias),
    )
    return _run("poly_norm", s, ParamLayout("rrrr"), x, *weight.unbind(), bias)


def dyt(x: Tensor, alpha: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Dynamic tanh: `weight * tanh(alpha * x) + bias`, where `alpha` is one number."""
    checks.floating("x", x)
    checks.has_features("x", x)
    checks.floating("weight", weight)
    for name, vector in (("weight", weight), ("bias", bias)):
        _check(x, name, vector, x.shape[-1:], "the last dimension of x")
    s = NormSettings(_promoted(x, weight, bias))
    return _run("dyt", s, ParamLayout("ccs"), x, weight, bias, _scalar(x, "alpha", alpha))


def relu_squared(x: Tensor) -> Tensor:
    """`relu(x)²`, in the dtype of `x`."""
    checks.floating("x", x)
    return (
        _run("relu_squared", NormSettings(x.dtype), ParamLayout(), x) if x.dim() else relu_squared(x[None])[0]
    )


def _along(name: str, x: Tensor, dim: int) -> Tensor:
    checks.floating("x", x)
    checks.has_features("x", x)
    checks.number("dim", checks.integer("dim", dim), -x.dim(), x.dim() - 1)
    s = NormSettings(_as_autocast_gives(x) if name == "softmax" else x.dtype)
    return _run(name, s, ParamLayout(), x.movedim(dim, -1)).movedim(-1, dim)


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """`torch.softmax`. Backward needs the result, so that must not be changed in place."""
    return _along("softmax", x, dim)


def sparsemax(x: Tensor, dim: int = -1) -> Tensor:
    """The distribution that is nearest to `x`: `max(x - τ, 0)` for the τ at which that sums to 1."""
    return _along("sparsemax", x, dim)
