"""y = x * cos + quarter_turn(x) * sin in plain PyTorch, on as many leading features as the tables cover.

`quarter_turn` maps each pair of features (a, b) to (-b, a). transformers calls it `rotate_half`.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ...core.tensors import widen


class Pairing(NamedTuple):
    """Which features form a pair, and how the cos and sin tables are laid out."""

    interleaved: bool  # a pair is (2i, 2i + 1), as in GPT-J; otherwise (i, i + half), as in Llama
    half_width: bool  # the tables have a value for each pair, not for each feature


class RopeSettings(NamedTuple):
    """The direction of one rotation, and the memory layout and the dtype of its outputs."""

    transposed: bool  # backward applies the transposed rotation
    heads_first: bool  # (batch, heads, length, features) in memory; otherwise the length is before the heads
    dtype: torch.dtype


def _split_pairs(x: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return (x[..., 0::2], x[..., 1::2]) if interleaved else x.tensor_split(2, -1)


def _join_pairs(first: Tensor, second: Tensor, interleaved: bool) -> Tensor:
    return torch.stack((first, second), -1).flatten(-2) if interleaved else torch.cat((first, second), -1)


def _quarter_turn(x: Tensor, interleaved: bool) -> Tensor:
    first, second = _split_pairs(x, interleaved)
    return _join_pairs(-second, first, interleaved)


def rope(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, half_width: bool, transposed: bool = False
) -> Tensor:
    """`x` is (batch, heads, length, features), and the tables are (batch or 1, length or 1, angles)."""
    cos, sin = (_join_pairs(t, t, interleaved) if half_width else t for t in (cos[:, None], sin[:, None]))
    x, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    if transposed:
        x = widen(x)
        y = x * cos - _quarter_turn(x * sin, interleaved)
    else:
        y = x * cos + _quarter_turn(x, interleaved) * sin
    return torch.cat((y, rest), -1) if rest.shape[-1] else y


def rotate(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    pairing: Pairing,
    settings: RopeSettings,
    q_out: Tensor,
    k_out: Tensor | None,
) -> None:
    for x, out in ((q, q_out), (k, k_out)):
        if x is not None and out is not None:
            out.copy_(rope(x, cos, sin, pairing.interleaved, pairing.half_width, settings.transposed))


def table_gradients(
    x: Tensor, dy: Tensor, table: Tensor, interleaved: bool, half_width: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of cos and sin, in fp32. Only learned frequencies need them, so they have no kernel."""
    width = table.shape[-1] * (2 if half_width else 1)
    x, dy = widen(x[..., :width]), widen(dy[..., :width])

    def sum_to_table(products: Tensor) -> Tensor:
        summed = products.sum(1)
        if half_width:
            first, second = _split_pairs(summed, interleaved)
            summed = first + second
        return summed.sum_to_size(table.shape)

    return sum_to_table(dy * x), sum_to_table(dy * _quarter_turn(x, interleaved))
