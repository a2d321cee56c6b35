"""The norms as modules."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..core import checks
from ..functional import dyt, group_norm, modulated_rms_norm, poly_norm
from ..ops.norm.add_norm import add_rms_norm
from ..ops.norm.op import CASTING_MODES, layer_norm, rms_norm


def _initial_weight(size: int, init_fn: str) -> nn.Parameter:
    checks.one_of("init_fn", init_fn, ("ones", "zeros"))
    return nn.Parameter(getattr(torch, init_fn)(size))


class LigerRMSNorm(nn.Module):
    """`functional.rms_norm` with a weight of its own. `in_place` and `row_mode` have no effect."""

    weight: nn.Parameter | None

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        offset: float = 0.0,
        casting_mode: str = "llama",
        init_fn: str = "ones",
        in_place: bool = True,
        row_mode: bool | None = None,
        elementwise_affine: bool = True,
    ) -> None:
        super().__init__()
        checks.one_of("casting_mode", casting_mode, CASTING_MODES)
        self.register_parameter(
            "weight", _initial_weight(hidden_size, init_fn) if elementwise_affine else None
        )
        self.variance_epsilon = eps
        self.offset = offset
        self.casting_mode = casting_mode
        self.in_place = in_place
        self.row_mode = row_mode
        self.elementwise_affine = elementwise_affine

    def forward(self, hidden_states: Tensor) -> Tensor:
        return rms_norm(
            hidden_states,
            self.weight,
            self.variance_epsilon,
            offset=self.offset,
            casting_mode=self.casting_mode,
        )

    def extra_repr(self) -> str:
        width = "no weight" if self.weight is None else len(self.weight)
        return (
            f"{width}, eps={self.variance_epsilon}, offset={self.offset}, casting_mode={self.casting_mode!r}"
        )


class LigerFusedAddRMSNorm(LigerRMSNorm):
    """`functional.add_rms_norm` with a weight of its own."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        offset: float = 0.0,
        casting_mode: str = "llama",
        init_fn: str = "ones",
        in_place: bool = False,
    ) -> None:
        super().__init__(hidden_size, eps, offset, casting_mode, init_fn, in_place)

    def forward(self, hidden_states: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        options: dict[str, Any] = {"offset": self.offset, "casting_mode": self.casting_mode}
        return add_rms_norm(hidden_states, residual, self.weight, self.variance_epsilon, **options)


class LigerRMSNormForMuseGlimmer(LigerRMSNorm):
    """`LigerRMSNorm` with that family's defaults. Without `with_scale` it has no weight."""

    def __init__(
        self,
        dim: Any = None,
        eps: float = 1e-6,
        offset: float = 0.0,
        casting_mode: str = "gemma",
        init_fn: str = "ones",
        in_place: bool = False,
        with_scale: bool = True,
    ) -> None:
        super().__init__(dim, eps, offset, casting_mode, init_fn, in_place, elementwise_affine=with_scale)
        self.with_scale = with_scale


class LigerRMSNormForMuseGlimmerTextCentered(LigerRMSNorm):
    """`LigerRMSNorm` that multiplies by `1 + weight`, as Gemma's does. The weight starts at zero."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        offset: float = 1.0,
        casting_mode: str = "gemma",
        init_fn: str = "zeros",
        in_place: bool = False,
        row_mode: bool | None = None,
    ) -> None:
        super().__init__(hidden_size, eps, offset, casting_mode, init_fn, in_place, row_mode)


def modulated_norm_by_groups(
    x: Tensor,
    weight: Tensor | None,
    scale: Tensor,
    shift: Tensor | None,
    eps: float,
    offset: float,
    casting_mode: str,
) -> Tensor:
    """`modulated_rms_norm` with liger-kernel's broadcasting, which ignores the leading dimensions' shapes.

    The rows of `x` are split evenly, in order, into one group for each row of `scale` and `shift`.
    """
    checks.floating("scale", scale, ("x", x))
    checks.has_features("scale", scale)
    groups, rows = scale.shape[:-1].numel(), x.shape[:-1].numel()
    if groups == 0 or rows % groups:
        raise ValueError(f"scale has {groups} rows, expected a divisor of the {rows} rows of x")
    scale = scale.reshape(-1, 1, scale.shape[-1])
    shift = None if shift is None else shift.reshape(-1, 1, shift.shape[-1])
    grouped = x.reshape(groups, rows // groups, x.shape[-1])
    y = modulated_rms_norm(grouped, weight, scale, shift, eps, offset=offset, casting_mode=casting_mode)
    return y.view(x.shape)


class LigerModulatedRMSNorm(LigerRMSNorm):
    """`functional.modulated_rms_norm`. The tokens are split evenly, in order, among the rows of `scale`."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        offset: float = 0.0,
        casting_mode: str = "llama",
        init_fn: str = "ones",
        in_place: bool = True,
        elementwise_affine: bool = True,
    ) -> None:
        super().__init__(hidden_size, eps, offset, casting_mode, init_fn, in_place, None, elementwise_affine)

    def forward(self, hidden_states: Tensor, scale: Tensor, shift: Tensor | None = None) -> Tensor:  # type: ignore[override]
        return modulated_norm_by_groups(
            hidden_states, self.weight, scale, shift, self.variance_epsilon, self.offset, self.casting_mode
        )


class LigerLayerNorm(nn.Module):
    """`functional.layer_norm` with a weight and a bias of its own.

    As in liger-kernel, there is always a bias: `bias=True` only initialises it randomly and not to zero.
    `impl`, `mode` and `backend` have no effect.
    """

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        bias: bool = False,
        init_fn: str = "ones",
        impl: str | None = None,
        mode: str | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.variance_epsilon = eps
        self.weight = _initial_weight(hidden_size, init_fn)
        self.bias = nn.Parameter(torch.randn(hidden_size) if bias else torch.zeros(hidden_size))

    def forward(self, hidden_states: Tensor) -> Tensor:
        return layer_norm(hidden_states, self.weight, self.bias, self.variance_epsilon)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.variance_epsilon}"


class LigerGroupNorm(nn.Module):
    """`functional.group_norm` with a weight and a bias of its own. `bias` is as in `LigerLayerNorm`."""

    def __init__(
        self, num_channels: int, num_groups: int, eps: float = 1e-6, bias: bool = False, init_fn: str = "ones"
    ) -> None:
        super().__init__()
        if checks.integer("num_groups", num_groups) < 1 or num_channels % num_groups:
            raise ValueError(
                f"num_groups is {num_groups}, expected a divisor of num_channels, {num_channels}"
            )
        self.num_channels = num_channels
        self.num_groups = num_groups
        self.variance_epsilon = self.eps = eps
        self.weight = _initial_weight(num_channels, init_fn)
        self.bias = nn.Parameter(torch.randn(num_channels) if bias else torch.zeros(num_channels))

    def forward(self, hidden_states: Tensor) -> Tensor:
        return group_norm(hidden_states, self.num_groups, self.weight, self.bias, self.variance_epsilon)


class LigerPolyNorm(nn.Module):
    """`functional.poly_norm` with three weights and a bias of its own. `in_place` has no effect."""

    def __init__(self, eps: float = 1e-6, in_place: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3) / 3)
        self.bias = nn.Parameter(torch.ones(()))
        self.variance_epsilon = eps

    def forward(self, hidden_states: Tensor) -> Tensor:
        return poly_norm(hidden_states, self.weight, self.bias, self.variance_epsilon)


class LigerDyT(nn.Module):
    """`functional.dyt`, whose weight is `gamma` here and whose bias is `beta`."""

    beta: nn.Parameter | None

    def __init__(self, hidden_size: int, beta: bool = True, init_alpha: float = 0.5) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.init_alpha = init_alpha
        self.alpha = nn.Parameter(torch.full((1,), float(init_alpha)))
        self.gamma = nn.Parameter(torch.ones(hidden_size))
        self.register_parameter("beta", nn.Parameter(torch.zeros(hidden_size)) if beta else None)

    def forward(self, x: Tensor) -> Tensor:
        return dyt(x, self.alpha, self.gamma, self.beta)
