"""The embedding module."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ..core.checks import FLOATS
from ..core.sharding import is_dtensor
from ..core.torch_private import in_func_transform
from ..functional import embedding


class LigerEmbedding(nn.Embedding):
    """An `nn.Embedding` on our kernels. The gradient is summed in fp32 and in a fixed order.

    It runs PyTorch's code for what the op does not take: the options that only `from_pretrained` sets
    (`max_norm`, `scale_grad_by_freq`, `sparse`), a `DTensor` table, a table in another dtype than 16-, 32-
    or 64-bit floats, nested indices, and a call under `torch.func`.
    """

    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None) -> None:
        super().__init__(num_embeddings, embedding_dim, padding_idx)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> LigerEmbedding:
        """As `nn.Embedding.from_pretrained`, which would hand our constructor arguments that it lacks."""
        with torch.device("meta"):
            module = cls(embeddings.shape[0], embeddings.shape[1], padding_idx)
        module.weight = nn.Parameter(embeddings, requires_grad=not freeze)
        module.max_norm, module.norm_type = max_norm, norm_type
        module.scale_grad_by_freq, module.sparse = scale_grad_by_freq, sparse
        return module

    def forward(self, indices: Tensor) -> Tensor:
        weight = self.weight
        if (
            self.max_norm is not None
            or self.scale_grad_by_freq
            or self.sparse
            or is_dtensor(weight)
            or weight.dtype not in FLOATS
            or getattr(indices, "is_nested", False)
            or (not torch.compiler.is_compiling() and in_func_transform())
        ):
            return super().forward(indices)
        return embedding(indices, weight, self.padding_idx)
