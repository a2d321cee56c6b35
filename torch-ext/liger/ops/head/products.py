"""A chunk's GEMMs: its logits, and the products that turn their gradient into those of the operands."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.dispatch import backend, runs_kernels
from ...core.gemm import before_ampere, has_wide_products, multiply
from ...core.tensors import Maybe, wide_dtype
from ..gemm.dispatch import ragged_backend
from ..gemm.reference import Groups
from ..low_rank.reference import Contraction

_THIN = 16  # the fewest columns that tensor cores take


class Chunk(NamedTuple):
    """Some tokens' operands. With `groups`, the GEMMs leave out the tiles after the used rows."""

    rows: slice
    groups: Groups | None
    x: Tensor
    weight: Tensor
    low_x: Any = None
    low_weight: Any = None

    @property
    def used(self) -> Maybe:
        return None if self.groups is None else self.groups.used

    def project(self, out: Tensor) -> Tensor:
        """out = the logits without the bias. If `out` is wider than the operands, they are not rounded."""
        x, weight, low = self.x, self.weight, self.low_x is not None
        if out.dtype != x.dtype and not has_wide_products(x):
            x = x.to(out.dtype)
            for rows, columns in zip(weight.split(4096), out.split(4096, 1)):
                torch.mm(x, rows.to(out.dtype).T, out=columns)
        elif self.groups is not None:
            ragged_backend(weight).multiply(x, weight.T[None], self.groups, out[None])
        elif low:  # the thin product goes first, so that reading it back hides behind the long one
            return multiply(x, weight.T, multiply(self.low_x, self.low_weight.T, out), add=True)
        else:
            multiply(x, weight.T, out)
        return multiply(self.low_x, self.low_weight.T, out, add=True) if low else out


class LogitGradient(NamedTuple):
    """A chunk's dlogits, which are `factors[:, None] * values`. With `groups` there are always factors."""

    values: Tensor
    factors: Maybe
    groups: Groups | None

    def per_token(self, weight: Tensor, out: Tensor) -> None:
        """out = dlogits @ weight, which is dX or dS."""
        wide = wide_dtype(out.dtype)
        if self.factors is None:
            multiply(self.values, weight, out)
            return
        if self.groups is None:
            product = multiply(self.values, weight, torch.empty_like(out, dtype=wide))
        else:
            ragged = ragged_backend(weight)
            parts = out.new_empty((ragged.splits(self.values, out.shape[1]), *out.shape), dtype=wide)
            ragged.multiply(self.values, weight[None], self.groups, parts)
            product = parts[0] if len(parts) == 1 else parts.sum(0)
        backend("scale", out).scale_rows(product, self.factors, out)

    def reads_once_for(self, low_x: Tensor) -> bool:
        """Whether `both` serves. At higher ranks its partial sums would outweigh a second reading, and its
        loads are vectors only if the vocabulary is a multiple of 16.
        """
        kernels = runs_kernels(low_x) and not before_ampere(low_x.device)
        return kernels and low_x.itemsize == 2 and low_x.shape[1] <= _THIN and self.values.shape[1] % 16 == 0

    def both(self, low_x: Tensor, low_weight: Tensor, out: Tensor, total: Tensor, add: bool) -> None:
        """`per_token` and `summed` for a thin term, whose two products are bound by reading dlogits."""
        rank, scale_rows = low_x.shape[1], backend("scale", low_x).scale_rows
        if self.factors is not None:
            scale_rows(low_x, self.factors, low_x)
        thin = low_x if rank == _THIN else F.pad(low_x, (0, _THIN - rank))
        product, gradient = torch.empty_like(thin), torch.empty_like(total) if add else total
        used = None if self.groups is None else self.groups.used
        job = Contraction(self.values, low_weight, None, 1.0, thin, product, gradient, used)
        backend("low_rank", low_x).contract([job], is_b=True)
        if add:
            total += gradient
        if self.factors is None:
            out.copy_(product[:, :rank])
        else:
            scale_rows(product[:, :rank], self.factors, out)

    def summed(self, x: Tensor, total: Tensor, add: bool) -> None:
        """total = dlogits.T @ x, which is dW, dB or the bias's gradient; or that is added. Overwrites `x`."""
        if self.factors is not None:
            backend("scale", x).scale_rows(x, self.factors, x)
        if self.groups is None:
            multiply(self.values.T, x, total, add)
        else:
            ragged_backend(x).outer(self.values, x, self.groups, total[None], add)
