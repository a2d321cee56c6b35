"""Hyper-connections, as a module around a layer."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ..core.autograd import autocast_dtype
from ..ops.hyper_connection import op as hyper


class LigerMHC(nn.Module):
    """`functional.hyper_connection` around `layer`, for `hc` streams of `c` features, in any dtype."""

    def __init__(
        self, layer: nn.Module, *, hc: int, c: int, tmax: int = 20, rms_eps: float = 1e-6,
        pre_eps: float = 0.0, sinkhorn_eps: float = 1e-6, post_mult: float = 2.0,
        phi_dtype: torch.dtype = torch.float16, allow_fp32: bool = False,
    ) -> None:  # fmt: skip
        super().__init__()
        hyper.checked_options(tmax, rms_eps, pre_eps, sinkhorn_eps, post_mult)  # only to fail early
        self.layer, self.hc, self.c, self.allow_fp32 = layer, hc, c, allow_fp32
        self.tmax, self.rms_eps, self.pre_eps = tmax, rms_eps, pre_eps
        self.sinkhorn_eps, self.post_mult = sinkhorn_eps, post_mult
        logits = hc * hc + 2 * hc
        # On the layer's device, so that wrapping a layer that is already on a GPU needs no further `.to()`.
        device = next((parameter.device for parameter in layer.parameters()), None)
        self.phi = nn.Parameter(0.02 * torch.randn(hc * c, logits, dtype=phi_dtype, device=device))
        self.b = nn.Parameter(torch.zeros(logits, dtype=torch.float32, device=device))
        self.alpha_pre, self.alpha_post, self.alpha_res = (
            nn.Parameter(torch.ones((), dtype=torch.float32, device=device)) for _ in range(3)
        )

    def _call_layer(self, x: Tensor) -> Tensor:
        """Calls the layer with `x` in its parameters' dtype, unless autocast is on or they are quantised."""
        first = next(self.layer.parameters(), x)
        casts = first.is_floating_point() and first.itemsize > 1 and autocast_dtype(x) is None
        return self.layer(x.to(first.dtype) if casts else x)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-2:] != (self.hc, self.c):
            raise ValueError(f"x has shape {tuple(x.shape)}, expected (..., {self.hc}, {self.c})")
        scales = stack_scales(self.alpha_pre, self.alpha_post, self.alpha_res)
        return hyper.hyper_connection(
            x, self._call_layer, self.phi, self.b, scales,
            iterations=self.tmax, eps=self.rms_eps, pre_eps=self.pre_eps, sinkhorn_eps=self.sinkhorn_eps,
            post_scale=self.post_mult,
        )  # fmt: skip


def stack_scales(*scales: Tensor) -> Tensor:
    """liger-kernel's three scalar parameters as the one vector that the op takes."""
    return torch.cat([scale.reshape(1) for scale in scales])
