"""Matrix products over groups of rows whose sizes are known to the device alone."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from ...core import gemm

#: A group starts at a multiple of this many rows. Rows of zeros fill it up to the next.
TILE = 128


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


def multiply(a: Tensor, weights: Tensor, groups: Groups, out: Tensor) -> None:
    """Σ out[:, rows] = a[rows] @ weights[group], for each group. Rows past the used ones are arbitrary."""
    out.zero_()
    for rows, weight in zip(groups.spans(), weights):
        gemm.multiply(a[rows], weight, out[0, rows])


def outer(a: Tensor, b: Tensor, groups: Groups, out: Tensor, add: bool = False) -> None:
    """out[group] = a[rows].T @ b[rows], for each group; or that is added to it."""
    for rows, total in zip(groups.spans(), out):
        gemm.multiply(a[rows].T, b[rows], total, add)
