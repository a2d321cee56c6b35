"""The activations without parameters, as modules."""

from __future__ import annotations

from torch import Tensor, nn

from ..ops.formulas import relu_squared, softmax, sparsemax


class LigerReLUSquared(nn.Module):
    """`functional.relu_squared`."""

    def __init__(self) -> None:
        super().__init__()

    def forward(self, x: Tensor) -> Tensor:
        return relu_squared(x)


class LigerSoftmax(nn.Module):
    """`functional.softmax` over the last dimension."""

    def __init__(self) -> None:
        super().__init__()

    def forward(self, x: Tensor) -> Tensor:
        return softmax(x)


class LigerSparsemax(nn.Module):
    """`functional.sparsemax`."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return sparsemax(x, self.dim)
