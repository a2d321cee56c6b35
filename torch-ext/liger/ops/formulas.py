"""The smaller ops over rows. They share one kernel and one `Function`, and differ by a formula."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..reference.norm import rounding
from ..reference.rows import Spread
from . import checks
from .dispatch import autocast_dtype, dense_like, distinct, first_derivative_only, gradient_like, kernel_op
from .norm import Norm

_SETTINGS = (
    "Tensor?[] parameters, str name, float[] numbers, str kinds, SymInt groups, bool interleaved,"
    " SymInt repeat, ScalarType dtype"
)


@kernel_op("formulas", "forward", f"(Tensor x, {_SETTINGS}) -> Tensor")
def _forward(x: Tensor, *rest: Any) -> Tensor:
    return dense_like(x, rest[-1])


@kernel_op(
    "formulas", "backward", f"(Tensor x, Tensor dy, {_SETTINGS}, bool[] needs) -> (Tensor?{', Tensor?' * 4})"
)
def _backward(x: Tensor, dy: Tensor, parameters: list[Any], *rest: Any) -> Any:
    dtype, needs = rest[-2:]
    gradients = [*map(gradient_like, parameters, needs[1:]), *[None] * (4 - len(parameters))]
    return dense_like(x, dtype) if needs[0] else None, *gradients


class _Call(NamedTuple):
    name: str
    dtype: torch.dtype
    spread: Spread = Spread()
    numbers: tuple[float, float] = (0.0, 0.0)  # eps and the offset


class _OverRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, x: Tensor, *parameters: Any) -> Any:
        y = _forward(x, list(parameters), call.name, list(call.numbers), *call.spread, call.dtype)
        ctx.save_for_backward(y if call.name in ("softmax", "sparsemax") else x, *parameters)
        ctx.call, ctx.dtype = call, x.dtype
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        call, (x, *parameters) = ctx.call, ctx.saved_tensors
        first_derivative_only(call.name.split(",")[0])
        settings = (call.name, list(call.numbers), *call.spread, ctx.dtype)
        gradients = _backward(x, dy, parameters, *settings, list(ctx.needs_input_grad[1:]))
        return None, *gradients[: 1 + len(parameters)]


def _run(call: _Call, x: Tensor, *parameters: Any) -> Tensor:
    return _OverRows.apply(call, *distinct(x, *parameters))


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
    spread, numbers = Spread("gg", num_groups, True, repeat), (checks.number("eps", eps, 0), 0.0)
    rows = x.reshape(x.shape[0], num_groups, x.shape[1] // num_groups * repeat)
    return _run(_Call("group_norm", _as_autocast_gives(x), spread, numbers), rows, weight, bias).view(x.shape)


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
    eps, offset, *_ = Norm(weight, None, eps, offset, False, casting_mode).settings(x, x.dtype)
    checks.floating("scale", scale, ("x", x))
    ones = (1,) * (x.dim() - 1)
    shapes = [x.shape[-1:], *((*x.shape[:i], *ones[i:], x.shape[-1]) for i in range(x.dim()))]
    if not any(scale.shape == shape for shape in shapes):
        expected = ", ".join(str(tuple(shape)) for shape in shapes)
        raise ValueError(f"scale has shape {tuple(scale.shape)}, expected one of {expected}")
    _check(x, "shift", shift, scale.shape, "the shape of scale")
    round_first, dtype = rounding(x.dtype, weight, casting_mode)
    name = "modulated_rms_norm, rounded first" if round_first else "modulated_rms_norm"
    spread = Spread("ccgg", scale.shape[:-1].numel())
    call = _Call(name, torch.promote_types(dtype, _promoted(scale, shift)), spread, (eps, offset))
    return _run(call, x, weight, None, scale, shift)


def poly_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """`w₀ rms_norm(x³) + w₁ rms_norm(x²) + w₂ rms_norm(x) + bias`, in x's dtype. The bias is one number."""
    checks.floating("x", x)
    checks.has_features("x", x)
    checks.floating("weight", weight)
    _check(x, "weight", weight, (3,), "one for each power")
    call = _Call("poly_norm", x.dtype, Spread("rrrr"), (checks.number("eps", eps, 0), 0.0))
    return _run(call, x, *weight.unbind(), None if bias is None else _scalar(x, "bias", bias))


def dyt(x: Tensor, alpha: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Dynamic tanh: `weight * tanh(alpha * x) + bias`, where `alpha` is one number."""
    checks.floating("x", x)
    checks.has_features("x", x)
    checks.floating("weight", weight)
    for name, vector in (("weight", weight), ("bias", bias)):
        _check(x, name, vector, x.shape[-1:], "the last dimension of x")
    call = _Call("dyt", _promoted(x, weight, bias), Spread("ccs"))
    return _run(call, x, weight, bias, _scalar(x, "alpha", alpha))


def relu_squared(x: Tensor) -> Tensor:
    """`relu(x)²`, in the dtype of `x`."""
    checks.floating("x", x)
    return _run(_Call("relu_squared", x.dtype), x) if x.dim() else relu_squared(x[None])[0]


def _along(name: str, x: Tensor, dim: int) -> Tensor:
    checks.floating("x", x)
    checks.has_features("x", x)
    checks.number("dim", checks.integer("dim", dim), -x.dim(), x.dim() - 1)
    return _run(
        _Call(name, _as_autocast_gives(x) if name == "softmax" else x.dtype), x.movedim(dim, -1)
    ).movedim(-1, dim)


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """`torch.softmax`. Backward needs the result, so that must not be changed in place."""
    return _along("softmax", x, dim)


def sparsemax(x: Tensor, dim: int = -1) -> Tensor:
    """The distribution that is nearest to `x`: `max(x - τ, 0)` for the τ at which that sums to 1."""
    return _along("sparsemax", x, dim)
