"""y = x * cos + turn(x) * sin on the leading features, where turn maps a pair (a, b) to (-b, a)."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ...core.tensors import Maybe, widen


class Pairing(NamedTuple):
    interleaved: bool  # a pair is two neighbours, not one feature from each half
    half_width: bool  # the tables have a value for each pair, not for each feature


class Turn(NamedTuple):
    """Whether a launch is backward's transposed rotation, and its outputs' memory layout and dtype."""

    transposed: bool
    heads_first: bool
    dtype: torch.dtype


def _pairs(x: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return (x[..., 0::2], x[..., 1::2]) if interleaved else x.tensor_split(2, -1)


def _join(first: Tensor, second: Tensor, interleaved: bool) -> Tensor:
    return torch.stack((first, second), -1).flatten(-2) if interleaved else torch.cat((first, second), -1)


def _turn(x: Tensor, interleaved: bool) -> Tensor:
    first, second = _pairs(x, interleaved)
    return _join(-second, first, interleaved)


def rope(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, half_width: bool, transposed: bool = False
) -> Tensor:
    """`x` is (batch, heads, length, features); the tables are (batch or 1, length or 1, angles)."""
    cos, sin = (_join(t, t, interleaved) if half_width else t for t in (cos[:, None], sin[:, None]))
    x, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    if transposed:
        x = widen(x)
        y = x * cos - _turn(x * sin, interleaved)
    else:
        y = x * cos + _turn(x, interleaved) * sin
    return torch.cat((y, rest), -1) if rest.shape[-1] else y


def rotate(
    q: Tensor, k: Maybe, cos: Tensor, sin: Tensor, p: Pairing, t: Turn, q_out: Tensor, k_out: Maybe
) -> None:
    for x, out in ((q, q_out), (k, k_out)):
        if x is not None and out is not None:
            out.copy_(rope(x, cos, sin, p.interleaved, p.half_width, t.transposed))


def table_gradients(
    x: Tensor, dy: Tensor, table: Tensor, interleaved: bool, half_width: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of cos and sin, in fp32. Only a model that learns its frequencies asks."""
    width = table.shape[-1] * (2 if half_width else 1)
    x, dy = widen(x[..., :width]), widen(dy[..., :width])

    def gather(products: Tensor) -> Tensor:
        summed = products.sum(1)
        if half_width:
            first, second = _pairs(summed, interleaved)
            summed = first + second
        return summed.sum_to_size(table.shape)

    return gather(dy * x), gather(dy * _turn(x, interleaved))
