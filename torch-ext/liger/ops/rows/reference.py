"""How the parameters of an op over rows are spread over its input."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from ...core.tensors import widen


class ParamLayout(NamedTuple):
    """`kinds` has a letter for each parameter.

    "c" has a value for each column. "g" has values of its own for each group of rows, and each of them
    serves `repeat` neighbouring columns. "s" is a scalar, and so is "r", whose gradient a kernel's formula
    gives for whole rows.
    """

    kinds: str = ""
    groups: int = 1
    interleaved: bool = False  # neighbouring rows are of different groups
    repeat: int = 1

    def rows(self, x: Tensor) -> Tensor:
        """`x` in fp32, as (rows, groups, width) or (groups, rows, width)."""
        count = x.shape[:-1].numel() // max(self.groups, 1)
        return widen(x).reshape(
            *((count, self.groups) if self.interleaved else (self.groups, count)), x.shape[-1]
        )

    def broadcast(self, p: Tensor | None, kind: str, width: int) -> Any:
        if p is None or kind != "g":
            return None if p is None else widen(p).flatten()
        values = widen(p).flatten().repeat_interleave(self.repeat).view(self.groups, width)
        return values if self.interleaved else values[:, None]

    def gather(self, shares: Tensor, kind: str, out: Tensor) -> None:
        """A parameter's gradient from each element's share of it."""
        total = shares.sum(None if kind in "sr" else (0, 1) if kind == "c" else 0 if self.interleaved else 1)
        out.copy_(total.reshape(*out.shape, self.repeat if kind == "g" else 1).sum(-1))
