"""Ragged (grouped) GEMMs: their types, and a loop of library GEMMs that defines them.

The rows of a matrix are divided into consecutive groups, such as the tokens of each expert. Only the device
knows the groups' sizes. This reference reads them back, which is a host sync; the Triton kernels do not.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from ...core import gemm

#: Each group starts at a multiple of this many rows, and is padded with rows of zeros up to the next one.
TILE = 128


class LowRankTerm(NamedTuple):
    """A second product, thin @ weights, that a GEMM adds in its own accumulator. `thin` is (rows, rank)."""

    thin: Tensor
    weights: Tensor


class Groups(NamedTuple):
    """The groups' layout, in int32 on the device. With `used` alone, those rows are the only group."""

    used: Tensor  # (1,): the number of rows up to the end of the last group
    starts: Tensor | None = None  # (groups,): each group's first row
    counts: Tensor | None = None  # (groups,): each group's rows, without padding
    owners: Tensor | None = None  # (row tiles,): the group that each block of `TILE` rows belongs to

    def spans(self) -> list[slice]:
        """Each group's rows. This is a host sync."""
        if self.starts is None or self.counts is None:
            return [slice(int(self.used))]
        return [slice(s, s + n) for s, n in zip(self.starts.tolist(), self.counts.tolist())]


def split_k(a: Tensor, columns: int) -> int:
    """The number of split-K parts with which `multiply` is fastest, for an output of `columns` columns."""
    return 1


def multiply(
    a: Tensor, weights: Tensor, groups: Groups, out: Tensor, low_rank: LowRankTerm | None = None
) -> None:
    """out[:, rows].sum(0) = a[rows] @ weights[group], for each group: a projection, or its dX.

    `weights` is (groups, k, n). `out` is (parts, rows, n), and its parts are the partial sums of split-K.
    With `low_rank` it has one part. Its rows past the used ones are arbitrary.
    """
    out.zero_()
    for group, rows in enumerate(groups.spans()):
        if low_rank is not None:
            gemm.multiply(low_rank.thin[rows], low_rank.weights[group], out[0, rows])
        gemm.multiply(a[rows], weights[group], out[0, rows], add=low_rank is not None)


def outer(a: Tensor, b: Tensor, groups: Groups, out: Tensor, add: bool = False) -> None:
    """out[group] = a[rows].T @ b[rows], or += with `add`, for each group: a weight's gradient."""
    for rows, total in zip(groups.spans(), out):
        gemm.multiply(a[rows].T, b[rows], total, add)
