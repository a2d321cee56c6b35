"""Multi-token attention (arXiv 2504.00927), from our softmax or sparsemax and PyTorch's convolution."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core import checks
from ..softmax.op import softmax, sparsemax


def pair(value: int | tuple[int, ...]) -> tuple[int, int]:
    """An argument of `conv2d` as its values along the queries and along the keys."""
    if isinstance(value, str):
        raise TypeError(
            f"got {value!r}, expected an int or a pair: for 'same', pad by half the kernel's reach"
        )
    return (value, value) if isinstance(value, int) else (value[0], value[1])


def multi_token_attention(
    scores: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | tuple[int, int] = 1,
    padding: int | tuple[int, int] = 0,
    dilation: int | tuple[int, int] = 1,
    groups: int = 1,
    sparse: bool = False,
) -> Tensor:
    """`conv2d` over the causal softmax of `scores`, (batch, heads, queries, keys), and a causal mask again.

    The result has the shape that `conv2d` gives, but the convolution is causal along the queries: a row
    depends only on its own and earlier rows. `sparse` uses sparsemax in place of softmax.
    """
    checks.floating("scores", scores)
    if scores.dim() != 4 or scores.shape[2] != scores.shape[3]:
        raise ValueError(f"scores has shape {tuple(scores.shape)}, expected (batch, heads, length, length)")
    checks.floating("weight", weight, ("scores", scores))
    if weight.dim() != 4:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}, expected the four dimensions of a conv2d's"
        )
    length, (row_padding, column_padding) = scores.shape[2], pair(padding)
    causal = torch.ones((length, length), dtype=torch.bool, device=scores.device).tril()
    probabilities = (sparsemax if sparse else softmax)(torch.where(causal, scores, -torch.inf))
    # A causal convolution pads only the start, by the kernel's reach. `conv2d` pads both ends, which needs
    # no copy, so the surplus rows at the end are cut off afterwards.
    reach = pair(dilation)[0] * (weight.shape[2] - 1)
    if row_padding > reach:
        probabilities = F.pad(probabilities, (0, 0, 0, 2 * (row_padding - reach)))
    convolved = F.conv2d(probabilities, weight, bias, stride, (reach, column_padding), dilation, groups)
    output_rows = max(0, (length + 2 * row_padding - reach - 1) // pair(stride)[0] + 1)
    return convolved[:, :, :output_rows].tril()
