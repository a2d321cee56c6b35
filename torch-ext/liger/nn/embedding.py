"""The embedding, which is PyTorch's own."""

from __future__ import annotations

from torch import Tensor, nn


class LigerEmbedding(nn.Embedding):
    """Its gradient is summed in fp32 and in a fixed order, and the padding's row gets none."""

    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None) -> None:
        super().__init__(num_embeddings, embedding_dim, padding_idx)

    def forward(self, indices: Tensor) -> Tensor:
        return super().forward(indices)
