"""One call of SDPA for each sequence. This is for the CPU: on a GPU, reading `bounds` is a host sync."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class AttentionSettings(NamedTuple):
    """The arguments that are not tensors."""

    scale: float | None  # of the scores; None stands for 1 / sqrt(head size)
    window: int | None  # sliding window: how many tokens before itself a query sees, or None for all
    longest: int  # an upper bound on the sequences' lengths


def _sequences(bounds: Tensor) -> Iterator[slice]:
    edges = [int(edge.item()) for edge in bounds]
    return (slice(start, stop) for start, stop in zip(edges, edges[1:]) if stop > start)


def _attend(q: Tensor, k: Tensor, v: Tensor, settings: AttentionSettings) -> Tensor:
    mask = None
    if settings.window is not None:
        mask = torch.ones(len(q), len(q), dtype=torch.bool, device=q.device).tril().triu(-settings.window)
    q, k, v = (t.transpose(0, 1)[None] for t in (q, k, v))
    y = F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=mask is None, scale=settings.scale, enable_gqa=True
    )
    return y[0].transpose(0, 1)


def forward(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, settings: AttentionSettings) -> list[Tensor]:
    return [torch.cat([_attend(q[rows], k[rows], v[rows], settings) for rows in _sequences(bounds)])]


def backward(
    dy: Tensor, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, settings: AttentionSettings
) -> list[Tensor]:
    parts = []
    for rows in _sequences(bounds):
        with torch.enable_grad():
            leaves = [t[rows].detach().requires_grad_() for t in (q, k, v)]
            parts.append(
                torch.autograd.grad(_attend(leaves[0], leaves[1], leaves[2], settings), leaves, dy[rows])
            )
    return [torch.cat(gradients) for gradients in zip(*parts)]
