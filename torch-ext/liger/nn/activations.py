"""The activations without parameters, as modules."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from ..functional import relu_squared, softmax, sparsemax
from .options import Configured


class LigerReLUSquared(Configured):
    """`functional.relu_squared`."""

    def forward(self, x: Tensor) -> Tensor:
        return relu_squared(x)


class LigerSoftmax(Configured):
    """`functional.softmax` over the last dimension."""

    def forward(self, x: Tensor) -> Tensor:
        return softmax(x)


@dataclass(eq=False, repr=False)
class LigerSparsemax(Configured):
    """`functional.sparsemax`."""

    dim: int = -1

    def forward(self, x: Tensor) -> Tensor:
        return sparsemax(x, self.dim)
