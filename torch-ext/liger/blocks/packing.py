"""Sequence packing: removes a batch's padding, and turns its attention mask into sequence boundaries."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# The number of bounds and the longest sequence are rounded up, so that bound launches and CUDA graphs recur.
_BOUNDS_MULTIPLE, _MIN_LONGEST = 16, 128
#: A mask is analysed in chunks of about this many elements, which limits the temporaries.
_MASK_CHUNK_ELEMENTS = 1 << 25


class Sequences(NamedTuple):
    """The sequences in a packed row, as variable-length attention takes them."""

    bounds: Tensor  # `cu_seqlens`, in int32: where each sequence starts, and where the last one ends
    longest: Tensor  # empty, of shape (0, `max_seqlen`), because a segment takes only tensors
    window: int | None  # how many tokens before itself a query sees, or None if it sees all


def has_padding_before_tokens(real: Tensor) -> bool:
    """Whether a row has a real token after padding, as with left padding."""
    return bool((real[:, 1:] > real[:, :-1]).any())


class Packing:
    """Maps between a padded batch, (batch, length, ...), and one row of its real tokens, (1, tokens, ...).

    `real` is (batch, length) on the CPU, and marks the real tokens. There are `count` of them. *Filler*
    tokens follow them in the packed row, so that its length, `tokens`, is a multiple of `multiple`.
    """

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
        """(batch or 1, length, ...) to (1, tokens, ...), differentiably. The filler tokens are zeros."""
        if x.shape[0] != self.shape[0]:
            x = x.expand(self.shape[0], *x.shape[1:])
        return x.reshape(1, -1, *x.shape[2:]) if self.is_reshape else _PackOrUnpack.apply(x, self, True)

    def unpack(self, x: Tensor) -> Tensor:
        """(1, tokens, ...) to (batch, length, ...), differentiably. The padding is zeros."""
        return (
            x.reshape(*self.shape, *x.shape[2:]) if self.is_reshape else _PackOrUnpack.apply(x, self, False)
        )

    def gather(self, x: Tensor) -> Tensor:
        """The copy behind `pack`, outside autograd."""
        packed = x.new_empty(1, self.tokens, *x.shape[2:])
        torch.index_select(x.flatten(0, 1), 0, self._index.to(x.device), out=packed[0])
        packed[0, self.count :].zero_()
        return packed

    def scatter(self, x: Tensor) -> Tensor:
        """The copy behind `unpack`, outside autograd."""
        padded = x.new_zeros(*self.shape, *x.shape[2:])
        padded.flatten(0, 1).index_copy_(0, self._index[: self.count].to(x.device), x[0, : self.count])
        return padded

    def sequences(self, mask: Tensor | None, device: torch.device) -> Sequences | None:
        """The sequences that `mask` makes of the real tokens. None if varlen attention cannot express it.

        It can if the mask is causal within runs of real tokens, with at most one sliding window for all runs.
        `mask` is SDPA's, of (batch, 1, length, length) bools. Without one, each row of the batch is causal.
        """
        length = self.shape[1]
        if mask is None:
            first_key, is_interval = torch.zeros(self.shape, dtype=torch.long, device="cpu"), self.real
        elif mask.dtype == torch.bool and mask.shape[1:] == (1, length, length):
            first_key, is_interval = (t.expand(self.shape) for t in _first_keys(mask[:, 0]))
        else:
            return None
        # Each real query has to see an interval of keys that ends with itself and contains no padding.
        real, columns = self.real, torch.arange(length, device="cpu")
        real_before = real.cumsum(1) - real.long()  # for each token, the real ones before it in its row
        sees_no_padding = real_before - real_before.gather(1, first_key) == columns - first_key
        if not (is_interval.bool() & sees_no_padding)[real].all():
            return None

        # In the packed row, a sequence starts at each token that sees no earlier key. Every other token has
        # to see back to the start of its sequence, or as far as the window reaches.
        lookback, token = (columns - first_key)[real], torch.arange(self.count, device="cpu")
        position = token - torch.where(lookback == 0, token, 0).cummax(0).values
        window = int(lookback.max())
        if not torch.equal(lookback, position.clamp(max=window)):
            return None
        # The filler tokens are a sequence of their own, and empty sequences round the count up.
        bounds = [*token[lookback == 0].tolist(), self.count]
        bounds += [self.tokens] * (_BOUNDS_MULTIPLE - (len(bounds) - 1) % _BOUNDS_MULTIPLE)
        longest = max(int(position.max()) + 1, self.tokens - self.count, _MIN_LONGEST)
        return Sequences(
            torch.tensor(bounds, dtype=torch.int32, device="cpu").to(device, non_blocking=True),
            torch.empty(0, 1 << (longest - 1).bit_length(), dtype=torch.int32, device=device),
            None if torch.equal(lookback, position) else window,
        )


def _first_keys(mask: Tensor) -> Tensor:
    """Analyses a mask of (batch, queries, keys). Returns (2, batch, queries) on the CPU, with one host sync.

    Row 0 has each query's first key. Row 1 says whether the query sees exactly the keys from there to itself.
    """
    batch, length, _ = mask.shape
    columns, step = torch.arange(length, device=mask.device), _MASK_CHUNK_ELEMENTS // (batch * length) + 1
    chunks = []
    for rows, queries in zip(mask.split(step, 1), columns.split(step)):
        first = rows.view(torch.uint8).argmax(2)
        expected = (columns >= first[..., None]).logical_and_(columns <= queries[:, None])
        chunks.append(torch.stack((first, expected.eq_(rows).all(2) & (first <= queries))))
    return torch.cat(chunks, 2).cpu()


class _PackOrUnpack(torch.autograd.Function):
    """Packing and unpacking are each other's backward, and neither saves a tensor."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packing: Packing, packs: bool) -> Tensor:
        ctx.packing, ctx.packs = packing, packs
        return packing.gather(x) if packs else packing.scatter(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _PackOrUnpack.apply(gradient, ctx.packing, not ctx.packs), None, None
