"""The products of a LoRA adapter, y += c (x ∘ M) Aᵀ Bᵀ, in plain PyTorch. M is the dropout mask, c a factor.

A *wide* matrix is (tokens, features), and a *thin* one is (tokens, rank). A *contraction* reads a wide
matrix, and an *expansion* writes one. `is_b` says which of the two weights a call is about:

    weight   contraction: product   contraction: gradient   expansion
    A        S = c (x ∘ M) Aᵀ       dA = dSᵀ (x ∘ M)        dx += (dS A) ∘ M
    B        dS = c dy B            dB = dyᵀ S              y += S Bᵀ

A thin matrix has the dtype in which its adapter computes, and is padded with zeros to `padded(rank)` columns.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.dispatch import backend

#: Above this rank, the kernels' partial sums cost more than library GEMMs do.
MAX_KERNEL_RANK = 64
#: Dropout draws one of this many values for each element, so one Philox call serves eight elements.
DROPOUT_LEVELS = 1 << 16
#: The fewest rounds with which Philox 4x32 passes BigCrush.
ROUNDS = 7


class Mask(NamedTuple):
    """A dropout mask that is regenerated wherever it is needed.

    An element is kept if its draw is at least `threshold`. The draw is a function of the seed, the stream and
    the element's position; `stream` tells apart the projections that share a seed.
    """

    seed: Tensor
    stream: int
    threshold: int


class Contraction(NamedTuple):
    """One adapter's contractions of `wide`: with `weight` to `product`, and with `thin` to `gradient`.

    An output that is not wanted is None. `used` is a row count on the device: only that many rows are read,
    and only they get a product.
    """

    wide: Tensor
    weight: Tensor
    mask: Mask | None
    factor: float
    thin: Tensor | None
    product: Tensor | None
    gradient: Tensor | None
    used: Tensor | None = None


class Expansion(NamedTuple):
    """One adapter's out = base + residual + (thin @ weight) ∘ mask.

    `base` is contiguous, and may be `out` itself.
    """

    out: Tensor
    thin: Tensor
    weight: Tensor
    mask: Mask | None = None
    base: Tensor | None = None
    residual: Tensor | None = None


def padded(rank: int) -> int:
    """The columns of a thin matrix: a power of two for the kernels, and at least the 16 of a tensor core."""
    for size in (16, 32, MAX_KERNEL_RANK):
        if rank <= size:
            return size
    return rank


def _philox(seed: Tensor, counter: Sequence[Tensor | int]) -> list[Tensor]:
    """Philox 4x32, on int64 tensors that hold 32 bits each."""
    low = 0xFFFFFFFF
    c0, c1, c2, c3 = torch.broadcast_tensors(*(c + torch.zeros_like(seed) for c in counter))
    k0, k1 = seed & low, (seed >> 32) & low
    for _ in range(ROUNDS):
        p0, p2 = c0 * 0xD2511F53, c2 * 0xCD9E8D57  # they wrap around, and keep all 64 bits
        c0, c1, c2, c3 = ((p2 >> 32) & low) ^ c1 ^ k0, p2 & low, ((p0 >> 32) & low) ^ c3 ^ k1, p0 & low
        k0, k1 = (k0 + 0x9E3779B9) & low, (k1 + 0xBB67AE85) & low
    return [c0, c1, c2, c3]


def draw(mask: Mask, keep: Tensor) -> None:
    """Fills `keep` with the mask, bit for bit as the kernels generate it."""
    tokens, width = keep.shape
    rows, octets = (torch.arange(n, device=keep.device) for n in (tokens, (width + 7) // 8))
    words = _philox(mask.seed, (octets, rows[:, None], mask.stream, 0))
    halves = [half >= mask.threshold for word in words for half in (word % DROPOUT_LEVELS, word >> 16)]
    keep.copy_(torch.stack(halves, -1).flatten(1)[:, :width])


def _apply_dropout(wide: Tensor, mask: Mask | None) -> Tensor:
    if mask is None:
        return wide
    keep = wide.new_empty(wide.shape, dtype=torch.bool)
    # On a GPU, even this fallback draws the mask with the Triton kernel.
    backend("low_rank", wide).draw(mask, keep)
    return wide * keep


def _multiply(a: Tensor, b: Tensor, out: Tensor, factor: float = 1.0) -> Tensor:
    """out = factor * a @ b, computed in the dtype of `a` and padded with zeros. Autocast ignores `addmm_`."""
    if out.dtype == a.dtype and out.shape[1] == b.shape[1]:
        return out.addmm_(a, b, beta=0, alpha=factor) if a.numel() else out.zero_()
    product = _multiply(a, b, a.new_empty((len(a), b.shape[1])), factor)
    padding = out.shape[1] - b.shape[1]
    return out.copy_(F.pad(product, (0, padding)) if padding else product)


def contract(jobs: Sequence[Contraction], is_b: bool) -> None:
    for wide, weight, mask, factor, thin, product, gradient, used in jobs:
        if used is not None:
            wide = torch.where(torch.arange(len(wide), device=wide.device)[:, None] < used, wide, 0)
        if product is not None:
            wide = _apply_dropout(wide, mask).to(product.dtype)
            mask = None
            _multiply(wide, (weight if is_b else weight.t()).to(wide.dtype), product, factor)
        if gradient is not None and thin is not None:
            wide, thin = _apply_dropout(wide, mask).to(thin.dtype), thin[:, : weight.shape[is_b]]
            _multiply(*((wide.t(), thin) if is_b else (thin.t(), wide)), gradient)


def expand(jobs: Sequence[Expansion], is_b: bool) -> None:
    """Jobs with A all have the same `out`, and are summed there, on top of the first one's `base`."""
    for index, (out, thin, weight, mask, base, residual) in enumerate(jobs):
        base = base if is_b or not index else out
        thin, weight = thin[:, : weight.shape[is_b]], (weight.t() if is_b else weight).to(thin.dtype)
        if base is None and residual is None and mask is None:
            _multiply(thin, weight, out)
        elif base is out and residual is None and mask is None and out.dtype == thin.dtype:
            out.addmm_(thin, weight)
        else:
            total = _apply_dropout(_multiply(thin, weight, thin.new_empty(out.shape)), mask)
            for addend in (base, residual):
                total = total if addend is None else total + addend
            out.copy_(total)
