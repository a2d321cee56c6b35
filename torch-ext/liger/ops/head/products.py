"""A chunk's GEMMs: the one that computes its logits, and those that turn dlogits into dX and dW.

They are cuBLAS's, unless ignored tokens are skipped: the number of rows is then known only to the device, and
our ragged GEMMs take over.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.dispatch import backend, runs_kernels
from ...core.gemm import before_ampere, multiply, supports_fp32_output
from ...core.tensors import wide_dtype
from ..gemm.ragged_dispatch import ragged_backend
from ..gemm.ragged_reference import Groups
from ..low_rank.reference import Contraction

_MIN_RANK = 16  # the fewest columns that tensor cores take


class Chunk(NamedTuple):
    """The operands for a chunk of tokens, which are the positions `rows` of the schedule.

    With `groups`, only the first rows are counted, and the GEMMs skip the tiles after them.
    """

    rows: slice
    groups: Groups | None
    x: Tensor
    weight: Tensor
    low_x: Any = None
    low_weight: Any = None

    @property
    def used(self) -> Tensor | None:
        """The number of counted rows, on the device. None means all rows."""
        return None if self.groups is None else self.groups.used

    def compute_logits(self, out: Tensor) -> Tensor:
        """out = the raw logits without the bias, unrounded if `out` is wider than the operands."""
        x, weight, has_low_rank = self.x, self.weight, self.low_x is not None
        if out.dtype != x.dtype and not supports_fp32_output(x):
            x = x.to(out.dtype)
            for rows, columns in zip(weight.split(4096), out.split(4096, 1)):
                torch.mm(x, rows.to(out.dtype).T, out=columns)
        elif self.groups is not None:
            ragged_backend(weight).multiply(x, weight.T[None], self.groups, out[None])
        elif has_low_rank:  # the low-rank product goes first: re-reading it then hides behind the long GEMM
            return multiply(x, weight.T, multiply(self.low_x, self.low_weight.T, out), add=True)
        else:
            multiply(x, weight.T, out)
        return multiply(self.low_x, self.low_weight.T, out, add=True) if has_low_rank else out


class LogitGradient(NamedTuple):
    """A chunk's dlogits, which are `factors[:, None] * values`. With `groups` there are always factors.

    The factors are applied to the GEMMs' small operands or results, which saves a pass over the logits.
    """

    values: Tensor
    factors: Tensor | None
    groups: Groups | None

    def input_gradient(self, weight: Tensor, out: Tensor) -> None:
        """out = dlogits @ weight, which is dX, or dS for the low-rank weight."""
        wide = wide_dtype(out.dtype)
        if self.factors is None:
            multiply(self.values, weight, out)
            return
        if self.groups is None:
            product = multiply(self.values, weight, torch.empty_like(out, dtype=wide))
        else:
            ragged = ragged_backend(weight)
            parts = out.new_empty((ragged.split_k(self.values, out.shape[1]), *out.shape), dtype=wide)
            ragged.multiply(self.values, weight[None], self.groups, parts)
            product = parts[0] if len(parts) == 1 else parts.sum(0)
        backend("scale", out).scale_rows(product, self.factors, out)

    def can_fuse_low_rank(self, low_x: Tensor) -> bool:
        """Whether `low_rank_gradients` can run, and pays.

        At higher ranks its partial sums would cost more than reading dlogits twice. Its loads are vectorised
        only if the vocabulary is a multiple of 16.
        """
        kernels = runs_kernels(low_x) and not before_ampere(low_x.device)
        return (
            kernels and low_x.itemsize == 2 and low_x.shape[1] <= _MIN_RANK and self.values.shape[1] % 16 == 0
        )

    def low_rank_gradients(
        self, low_x: Tensor, low_weight: Tensor, out: Tensor, total: Tensor, add: bool
    ) -> None:
        """dS into `out` and dB into `total`, in one pass over dlogits, whose read bounds both products.

        Overwrites `low_x`.
        """
        rank, scale_rows = low_x.shape[1], backend("scale", low_x).scale_rows
        if self.factors is not None:
            scale_rows(low_x, self.factors, low_x)
        thin = low_x if rank == _MIN_RANK else F.pad(low_x, (0, _MIN_RANK - rank))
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

    def weight_gradient(self, x: Tensor, total: Tensor, add: bool) -> None:
        """total = dlogits.T @ x, or += with `add`: dW, dB or the bias's gradient. Overwrites `x`."""
        if self.factors is not None:
            backend("scale", x).scale_rows(x, self.factors, x)
        if self.groups is None:
            multiply(self.values.T, x, total, add)
        else:
            ragged_backend(x).outer(self.values, x, self.groups, total[None], add)
