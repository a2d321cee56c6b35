"""Rotary position embedding (RoPE): the public function, its checks and its autograd.

The kernel takes one layout: (batch, heads, length, features) with any strides, and tables of (batch or 1,
length or 1, angles). q and k in that layout share a launch. Any other is reshaped to it, a tensor at a time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core import checks
from ...core.autograd import first_derivative_only, function_inputs, needs_grad
from ...core.registry import kernel_op
from .reference import Pairing, RopeSettings, table_gradients


def heads_like(x: Tensor | None, heads_first: bool, dtype: torch.dtype) -> Any:
    """A buffer in the shape of `x`, with the heads before or after the length in memory. None if `x` is.

    Outputs and gradients keep the memory order of q. In attention the length comes before the heads, and any
    other order would cost a copy on the way to or from a projection.
    """
    order = (0, 1, 2, 3) if heads_first else (0, 2, 1, 3)
    return None if x is None else torch.empty_permuted(x.shape, order, dtype=dtype, device=x.device)


@kernel_op("rope", "rotate")
def rotate_op(
    q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, pairing: Pairing, settings: RopeSettings
) -> tuple[Tensor, Tensor | None]:
    """The registered op: rotates q and k, or their gradients, without checks or autograd."""
    _, heads_first, dtype = settings
    return heads_like(q, heads_first, dtype), heads_like(k, heads_first, dtype)


def _forward(
    q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, pairing: Pairing
) -> tuple[Tensor, Tensor | None]:
    dtype = torch.promote_types(q.dtype, cos.dtype)
    return rotate_op(q, k, cos, sin, pairing, RopeSettings(False, q.is_contiguous(), dtype))


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, pairing: Pairing
    ) -> tuple[Tensor, Tensor | None]:
        inputs = (q, k) if cos.requires_grad or sin.requires_grad else ()  # for the tables' gradients
        ctx.save_for_backward(cos, sin, *inputs)
        ctx.pairing, ctx.backward_settings = pairing, RopeSettings(True, q.is_contiguous(), q.dtype)
        return _forward(q, k, cos, sin, pairing)

    @staticmethod
    def backward(ctx: Any, dq_out: Tensor, dk_out: Tensor | None) -> tuple[Tensor | None, ...]:
        first_derivative_only("rope")
        cos, sin, *inputs = ctx.saved_tensors
        dq = dk = dcos = dsin = None
        if ctx.needs_input_grad[0]:  # k is given only if it needs a gradient exactly when q does
            dq, dk = rotate_op(dq_out, dk_out, cos, sin, ctx.pairing, ctx.backward_settings)
        if inputs:
            dcos, dsin = table_gradients(inputs[0], dq_out, cos, *ctx.pairing)
            if inputs[1] is not None and dk_out is not None:
                from_k = table_gradients(inputs[1], dk_out, cos, *ctx.pairing)
                dcos, dsin = dcos + from_k[0], dsin + from_k[1]
            dcos, dsin = dcos.to(cos.dtype), dsin.to(sin.dtype)
        return dq, dk, dcos, dsin, None


def _rotate_with_autograd(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, pairing: Pairing) -> Any:
    """Rotates tensors in the kernel's layout, through autograd only if a gradient is needed."""
    run = _Rope.apply if needs_grad(q) or needs_grad(cos) or needs_grad(sin) else _forward
    q, k, cos, sin = function_inputs(q, k, cos, sin)
    return run(q, k, cos, sin, pairing)


def _rotate_any_layout(x: Tensor, cos: Tensor, sin: Tensor, heads: int, pairing: Pairing) -> Tensor:
    """Rotates one tensor in any layout. `heads` is the negative index of its heads' dimension."""
    tokens = x.movedim(heads, -2)
    leading = tokens.shape[:-2]
    flat = (math.prod(leading[:-1]), leading[-1] if leading else 1)
    cos, sin = (t.expand(*leading, -1).reshape(*flat, t.shape[-1]) for t in (cos, sin))
    y, _ = _rotate_with_autograd(
        tokens.reshape(*flat, *tokens.shape[-2:]).transpose(1, 2), None, cos, sin, pairing
    )
    return y.transpose(1, 2).reshape(tokens.shape).movedim(-2, heads)


def _check_tables_fit(name: str, x: Tensor, cos: Tensor, unsqueeze_dim: int, half_width: bool) -> None:
    checks.has_features(name, x)
    rotated = cos.shape[-1] * (2 if half_width else 1)
    if rotated > x.shape[-1]:
        raise ValueError(f"cos rotates {rotated} features but {name} has {x.shape[-1]}")
    sizes = list(cos.shape[:-1])
    sizes.insert(unsqueeze_dim, 1)
    if len(sizes) >= x.dim() or any(
        size != 1 and size != wanted for size, wanted in zip(sizes, x.shape[-len(sizes) - 1 :])
    ):
        raise ValueError(
            f"cos has shape {tuple(cos.shape)}, which with unsqueeze_dim={unsqueeze_dim} does not "
            f"broadcast to the shape of {name}, {tuple(x.shape)}"
        )


def _can_share_launch(q: Tensor, k: Tensor) -> bool:
    same_tokens = q.dim() == k.dim() and (q.shape[0], *q.shape[2:]) == (k.shape[0], *k.shape[2:])
    return same_tokens and q.dtype == k.dtype and needs_grad(q) == needs_grad(k)


def check(xs: Sequence[Tensor], cos: Tensor, sin: Tensor, unsqueeze_dim: int, half_width: bool) -> int | None:
    """Checks the arguments of `rope`, where `xs` is q and k, or q alone.

    Returns None if q and k can share a launch, and otherwise the negative index of the heads' dimension.
    """
    q = xs[0]
    checks.floating("q", q)
    for name, tensor in zip(("cos", "sin", "k"), (cos, sin, *xs[1:])):
        checks.floating(name, tensor, ("q", q))
    checks.has_features("cos", cos)
    checks.same_dtype("sin", sin, "cos", cos)
    checks.shape("sin", sin, cos.shape, "the shape of cos")
    if not half_width and cos.shape[-1] % 2:
        raise ValueError(f"cos has {cos.shape[-1]} columns, expected an even number, or half_width=True")
    if unsqueeze_dim < 0:
        unsqueeze_dim += cos.dim() + 1
    if not 0 <= unsqueeze_dim < cos.dim():
        raise ValueError(f"unsqueeze_dim points at {unsqueeze_dim}, expected 0 to {cos.dim() - 1}")
    for name, x in zip("qk", xs):
        _check_tables_fit(name, x, cos, unsqueeze_dim, half_width)
    heads = unsqueeze_dim - cos.dim() - 1
    one_launch = len(xs) == 2 and (q.dim(), cos.dim(), heads) == (4, 3, -3) and _can_share_launch(q, xs[1])
    return None if one_launch else heads


def rotate(
    xs: Sequence[Tensor], cos: Tensor, sin: Tensor, unsqueeze_dim: int, interleaved: bool, half_width: bool
) -> tuple[Tensor, ...]:
    """`rope` for q and k, or for q alone."""
    heads = check(xs, cos, sin, unsqueeze_dim, half_width)
    pairing = Pairing(bool(interleaved), bool(half_width))
    if heads is None:
        return _rotate_with_autograd(xs[0], xs[1], cos, sin, pairing)
    return tuple(_rotate_any_layout(x, cos, sin, heads, pairing) for x in xs)


def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    unsqueeze_dim: int = 1,
    interleaved: bool = False,
    half_width: bool = False,
) -> tuple[Tensor, Tensor]:
    """Rotate pairs of features of `q` and `k`, as transformers' `apply_rotary_pos_emb` does.

    `cos` and `sin` get a dimension for the heads at `unsqueeze_dim`, and then broadcast to both.
    They hold one value for each rotated feature, or with `half_width` one for each pair; features
    beyond them pass through. A pair is (i, i + half), or with `interleaved` (2i, 2i + 1).
    """
    q, k = rotate((q, k), cos, sin, unsqueeze_dim, interleaved, half_width)
    return q, k
