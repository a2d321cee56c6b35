"""A padded batch as one row of its real tokens, and the sequences that an attention mask makes of those."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

#: The number of bounds and the longest sequence are rounded up, so that launches and graphs recur.
_BOUNDS_MULTIPLE, _LEAST_LONGEST = 16, 128
_MASK_ELEMENTS_AT_ONCE = 1 << 25


class Sequences(NamedTuple):
    bounds: Tensor  # int32
    longest: Tensor  # empty; its last size is no less than the longest sequence
    window: int | None  # how many tokens before itself a query sees, if not all


def has_padding_before_tokens(real: Tensor) -> bool:
    return bool((real[:, 1:] > real[:, :-1]).any())


class Packing:
    """`real` is (batch, length), on the CPU. *Spare* tokens fill the row up to a multiple of `multiple`."""

    def __init__(self, real: Tensor, device: torch.device, multiple: int) -> None:
        self.real, self.shape = real, real.shape
        index = real.flatten().nonzero()[:, 0]
        self.count = len(index)
        self.tokens = self.count + -self.count % multiple
        self.has_padding = self.count < real.numel()
        self.has_padding_before_tokens = has_padding_before_tokens(real)
        self.is_reshape = self.tokens == self.count and not self.has_padding
        self._index = F.pad(index, (0, self.tokens - self.count)).to(device, non_blocking=True)

    def pack(self, x: Tensor) -> Tensor:
        """(batch or 1, length, ...) to (1, tokens, ...). The spare tokens are zeros."""
        if x.shape[0] != self.shape[0]:
            x = x.expand(self.shape[0], *x.shape[1:])
        return x.reshape(1, -1, *x.shape[2:]) if self.is_reshape else _Move.apply(x, self, True)

    def unpack(self, x: Tensor) -> Tensor:
        """(1, tokens, ...) to (batch, length, ...). The padding is zeros."""
        return x.reshape(*self.shape, *x.shape[2:]) if self.is_reshape else _Move.apply(x, self, False)

    def gather(self, x: Tensor) -> Tensor:
        packed = x.new_empty(1, self.tokens, *x.shape[2:])
        torch.index_select(x.flatten(0, 1), 0, self._index.to(x.device), out=packed[0])
        packed[0, self.count :].zero_()
        return packed

    def scatter(self, x: Tensor) -> Tensor:
        padded = x.new_zeros(*self.shape, *x.shape[2:])
        padded.flatten(0, 1).index_copy_(0, self._index[: self.count].to(x.device), x[0, : self.count])
        return padded

    def sequences(self, mask: Tensor | None, device: torch.device) -> Sequences | None:
        """None unless the mask is causal within runs of real tokens, with one sliding window at most.

        `mask` is SDPA's, of (batch, 1, length, length) bools; without one, each row is causal.
        """
        length = self.shape[1]
        if mask is None:
            first, regular = torch.zeros(self.shape, dtype=torch.long, device="cpu"), self.real
        elif mask.dtype == torch.bool and mask.shape[1:] == (1, length, length):
            first, regular = (t.expand(self.shape) for t in _first_keys(mask[:, 0]))
        else:
            return None
        real, columns = self.real, torch.arange(length, device="cpu")
        before = real.cumsum(1) - real.long()  # the real tokens before each one, in its row
        if not (regular.bool() & (before - before.gather(1, first) == columns - first))[real].all():
            return None

        reach, token = (columns - first)[real], torch.arange(self.count, device="cpu")
        position = token - torch.where(reach == 0, token, 0).cummax(0).values
        window = int(reach.max())
        if not torch.equal(reach, position.clamp(max=window)):
            return None
        edges = [*token[reach == 0].tolist(), self.count]  # the spare tokens are a sequence of their own
        edges += [self.tokens] * (_BOUNDS_MULTIPLE - (len(edges) - 1) % _BOUNDS_MULTIPLE)
        longest = max(int(position.max()) + 1, self.tokens - self.count, _LEAST_LONGEST)
        return Sequences(
            torch.tensor(edges, dtype=torch.int32, device="cpu").to(device, non_blocking=True),
            torch.empty(0, 1 << (longest - 1).bit_length(), dtype=torch.int32, device=device),
            None if torch.equal(reach, position) else window,
        )


def _first_keys(mask: Tensor) -> Tensor:
    """On the CPU: each query's first key, and whether it sees just the keys from there up to itself."""
    batch, length, _ = mask.shape
    columns, step = torch.arange(length, device=mask.device), _MASK_ELEMENTS_AT_ONCE // (batch * length) + 1
    found = []
    for rows, queries in zip(mask.split(step, 1), columns.split(step)):
        first = rows.view(torch.uint8).argmax(2)
        expected = (columns >= first[..., None]).logical_and_(columns <= queries[:, None])
        found.append(torch.stack((first, expected.eq_(rows).all(2) & (first <= queries))))
    return torch.cat(found, 2).cpu()


class _Move(torch.autograd.Function):
    """Packs or unpacks. Each is the other's backward, and neither saves a tensor."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packing: Packing, packs: bool) -> Tensor:
        ctx.packing, ctx.packs = packing, packs
        return packing.gather(x) if packs else packing.scatter(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _Move.apply(gradient, ctx.packing, not ctx.packs), None, None
