"""Matrix products over groups of rows whose sizes are known to the device alone."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from ...core import gemm

#: A group starts at a multiple of this many rows. Rows of zeros fill it up to the next.
TILE = 128


class LowRankTerm(NamedTuple):
    """A further term of a product, thin @ weights, which is summed in the same accumulator."""

    thin: Tensor
    weights: Tensor


class Groups(NamedTuple):
    """All in int32. Without the last three, the used rows are the only group."""

    used: Tensor  # (1,): the rows up to the end of the last group
    starts: Any = None  # (groups,)
    counts: Any = None  # (groups,)
    owners: Any = None  # the group of each `TILE` rows

    def spans(self) -> list[slice]:
        if self.starts is None:
            return [slice(int(self.used))]
        return [slice(s, s + n) for s, n in zip(self.starts.tolist(), self.counts.tolist())]


def splits(a: Tensor, columns: int) -> int:
    """The number of partial products in which `multiply` is fastest."""
    return 1


def multiply(
    a: Tensor, weights: Tensor, groups: Groups, out: Tensor, low_rank: LowRankTerm | None = None
) -> None:
    """Σ out[:, rows] = a[rows] @ weights[group], for each group. Rows past the used ones are arbitrary.

    With `low_rank`, `out` has one part.
    """
    out.zero_()
    for group, rows in enumerate(groups.spans()):
        if low_rank is not None:
            gemm.multiply(low_rank.thin[rows], low_rank.weights[group], out[0, rows])
        gemm.multiply(a[rows], weights[group], out[0, rows], add=low_rank is not None)


def outer(a: Tensor, b: Tensor, groups: Groups, out: Tensor, add: bool = False) -> None:
    """out[group] = a[rows].T @ b[rows], for each group; or that is added to it."""
    for rows, total in zip(groups.spans(), out):
        gemm.multiply(a[rows].T, b[rows], total, add)
