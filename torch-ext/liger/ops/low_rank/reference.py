"""The products of a low-rank adapter, y = c (x ∘ M) Aᵀ Bᵀ, with M the dropout mask and c a factor.

Each product meets a wide matrix, (tokens, features), or a thin one, (tokens, rank), with one of the weights:

    weight   contract to thin    contract to a gradient   expand
    A        S = c (x ∘ M) Aᵀ    dA = dSᵀ (x ∘ M)         dx += (dS A) ∘ M
    B        dS = c dy B         dB = dyᵀ S               y += S Bᵀ

A thin matrix has the dtype in which its adapter computes, and is padded with zeros to `padded(rank)` columns.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.dispatch import backend
from ...core.tensors import Maybe

#: Above this rank the partial sums of the kernels cost more than the library's GEMMs.
MAX_KERNEL_RANK = 64
#: Each element draws one of this many numbers, so one call of Philox serves eight.
LEVELS = 1 << 16
#: The fewest with which Philox 4x32 passes BigCrush.
ROUNDS = 7


class Mask(NamedTuple):
    """An element stays if its draw, a function of these and of its position, is at least `threshold`."""

    seed: Tensor
    stream: int
    threshold: int


class Contraction(NamedTuple):
    """`product` and `gradient` are the outputs, each None if it is not wanted. `gradient` needs `thin`.

    With `used`, a count on the device, only that many rows are read, and have a product.
    """

    wide: Tensor
    weight: Tensor
    mask: Mask | None
    factor: float
    thin: Maybe
    product: Maybe
    gradient: Maybe
    used: Maybe = None


class Expansion(NamedTuple):
    """out = base + residual + the product of `thin` and `weight`. `base` is dense, and may be `out`."""

    out: Tensor
    thin: Tensor
    weight: Tensor
    mask: Mask | None = None
    base: Maybe = None
    residual: Maybe = None


def padded(rank: int) -> int:
    """Tensor cores take no fewer than 16 columns."""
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


def draw(mask: Mask, stays: Tensor) -> None:
    tokens, width = stays.shape
    rows, octets = (torch.arange(n, device=stays.device) for n in (tokens, (width + 7) // 8))
    words = _philox(mask.seed, (octets, rows[:, None], mask.stream, 0))
    halves = [half >= mask.threshold for word in words for half in (word % LEVELS, word >> 16)]
    stays.copy_(torch.stack(halves, -1).flatten(1)[:, :width])


def _dropped(wide: Tensor, mask: Mask | None) -> Tensor:
    if mask is None:
        return wide
    stays = wide.new_empty(wide.shape, dtype=torch.bool)
    backend("low_rank", wide).draw(mask, stays)  # the ranks and dtypes that come here on a GPU use its kernel
    return wide * stays


def _multiply(a: Tensor, b: Tensor, out: Tensor, factor: float = 1.0) -> Tensor:
    """out = factor * a @ b, in the dtype of `a`. Autocast leaves an in-place call alone."""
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
            wide = _dropped(wide, mask).to(product.dtype)
            mask = None
            _multiply(wide, (weight if is_b else weight.t()).to(wide.dtype), product, factor)
        if gradient is not None and thin is not None:
            wide, thin = _dropped(wide, mask).to(thin.dtype), thin[:, : weight.shape[is_b]]
            _multiply(*((wide.t(), thin) if is_b else (thin.t(), wide)), gradient)


def expand(jobs: Sequence[Expansion], is_b: bool) -> None:
    """The jobs of A all have one `out`, and are summed there, onto the first one's `base`."""
    for index, (out, thin, weight, mask, base, residual) in enumerate(jobs):
        base = base if is_b or not index else out
        thin, weight = thin[:, : weight.shape[is_b]], (weight.t() if is_b else weight).to(thin.dtype)
        if base is None and residual is None and mask is None:
            _multiply(thin, weight, out)
        elif base is out and residual is None and mask is None and out.dtype == thin.dtype:
            out.addmm_(thin, weight)
        else:
            total = _dropped(_multiply(thin, weight, thin.new_empty(out.shape)), mask)
            for addend in (base, residual):
                total = total if addend is None else total + addend
            out.copy_(total)
