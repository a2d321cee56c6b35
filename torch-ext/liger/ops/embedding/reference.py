"""y[token] = weight[indices[token]]. A row of dweight is the sum of dy over the tokens that read that row."""

from __future__ import annotations

import torch
from torch import Tensor

from ...core.tensors import widen

#: The `padding_idx` of a table in which every row is trained.
NO_PADDING = -1


def refuse_strays(indices: Tensor, n_rows: int) -> None:
    """Raises for an index outside the table, where reading the indices takes no host sync."""
    if indices.is_cpu and (stray := (indices < 0) | (indices >= n_rows)).any():
        raise IndexError(f"indices holds {indices[stray][0].item()}, expected a row from 0 to {n_rows - 1}")


def forward(weight: Tensor, indices: Tensor, y: Tensor) -> None:
    refuse_strays(indices, len(weight))
    y.copy_(torch.nn.functional.embedding(indices, weight))


def backward(dy: Tensor, indices: Tensor, n_rows: int, padding_idx: int, dweight: Tensor) -> None:
    # Unlike `index_add_`, PyTorch's own backward sums in a fixed order on every device.
    dweight.copy_(torch.ops.aten.embedding_dense_backward(widen(dy), indices, n_rows, padding_idx, False))
